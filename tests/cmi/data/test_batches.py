from collections import Counter

import torch
from hypothesis import given
from hypothesis import strategies as st

from cmi.data.augment import DRAWS
from cmi.data.batches import Steps
from cmi.data.order import Order
from cmi.data.shards import ShardReader


@given(samples=st.integers(1, 60), batch=st.integers(2, 20), epochs=st.integers(1, 3), seed=st.integers(0, 9))
def test_each_epoch_sees_each_sample_once(samples, batch, epochs, seed):
    order = Order(samples, batch, seed)
    seen = [index for step in range(order.steps_for(epochs)) for index in order.batch(step)]
    assert 0 <= len(seen) - epochs * samples < batch
    for epoch in range(epochs):
        assert Counter(seen[epoch * samples : (epoch + 1) * samples]) == Counter(range(samples))


def test_order_changes_with_epoch_and_seed():
    assert Order(50, 50, 0).batch(0) != Order(50, 50, 0).batch(1) != Order(50, 50, 1).batch(1)


@given(workers=st.integers(1, 5), passes=st.integers(1, 3), spare=st.integers(0, 7), step=st.integers(0, 99))
def test_workers_share_out_exactly_the_batch_that_one_would_take(shards, workers, passes, spare, step):
    reader = ShardReader(shards, "train")
    order = Order(len(reader), workers * passes + spare, seed=0)
    [whole] = Steps(reader, order, 1, DRAWS, 0, 1)[step]
    by_rank = [Steps(reader, order, passes, DRAWS, rank, workers)[step] for rank in range(workers)]
    parts = [mine[number] for number in range(passes) for mine in by_rank]
    assert all(len(part.draws) > 0 for part in parts)
    assert torch.equal(torch.cat([part.draws for part in parts]), whole.draws)
    for field in range(3):
        assert torch.equal(torch.cat([part.parts[field] for part in parts]), whole.parts[field])
