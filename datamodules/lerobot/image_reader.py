"""An episode's frames stored as images, either inside the parquet files or named there."""

import io
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rehearse.core.files import get_file_version
from rehearse.core.images import RGBImage
from rehearse.datamodules.lerobot.episodes import EpisodeTable
from rehearse.datamodules.lerobot.metadata import EXCLUSION_HINT, open_parquet, require_real_file
from rehearse.errors import UserError

BLOCK_ROWS = 8  # parquet can only be read from a row group's start, so reaching a row costs several decodes


class ImageFrameReader:
    """A `FrameReader` for an image column. `key` is the column's name in the files."""

    def __init__(self, root: Path, table: EpisodeTable, key: str) -> None:
        self.root = root
        self.key = key
        self.episode = table.index
        self.paths = table.paths
        self.rows = table.rows
        self.path = table.paths[0]
        self.has_image = np.ones(len(table), bool)
        self.mismatches = Counter[str]()

        unique_paths = sorted(set(self.paths))
        self.name = f"{self.path.absolute()} {self.episode} {key}"
        self.version = " ".join(map(get_file_version, unique_paths))
        self.signature = " ".join(str(path.stat().st_size) for path in unique_paths)
        first_cell = self._read_block(0)[int(self.rows[0])]
        self.shape = self._decode_cell(first_cell, 0).shape
        if not _get_embedded_bytes(first_cell):  # separate files can change while the parquet file does not
            self.version += self._get_external_versions(unique_paths)

    def __len__(self) -> int:
        return len(self.rows)

    def decode(self, row: int, with_neighbors: bool) -> Iterator[tuple[int, RGBImage]]:
        cells = self._read_block(row)
        rows = np.flatnonzero(np.isin(self.rows, list(cells))).tolist() if with_neighbors else [row]
        for other_row in rows:
            if self.paths[other_row] == self.paths[row]:
                yield other_row, self._decode_cell(cells[int(self.rows[other_row])], other_row)

    def _read_block(self, row: int) -> dict[int, Any]:
        """Return the cells of a few file rows around the episode's `row`, by file row."""
        file_row = int(self.rows[row])
        with open_parquet(self.paths[row], buffer_size=1 << 20, pre_buffer=False) as file:
            if self.key not in file.schema_arrow.names:
                raise UserError(f"{self.paths[row]} has no column {self.key}. Leave it out with --data.camera_keys.")
            group_ends = np.cumsum([file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)])
            group = int(np.searchsorted(group_ends, file_row, side="right"))
            block_start = int(group_ends[group - 1]) if group else 0
            for block in file.iter_batches(BLOCK_ROWS, [group], [self.key], use_threads=False):
                if file_row < block_start + len(block):
                    return dict(enumerate(block[self.key].to_pylist(), block_start))
                block_start += len(block)
            raise KeyError(f"row {file_row}")

    def _get_external_versions(self, unique_paths: list[Path]) -> str:
        cells_by_path = {}
        for path in unique_paths:
            with open_parquet(path) as file:
                cells_by_path[path] = file.read([self.key])[self.key].to_pylist()
        cells = (cells_by_path[path][row] for path, row in zip(self.paths, self.rows, strict=True))
        return " ".join(get_file_version(self._get_file(cell)) for cell in cells if not _get_embedded_bytes(cell))

    def _get_file(self, cell: Any) -> Path:
        path = self.root / str(cell.get("path") if isinstance(cell, dict) else cell)
        require_real_file(path)
        return path

    def _decode_cell(self, cell: Any, row: int) -> RGBImage:
        description = f"The {self.key} image of episode {self.episode}, frame {row} ({self.paths[row]})"
        content = _get_embedded_bytes(cell)
        try:
            with Image.open(io.BytesIO(content) if content else self._get_file(cell)) as image:
                if image.mode.startswith(("I", "F")):
                    raise UserError(
                        f"{description} has more than 8 bits a pixel. Leave that camera out with --data.camera_keys."
                    )
                return np.asarray(image.convert("RGB"))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            raise UserError(f"{description} is corrupt. {EXCLUSION_HINT}") from error


def _get_embedded_bytes(cell: Any) -> bytes | None:
    content = cell.get("bytes") if isinstance(cell, dict) else cell
    return content if isinstance(content, bytes) else None
