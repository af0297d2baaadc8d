"""Reading each episode's rows from the parquet files."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64

from rehearse.core.console import print_info
from rehearse.core.formatting import format_ranges
from rehearse.datamodules.lerobot.metadata import (
    EXCLUSION_HINT,
    Metadata,
    find_parquet_files,
    open_parquet,
    require_real_file,
)
from rehearse.datamodules.lerobot.selection import EpisodeSelection, format_episode_list, require_episodes
from rehearse.errors import UserError

ROW_COLUMNS = ("episode_index", "frame_index", "timestamp")


@dataclass
class EpisodeTable:
    """The rows of one recording, in frame order.

    Attributes:
        index: The episode's index in its own dataset.
        vectors: A (frames, size) array for each key.
        timestamps: Seconds from the start, or NaN where the file has none.
        paths: The parquet file that holds each frame.
        rows: Each frame's row in its file.
    """

    index: int
    vectors: dict[str, NDArray[np.float32]]
    timestamps: NDArray[np.float64]
    paths: list[Path]
    rows: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.rows)

    def concatenate_features(self, keys: list[str]) -> NDArray[np.float32]:
        return np.concatenate([self.vectors[key] for key in keys], axis=1)

    @cached_property
    def checksum(self) -> str:
        """A hash of the vectors that were read, whatever the episode's index or the dataset's format."""
        return xxh3_64(b"".join(self.vectors[key].tobytes() for key in sorted(self.vectors))).hexdigest()


class EpisodeFragment(NamedTuple):
    """The rows of an episode that one file holds."""

    path: Path
    rows: NDArray[np.int64]
    columns: dict[str, NDArray[np.float64]]


class EpisodeReader:
    """Reads the selected episodes of one dataset. A file that holds no selected episode can never fail the read."""

    def __init__(self, metadata: Metadata, keys: list[str], selection: EpisodeSelection) -> None:
        self.metadata = metadata
        self.keys = keys
        self.selection = selection
        self.fragments: dict[int, list[EpisodeFragment]] = defaultdict(list)
        self.existing_indices = set(metadata.episode_rows)
        self.unlisted_indices: set[int] = set()
        self.renumbered_count = 0
        self.file_errors: dict[Path, UserError] = {}

    def read(self, require_finite: bool = True) -> list[EpisodeTable]:
        """Return the episodes in index order. The rows, not the metadata, decide how long each is."""
        expected_indices = self._read_files()
        if not self.existing_indices and not self.file_errors:
            raise UserError(f"{self.metadata.root / 'data'} holds no episodes. Copy or download the dataset again.")
        self._require_complete(expected_indices)
        if self.unlisted_indices:
            print_info(
                f"Left out, as the episode list of {self.metadata.root} lacks them: episodes "
                f"{format_ranges(sorted(self.unlisted_indices))}. --data.episodes can name them."
            )
        if self.renumbered_count:
            print_info(
                f"{self.renumbered_count} tables have a stale episode_index, so their file names give the index."
            )

        tables = [_assemble_table(index, self.fragments.pop(index), self.keys) for index in sorted(self.fragments)]
        for table in tables:
            _check_sizes(table, tables[0])
            if require_finite:
                _check_finite(table)
        return tables

    def _read_files(self) -> set[int]:
        """Read the files that may hold selected episodes, and return the indices that must be among them."""
        metadata = self.metadata
        candidates = metadata.episode_rows if self.selection.included is None else self.selection.included
        expected_indices = set(filter(self.selection.accepts, candidates))
        paths_by_index = {}
        for index in metadata.episode_rows:
            with suppress(UserError):  # reported later if the episode is selected and its rows are not found
                paths_by_index[index] = metadata.get_data_path(index)
        selected_paths = {path for index, path in paths_by_index.items() if index in expected_indices}
        deferred_paths = set(paths_by_index.values()) - selected_paths

        for path in find_parquet_files(metadata.root / "data"):
            if path not in deferred_paths:
                self._read_file(path)
        # LeRobot's old converter listed the first episode of each file under the previous file.
        for path in sorted(deferred_paths):
            if all(map(self._has_listed_length, expected_indices)):
                break
            if path.is_file():
                self._read_file(path)
                self.file_errors.pop(path, None)
        return expected_indices

    def _has_listed_length(self, index: int) -> bool:
        row_count = sum(len(fragment.rows) for fragment in self.fragments.get(index, []))
        listed_length = self.metadata.episode_rows.get(index, {}).get("length")
        return row_count >= (listed_length if self.metadata.is_v3 and isinstance(listed_length, int) else 1)

    def _require_complete(self, expected_indices: set[int]) -> None:
        missing_indices = sorted(expected_indices - set(self.fragments))
        errors = [*self.file_errors.values(), *self.metadata.listing_errors]
        # Without an explicit selection, a file that cannot be read may hold episodes that nothing else mentions.
        if errors and (missing_indices or (self.selection.included is None and not self.selection.excluded)):
            usable = [index for index in self.fragments if index in self.metadata.episode_rows]
            hint = f" To use the other episodes, give --data.episodes {format_episode_list(usable)}." if usable else ""
            raise UserError(f"{errors[0]}{hint}")
        require_episodes(self.selection.included or (), self.existing_indices, "--data.episodes")
        for index in missing_indices:
            path = self.metadata.get_data_path(index)
            require_real_file(path)
            raise UserError(f"Episode {index} has no rows in {path}. Leave it out with --data.exclude_episodes.")

    def _should_read(self, index: int) -> bool:
        self.existing_indices.add(index)
        if not self.selection.accepts(index):
            return False
        is_listed = index in self.metadata.episode_rows or not self.metadata.episode_rows
        if is_listed or self.selection.included is not None or index in self.selection.unlisted:
            return True
        self.unlisted_indices.add(index)
        return False

    def _get_named_index(self, path: Path) -> int | None:
        """Return the episode that a v2 file's name stands for, which also names its videos."""
        match = re.search(r"[0-9]{1,12}$", path.stem)
        if match and not self.metadata.is_v3 and self.metadata.get_data_path(int(match[0])) == path:
            return int(match[0])
        return None

    def _read_file(self, path: Path) -> None:
        named_index = self._get_named_index(path)
        if named_index is not None and not self._should_read(named_index):
            return
        try:
            table, indices = self._read_table(path)
        except UserError as error:
            self.file_errors[path] = error
            return
        if named_index is not None and len(np.unique(indices)) == 1 and indices[0] != named_index:
            indices = np.full_like(indices, named_index)
            self.renumbered_count += 1

        order = np.argsort(indices, kind="stable")
        unique_indices, start_offsets = np.unique(indices[order], return_index=True)
        for index, rows in zip(unique_indices.tolist(), np.split(order, start_offsets[1:]), strict=False):
            if self._should_read(index):
                self.fragments[index].append(
                    EpisodeFragment(path, rows, _convert_columns(table.take(rows), index, path))
                )

    def _read_table(self, path: Path) -> tuple[pa.Table, NDArray[np.int64]]:
        """Return the needed columns under their renamed keys, and each row's episode index."""
        source_keys = {name: name for name in ROW_COLUMNS} | {key: self.metadata.source_keys[key] for key in self.keys}
        with open_parquet(path) as file:
            present = {key: source for key, source in source_keys.items() if source in file.schema_arrow.names}
            if missing := [source_keys[key] for key in (*self.keys, "episode_index") if key not in present]:
                raise UserError(f"{path} has no column {missing[0]}. Correct meta/info.json, or the file.")
            source_table = file.read(list(present.values()))
            table = pa.table({key: source_table[source] for key, source in present.items()})
            indices = _to_array(table["episode_index"])[:, 0]
            if not np.isfinite(indices).all():
                raise ValueError("its episode_index has empty cells")
            return table, indices.astype(np.int64)


def _convert_columns(table: pa.Table, index: int, path: Path) -> dict[str, NDArray[np.float64]]:
    columns = {}
    for name in table.column_names:
        try:
            columns[name] = _to_array(table[name])
        except ValueError as error:
            raise UserError(f"{name} in episode {index} ({path}) {error}. {EXCLUSION_HINT}") from error
    return columns


def _to_array(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Convert scalars or lists of any depth to (rows, size)."""
    values = column.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while pa.types.is_nested(values.type) and hasattr(values, "value_lengths"):
        if values.null_count or len(values.value_lengths().unique()) > 1:
            raise ValueError("has rows that are empty or of different lengths")
        values = values.flatten()
    try:
        numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException as error:
        raise ValueError("does not hold numbers") from error
    size = len(numbers) // len(column) if len(column) else 1
    return np.asarray(numbers).reshape(len(column), size)


def _assemble_table(index: int, fragments: list[EpisodeFragment], keys: list[str]) -> EpisodeTable:
    def concatenate_column(name: str) -> NDArray[np.float64]:
        parts = [fragment.columns.get(name, np.full((len(fragment.rows), 1), np.nan)) for fragment in fragments]
        if len({part.shape[1] for part in parts}) > 1 or not parts[0].shape[1]:
            raise UserError(
                f"{name} in episode {index} ({fragments[0].path}) is empty or varies in size. {EXCLUSION_HINT}"
            )
        return np.concatenate(parts)

    frame_indices = concatenate_column("frame_index")[:, 0]
    has_repeats = len(np.unique(frame_indices, equal_nan=False)) < len(frame_indices)
    if has_repeats and len(fragments) > 1:
        raise UserError(
            f"Episode {index} is in both {fragments[0].path} and {fragments[1].path}. Remove the stale copy."
        )
    order = np.arange(len(frame_indices)) if has_repeats else np.argsort(frame_indices, kind="stable")
    paths = [fragment.path for fragment in fragments for _ in fragment.rows]
    rows = np.concatenate([fragment.rows for fragment in fragments])
    with np.errstate(over="ignore"):
        vectors = {key: concatenate_column(key)[order].astype(np.float32) for key in keys}
    return EpisodeTable(
        index, vectors, concatenate_column("timestamp")[order, 0], [paths[i] for i in order], rows[order]
    )


def _check_sizes(table: EpisodeTable, reference: EpisodeTable) -> None:
    for key, values in table.vectors.items():
        expected_size = reference.vectors[key].shape[1]
        if values.shape[1] != expected_size:
            raise UserError(
                f"{key} has {values.shape[1]} values in episode {table.index} ({table.paths[0]}) and {expected_size} "
                f"in episode {reference.index}. {EXCLUSION_HINT}"
            )


def _check_finite(table: EpisodeTable) -> None:
    for key, values in table.vectors.items():
        if len(positions := np.argwhere(~np.isfinite(values))):
            frame, column = positions[0]
            raise UserError(
                f"{key}[{column}] is NaN or infinite in episode {table.index}, frame {frame} ({table.paths[frame]}). "
                f"{EXCLUSION_HINT}"
            )
