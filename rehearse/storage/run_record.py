"""The schema of run.json. This module does not import PyTorch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from rehearse.core.files import READ_ERRORS
from rehearse.storage.run_directory import RECORD_FILENAME


@dataclass
class RunRecord:
    """What a run is and how it stands. docs/runs.md describes the fields."""

    format_version: int = 0
    status: str = "running"
    step: int = 0
    target_steps: int | None = None
    model: str = ""
    exp_name: str = ""
    started_at: str | None = None
    ended_at: str | None = None
    error: str | None = None
    seconds: float = 0.0
    steps_per_second: float | None = None
    final_loss: float | None = None
    best_metric: dict[str, Any] | None = None
    policy: dict[str, Any] | None = None
    step_path: str = "eager"
    step_path_reason: str | None = None
    commit: str | None = None
    git_tag: str | None = None
    git_tree: str | None = None
    git_snapshot_ref: str | None = None
    parameters: int = 0
    data: dict[str, Any] | None = None
    device: str = ""
    device_name: str = ""
    gpu_name: str | None = None
    processes: int = 1
    precision: str = ""
    torch_version: str = ""
    hip_version: str | None = None
    cuda_version: str | None = None
    peak_memory_gb: float = 0.0
    peak_gpu_memory_gb: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, leaving out `error` and the git refs where they are unset."""
        optional_keys = ("error", "git_tag", "git_tree", "git_snapshot_ref")
        return {key: value for key, value in asdict(self).items() if value is not None or key not in optional_keys}


def read_run_record(run_directory: Path | None) -> RunRecord | None:
    """Return the stored record, or None if it is absent or corrupt. Fields of the wrong type get their defaults."""
    if run_directory is None:
        return None
    try:
        stored = json.loads((run_directory / RECORD_FILENAME).read_bytes())
    except READ_ERRORS:
        return None
    if not isinstance(stored, dict):
        return None
    record = RunRecord()
    for name, hint in get_type_hints(RunRecord).items():
        allowed_types = tuple(get_origin(option) or option for option in get_args(hint) or [hint])
        if float in allowed_types:
            allowed_types += (int,)
        if name in stored and isinstance(stored[name], allowed_types):
            setattr(record, name, stored[name])
    return record
