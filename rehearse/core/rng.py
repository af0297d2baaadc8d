"""The global random number generators of Python, NumPy and PyTorch."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


def seed_host_generators(seed: int) -> None:
    """Seed the three CPU generators. Device generators are untouched, so this is safe in a forked worker."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def get_rng_state(device: torch.device) -> dict[str, Any]:
    """Return the generators' states as tensors and plain values, which load with `weights_only=True`."""
    state = _get_native_state(device)
    algorithm, keys, *rest = state["numpy"]
    return state | {"numpy": (algorithm, keys.tolist(), *rest)}


def _get_native_state(device: torch.device) -> dict[str, Any]:
    state = {"python": random.getstate(), "numpy": np.random.get_state(), "cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: dict[str, Any], device: torch.device) -> None:
    """Restore `get_rng_state`. A state from another device type leaves this device's generator as it is."""
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)


@contextmanager
def preserve_rng_state(device: torch.device) -> Iterator[None]:
    """Unlike Lightning's `isolate_rng`, this restores after an exception and touches no other GPU."""
    state = _get_native_state(device)
    try:
        yield
    finally:
        set_rng_state(state, device)


def get_global_seed() -> int:
    """Return the value of `--seed_everything`."""
    return int(os.environ.get("PL_GLOBAL_SEED", "0"))
