"""Printing and writing the results of `test` and `predict`."""

import json
from itertools import chain
from pathlib import Path

import rich
from rich.table import Table

from rehearse.core.console import print_info
from rehearse.datamodules.poetry.prosody import analyze_prosody, get_tone_table
from rehearse.datamodules.poetry.script import convert
from rehearse.models.poetry.prompt import Prompt
from rehearse.models.poetry.sampling import PoemSampler


def print_rule_metrics(model_metrics: dict[str, float], human_metrics: dict[str, float]) -> None:
    table = Table("With no rule enforced", "Model", "Held-out poems", box=None)
    for name, value in model_metrics.items():
        table.add_row(name, f"{value:.1%}", f"{human_metrics[name]:.1%}")
    rich.print(table)


def write_poems(sampler: PoemSampler, prompt: Prompt, path: Path, show_tones: bool) -> None:
    """Print each poem as it is sampled, and append it to a JSON Lines file."""
    request = prompt.request
    table = get_tone_table(sampler.vocabulary.script)
    poems = sampler.write(prompt)
    first_poem = next(poems)  # a request that cannot be met leaves no file
    with path.open("w", encoding="utf-8") as file:
        for text, lines in chain([first_poem], poems):
            tones, pattern, rhyme = analyze_prosody(lines, table)
            if rhyme and prompt.script == "simplified":
                rhyme = convert(rhyme, "simplified")
            record = {
                "text": text,
                "form": prompt.form,
                "title": request.title,
                "seed": request.seed,
                "tones": tones,
                "pattern": pattern.types if pattern else None,
                "rhyme": rhyme,
            }
            print(json.dumps(record, ensure_ascii=False), file=file)

            output_lines = [request.title, *text.replace("。", "。\n").split()]
            if show_tones:
                output_lines.append(" ".join(tones))
            if show_tones and pattern:
                output_lines.append(f"{pattern.types} {rhyme}")
            print_info("\n" + "\n".join(filter(None, output_lines)))
    print_info(f"\nSeed {request.seed}; another --data.seed gives other poems.")


def print_coherence(coherence: dict[str, dict[str, float | None]]) -> None:
    table = Table("Mean PMI, in nats", "Model", "Held-out poems", "Shuffled", box=None)
    for name, scores in coherence.items():
        table.add_row(name, *("" if score is None else f"{score:.3f}" for score in scores.values()))
    rich.print(table)
