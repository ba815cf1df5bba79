import os
import subprocess
import sys

import pytest

from tests.pipelines.watching import OUTWARD, can_watch, contacts, listeners, watched
from tests.support import cmi_json, tiny_options


@pytest.fixture(autouse=True)
def watchable():
    if not can_watch():
        assert "CI" not in os.environ, "CI must be able to watch the network"
        pytest.skip("needs unshare, ip and strace")


def test_the_watch_sees_what_it_should(tmp_path):
    code = (
        f"import socket; s = socket.create_server(('', 4000)); socket.create_connection(('{OUTWARD}', 4000))"
    )
    subprocess.run([*watched(tmp_path / "calls"), sys.executable, "-c", code], check=True)
    assert contacts(tmp_path / "calls") == {OUTWARD}
    assert listeners(tmp_path / "calls") == (1, {"0.0.0.0"})


def test_a_run_contacts_no_other_host_and_listens_on_loopback_only(finished):
    assert contacts(finished.calls) == set()
    count, exposed = listeners(finished.calls)
    assert count > 5
    assert exposed == set()


def test_a_run_leaves_nothing_of_rays_in_the_home(finished):
    assert [path.name for path in finished.home.iterdir() if "ray" in path.name] == []


@pytest.mark.slow
def test_a_search_with_two_workers_a_trial_stays_on_loopback(scenes, tmp_path):
    options = tiny_options(
        "tune.trials=3", "tune.repeats=0", "tune.space={train.lr: [1.0e-7, 1.0e-8]}", "train.epochs=6"
    )
    arguments = ["tune", "--data", scenes, "--store", tmp_path / "store", "--workers", 2, *options]
    result = cmi_json(*arguments, prefix=watched(tmp_path / "calls"))
    assert [trial["pruned"] for trial in result["trials"]] == [False, True, True]
    assert contacts(tmp_path / "calls") == listeners(tmp_path / "calls")[1] == set()
