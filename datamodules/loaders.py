"""Loaders whose batches depend only on the seed and on their position in the run.

That makes a resumed run exact without loading the batches that it skips, for any number of workers and ranks.
"""

import atexit
import math
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from functools import cache, partial
from itertools import batched, count
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from rehearse.core.lightning_internals import get_completed_batch_count
from rehearse.core.rng import preserve_rng_state, seed_host_generators
from rehearse.core.stop_signals import STOP_SIGNALS
from rehearse.errors import UserError


class MapDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@runtime_checkable
class SupportsBatch(Protocol):
    def batch(self, indices: list[int], /) -> Any:
        """Load a whole batch in one call, in place of indexing and collation."""


@runtime_checkable
class HasShardBoundaries(Protocol):
    """A dataset whose samples form units that must stay on one rank.

    Attributes:
        shard_boundaries: The indices, from 0 to the dataset's length, at which a shard may end.
        shard_unit: The name of such a unit, such as "video".
    """

    shard_boundaries: Any
    shard_unit: str


@runtime_checkable
class HasExpectedBatches(Protocol):
    """A loader without `__len__` that can still estimate its length for the progress bar."""

    @property
    def expected_batches(self) -> int | None: ...


class BatchSpec(NamedTuple):
    """The samples of one batch, and the seed of their augmentation."""

    indices: list[int]
    seed: int


class ResumableLoader:
    """Shuffled epochs of whole optimizer steps. Ranks take consecutive slices of one global batch."""

    def __init__(self, samples: MapDataset, trainer: Trainer, batch_size: int, worker_count: int, seed: int) -> None:
        self.samples = samples
        self.trainer = trainer
        self.batch_size = batch_size
        self.worker_count = worker_count
        self.seed = seed
        samples_per_step = batch_size * trainer.world_size * trainer.accumulate_grad_batches
        if len(samples) < samples_per_step:
            raise UserError(
                f"There are {len(samples)} training samples, fewer than one batch of {samples_per_step}. "
                "Lower --data.batch_size or add data."
            )
        self.epoch_length = len(samples) // samples_per_step * trainer.accumulate_grad_batches
        self.batches: Iterator[Any] = iter(())
        self.next_batch_index: int | None = None  # counted over the whole run

    def __len__(self) -> int:
        return self.epoch_length

    def __iter__(self) -> Iterator[Any]:
        # As a generator this runs at the first `next`, after the Trainer has restored its counters.
        epoch_start = self.trainer.current_epoch * self.epoch_length
        start_index = epoch_start + get_completed_batch_count(self.trainer)
        if start_index != self.next_batch_index:  # otherwise the workers have already prefetched this epoch
            specs = self._generate_specs(start_index)
            self.batches = _load_batches(self.samples, specs, self.trainer, self.worker_count)
        for batch_index in range(start_index, epoch_start + self.epoch_length):
            self.next_batch_index = batch_index + 1
            yield next(self.batches)

    def close(self) -> None:
        """Shut down the workers."""
        self.batches = iter(())
        self.next_batch_index = None

    def _generate_specs(self, start_index: int) -> Iterator[BatchSpec]:
        first_epoch, skipped_count = divmod(start_index, self.epoch_length)
        shape = (self.epoch_length, self.trainer.world_size, self.batch_size)
        for epoch in count(first_epoch):
            rng = np.random.default_rng([self.seed, epoch])
            epoch_seed = int(rng.integers(2**32))
            order = rng.permutation(len(self.samples))[: math.prod(shape)].reshape(shape)
            for indices in order[skipped_count:, self.trainer.global_rank]:
                yield BatchSpec(indices.tolist(), epoch_seed)
            skipped_count = 0


class ShardedEvaluationLoader:
    """Each sample once, in order. The ranks' shards may differ in size, since padding would bias the metrics."""

    def __init__(self, samples: MapDataset, trainer: Trainer, batch_size: int, worker_count: int) -> None:
        boundaries = range(len(samples) + 1)
        unit = "sample"
        if isinstance(samples, HasShardBoundaries):
            boundaries = samples.shard_boundaries
            unit = samples.shard_unit
        unit_count = len(boundaries) - 1
        world_size = trainer.world_size
        if unit_count < world_size:
            raise UserError(
                f"There are {unit_count} {unit}s to evaluate, fewer than the {world_size} processes. Add data or "
                "lower --trainer.devices."
            )
        self.samples = samples
        self.trainer = trainer
        self.batch_size = batch_size
        self.worker_count = worker_count
        start = boundaries[unit_count * trainer.global_rank // world_size]
        stop = boundaries[unit_count * (trainer.global_rank + 1) // world_size]
        self.shard = range(start, stop)

    def __len__(self) -> int:
        return math.ceil(len(self.shard) / self.batch_size)

    def __iter__(self) -> Iterator[Any]:
        specs = (BatchSpec(list(indices), 0) for indices in batched(self.shard, self.batch_size, strict=False))
        return _load_batches(self.samples, specs, self.trainer, self.worker_count)


class _BatchDataset(Dataset[Any]):
    """Maps a `BatchSpec` to its batch, with the global generators seeded from the spec."""

    def __init__(self, samples: MapDataset) -> None:
        self.samples = samples
        self.load_batch = samples.batch if isinstance(samples, SupportsBatch) else None

    def __getitem__(self, spec: BatchSpec) -> Any:
        try:
            with preserve_rng_state(torch.device("cpu")):
                if self.load_batch:
                    seed_host_generators(spec.seed + spec.indices[0])
                    return self.load_batch(spec.indices)
                return default_collate([self._load_sample(index, spec.seed) for index in spec.indices])
        except UserError as error:
            return UserError(str(error))  # raised in a worker, it would come back wrapped in a traceback

    def _load_sample(self, index: int, seed: int) -> Any:
        seed_host_generators(seed + index)
        return self.samples[index]


def _load_batches(
    samples: MapDataset, specs: Iterable[BatchSpec], trainer: Trainer, worker_count: int
) -> Iterator[Any]:
    loader = DataLoader(
        _BatchDataset(samples),
        batch_size=None,
        sampler=specs,
        num_workers=worker_count,
        # Python's default start method imports PyTorch in each worker, which takes seconds at every validation.
        multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,
        pin_memory=trainer.strategy.root_device.type == "cuda",
        worker_init_fn=partial(_ignore_signals_in_worker, _get_exit_flag()) if worker_count else None,
        generator=torch.Generator(),  # otherwise each start would draw from the model's generator
    )
    # Workers inherit the mask, so a signal cannot kill one before it has installed its handlers.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
    for batch in batches:
        if isinstance(batch, UserError):
            raise batch
        yield batch


@cache
def _get_exit_flag() -> Tensor:
    """Return a flag in shared memory that is set when the training process exits."""
    flag: Tensor = torch.zeros((), dtype=torch.bool).share_memory_()
    atexit.register(torch.Tensor.fill_, flag, True)
    return flag


def _ignore_signals_in_worker(exit_flag: Tensor, worker_id: int) -> None:
    """Terminals and SLURM signal every process of a job. A worker that died of it would fail the last step."""
    for signal_number in (signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0) if exit_flag else None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
