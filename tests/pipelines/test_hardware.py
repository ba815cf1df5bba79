import pytest
from hypothesis import given
from hypothesis import strategies as st

from cmi.errors import UserError
from pipelines.hardware import Node, Placement, Request, place, place_training, place_trials

LAPTOP = [Node(2, 0)]
CLUSTER = [Node(4, 0), Node(32, 4), Node(16, 4)]


@pytest.mark.parametrize(
    ("asked", "nodes", "batch", "expected"),
    [
        (Request(), LAPTOP, 16, Placement(1, 2, 0)),
        (Request(workers=2), LAPTOP, 16, Placement(2, 1, 0)),
        (Request(workers=3), LAPTOP, 16, Placement(3, 0.5, 0)),
        (Request(), CLUSTER, 64, Placement(8, 4, 1)),
        (Request(), CLUSTER, 5, Placement(5, 8, 1)),
        (Request(gpus=2), CLUSTER, 64, Placement(2, 8, 1)),
        (Request(gpus=7), CLUSTER, 5, Placement(5, 8, 1)),
        (Request(gpus=0), CLUSTER, 64, Placement(1, 32, 0)),
    ],
)
def test_placement(asked, nodes, batch, expected):
    assert place(asked, nodes, batch) == expected


@pytest.mark.parametrize(
    ("asked", "nodes", "message"),
    [
        (Request(gpus=1), LAPTOP, "can be: 0"),
        (Request(gpus=9), CLUSTER, "can be: 8"),
        (Request(workers=9), CLUSTER, "a GPU each"),
        (Request(workers=6), CLUSTER, "cannot share a pass of 5"),
    ],
)
def test_what_cannot_be_placed_is_refused(asked, nodes, message):
    with pytest.raises(UserError, match=message):
        place(asked, nodes, 5)


@pytest.mark.parametrize(
    ("asked", "batch", "worker_count"),
    [(Request(), 5, 1), (Request(), 32, 2), (Request(), 512, 8), (Request(gpus=4), 8, 4), (Request(3), 8, 3)],
)
def test_a_training_fills_a_gpu_before_it_takes_another(asked, batch, worker_count):
    assert place_training(asked, CLUSTER, batch).workers == worker_count


def test_concurrency_follows_the_cluster():
    assert place_trials(Request(), LAPTOP, 16, 12, 1) == (Placement(1, 1, 0), 2)
    assert place_trials(Request(workers=2), LAPTOP, 16, 12, 1) == (Placement(2, 1, 0), 1)
    assert place_trials(Request(workers=2), CLUSTER, 16, 12, 1) == (Placement(2, 4, 1), 4)
    assert place_trials(Request(), CLUSTER, 16, 99, 3) == (Placement(1, 1, 0.3333), 24)


@given(cpus=st.integers(2, 64), gpus=st.integers(0, 8), trials=st.integers(1, 99), per_gpu=st.integers(1, 4))
def test_concurrent_trials_always_fit(cpus, gpus, trials, per_gpu):
    placement, at_once = place_trials(Request(), [Node(cpus, gpus)], 16, trials, per_gpu)
    assert 1 <= at_once <= trials
    assert at_once * placement.cpus <= cpus
    assert at_once * placement.gpus <= gpus
