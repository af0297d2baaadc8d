"""A request, validated against the vocabulary and the rules, and converted to constraints."""

import re
from contextlib import suppress
from typing import NamedTuple

from rehearse.datamodules.poetry.cleaning import FORMS, FREE, MAX_TITLE_LENGTH, PUNCTUATION
from rehearse.datamodules.poetry.dataset import MAX_TEXT_LENGTH
from rehearse.datamodules.poetry.generation_config import GenerationConfig
from rehearse.datamodules.poetry.prosody import (
    EITHER,
    LEVEL,
    LEVEL_GROUPS,
    TONE_NAMES,
    Pattern,
    find_matching_patterns,
    get_tone_table,
)
from rehearse.datamodules.poetry.script import detect_script, simplify
from rehearse.datamodules.poetry.vocabulary import UNKNOWN_TOKEN, Vocabulary
from rehearse.errors import UserError

FORM_NAMES = {"五言绝句": "五绝", "七言绝句": "七绝", "五言律诗": "五律", "七言律诗": "七律"}
IGNORED = re.compile(rf"[\s,.?!;:·《》“”\"'{PUNCTUATION}]")


class FixedToken(NamedTuple):
    """A character that the user gave, as typed and as a token."""

    typed: str
    token: int


class ConstraintSet(NamedTuple):
    """One way to meet a request: the fixed characters by position, and the feasible patterns and rhymes."""

    fixed: dict[int, FixedToken]
    patterns: list[Pattern]
    rhymes: set[int]


class Prompt:
    """A validated request.

    Attributes:
        form: The poem's form.
        script: The script of the output.
        title: The tokens that condition the model.
        constraint_sets: The alternative ways to meet the request.
    """

    def __init__(self, request: GenerationConfig, vocabulary: Vocabulary) -> None:
        self.request = request
        self.vocabulary = vocabulary
        self.table = get_tone_table(vocabulary.script)
        user_text = request.title + request.keyword + request.prefix + request.acrostic + request.rhyme
        self.typed_script = detect_script(user_text) or detect_script(request.form or "") or vocabulary.script
        self.script = request.script or self.typed_script
        title, self.keyword, self.prefix, self.acrostic = map(
            self._encode_field, ("title", "keyword", "prefix", "acrostic")
        )
        if len(title) > MAX_TITLE_LENGTH:
            raise UserError(f"--data.title has {len(title)} characters. Shorten it to {MAX_TITLE_LENGTH}.")
        self.title = [fixed.token for fixed in title or self.keyword[:MAX_TITLE_LENGTH]]
        self.guided = bool(title)  # a keyword stands in for a title, but need not be stressed
        self.form = self._select_form()
        if self.form == FREE:
            if self.keyword or self.acrostic or request.rhyme:
                raise UserError("Free verse takes only a title and a prefix. For the rest, give a regular --data.form.")
            self.free_prefix = [
                t for t in vocabulary.encode_user_text(request.prefix, self.typed_script) if t != UNKNOWN_TOKEN
            ]
            if len(self.free_prefix) > MAX_TEXT_LENGTH // 2:
                raise UserError(f"--data.prefix is too long. Shorten it to {MAX_TEXT_LENGTH // 2} characters.")
            return
        self.lines, self.width = FORMS[self.form]
        self.rhymes = self._parse_rhyme()
        fixed_tokens = self._get_fixed_tokens()
        self.constraint_sets = [self._build_constraint_set(fixed_tokens)]
        if self.keyword:
            self.constraint_sets = self._place_keyword(fixed_tokens)

    def _encode_field(self, flag: str) -> list[FixedToken]:
        typed = IGNORED.sub("", getattr(self.request, flag))
        encoded = list(map(FixedToken, typed, self.vocabulary.encode_user_text(typed, self.typed_script), strict=True))
        if unknown := dict.fromkeys(fixed.typed for fixed in encoded if fixed.token == UNKNOWN_TOKEN):
            raise UserError(
                f"--data.{flag} has {' '.join(unknown)}, which the training poems never use. Choose another."
            )
        return encoded

    def _select_form(self) -> str:
        trained_forms = self.vocabulary.forms
        if self.request.form is None:
            opening = len(IGNORED.split(self.request.prefix.strip())[0])
            width = 5 if opening == 5 else 7
            preferred = next(f for f, shape in FORMS.items() if shape == (8 if len(self.acrostic) > 4 else 4, width))
            return preferred if preferred in trained_forms else max(trained_forms, key=trained_forms.__getitem__)
        form = simplify(self.request.form.strip().lower())
        form = FORM_NAMES.get(form, form)
        if form not in trained_forms:
            reason = "was not trained on" if form in (*FORMS, FREE) else "knows no form"
            raise UserError(
                f"This model {reason} {self.request.form}. Give --data.form one of {', '.join(trained_forms)}."
            )
        return form

    def _parse_rhyme(self) -> set[int]:
        requested = simplify(self.request.rhyme.strip())
        names = [simplify(name) for name in self.table.names[:LEVEL_GROUPS]]
        if not requested:
            return set(range(LEVEL_GROUPS))
        requested = re.sub("^[上下]?平声?(?=.)|(?<=.)韵$", "", requested)
        named_groups = {group for group, name in enumerate(names) if requested in (name, name[-1])}
        if rhymes := named_groups or (
            get_tone_table(self.typed_script).get_rhymes(self.request.rhyme) if len(requested) == 1 else set()
        ):
            return rhymes
        raise UserError(f"{self.request.rhyme} is no level rhyme. Give --data.rhyme one of {' '.join(names)}.")

    def _get_fixed_tokens(self) -> dict[int, FixedToken]:
        for flag, fixed_tokens, max_count in (
            ("acrostic", self.acrostic, self.lines),
            ("prefix", self.prefix, self.lines * self.width),
        ):
            if len(fixed_tokens) > max_count:
                raise UserError(
                    f"--data.{flag} has {len(fixed_tokens)} characters, but {self.form} has room for {max_count}."
                )
        *complete_lines, _ = re.split(f"[,.?!;{PUNCTUATION}]+", "".join(self.request.prefix.split()))
        if any(len(IGNORED.sub("", line)) % self.width for line in complete_lines):
            raise UserError(
                f"Each line of {self.form} has {self.width} characters. Change --data.prefix or --data.form."
            )
        fixed = dict(enumerate(self.prefix))
        for line, first_token in enumerate(self.acrostic):
            if fixed.setdefault(line * self.width, first_token).token != first_token.token:
                raise UserError(f"--data.prefix does not open line {line + 1} with the acrostic's {first_token.typed}.")
        return fixed

    def _build_constraint_set(self, fixed: dict[int, FixedToken]) -> ConstraintSet:
        """Raises if no poem can have these characters."""
        tones = [0] * (self.lines * self.width)
        rhymes = self.rhymes
        endings = []
        for position, (typed, token) in fixed.items():
            character = self.vocabulary.symbols[token]
            tones[position] = self.table.get_tone(character)
            if (position + 1) % (2 * self.width) == 0:
                if not (rhymes := rhymes & self.table.get_rhymes(character)) or token in endings:
                    raise UserError(
                        f"{typed} ends line {position // self.width + 1}, so it must be a new level rhyme in the "
                        "poem's group, and it is not. Change it, or --data.rhyme."
                    )
                endings.append(token)
        if not (patterns := find_matching_patterns(tones, self.form)):
            description = " ".join(
                f"{fixed[position].typed}({TONE_NAMES[tones[position]]})" for position in sorted(fixed)
            )
            raise UserError(
                f"No tone pattern of {self.form} fits {description}. Change a character, or try another form."
            )
        usual_tones = tones.copy()  # where it can be done, a character with two readings takes its usual one
        for position, (_, token) in fixed.items():
            usual_tones[position] = (
                self.vocabulary.get_usual_tone(token) if tones[position] == EITHER else tones[position]
            )
        usual_patterns = [
            p for p in find_matching_patterns(usual_tones, self.form) if p.exceptions == patterns[0].exceptions
        ]
        first_ending = fixed.get(self.width - 1)
        if first_ending and tones[self.width - 1] & LEVEL:  # the first line may borrow a neighboring group's rhyme
            rhymes = rhymes & self.table.get_rhymes(self.vocabulary.symbols[first_ending.token]) or rhymes
        return ConstraintSet(fixed, usual_patterns or patterns, rhymes)

    def _place_keyword(self, fixed_tokens: dict[int, FixedToken]) -> list[ConstraintSet]:
        """Return a constraint set for each position where its tones fit, preferring those that cross no pause."""
        size = len(self.keyword)
        constraint_sets = {}
        for start in range(self.lines * self.width):
            keyword_tokens = dict(enumerate(self.keyword, start))
            has_conflict = any(
                fixed_tokens.get(position, fixed).token != fixed.token for position, fixed in keyword_tokens.items()
            )
            if start % self.width + size <= self.width and not has_conflict:
                with suppress(UserError):
                    constraint_set = self._build_constraint_set(fixed_tokens | keyword_tokens)
                    pauses = (0, 2, 3) if self.width == 5 else (0, 2, 4, 5)
                    crosses_pause = size > 1 and start % self.width not in pauses
                    constraint_sets[start] = (
                        (len(constraint_set.fixed), constraint_set.patterns[0].exceptions, crosses_pause),
                        constraint_set,
                    )
        if not constraint_sets:
            raise UserError(
                f"{self.request.keyword} fits nowhere in {self.form} with these tones and lines. Give --data.keyword a "
                "shorter or another word, or try another form."
            )
        best = min(rank for rank, _ in constraint_sets.values())
        return [constraint_set for rank, constraint_set in constraint_sets.values() if rank == best]
