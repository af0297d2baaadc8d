"""Sampling poems in batches: under the rules, or freely."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import torch
from torch import Tensor

from rehearse.datamodules.poetry.cleaning import FREE, PUNCTUATION, punctuate, split_lines
from rehearse.datamodules.poetry.dataset import MAX_TEXT_LENGTH, Regularity
from rehearse.datamodules.poetry.generation_config import GenerationConfig
from rehearse.datamodules.poetry.script import convert
from rehearse.datamodules.poetry.vocabulary import (
    EOS_TOKEN,
    FIRST_PUNCTUATION_TOKEN,
    FORM_TOKENS,
    UNKNOWN_TOKEN,
    Vocabulary,
)
from rehearse.errors import UserError
from rehearse.models.poetry.constraints import Phonology, ProsodyConstraints
from rehearse.models.poetry.decoding import KVCacheDecoder
from rehearse.models.poetry.network import GPT
from rehearse.models.poetry.prompt import ConstraintSet, Prompt

MAX_BATCH_SIZE = 256
MAX_FAILED_ATTEMPTS = 200
TITLE_GUIDANCE = 0.5  # classifier-free guidance, since a small model's conditioning is weak
KEYWORD_CANDIDATES = 4
FALLBACK_PENALTY = 1e4  # leaves a token possible only if every candidate would complete a training line


class GeneratedPoem(NamedTuple):
    """A poem in the requested script, and its lines in the model's script."""

    text: str
    lines: list[str]


class PoemSampler:
    def __init__(self, network: GPT, vocabulary: Vocabulary) -> None:
        self.network = network
        self.vocabulary = vocabulary

    @cached_property
    def phonology(self) -> Phonology:
        return Phonology(self.vocabulary)

    def write(self, prompt: Prompt) -> Iterator[GeneratedPoem]:
        """Yield the requested poems. A sample with no legal next token is discarded; no rule is relaxed."""
        request = prompt.request
        rng = torch.Generator().manual_seed(request.seed)
        remaining_count = request.count
        failed_attempts = 0
        while remaining_count:
            sample_batch = self._sample_free_verse if prompt.form == FREE else self._sample_regulated
            count = min(MAX_BATCH_SIZE, remaining_count + failed_attempts)
            poems = sample_batch(prompt, count, rng)[:remaining_count]
            failed_attempts = 0 if poems else failed_attempts + count
            if failed_attempts > MAX_FAILED_ATTEMPTS:
                raise UserError(
                    "No poem was found that meets the request: the model's characters run out, or it only repeats its "
                    "training lines. Try another --data.rhyme or a higher --data.temperature, or train on more poems."
                )
            remaining_count -= len(poems)
            yield from poems

    def sample_unconstrained(self, forms: list[str], seed: int, titles: list[str] | None = None) -> list[str]:
        """Sample one poem of each form, and title if given, with no rule enforced. A special token becomes a space."""
        rng = torch.Generator().manual_seed(seed)
        request = GenerationConfig(temperature=1, top_k=0)
        title_tokens = [
            [token for token in self.vocabulary.encode(title) if token != UNKNOWN_TOKEN]
            for title in titles or [""] * len(forms)
        ]
        texts = [""] * len(forms)
        keys = [(len(tokens), _get_regularity(form)) for tokens, form in zip(title_tokens, forms, strict=True)]
        for title_length, regularity in sorted(set(keys)):
            group = [index for index, key in enumerate(keys) if key == (title_length, regularity)]
            for indices in batched(group, MAX_BATCH_SIZE, strict=False):
                title = [[title_tokens[index][position] for index in indices] for position in range(title_length)]
                decode_step = KVCacheDecoder(
                    self.network, len(indices), title, MAX_TEXT_LENGTH + 1, regularity=regularity
                )
                form_tokens = torch.tensor([FORM_TOKENS[forms[index]] for index in indices])
                rows = self._sample_until_eos(decode_step, form_tokens, request, rng)
                for index, row in zip(indices, rows, strict=True):
                    texts[index] = "".join(self.vocabulary.symbols[token] or " " for token in row)
        return texts

    def _make_decoder(self, count: int, prompt: Prompt, length: int) -> KVCacheDecoder:
        guidance = TITLE_GUIDANCE if prompt.guided else 0.0
        return KVCacheDecoder(self.network, count, prompt.title, length + 1, guidance, _get_regularity(prompt.form))

    def _sample_regulated(self, prompt: Prompt, count: int, rng: torch.Generator) -> list[GeneratedPoem]:
        width = prompt.width
        length = prompt.lines * prompt.width
        constraint_sets = [
            prompt.constraint_sets[index]
            for index in torch.randint(len(prompt.constraint_sets), (count,), generator=rng)
        ]
        constraints = ProsodyConstraints(self.phonology, constraint_sets, width)
        decoder = self._make_decoder(count, prompt, length + prompt.lines)
        tokens = torch.full((count,), FORM_TOKENS[prompt.form])
        for position in range(length):
            if position and position % width == 0:
                decoder.advance(tokens)
                tokens = torch.full_like(tokens, self.vocabulary.tokens["，。"[(position // width - 1) % 2]])
            logits = constraints.mask_logits(decoder(tokens), position)
            if (position + 1) % width:
                _look_ahead_to_keyword(decoder, constraints, logits, position, prompt.request, rng)
            tokens = self._sample_novel_token(constraints, logits, position, prompt, rng)
            tokens = constraints.update_state(tokens, position)
        return [
            self._format_poem(row, constraint_set, prompt)
            for row, constraint_set in zip(constraints.tokens.tolist(), constraint_sets, strict=True)
            if UNKNOWN_TOKEN not in row
        ]

    def _sample_novel_token(
        self, constraints: ProsodyConstraints, logits: Tensor, position: int, prompt: Prompt, rng: torch.Generator
    ) -> Tensor:
        """Draw again wherever the character would complete a training line."""
        tokens = sample_next_token(logits, prompt.request, rng)
        start = position - position % prompt.width
        line = constraints.tokens[:, start : start + prompt.width].clone()
        rows = ((line == UNKNOWN_TOKEN).sum(1) == 1).logical_and(~constraints.fixed[:, position]).nonzero()[:, 0]
        while len(rows):
            line[:, position - start] = tokens
            texts = map(self.vocabulary.decode, line[rows].tolist())
            rows = rows[
                torch.tensor([text in self.vocabulary.lines for text in texts]) & (tokens[rows] != UNKNOWN_TOKEN)
            ]
            logits[rows, tokens[rows]] = -torch.inf
            tokens[rows] = sample_next_token(logits[rows], prompt.request, rng)
        return tokens

    def _format_poem(self, tokens: list[int], constraint_set: ConstraintSet, prompt: Prompt) -> GeneratedPoem:
        model_text = self.vocabulary.decode(tokens)
        output_characters = list(
            model_text if prompt.script == self.vocabulary.script else convert(model_text, prompt.script)
        )
        if prompt.script == prompt.typed_script:
            for position, fixed in constraint_set.fixed.items():
                output_characters[position] = fixed.typed
        starts = range(0, len(model_text), prompt.width)
        lines, model_lines = (
            ["".join(text[start : start + prompt.width]) for start in starts]
            for text in (output_characters, model_text)
        )
        return GeneratedPoem(punctuate(lines), model_lines)

    def _sample_free_verse(self, prompt: Prompt, count: int, rng: torch.Generator) -> list[GeneratedPoem]:
        prefix = prompt.free_prefix
        decode_step = self._make_decoder(count, prompt, MAX_TEXT_LENGTH)
        tokens = torch.full((count,), FORM_TOKENS[FREE])
        for token in prefix:
            decode_step.advance(tokens)
            tokens = torch.full_like(tokens, token)

        def decode_without_special_tokens(tokens: Tensor) -> Tensor:
            return decode_step(tokens).index_fill_(
                1, torch.tensor([UNKNOWN_TOKEN, *range(EOS_TOKEN + 1, FIRST_PUNCTUATION_TOKEN)]), -torch.inf
            )

        poems = []
        for row in self._sample_until_eos(
            decode_without_special_tokens, tokens, prompt.request, rng, MAX_TEXT_LENGTH - len(prefix)
        ):
            model_text = self.vocabulary.decode(prefix + row)
            model_text = model_text[
                : 1 + max(map(model_text.rfind, PUNCTUATION))
            ]  # a last line may have been truncated
            lines = split_lines(model_text)
            prefix_line_count = len(split_lines(self.vocabulary.decode(prefix) + " ")) - 1
            if len(lines) > prefix_line_count and not any(
                len(line) > 3 and line in self.vocabulary.lines for line in lines[prefix_line_count:]
            ):
                poems.append(
                    GeneratedPoem(
                        model_text if prompt.script == self.vocabulary.script else convert(model_text, prompt.script),
                        lines,
                    )
                )
        return poems

    def _sample_until_eos(
        self,
        decode_step: Callable[[Tensor], Tensor],
        tokens: Tensor,
        request: GenerationConfig,
        rng: torch.Generator,
        max_count: int = MAX_TEXT_LENGTH,
    ) -> list[list[int]]:
        """Each row's tokens before its end token."""
        columns: list[Tensor] = []
        ended = torch.zeros_like(tokens, dtype=torch.bool)
        while len(columns) < max_count and not ended.all():
            tokens = sample_next_token(decode_step(tokens), request, rng)
            columns.append(tokens)
            ended |= tokens == EOS_TOKEN
        return [row[: [*row, EOS_TOKEN].index(EOS_TOKEN)] for row in torch.stack(columns, 1).tolist()]


def _get_regularity(form: str) -> Regularity:
    return Regularity.UNKNOWN if form == FREE else Regularity.REGULAR


def _look_ahead_to_keyword(
    decoder: KVCacheDecoder,
    constraints: ProsodyConstraints,
    logits: Tensor,
    position: int,
    request: GenerationConfig,
    rng: torch.Generator,
) -> None:
    """Where a keyword follows `position`, rewrite `logits` to weight a few samples by its probability after each.

    The model cannot see a later keyword, so a single sample would often not lead into it.
    """
    is_before_keyword = constraints.fixed[:, position + 1] & ~constraints.fixed[:, position]
    rows = is_before_keyword.nonzero()[:, 0].repeat_interleave(KEYWORD_CANDIDATES)
    if not len(rows):
        return
    candidates = sample_next_token(logits[rows], request, rng)
    log_probabilities = decoder.fork(rows)(candidates).log_softmax(1)
    logits[is_before_keyword] -= FALLBACK_PENALTY
    logits[rows, candidates] = log_probabilities.gather(1, constraints.tokens[rows, position + 1, None])[:, 0]


def sample_next_token(logits: Tensor, request: GenerationConfig, rng: torch.Generator) -> Tensor:
    """One token for each row of (B, V) logits, or the unknown token for a row in which all are impossible."""
    count = 1 if request.temperature == 0 else min(request.top_k or logits.shape[1], logits.shape[1])
    tokens = None
    if count < logits.shape[1] or request.top_p < 1:
        logits, tokens = logits.topk(count)
    max_logits = logits.amax(1, keepdim=True)
    cumulative_weights = ((logits - max_logits) / max(request.temperature, 1e-6)).exp_().cumsum_(1)
    limit = cumulative_weights[:, -1:]
    if request.top_p < 1:
        limit = cumulative_weights.gather(1, (cumulative_weights < request.top_p * limit).sum(1, keepdim=True))
    indices = (cumulative_weights < (1 - torch.rand(limit.shape, generator=rng)) * limit).sum(1, keepdim=True)
    return (indices if tokens is None else tokens.gather(1, indices)).where(max_logits.isfinite(), UNKNOWN_TOKEN)[:, 0]
