import torch

from cmi.data.batches import Steps
from cmi.data.order import Order
from cmi.training.step import Stepper
from cmi.training.tasks import task_of
from cmi.training.team import Team
from cmi.training.tuning import choose_tuning


def create_stepper(config, shards, device):
    """A seeded stepper that averages its weights, and four steps' batches."""
    torch.manual_seed(0)
    task = task_of(config)(config, shards)
    stepper = Stepper(task, choose_tuning(config, device, 1, 1), Team(), device, averaging_steps=3)
    order = Order(len(task.training), config.train.batch_size, 0)
    steps = Steps(task.training, order, config.train.accumulation, task.draws, 0, 1)
    return stepper, [[batch.to(device) for batch in steps[index]] for index in range(4)]


def clone_state(stepper):
    return {
        group: {name: tensor.clone() for name, tensor in tensors.items()}
        for group, tensors in stepper.get_state().items()
    }
