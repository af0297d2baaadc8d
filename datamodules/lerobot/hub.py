"""Finding a dataset by its Hub id: where `lerobot-record` saves it, or else on the Hugging Face Hub."""

import glob
import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, errors, try_to_load_from_cache

from rehearse.core.console import print_info
from rehearse.core.hub import download_snapshot
from rehearse.datamodules.lerobot.metadata import Metadata, has_dataset
from rehearse.datamodules.lerobot.selection import EpisodeSelection, require_episodes
from rehearse.errors import UserError

FORMAT_REVISION = "v3.0"  # the tag that LeRobot gives every dataset it pushes, and that the shipped configs ask for
LOCAL_HINT = "For a dataset on this machine, give --data.root."


def find_local_dataset(repo_id: str, revision: str | None) -> Path | None:
    """Return the copy in $HF_LEROBOT_HOME, where `lerobot-train` looks first, unless `revision` pins another."""
    home = Path(os.environ.get("HF_LEROBOT_HOME") or Path(constants.HF_HOME, "lerobot")).expanduser()
    root = home / repo_id
    return root if revision in (None, FORMAT_REVISION) and has_dataset(root) else None


def is_downloaded(repo_id: str, revision: str | None) -> bool:
    with suppress(errors.HFValidationError):
        for candidate in (revision, None):
            if isinstance(try_to_load_from_cache(repo_id, "meta/info.json", None, candidate, "dataset"), str):
                return True
    return False


def download_dataset(repo_id: str, revision: str | None, selection: EpisodeSelection) -> Path:
    """Return the dataset's directory, with at least the files of the selected episodes."""
    root = _download_metadata(repo_id, revision)
    if not has_dataset(root):
        raise UserError(f"{repo_id} has no meta/info.json, so it is not a LeRobot dataset. Check --data.repo_id.")
    metadata = Metadata(root)
    patterns = ["data/*", "videos/*", "images/*"]
    if selection.included and metadata.episode_rows:
        require_episodes(selection.included, metadata.episode_rows, "--data.episodes")
        paths = set()
        for episode in filter(selection.accepts, selection.included):
            paths.add(metadata.get_data_path(episode))
            paths.update(metadata.get_video_span(episode, key).path for key in metadata.get_keys_of_type("video"))
        patterns = [glob.escape(path.relative_to(root).as_posix()) for path in paths]
        if metadata.is_v3 and metadata.get_keys_of_type("video"):
            patterns.append("data/*")  # small without images, and a listed file index may be stale
    # The directory is named after its commit, which cannot move as a tag can.
    return download_snapshot(repo_id, "dataset", root.name, patterns, LOCAL_HINT)


def _download_metadata(repo_id: str, revision: str | None) -> Path:
    try:
        return download_snapshot(repo_id, "dataset", revision, ["meta/*"], LOCAL_HINT)
    except UserError as error:
        may_lack_tag = isinstance(error.__cause__, errors.RevisionNotFoundError) or is_downloaded(repo_id, None)
        if revision != FORMAT_REVISION or not may_lack_tag:
            raise
    print_info(f"{repo_id} has no tag {FORMAT_REVISION}, so its main branch is used.")
    return download_snapshot(repo_id, "dataset", None, ["meta/*"], LOCAL_HINT)
