"""Prepared corpora and vocabularies, cached by the content that they were made from."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from xxhash import xxh3_128

from rehearse.core.console import print_info
from rehearse.core.files import READ_ERRORS, atomic_write, wrap_read_errors
from rehearse.datamodules.poetry.cleaning import Poem, Verse, load_poems, unify_script
from rehearse.datamodules.poetry.script import Script
from rehearse.datamodules.poetry.split import PoemIndex, index_poems
from rehearse.datamodules.poetry.vocabulary import Vocabulary

MAX_ENTRY_COUNT = 8


def load_corpus(files: list[Path], encoding: str, verse: Verse, script: Script | None) -> tuple[PoemIndex, Script]:
    """Return the cleaned and indexed poems in `script`, by default the majority's, and that script."""

    def prepare(script: Script | None) -> dict[str, Any]:
        loaded_poems, summary = load_poems(files, encoding, verse)
        poems, script = unify_script(loaded_poems, script)
        _, *arrays = index_poems(poems)
        # One string for each field, since a million separate ones are slow to unpickle.
        columns = ["\n".join(column) for column in zip(*poems, strict=True)]
        return {"columns": columns, "arrays": list(map(torch.from_numpy, arrays)), "script": script, "summary": summary}

    digest = xxh3_128(f"{encoding} {verse}".encode(errors="replace"))
    for path in files:
        with wrap_read_errors(path, "a readable file"):
            digest.update(path.name.encode(errors="replace") + xxh3_128(path.read_bytes()).digest())
    entry = _get_cached(digest.hexdigest(), lambda: prepare(None))
    if script not in (None, entry["script"]):
        entry = _get_cached(f"{digest.hexdigest()} {script}", lambda: prepare(script))
    print_info(entry["summary"])
    poems = list(map(Poem._make, zip(*(column.split("\n") for column in entry["columns"]), strict=True)))
    return PoemIndex(poems, *(array.numpy() for array in entry["arrays"])), entry["script"]


def load_vocabulary(poems: list[Poem], script: Script) -> Vocabulary:
    digest = xxh3_128("\n".join([poem.form + poem.text for poem in poems]).encode()).hexdigest()
    return Vocabulary.from_dict(
        _get_cached(f"{digest} {script}", lambda: Vocabulary.from_poems(poems, script).to_dict())
    )


def _get_cached(key: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The key is extended with this package's source, so that a change to the cleaning never reuses an entry."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    path = user_cache_path("rehearse") / "poetry" / f"{xxh3_128(key.encode() + sources).hexdigest()}.pt"
    with suppress(*READ_ERRORS, RuntimeError):
        return torch.load(path, weights_only=True)
    entry = compute()
    with suppress(OSError, RuntimeError):  # the cache may be read-only or full, or another rank may be writing
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as temporary_path:
            torch.save(entry, temporary_path)
        for old_path in sorted(path.parent.glob("*.pt"), key=lambda path: path.stat().st_mtime)[:-MAX_ENTRY_COUNT]:
            old_path.unlink()
    return entry
