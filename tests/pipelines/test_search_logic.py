import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cmi.config.workflow import Range, TuneConfig
from pipelines.search.ledger import Asha, Entries, Ledger, Trial
from pipelines.search.proposals import propose
from pipelines.search.study import Study
from pipelines.stages.tune import compare_with_baseline, is_significantly_higher, tune
from pipelines.workspace import Workspace
from tests.support import tiny_config


def search(space, count, score, seed=0):
    trials = []
    while len(trials) < count and (proposal := propose(space, trials, seed)):
        trials.append(Trial(len(trials), proposal, "proposal", "finished", score(proposal)))
    return trials


@settings(max_examples=5)
@given(st.integers(0, 2**32 - 1))
def test_proposals_stay_in_the_space_and_never_repeat(seed):
    trials = search(TuneConfig().space, 20, lambda proposal: -proposal["loss.mi_weight"], seed)
    pairs = {tuple(trial.settings.values()) for trial in trials}
    assert len(pairs) == 20
    assert all((weight == 0 or 0.01 <= weight <= 1) and size in (3, 6, 16, 32) for weight, size in pairs)
    assert any(weight == 0 for weight, _ in pairs)


def test_proposals_close_in_on_the_best():
    trials = search(
        {"x": Range(low=1e-6, high=1, log=True)}, 30, lambda proposal: -abs(math.log10(proposal["x"]) + 2)
    )
    # Drawing at random would put one or two of twenty this close.
    assert sum(trial.score > -0.25 for trial in trials[10:]) >= 6


def test_a_small_space_runs_out():
    space = {"a": [None, "x"], "b": Range(low=1, high=3, integer=True)}
    assert len(search(space, 99, lambda _: 0)) == 6


def verdicts(ledger, scores, purpose="proposal", seconds=math.inf):
    found = []
    for score in scores:
        with ledger.edit() as entries:
            entries.trials.append(Trial(len(entries.trials), {}, purpose))
        found.append(
            Asha(Ledger(ledger.path), len(entries.trials) - 1, [0.1], 3, seconds).allows(1, 10, score, 0)
        )
    return found


def test_asha_passes_the_top_third_and_remembers_across_restarts(tmp_path):
    ledger = Ledger(tmp_path / "ledger.json")
    assert verdicts(ledger, [0.5, 0.4, 0.7, 0.6, 0.1, 0.65]) == [True, False, True, False, False, True]
    assert verdicts(ledger, [0.0], "baseline") == verdicts(ledger, [0.0], "repeat") == [True]
    # A resumed trial is not judged again at a rung that it passed.
    assert Asha(ledger, 0, [0.1], 3, math.inf).allows(1, 10, 0.5, 0)


@pytest.mark.parametrize(
    ("purpose", "expected_state"), [("proposal", "paused"), ("baseline", "running"), ("repeat", "running")]
)
def test_the_time_budget_pauses_proposals_and_prunes_nothing(purpose, expected_state, tmp_path):
    ledger = Ledger(tmp_path / "ledger.json")
    with ledger.edit() as entries:
        entries.trials += [Trial(0, {}, "proposal", "finished", 0.5), Trial(1, {}, purpose)]
    referee = Asha(ledger, 1, [0.1], 3, seconds=0)
    assert referee.allows(1, 10, 0.9, 0)
    assert (ledger.read().trials[1].state, referee.is_out_of_time) == (expected_state, purpose == "proposal")


def test_an_older_ledger_has_its_baseline_resumed_and_its_models_found_in_a_moved_store(tmp_path):
    ledger = Ledger(tmp_path / "tune/key/ledger.json")
    with ledger.edit() as entries:
        entries.trials.append(Trial(0, {}, "baseline", "pruned", 0.5))
        entries.trials.append(Trial(1, {}, "proposal", "finished", model="/old/train/abc/result/model"))
    baseline, proposal = ledger.read().trials
    assert (baseline.state, proposal.model) == ("paused", f"{tmp_path}/train/abc/result/model")


@pytest.mark.parametrize(("winner", "within"), [(0.805, True), (0.83, False)])
def test_a_lead_is_set_against_seed_noise(winner, within):
    scores = [("baseline", 0.8), ("proposal", winner), ("repeat", 0.803), ("repeat", 0.797)]
    trials = [Trial(number, {}, purpose, "finished", score) for number, (purpose, score) in enumerate(scores)]
    comparison = compare_with_baseline(trials[1], trials)
    assert comparison["within_seed_noise"] is within
    assert ("within seed noise" in comparison["summary"]) is within
    assert "not measured" in compare_with_baseline(trials[1], trials[:2])["summary"]


def test_equal_settings_are_seldom_confirmed_and_a_clear_gain_usually_is():
    noise = np.random.default_rng(0).normal(size=(300, 5))
    equal, better = (
        sum(is_significantly_higher(row[:2] + gain, row[2:]) for row in noise) for gain in (0, 4)
    )
    assert equal <= 0.08 * len(noise)
    assert better >= 0.85 * len(noise)


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with Workspace(str(tmp_path_factory.mktemp("store"))) as opened:
        yield opened


@pytest.mark.parametrize(
    ("winner_scores", "is_adopted"),
    [([0.805], False), ([0.83, 0.801, 0.799], False), ([0.83, 0.828, 0.825], True)],
    ids=["noise", "lucky", "better"],
)
def test_a_run_adopts_only_a_confirmed_winner(winner_scores, is_adopted, shards, workspace, monkeypatch):
    scores = {3: winner_scores, 6: [0.8, 0.803, 0.797]}

    def complete(study, supply, *arguments, **options):
        entries = Entries()
        while trial := supply(entries):
            score = scores[trial.settings["model.latent_dim"]][trial.settings.get("seed", 0)]
            entries.trials.append(replace(trial, state="finished", score=score))
        study.run.client.set_terminated(study.run.id)  # Spares the plots.
        return entries.trials

    monkeypatch.setattr(Study, "complete", complete)
    config = tiny_config("tune.space={model.latent_dim: [3, 6]}")
    result = tune(config, {32: shards}, workspace.tracker.experiment("name"), workspace, for_training=True)
    assert (result["best"], result["adopted"]) == (
        {"model.latent_dim": 3},
        {"model.latent_dim": 3 if is_adopted else 6},
    )
