"""Collectives that also work in a single process."""

from collections.abc import Callable
from typing import Any, cast

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from rehearse.errors import UserError


def get_rank_and_world_size() -> tuple[int, int]:
    if not torch.distributed.is_initialized():
        return 0, 1
    return torch.distributed.get_rank(), torch.distributed.get_world_size()


def all_reduce_mean(value: Tensor) -> Tensor:
    """Average over ranks without a host sync. Lightning's `reduce` runs a barrier first."""
    if not torch.distributed.is_initialized():
        return value
    mean = value / torch.distributed.get_world_size()
    torch.distributed.all_reduce(mean)
    return mean


def all_gather_objects[T](value: T) -> list[T]:
    """Return every rank's value, in rank order."""
    if not torch.distributed.is_initialized():
        return [value]
    values = [value] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


class HostChannel:
    """Reduces Python integers over gloo. On the GPU's backend, reading the result would wait for the device."""

    def __init__(self) -> None:
        self.group: Any = torch.distributed.new_group(backend="gloo") if torch.distributed.is_initialized() else None

    def all_reduce_max(self, values: list[int]) -> list[int]:
        if self.group is None:
            return values
        tensor = torch.tensor(values)
        torch.distributed.all_reduce(tensor, torch.distributed.ReduceOp.MAX, self.group)
        return tensor.tolist()


def run_on_rank_zero[T](trainer: Trainer, function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and return its result or raise its error on every rank."""
    result = None
    message = None
    if trainer.is_global_zero:
        try:
            result = function()
        except (UserError, OSError) as error:
            trainer.strategy.broadcast((None, str(error)))
            raise
    result, message = trainer.strategy.broadcast((result, message))
    if message is not None:
        raise UserError(message)
    return cast("T", result)
