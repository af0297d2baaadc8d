"""How soon the default recipe reaches the held-out loss that a plain reference recipe has after ten minutes.

The reference has four blocks of width 256, learned positions, LayerNorm, tied embeddings, AdamW at 1e-3 with a tenth of
warm-up and a cosine to 15%, and batches of 32 poems padded to 96 tokens, in fp32. Its clock leaves out start-up and
scoring. Rehearse's is the wall clock of the whole command, with a validation every 25 steps.

    python benchmarks/poetry_training.py [--path CORPUS] [--seconds 600]
"""

import argparse
import csv
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from rehearse.datamodules.poetry.download import REPOSITORY, fetch_tang_poems
from rehearse.datamodules.poetry.module import PoetryData
from rehearse.datamodules.poetry.vocabulary import FIRST_HAN_TOKEN

WIDTH = 256
CONTEXT = 96
PADDING = -100


class Reference(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.tokens = nn.Embedding(size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, 4, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        for parameter in self.parameters():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, poems):
        rows = torch.tensor([poem + [PADDING] * (CONTEXT + 1 - len(poem)) for poem in poems])
        x = self.tokens(rows[:, :-1].clamp(min=0)) + self.positions.weight
        x = self.blocks(x, nn.Transformer.generate_square_subsequent_mask(CONTEXT), is_causal=True)
        return (x @ self.tokens.weight.T).flatten(0, 1), rows[:, 1:].flatten()


def train_reference(data, seconds):
    torch.manual_seed(0)
    training, held_out = ([body for _, body in data.samples(split)] for split in ("train", "val"))
    model = Reference(len(data.vocabulary))
    generator = random.Random(0)
    steps = 0
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
    start_time = time.perf_counter()
    while (share := (time.perf_counter() - start_time) / seconds) < 1:
        decay = 0.15 + 0.425 * (1 + math.cos(math.pi * (share - 0.1) / 0.9))
        optimizer.param_groups[0]["lr"] = 1e-3 * min(10 * share, decay)
        optimizer.zero_grad()
        F.cross_entropy(*model(generator.sample(training, 32))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        steps += 1
    with torch.no_grad():
        scored = (model(held_out[start : start + 50]) for start in range(0, len(held_out), 50))
        nats = torch.cat([F.cross_entropy(x, y, reduction="none")[y >= FIRST_HAN_TOKEN] for x, y in scored])
    return float(nats.mean()), steps


def seconds_to_reach(target, flags):
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "rehearse", "fit", "--config=configs/poetry.yaml", "--exp_name=notag", *flags]
        start_time = time.perf_counter()
        process = subprocess.Popen(
            [*command, "--trainer.val_check_interval=25"], cwd=directory, stdout=subprocess.DEVNULL
        )
        while process.poll() is None:
            time.sleep(0.2)
            for path in Path(directory).glob("logs/*/*/validation_metrics.csv"):
                for row in csv.DictReader(path.read_text().splitlines()):
                    if float(row["val/nats_per_character"] or "inf") <= target:
                        process.kill()
                        process.wait()
                        return time.perf_counter() - start_time, row["step"]
    sys.exit("Rehearse never reached it.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--path", type=Path, help="by default the Tang poems")
    parser.add_argument("--seconds", type=float, default=600)
    options = parser.parse_args()
    if not options.path:
        fetch_tang_poems(REPOSITORY)
    data = PoetryData(options.path)
    data.setup("fit")
    target, steps = train_reference(data, options.seconds)
    print(f"reference: {target:.3f} nats a character after {options.seconds:.0f} s and {steps} steps", flush=True)
    seconds, step = seconds_to_reach(target, [f"--data.path={options.path.absolute()}"] if options.path else [])
    print(f"rehearse:  as low after {seconds:.1f} s and {step} steps, {options.seconds / seconds:.1f} times sooner")


if __name__ == "__main__":
    main()
