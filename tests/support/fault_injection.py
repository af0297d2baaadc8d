"""A workload that uses every source of randomness, and that misbehaves at the step that the environment names."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
from pytorch_lightning import Callback
from torch import nn
from torch.overrides import TorchFunctionMode

from rehearse.datamodules.boring import BoringData
from rehearse.models.boring import BoringModel


class Augmented:
    def __init__(self, signals):
        self.signals = signals

    def __len__(self):
        return len(self.signals)

    def __getitem__(self, index):
        if log := os.environ.get("PROBE_LOADS"):
            with open(log, "a") as file:  # noqa: PTH123
                file.write(f"{index}\n")
        signal, target = self.signals[index]
        return signal + 0.1 * (torch.randn_like(signal) + np.random.normal() + random.random()), target


class NoisyData(BoringData):
    def samples(self, split):
        return Augmented(super().samples(split)) if split == "train" else super().samples(split)


class NoisyModel(BoringModel):
    def __init__(self, lr: float = 0.05, compile: bool = False):
        layers = nn.Conv1d(8, 4, 3, padding=1), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Conv1d(4, 2, 3, padding=1)
        super().__init__(nn.Sequential(*layers), lr, compile)

    def training_step(self, batch):
        loss = super().training_step(batch) * (1 + 0.1 * random.random() + 0.1 * np.random.random())
        fault, _, step = os.environ.get("PROBE_FAULT", "").partition("@")
        if step and int(step) == self.global_step + 1 and self.global_rank == int(os.environ.get("PROBE_RANK", "0")):
            if fault.startswith("SIG"):
                os.kill(os.getpid(), signal.Signals[fault])
            elif fault == "crash":
                raise RuntimeError("a crash")
            elif fault == "hang":
                time.sleep(600)
            elif fault == "loss":
                loss = loss + torch.inf
            elif fault == "gradient":
                loss = loss + (self.network[0].bias.sum() * 0).sqrt()
        return loss

    def configure_optimizers(self):
        config = super().configure_optimizers()
        # It lowers the rate at almost every epoch, so one missed or repeated step of it shows.
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(config["optimizer"], factor=0.7, patience=0, threshold=0.9)
        config["lr_scheduler"]["scheduler"] = plateau
        return config


class ForbidHostSync(Callback):
    """Makes it an error for the host to wait for the GPU, from the start of one step to the start of another."""

    def __init__(self, first: int, last: int):
        self.steps = range(first, last)

    def on_train_batch_start(self, trainer, *_):
        torch.cuda.set_sync_debug_mode("error" if trainer.global_step in self.steps else "default")

    def on_exception(self, *_):
        torch.cuda.set_sync_debug_mode("default")


class RecordValueReads(TorchFunctionMode, Callback):
    """Writes to reads.txt each function that reads a tensor's value, which on a GPU would be a host sync."""

    READS = ("item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__format__")

    def __init__(self, first: int, last: int):
        super().__init__()
        self.first = first
        self.last = last
        self.readers = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in self.READS:
            self.readers.add(sys._getframe(1).f_code.co_qualname)
        return function(*args, **kwargs or {})

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.first:
            self.__enter__()
        elif trainer.global_step == self.last:
            self.__exit__(None, None, None)
            if trainer.is_global_zero:
                Path("reads.txt").write_text(" ".join(self.readers))
