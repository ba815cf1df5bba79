import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from cmi.files import whole_file
from pipelines.store import CacheKey, Store


def write(folder):
    time.sleep(0.05)
    with whole_file(folder / "out") as partial:
        partial.write_text("whole")
    return 7


def test_a_stage_runs_again_only_for_new_inputs_or_lost_outputs(tmp_path):
    store = Store(str(tmp_path))
    first, again, other = (store.stage("stage", inputs, write) for inputs in ("a", "a", "b"))
    assert [(record.cached, record.result) for record in (first, again, other)] == [
        (False, 7),
        (True, 7),
        (False, 7),
    ]
    (first.folder / "out").write_text("cut")
    assert not store.stage("stage", "a", write).cached


def test_an_interrupted_stage_is_not_finished(tmp_path):
    def interrupted(folder):
        write(folder)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(str(tmp_path)).stage("stage", "a", interrupted)
    assert not Store(str(tmp_path)).stage("stage", "a", write).cached


KILLED_IN_A_WRITE = """
import os, sys
from cmi.files import whole_file
from pipelines.store import CacheKey, Store

def work(folder):
    with whole_file(folder / "out") as partial:
        partial.write_text("whole")

replaced, replace = [], os.replace
def replace_or_die(source, target):
    replaced.append(target)
    replace(source, target) if len(replaced) < int(sys.argv[2]) else os.kill(os.getpid(), 9)

os.replace = replace_or_die
Store(sys.argv[1]).stage("stage", CacheKey("a", "code"), work)
"""


@pytest.mark.parametrize(("write_number", "left"), [(2, []), (3, ["out"])], ids=["output", "record"])
def test_what_a_kill_cut_short_is_never_seen(write_number, left, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_A_WRITE, tmp_path, str(write_number)])
    assert (killed.returncode, len(list(tmp_path.glob("stage/*/.*")))) == (-9, 1)
    record = Store(str(tmp_path)).stage("stage", CacheKey("a", "code"), os.listdir)
    assert (record.cached, record.result) == (False, left)


def test_of_two_at_once_one_does_the_work(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        records = list(pool.map(lambda _: Store(str(tmp_path)).stage("stage", "a", write), range(2)))
    assert sorted(record.cached for record in records) == [False, True]
