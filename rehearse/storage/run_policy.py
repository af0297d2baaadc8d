"""The one checkpoint that stands for a run in its export, its closing test, and any command given its directory."""

from pathlib import Path
from typing import NamedTuple

from rehearse.storage.checkpoint_io import get_metadata, read_checkpoint
from rehearse.storage.run_directory import BEST_CHECKPOINT, CHECKPOINT_DIRECTORY, LAST_CHECKPOINT


class RunPolicy(NamedTuple):
    path: Path
    step: int
    reason: str

    def describe(self) -> str:
        return f"Policy: step {self.step} ({self.path.name}), {self.reason}"


def find_run_policy(run_directory: Path) -> RunPolicy:
    last_path = run_directory / CHECKPOINT_DIRECTORY / LAST_CHECKPOINT
    best_path = last_path.with_name(BEST_CHECKPOINT)
    if best_path.exists() and not last_path.exists():
        return RunPolicy(best_path, read_checkpoint(best_path, mmap=True)["global_step"], "as last.ckpt is missing")
    last = read_checkpoint(last_path, mmap=True)
    if get_metadata(last).get("policy_rule") == "last":
        return RunPolicy(last_path, last["global_step"], "the last, as offline error predicts a policy's success badly")
    if not best_path.exists():
        return RunPolicy(last_path, last["global_step"], "the last, as no validation has ranked the checkpoints")
    return RunPolicy(best_path, read_checkpoint(best_path, mmap=True)["global_step"], "the best in validation")
