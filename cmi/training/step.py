"""One optimiser step, for the CPU, eager CUDA and a CUDA graph alike. Nothing here waits for the device."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cmi.data.batches import Pass
from cmi.training.averaging import Average
from cmi.training.optimiser import make_optimiser, optimiser_state
from cmi.training.task import Task
from cmi.training.team import Team
from cmi.training.tuning import DTYPES, Tuning, choose_attention, set_training_mode

LossTerms = dict[str, Tensor]


class TaskLoss(nn.Module):
    """Augmentation, network and loss as one module, so that DDP and torch.compile cover all three."""

    def __init__(self, task: Task, model: nn.Module, team: Team, dtype: torch.dtype) -> None:
        super().__init__()
        self.task, self.model, self.team, self.dtype = task, model, team, dtype

    def forward(self, batch: Pass, progress: Tensor) -> LossTerms:
        terms = self.task.compute_loss(self.model, batch, progress, self.team, self.dtype)
        return {name: term if name == "total" else term.detach() for name, term in terms.items()}


class Stepper:
    """Whatever changes between steps is a tensor that is updated in place, as a CUDA graph requires."""

    def __init__(
        self, task: Task, tuning: Tuning, team: Team, device: torch.device, averaging_steps: float = 0
    ) -> None:
        self.task, self.tuning, self.team, self.device = task, tuning, team, device
        task.move_to(device)
        model: Any = task.build_model()
        if tuning.batch_norm == "sync":
            model = convert_sync_batchnorm(model)  # Unlike torch's, it keeps fused activations.
        self.model = model.to(device, memory_format=torch.channels_last)
        choose_attention(self.model, tuning, device)
        set_training_mode(self.model, tuning)
        self.optimiser = make_optimiser(self.model, task.config.train, device)
        self.scaler = torch.amp.GradScaler(device.type, enabled=tuning.precision == "fp16")
        self.average = Average(self.model, averaging_steps)
        self.learning_rate, self.progress = (torch.zeros((), device=device) for _ in range(2))
        # A graph cannot be captured on the default stream, and autograd stays on the stream it first ran on.
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

        self.task_loss: Any = TaskLoss(task, self.model, team, DTYPES[tuning.precision])
        if torch.distributed.is_initialized():
            with torch.cuda.stream(self.stream) if self.stream else nullcontext():
                # Running statistics play no part in a step, so the loop shares them only when it needs them.
                self.task_loss = DistributedDataParallel(
                    self.task_loss, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True
                )
        self.compute_loss: Callable[[Pass, Tensor], LossTerms] = self.task_loss
        self.replay: Callable[[Sequence[Pass]], LossTerms] | None = None
        """`run_kernels` as a CUDA graph, once that is captured."""

    def step(
        self, passes: Sequence[Pass], learning_rate: float, index: int = 0, step_count: int = 1
    ) -> LossTerms:
        """Train on a batch that is on the device, and return its loss terms, which stay there."""
        # For backbones with dropout. A replay reads the generator's state too.
        torch.manual_seed(hash((self.task.config.seed, index, self.team.rank)))
        self.learning_rate.fill_(learning_rate)
        self.progress.fill_(index / step_count)
        self.average.set_rate(index + 1)
        if self.replay:
            return self.replay(passes)
        if self.stream is None:
            return self.run_kernels(passes)
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            terms = self.run_kernels(passes)
        torch.cuda.current_stream(self.device).wait_stream(self.stream)
        return terms

    def run_kernels(self, passes: Sequence[Pass]) -> LossTerms:
        """The part of a step that is the same sequence of kernels every time."""
        image_count = sum(batch.total for batch in passes)
        is_parallel = isinstance(self.task_loss, DistributedDataParallel)
        weighted = []
        for number, batch in enumerate(passes, 1):
            with self.task_loss.no_sync() if is_parallel and number < len(passes) else nullcontext():
                terms = self.compute_loss(batch, self.progress)
                weight = batch.total / image_count
                # DDP averages the workers' gradients, and these are parts that must add up.
                self.scaler.scale(terms["total"] * (weight * self.team.size)).backward()
            weighted.append(weight * torch.stack([term.detach() for term in terms.values()]))
        for group in self.optimiser.param_groups:
            torch.mul(self.learning_rate, group["lr_scale"], out=group["lr"])
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        self.average.update()
        return dict(zip(terms, torch.stack(weighted).sum(dim=0), strict=True))

    def get_state(self) -> dict[str, dict[str, Tensor]]:
        """The live tensors that a step changes, by the checkpoint's groups."""
        return {
            "weights": self.model.state_dict(),
            "optimiser": optimiser_state(self.optimiser, self.model),
            "average": self.average.weights,
        }
