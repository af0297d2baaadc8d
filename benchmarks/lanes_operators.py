"""How many operators PHNet's forward and backward pass dispatch at the published size, on the path that a GPU takes.

The tensors are on the meta device, so nothing is computed.

    python benchmarks/lanes_operators.py [--lanes 4 8]
"""

import argparse
from contextlib import nullcontext
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rehearse.datamodules.lanes.datasets import Clip
from rehearse.models.lanes.module import PHNet

CLIP_LENGTH = 16


class OperatorCounter(TorchDispatchMode):
    total_count = 0
    view_count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.total_count += 1
        self.view_count += operator.is_view
        return operator(*args, **kwargs or {})


def count_operators(lane_count):
    model = PHNet(max_lanes=lane_count).to("meta")
    grid = model.grid
    images = torch.empty(1, CLIP_LENGTH, grid.height, grid.width, 3, dtype=torch.uint8, device="meta")
    is_first = torch.empty(1, CLIP_LENGTH, dtype=torch.bool, device="meta")
    targets = torch.empty(1, CLIP_LENGTH, lane_count, 6 + grid.rows, device="meta")
    batch = Clip(images=images, targets=targets, is_first=is_first, dropped=torch.empty(1, device="meta"))
    with (
        patch.object(torch, "autocast", lambda *args, **kwargs: nullcontext()),  # it rejects the meta device
        patch.object(torch, "is_autocast_enabled", lambda *_: False),
        patch.object(torch, "get_autocast_dtype", lambda *_: torch.float32),
        OperatorCounter() as counter,
    ):
        model.compute_losses(batch)["loss"].backward()
    return counter


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lanes", type=int, nargs="+", default=[4, 8])
    for lane_count in parser.parse_args().lanes:
        counter = count_operators(lane_count)
        print(f"{lane_count} lanes: {counter.total_count:,} operators, of which {counter.view_count:,} are views")


if __name__ == "__main__":
    main()
