"""Where the datasets are, and how episode indices run through several of them."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from rehearse.core.console import print_info
from rehearse.datamodules.lerobot.metadata import Metadata, has_dataset
from rehearse.datamodules.lerobot.recordings import ReadOptions, Recordings
from rehearse.datamodules.lerobot.selection import EpisodeSelection, require_episodes
from rehearse.errors import UserError


class DatasetSource(NamedTuple):
    """A local `root`, or else a Hub `repo_id`."""

    root: Path | None
    repo_id: str | None
    revision: str | None

    def describe(self) -> str:
        return str(self.root) if self.root else f"{self.repo_id} at revision {self.revision or 'main'}"

    def is_available_offline(self) -> bool:
        if self.root:
            return has_dataset(self.root)
        from rehearse.datamodules.lerobot.hub import is_downloaded  # the Hub's client is slow to import

        return is_downloaded(str(self.repo_id), self.revision)

    def fetch(self, selection: EpisodeSelection) -> Path:
        if self.root:
            return self.root
        from rehearse.datamodules.lerobot.hub import download_dataset

        return download_dataset(str(self.repo_id), self.revision, selection)


def find_sources(
    root: list[Path] | Path | None, repo_id: list[str] | str | None, revision: str | None
) -> list[DatasetSource]:
    if root:
        return [DatasetSource(path, None, None) for path in (root if isinstance(root, list) else [root])]
    if not repo_id:
        return []
    from rehearse.datamodules.lerobot.hub import find_local_dataset

    repo_ids = repo_id if isinstance(repo_id, list) else [repo_id]
    return [DatasetSource(find_local_dataset(name, revision), name, revision) for name in repo_ids]


def open_recordings(
    sources: list[DatasetSource], selection: EpisodeSelection, rename_map: Mapping[str, str], options: ReadOptions
) -> Recordings:
    """Open the datasets as one. `selection` counts through them: each one's indices start after the previous one's."""
    recordings = Recordings(options)
    is_single = len(sources) == 1
    metadatas = [
        Metadata(source.fetch(selection if is_single else EpisodeSelection()), rename_map) for source in sources
    ]
    known_keys = {key for metadata in metadatas for key in (*metadata.source_keys, *metadata.source_keys.values())}
    for old_key, new_key in rename_map.items():
        if old_key not in known_keys and new_key not in known_keys:
            raise UserError(f"--data.rename_map has {old_key}, which no dataset has. Choose from {sorted(known_keys)}.")

    index_offset = 0
    existing_indices: set[int] = set()
    for source, metadata in zip(sources, metadatas, strict=True):
        if not is_single and not metadata.episode_rows:
            raise UserError(f"{metadata.root} has no list of episodes in meta, so it cannot be combined with others.")
        index_count = max(metadata.episode_rows, default=-1) + 1
        existing_indices.update(index + index_offset for index in metadata.episode_rows)
        previous_count = len(recordings.episodes)
        local_selection = selection if is_single else _shift_selection(selection, index_offset, index_count)
        recordings.add_dataset(metadata, local_selection, index_offset)

        added = recordings.episodes[previous_count:]
        summary = (
            f"Dataset: {source.describe()}: {len(added)} episodes, {sum(map(len, added))} frames, {metadata.fps:g} fps"
        )
        if not is_single:
            summary += f"; episodes {index_offset}-{index_offset + index_count - 1}"
        print_info(summary)
        index_offset += index_count

    if not is_single:
        require_episodes(selection.included or (), existing_indices, "--data.episodes")
    if not recordings.episodes and not options.faults:
        raise UserError("No episode is left. Check --data.episodes and --data.exclude_episodes.")
    return recordings


def _shift_selection(selection: EpisodeSelection, index_offset: int, index_count: int) -> EpisodeSelection:
    def shift(indices: Collection[int]) -> set[int]:
        return {index - index_offset for index in indices if 0 <= index - index_offset < index_count}

    return EpisodeSelection(
        None if selection.included is None else shift(selection.included), shift(selection.excluded)
    )
