"""Shuffled samples a second in one process: the frame cache, empty and full, beside `LeRobotDataset`.

python benchmarks/loading.py --root DATASET
"""

import argparse
import itertools
import os
import tempfile
import time
from pathlib import Path

from lerobot.datasets.lerobot_dataset import LeRobotDataset
from pytorch_lightning import Trainer
from torch.utils.data import DataLoader

from rehearse.core.devices import configure_glibc_allocator
from rehearse.datamodules.lerobot.module import LeRobotData

BATCH = 8
CHUNK = 100


def measure_rate(batches):
    start_time = time.perf_counter()
    count = sum(BATCH for _ in batches)
    return count / (time.perf_counter() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--root", type=Path, required=True, help="a LeRobot v3.0 dataset")
    root = parser.parse_args().root
    with tempfile.TemporaryDirectory() as directory:
        os.environ["XDG_CACHE_HOME"] = directory
        data = LeRobotData(root=root, batch_size=BATCH, num_workers=0, val_fraction=0)
        data.trainer = Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
        data.use_chunk_size(CHUNK)
        data.setup("fit")
        for backend in ("pyav", "torchcodec"):
            offsets = {"action": [step / data.recordings.fps for step in range(CHUNK)]}
            peer = LeRobotDataset(
                "local/data", root, delta_timestamps=offsets, video_backend=backend, return_uint8=True
            )
            batches = itertools.islice(DataLoader(peer, BATCH, shuffle=True), 50)
            print(f"LeRobotDataset, {backend}: {measure_rate(batches):.0f}")
        configure_glibc_allocator()
        print(f"First epoch: {measure_rate(data.train_dataloader()):.0f}")
        epochs = itertools.chain.from_iterable(data.train_dataloader() for _ in range(5))
        print(f"Cached: {measure_rate(epochs):.0f}")


if __name__ == "__main__":
    main()
