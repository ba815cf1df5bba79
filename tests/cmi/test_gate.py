import numpy as np
import pytest

from cmi.config.workflow import PromoteConfig
from cmi.gate import judge


def scores(s_measure):
    return {"s_measure": s_measure, "f_mean": s_measure, "e_mean": s_measure, "mae": 1 - s_measure}


HARD_AND_EASY = np.random.default_rng(0).uniform(0.4, 0.9, 100)


def test_pairing_shows_a_small_steady_gain_among_images_that_differ_widely():
    assert judge(scores(HARD_AND_EASY + 0.003), scores(HARD_AND_EASY), PromoteConfig())["objections"] == []


def test_equal_models_and_one_lucky_image_do_not_pass():
    lucky = HARD_AND_EASY + np.eye(100)[0] * 0.5
    for candidate in (HARD_AND_EASY, lucky):
        assert (
            "does not lie above"
            in judge(scores(candidate), scores(HARD_AND_EASY), PromoteConfig())["objections"][0]
        )


def test_chance_gains_seldom_pass():
    noises = np.random.default_rng(1).normal(0, 0.03, (100, 100))
    verdicts = [
        judge(scores(HARD_AND_EASY + noise), scores(HARD_AND_EASY), PromoteConfig()) for noise in noises
    ]
    assert sum(not verdict["objections"] for verdict in verdicts) <= 7


@pytest.mark.parametrize(
    "floor",
    [{"min_s_measure": 0.8}, {"min_f_mean": 0.8}, {"min_e_mean": 0.8}, {"max_mae": 0.1}, {"min_gain": 0.06}],
)
def test_each_floor_holds(floor):
    [objection] = judge(scores(HARD_AND_EASY + 0.05), scores(HARD_AND_EASY), PromoteConfig(**floor))[
        "objections"
    ]
    assert str(*floor.values()) in objection


def test_a_handful_of_images_is_no_evidence():
    few = HARD_AND_EASY[:5]
    assert "too few" in judge(scores(few + 0.1), scores(few), PromoteConfig())["objections"][0]
