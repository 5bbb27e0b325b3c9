"""Gradient accumulation over micro-batches and processes, and the optimiser."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate.utils import gather_object

from fairgrid.errors import FairgridError, LimitError
from fairgrid.training.actor import Actor
from fairgrid.training.config import TrainingConfig

Losses = dict[str, torch.Tensor]
"""Scalars that add up over micro-batches. The entry "loss" is minimised, and all are logged."""


class Learner:
    """Optimises the actor's trainable parameters with AdamW, without weight decay."""

    def __init__(self, actor: Actor, config: TrainingConfig) -> None:
        self._actor, self._config = actor, config
        self.parameters = {
            name: parameter for name, parameter in actor.network.named_parameters() if parameter.requires_grad
        }
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(), config.learning_rate, (0.9, 0.99), weight_decay=0, fused=True
        )

    def compute_gradient[T](
        self, items: Sequence[T], compute_losses: Callable[[Sequence[T]], Losses]
    ) -> dict[str, float]:
        """Set each parameter's `grad` for the loss summed over `items`, and return the summed losses."""
        actor, totals = self._actor, Counter({"loss": 0.0})
        for parameter in self.parameters.values():
            parameter.grad = torch.zeros_like(parameter)
        for micro_batch in itertools.batched(actor.get_shard(items), self._config.micro_batch_size):
            try:
                with actor.use_autocast():
                    losses = compute_losses(micro_batch)
                losses["loss"].backward()
            except torch.OutOfMemoryError as error:
                raise LimitError(
                    f"micro_batch_size={self._config.micro_batch_size} does not fit in memory; lower it"
                ) from error
            totals.update({name: loss.item() for name, loss in losses.items()})
        if actor.accelerator.num_processes == 1:
            return dict(totals)
        for parameter in self.parameters.values():
            parameter.grad = actor.accelerator.reduce(parameter.grad, "sum")
        process_totals = gather_object([totals])
        return {name: sum(each[name] for each in process_totals) for name in set().union(*process_totals)}

    def step(self, learning_rate_factor: float = 1.0) -> float:
        """Clip the gradient and take an optimiser step. Return the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._config.max_grad_norm)
        if not norm.isfinite():
            raise FairgridError(
                f"the gradient of the loss is {norm.item()}; lower learning_rate={self._config.learning_rate}"
            )
        self._optimizer.param_groups[0]["lr"] = self._config.learning_rate * learning_rate_factor
        self._optimizer.step()
        self._actor.invalidate_caches()
        return norm.item()

    def flatten_gradient(self) -> torch.Tensor:
        """Return a copy of the gradient as one vector."""
        return torch.cat([parameter.grad.flatten() for parameter in self.parameters.values()])

    def flatten_parameters(self) -> torch.Tensor:
        """Return a copy of the trainable parameters as one vector."""
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters.values()])

    def state_dict(self) -> dict[str, Any]:
        """Return the trainable parameters and the optimiser's state."""
        parameters = {name: parameter.detach() for name, parameter in self.parameters.items()}
        return {"parameters": parameters, "optimizer": self._optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(state["parameters"][name])
        self._optimizer.load_state_dict(state["optimizer"])
        self._actor.invalidate_caches()
