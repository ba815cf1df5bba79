from hypothesis import given
from hypothesis import strategies as st

from cmi.config.training import TrainConfig
from cmi.data.order import Order
from cmi.training.schedule import ValidationSchedule, count_steps


def test_the_length_follows_the_dataset_unless_epochs_are_given():
    config = TrainConfig(epochs=None, reference_samples=4000, batch_size=8)
    assert [count_steps(config, count) for count in (8, 125, 1000, 27_000)] == [100, 250, 500, 3375]
    assert count_steps(config.model_copy(update={"epochs": 2}), 45) == 12
    assert count_steps(config.model_copy(update={"max_steps": 7}), 45) == 7


@given(image_count=st.integers(1, 99), epochs=st.integers(1, 30), limit=st.none() | st.integers(1, 9))
def test_validations_fall_on_epoch_ends_and_keep_their_limit(image_count, epochs, limit):
    config, order = TrainConfig(epochs=epochs, max_validations=limit), Order(image_count, 5, 0)
    step_count = count_steps(config, image_count)
    due = set(filter(ValidationSchedule(config, image_count, step_count).is_due, range(1, step_count + 1)))
    epoch_ends = {order.steps_for(epoch) for epoch in range(1, epochs + 1)}
    assert step_count in due
    assert due <= epoch_ends
    assert len(due) <= limit if limit else due == epoch_ends
