"""Baselines and metrics: a bigram model's loss, and how well a set of poems follows the rules."""

import numpy as np

from rehearse.datamodules.poetry.cleaning import FREE, Poem, detect_form, punctuate
from rehearse.datamodules.poetry.prosody import analyze_prosody, get_tone_table
from rehearse.datamodules.poetry.vocabulary import EOS_TOKEN, FIRST_HAN_TOKEN, Vocabulary

DISCOUNT = 0.9


def compute_bigram_loss(training: list[Poem], held_out: list[Poem], vocabulary: Vocabulary) -> float:
    """Return the nats for each known Han character, with absolute discounting toward the unigram distribution."""
    size = len(vocabulary)
    training_tokens, held_out_tokens = (
        np.fromiter((token for poem in poems for token in (EOS_TOKEN, *vocabulary.encode(poem.text))), np.int64)
        for poems in (training, held_out)
    )
    is_han = training_tokens[1:] >= FIRST_HAN_TOKEN  # it is told where the marks fall, which a GPT soon learns
    pairs, counts = np.unique((training_tokens[:-1] * size + training_tokens[1:])[is_han], return_counts=True)
    contexts = held_out_tokens[:-1][held_out_tokens[1:] >= FIRST_HAN_TOKEN]
    targets = held_out_tokens[1:][held_out_tokens[1:] >= FIRST_HAN_TOKEN]
    positions = pairs.searchsorted(contexts * size + targets).clip(max=len(pairs) - 1)
    pair_counts = counts[positions] * (pairs[positions] == contexts * size + targets)
    unigram_probabilities = np.bincount(training_tokens, minlength=size).clip(min=1)[targets] / is_han.sum()
    context_counts, continuation_counts = (
        np.bincount(pairs // size, weights, size)[contexts] for weights in (counts, None)
    )
    bigram_probabilities = (
        (pair_counts - DISCOUNT).clip(min=0) + DISCOUNT * continuation_counts * unigram_probabilities
    ) / context_counts.clip(min=1)
    return float(-np.log(np.where(context_counts > 0, bigram_probabilities, unigram_probabilities)).mean())


def compute_rule_metrics(poems: list[Poem], vocabulary: Vocabulary) -> dict[str, float]:
    """A poem of the wrong form fails tones and rhyme too. Diversity is the fraction of distinct character pairs."""
    lines = [line for poem in poems for line in poem.lines]
    pairs = [line[start : start + 2] for line in lines for start in range(len(line) - 1)]
    metrics = {
        "copied_lines": sum(line in vocabulary.lines for line in lines) / max(1, len(lines)),
        "diversity": len(set(pairs)) / max(1, len(pairs)),
    }
    if not (regular := [poem for poem in poems if poem.form != FREE]):
        return metrics
    well_formed = [
        poem
        for poem in regular
        if detect_form(poem.lines) == poem.form and poem.text == punctuate(poem.lines) and " " not in poem.text
    ]
    table = get_tone_table(vocabulary.script)
    analyses = [analyze_prosody(poem.lines, table) for poem in well_formed]
    characters = [character for poem in well_formed for line in poem.lines for character in line]
    return {
        "form": len(well_formed) / len(regular),
        "tones": sum(analysis.pattern is not None for analysis in analyses) / len(regular),
        "rhyme": sum(analysis.rhyme is not None for analysis in analyses) / len(regular),
        "characters_without_tone": sum(not table.get_groups(character) for character in characters)
        / max(1, len(characters)),
    } | metrics
