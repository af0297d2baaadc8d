import random
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from rehearse.datamodules.loaders import ResumableLoader, ShardedEvaluationLoader

small = st.integers(1, 4)


class Augmented:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.random(), random.random()])


def trainer(rank=0, ranks=1, accumulated=1, epoch=0, done=0):
    progress = SimpleNamespace(batch_progress=SimpleNamespace(current=SimpleNamespace(completed=done)))
    return SimpleNamespace(
        global_rank=rank,
        world_size=ranks,
        accumulate_grad_batches=accumulated,
        current_epoch=epoch,
        fit_loop=SimpleNamespace(epoch_loop=progress),
        strategy=SimpleNamespace(root_device=torch.device("cpu")),
    )


def epoch_of(size, batch_size, seed=0, **index):
    return [batch.tolist() for batch in ResumableLoader(Augmented(size), trainer(**index), batch_size, 0, seed)]


@given(size=st.integers(1, 70), batch_size=small, ranks=small, accumulated=small, epoch=small)
def test_processes_and_accumulation_split_what_one_large_batch_holds(size, batch_size, ranks, accumulated, epoch):
    step = batch_size * ranks * accumulated
    assume(size >= step)
    whole = [sample for batch in epoch_of(size, step, epoch=epoch) for sample in batch]
    shares = [
        epoch_of(size, batch_size, rank=r, ranks=ranks, accumulated=accumulated, epoch=epoch) for r in range(ranks)
    ]
    assert [sample for batches in zip(*shares, strict=True) for batch in batches for sample in batch] == whole
    assert len({sample[0] for sample in whole}) == len(whole) == size // step * step


@given(batch_size=small, epoch=small, done=st.integers(0, 4))
def test_any_position_gives_rest_of_its_epoch(batch_size, epoch, done):
    assert epoch_of(20, batch_size, epoch=epoch, done=done) == epoch_of(20, batch_size, epoch=epoch)[done:]


def test_epochs_and_seeds_differ_in_order_and_augmentation():
    variants = [epoch_of(20, 20, **change)[0] for change in ({}, {"epoch": 1}, {"seed": 1})]
    assert len({tuple(sample[0] for sample in samples) for samples in variants}) == 3
    assert len({tuple(sample[1:]) for samples in variants for sample in samples}) == 60


def test_loading_leaves_global_generators_alone():
    def draws(load):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        load()
        return Augmented(1)[0].tolist()

    assert draws(lambda: epoch_of(8, 2)) == draws(lambda: None)


@given(size=st.integers(4, 40), batch_size=small, ranks=small)
def test_evaluation_sees_each_sample_once(size, batch_size, ranks):
    loaders = [ShardedEvaluationLoader(range(size), trainer(rank, ranks), batch_size, 0) for rank in range(ranks)]
    assert [index for loader in loaders for batch in loader for index in batch.tolist()] == list(range(size))
    assert all(len(loader) == len(list(loader)) > 0 for loader in loaders)
