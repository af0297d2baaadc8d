"""Quatrains (七绝) a second under all the rules, beside a plain loop: one poem at a time, no cache and no rules.

python benchmarks/poetry_sampling.py CHECKPOINT
"""

import argparse
import time

import torch

import rehearse
from rehearse.datamodules.poetry.dataset import Batch, Regularity
from rehearse.datamodules.poetry.vocabulary import FORM_TOKENS


@torch.inference_mode()
def sample_without_cache(network, count):
    embedding = network.compute_embedding()
    output_weight = network.compute_output_weight(embedding)
    titles = torch.zeros(1, 0, dtype=torch.long)
    regularities = torch.tensor([Regularity.REGULAR])
    for _ in range(count):
        tokens = torch.tensor([FORM_TOKENS["七绝"]])
        for length in range(1, 33):
            positions = torch.arange(length)
            batch = Batch(tokens, positions + 1, positions[None], positions, positions[-1:], None, titles, regularities)
            logits = network(batch, embedding) @ output_weight.T + network.output_bias
            best, choices = logits[0].topk(64)
            tokens = torch.cat([tokens, choices[torch.multinomial((best / 0.8).softmax(0), 1)]])


def measure_rate(sample, count):
    sample(1)
    start_time = time.perf_counter()
    sample(count)
    return count / (time.perf_counter() - start_time)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    poet = rehearse.load(parser.parse_args().checkpoint)
    baseline_rate = measure_rate(lambda count: sample_without_cache(poet.sampler.network, count), 30)
    print(f"plain loop: {baseline_rate:.1f} a second")
    for request in ({}, {"acrostic": "春江花月"}, {"title": "送別"}, {"keyword": "明月"}):
        rate = measure_rate(lambda count, request=request: poet.write(form="七绝", count=count, **request), 500)
        print(f"rehearse {request}: {rate:.0f} a second, {rate / baseline_rate:.1f} times")


if __name__ == "__main__":
    main()
