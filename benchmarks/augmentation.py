"""The time that ACT's augmentation takes on one batch of 8, to compare with a step from act_step.py.

python benchmarks/augmentation.py
"""

import statistics
import timeit
from functools import partial

import torch

from rehearse.core.devices import configure_glibc_allocator
from rehearse.models.act.augmentation import Augmentation, AugmentationConfig


def main():
    configure_glibc_allocator()
    augmentation = Augmentation(AugmentationConfig(enabled=True))
    for height, width in ((480, 640), (240, 320)):
        images = torch.randint(256, (8, height, width, 3), dtype=torch.uint8)
        seconds = statistics.median(timeit.repeat(partial(augmentation.augment_images, images), number=1, repeat=11))
        print(f"{height}x{width}: {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    main()
