"""From records to poems: editors' notes removed, corrupt texts dropped, and forms recognized."""

import re
from collections import Counter
from pathlib import Path
from typing import Literal, NamedTuple

from rehearse.core.console import track_progress
from rehearse.core.formatting import format_truncated_list
from rehearse.datamodules.poetry.readers import Record, read_records
from rehearse.datamodules.poetry.script import HAN, Script, convert, detect_script, simplify
from rehearse.errors import UserError

type Verse = Literal["auto", "regular", "all"]

FORMS = {"五绝": (4, 5), "七绝": (4, 7), "五律": (8, 5), "七律": (8, 7)}  # lines, and characters in each
FREE = "free"
PUNCTUATION = "，。？！；、："
MAX_TITLE_LENGTH = 12
MAX_LINE_LENGTH = 40

_SHAPES = {(width,) * lines: form for form, (lines, width) in FORMS.items()}
_NOTE = re.compile(r"[（(][^（）()]*[）)]|〖[^〖〗]*〗|【[^【】]*】")
_QUOTES = re.compile(r"[\[\]［］「」『』《》〈〉“”‘’\"'…—]")
_LINE = re.compile(f"([{HAN}]+)\\s*([{PUNCTUATION}]?)")
_FOREIGN = re.compile(f"[^{HAN}{PUNCTUATION}\\s]")
_WIDE = str.maketrans(",.!;:", "，。！；：")
_NUMBER = "[一二三四五六七八九十百○〇\\d]+"
_TITLE_EXTRAS = re.compile(rf"(?<!\S)(\S+[曲歌][辭辞]\s|其?{_NUMBER}(?!\S))|其{_NUMBER}$|{_NUMBER}首")
_NOT_HAN = re.compile(f"[^{HAN}]")


class Poem(NamedTuple):
    """`text` is lines of Han characters, each closed by one mark."""

    title: str
    text: str
    form: str

    @property
    def lines(self) -> list[str]:
        return split_lines(self.text)


def split_lines(text: str) -> list[str]:
    return re.findall(f"[^{PUNCTUATION}]+", text)


def punctuate(lines: list[str]) -> str:
    return "".join(line + "，。"[index % 2] for index, line in enumerate(lines))


def detect_form(lines: list[str]) -> str:
    return _SHAPES.get(tuple(map(len, lines)), FREE)


def clean_record(record: Record) -> Poem | str:
    """The poem, or the reason for dropping it."""
    body = _QUOTES.sub("", _remove_notes(record.body))
    if "，" not in body and "。" not in body:  # among wide marks, a narrow ? stands for a lost character
        body = body.replace("?", "？")
    if foreign_match := _FOREIGN.search(body := body.translate(_WIDE)):
        if foreign_match[0] in "（）()〖〗":
            return "with a bracket that never closes"
        return (
            "with lost characters"
            if foreign_match[0] in "□●○?{" or not foreign_match[0].isprintable()
            else "with foreign text"
        )
    parts = _LINE.findall(body)
    lines = [line for line, _ in parts]
    if not lines or max(map(len, lines)) > MAX_LINE_LENGTH:
        return "without punctuation" if lines else "empty"
    title = _NOT_HAN.sub("", _TITLE_EXTRAS.sub("", _remove_notes(record.title).strip()))
    form = FREE if record.tune or title == "句" else detect_form(lines)  # ci and fragments can look regular by accident
    title = "" if title == "句" else title[:MAX_TITLE_LENGTH]
    if form != FREE:
        return Poem(title, punctuate(lines), form)
    return Poem(title, "".join(line + (mark or "。") for line, mark in parts), form)


def load_poems(files: list[Path], encoding: str, verse: Verse) -> tuple[list[Poem], str]:
    """Return the distinct poems, and a summary of how many were dropped and why."""
    poems = []
    dropped_counts = Counter[str]()
    skipped_names = []
    with track_progress("Reading poems", len(files)) as advance:
        for path in files:
            if not (records := read_records(path, encoding)):
                skipped_names.append(path.name)
            for result in map(clean_record, records):
                if isinstance(result, str):
                    dropped_counts[result] += 1
                else:
                    poems.append(result)
            advance(1)
    regular = [poem for poem in poems if poem.form != FREE]
    if verse == "regular" or (verse == "auto" and 2 * len(regular) > len(poems)):
        dropped_counts["not of a regular form (--data.verse all keeps them)"] = len(poems) - len(regular)
        poems = regular
    distinct = {simplify(poem.text): poem for poem in sorted(poems, reverse=True)}
    dropped_counts["repeated"] = len(poems) - len(distinct)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped_counts.most_common() if count) or "none"
    if not distinct:
        raise UserError(f"No poems are left after cleaning (dropped: {reasons}). Check --data.path.")
    forms = ", ".join(f"{form} {count:,}" for form, count in Counter(p.form for p in distinct.values()).most_common())
    summary = f"Poems: {len(distinct):,} kept ({forms}). Dropped: {reasons}."
    if skipped_names:
        summary += f"\nSkipped, as they hold no poems: {format_truncated_list(skipped_names)}"
    return sorted(distinct.values()), summary


def unify_script(poems: list[Poem], script: Script | None) -> tuple[list[Poem], Script]:
    """Convert the poems to `script`, by default the majority's, and return it too."""
    scripts = [detect_script(poem.text) for poem in poems]
    target_script = script or (
        "simplified" if scripts.count("simplified") > scripts.count("traditional") else "traditional"
    )
    return [
        poem
        if poem_script in (target_script, None)
        else Poem(convert(poem.title, target_script), convert(poem.text, target_script), poem.form)
        for poem, poem_script in zip(poems, scripts, strict=True)
    ], target_script


def _remove_notes(text: str) -> str:
    removed_count = 1
    while removed_count:  # from the innermost outwards
        text, removed_count = _NOTE.subn("", text)
    return text
