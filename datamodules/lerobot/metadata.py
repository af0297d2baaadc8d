"""A dataset's `meta` directory, in LeRobot's formats v2.1 and v3.0. Its totals, shapes and statistics are ignored."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from rehearse.core.files import wrap_read_errors
from rehearse.core.formatting import format_truncated_list
from rehearse.errors import UserError

LFS_POINTER = b"version https://git-lfs"
EXCLUSION_HINT = "Fix it, or leave its episodes out with --data.exclude_episodes."
MAX_INFO_BYTES = 16_000_000
MAX_FPS = 10_000
V2_TEMPLATES = {
    "data_path": "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
    "video_path": "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
}
V3_TEMPLATES = {
    "data_path": "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
    "video_path": "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}
TEMPLATE_SYNTAX = re.compile(r"([^{}\0]|\{\w+(:\d{0,2}d?)?\})*")


class VideoSpan(NamedTuple):
    """An episode's part of a video file, in seconds. An `end` of None is the end of the file."""

    path: Path
    start: float
    end: float | None


def require_real_file(path: Path) -> None:
    if not path.is_file():
        raise UserError(
            f"{path} is missing. Copy or download the dataset again, or leave its episodes out with "
            "--data.exclude_episodes."
        )
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise UserError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in the dataset.")


@contextmanager
def open_parquet(path: Path, **options: Any) -> Iterator[pq.ParquetFile]:
    """Open a table. Errors inside the block name the file."""
    require_real_file(path)
    with wrap_read_errors(path, "a parquet file"), pq.ParquetFile(path, **options) as file:
        yield file


def find_parquet_files(directory: Path) -> list[Path]:
    """Hidden files, such as the resource forks that macOS adds, are skipped."""
    paths = directory.rglob("*.parquet", case_sensitive=False)
    return sorted(path for path in paths if not any(part.startswith(".") for part in path.relative_to(directory).parts))


def has_dataset(root: Path) -> bool:
    return (root / "meta" / "info.json").exists()


class Metadata:
    """Says what the features are and which file holds each episode.

    Attributes:
        features: Each feature's entry in info.json, by its key after `rename_map`.
        source_keys: For each of those keys, the key in the dataset's files.
        episode_rows: Each listed episode's row, by its index.
        listing_errors: Why parts of the episode list could not be read.
    """

    def __init__(self, root: Path, rename_map: Mapping[str, str] | None = None) -> None:
        self.root = root
        self.info_path = root / "meta" / "info.json"
        self._read_info()
        self._rename_features(rename_map or {})
        # Scripts copy the version from an example, but the path template has to be true.
        template = str(self.info.get("data_path") or "")
        self.is_v3 = "file_index" in template if template else (root / "meta" / "episodes").is_dir()
        self.episode_rows: dict[int, dict[str, Any]] = {}
        self.listing_errors: list[UserError] = []
        if self.is_v3:
            self._read_v3_episodes()
        else:
            self._read_v2_episodes()

    def get_keys_of_type(self, *dtypes: str) -> list[str]:
        return [key for key, entry in self.features.items() if str(entry.get("dtype")).strip().lower() in dtypes]

    def get_data_path(self, episode: int) -> Path:
        return self._format_path("data_path", episode, "data")

    def get_video_span(self, episode: int, camera: str) -> VideoSpan:
        source_key = self.source_keys[camera]
        prefix = f"videos/{source_key}"
        path = self._format_path("video_path", episode, prefix, video_key=source_key)
        if not self.is_v3:
            return VideoSpan(path, 0.0, None)
        start = self._get_number(episode, f"{prefix}/from_timestamp")
        return VideoSpan(path, start, self._get_number(episode, f"{prefix}/to_timestamp"))

    def get_task_descriptions(self) -> set[str]:
        return {str(row.get("tasks")) for row in self.episode_rows.values()}

    def _read_info(self) -> None:
        path = self.info_path
        if not path.exists():
            nested_roots = [str(info.parents[1]) for info in self.root.glob("*/meta/info.json")]
            hint = "Give the directory that holds meta and data."
            if nested_roots:
                hint = f"Did you mean {format_truncated_list(nested_roots, 3, ' or ')}?"
            raise UserError(f"--data.root is {self.root}, which has no meta/info.json. {hint}")
        require_real_file(path)
        if path.stat().st_size > MAX_INFO_BYTES:
            raise UserError(f"{path} is larger than the limit of {MAX_INFO_BYTES:,} bytes. Copy it again.")
        with wrap_read_errors(path, "a dataset's description"):
            self.info: dict[str, Any] = dict(json.loads(path.read_bytes()))
            self.fps = float(self.info["fps"])
            self.features = {str(key): dict(entry) for key, entry in dict(self.info["features"]).items()}
        if not 0 < self.fps <= MAX_FPS:
            raise UserError(f"{path} gives fps as {self.fps}. Set it to the rate of the recording.")
        chunks_size = self.info.get("chunks_size") or 1000
        if not re.fullmatch(r"[1-9]\d{0,17}(\.0)?", str(chunks_size)):
            raise UserError(f"{path} gives chunks_size as {chunks_size!r:.50}. Set it to a whole number, usually 1000.")
        self.chunks_size = int(float(chunks_size))
        version = str(self.info.get("codebase_version", "")).lower().lstrip("v")
        if version[:1] not in ("", "2", "3"):
            raise UserError(f"{path} says format v{version}. Rehearse reads v2 and v3; convert it with LeRobot.")

    def _rename_features(self, rename_map: Mapping[str, str]) -> None:
        self.source_keys: dict[str, str] = {}
        for source_key in self.features:
            key = rename_map.get(source_key, source_key)
            if key in self.source_keys:
                raise UserError(
                    f"--data.rename_map gives {self.source_keys[key]} and {source_key} of {self.root} the same name, "
                    f"{key}. Rename one of them to something else."
                )
            self.source_keys[key] = source_key
        self.features = {key: self.features[source_key] for key, source_key in self.source_keys.items()}

    def _format_path(self, template_name: str, episode: int, prefix: str, **values: Any) -> Path:
        if self.is_v3:
            chunk_index = int(self._get_number(episode, f"{prefix}/chunk_index"))
            values["file_index"] = int(self._get_number(episode, f"{prefix}/file_index"))
        else:
            chunk_index = episode // self.chunks_size
        values.update(episode_index=episode, chunk_index=chunk_index, episode_chunk=chunk_index)

        defaults = V3_TEMPLATES if self.is_v3 else V2_TEMPLATES
        template = str(self.info.get(template_name) or defaults[template_name]).replace("\\", "/")
        description = f"The {template_name} in {self.info_path} is {template!r:.200}"
        try:
            if not TEMPLATE_SYNTAX.fullmatch(template):
                raise ValueError(template)
            relative_path = PurePosixPath(template.format(**values))
        except (LookupError, ValueError) as error:
            raise UserError(f"{description}. It may use only {', '.join(values)}.") from error
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise UserError(f"{description}, which leaves the dataset. Make it a path inside {self.root}.")
        return self.root / relative_path

    def _get_number(self, episode: int, column: str) -> float:
        value = self.episode_rows.get(episode, {}).get(column)
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        with suppress(TypeError, ValueError):
            if 0 <= float(value) < 1e12:  # type: ignore[arg-type]
                return float(value)  # type: ignore[arg-type]
        raise UserError(
            f"{self.root / 'meta/episodes'} has no valid {column} for episode {episode}. If the recording was not "
            "finalized, repair it with LeRobot; or leave the episode out with --data.exclude_episodes, or the camera "
            "with --data.camera_keys."
        )

    def _read_v3_episodes(self) -> None:
        for path in find_parquet_files(self.root / "meta" / "episodes"):
            try:
                with open_parquet(path) as file:
                    columns = [name for name in file.schema_arrow.names if not name.startswith("stats")]
                    self.episode_rows |= {int(row["episode_index"]): row for row in file.read(columns).to_pylist()}
            except UserError as error:
                self.listing_errors.append(error)

    def _read_v2_episodes(self) -> None:
        path = self.root / "meta" / "episodes.jsonl"
        if not path.exists():
            return
        require_real_file(path)
        with wrap_read_errors(path, "text in UTF-8"):
            lines = path.read_text(encoding="utf-8-sig").split("\n")
        for line_number, line in enumerate(lines, 1):
            try:
                with wrap_read_errors(f"Line {line_number} of {path}", "an episode's record"):
                    if line.strip():
                        row = dict(json.loads(line))
                        self.episode_rows[int(row["episode_index"])] = row
            except UserError as error:
                self.listing_errors.append(error)
