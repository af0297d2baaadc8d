"""Recording the code that a run used."""

import inspect
import subprocess
from pathlib import Path
from typing import override

from pytorch_lightning import Callback, LightningModule, Trainer

from rehearse.core.console import print_info, print_warning
from rehearse.core.git import Repository
from rehearse.storage.run_context import RunContext
from rehearse.storage.run_directory import RunDirectory
from rehearse.storage.run_record import RunRecord, read_run_record


class GitTag(Callback):
    """Writes git.out, tags the commit as `<Model>_v<N>`, and keeps uncommitted edits under a local ref.

    The repository is the one that tracks the model's source file or, for an installed model, the working directory's.
    A resumed run adds a tag only for a new commit, and a ref only for new edits.
    """

    def __init__(self, context: RunContext, directory: RunDirectory) -> None:
        self.context = context
        self.directory = directory
        self.is_tag_enabled = "notag" not in context.name.lower()
        previous = read_run_record(context.resumed_directory) or RunRecord()
        self.commit = previous.commit
        self.tag = previous.git_tag
        self.tree = previous.git_tree
        self.snapshot_ref = previous.git_snapshot_ref

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        lines = ["# Resumed" if self.context.resumes_in_place else "# Started"]
        try:
            lines += self._record_code(_find_repository(pl_module), type(pl_module).__name__)
        except (OSError, subprocess.SubprocessError) as error:
            reason = str(getattr(error, "stderr", None) or error).strip().splitlines()[0]
            lines.append(f"no tag: {reason}")
            if self.is_tag_enabled:
                print_warning(f"The code is not tagged in git ({reason}). Training continues.")
        with (self.directory.path / "git.out").open("a", encoding="utf-8", errors="surrogateescape") as file:
            file.write("\n".join(lines) + "\n")

    def _record_code(self, repository: Repository, model_name: str) -> list[str]:
        """Create the refs, and return the lines of git.out. They name edited files, but never their contents."""
        name = f"{model_name}_v{self.directory.path.name.removeprefix('version_')}"
        if not repository.check_git("check-ref-format", f"refs/tags/{name}"):  # the directory was renamed
            name = f"{model_name}_resumed"

        commit = repository.run_git("rev-parse", "HEAD")
        if self.is_tag_enabled and (self.tag is None or commit != self.commit):
            self.tag = repository.tag_head(name, self.context.name or name)
            print_info(f"Git tag: {self.tag}")
        self.commit = commit

        tree = repository.write_working_tree()
        if tree == repository.run_git("rev-parse", "HEAD^{tree}"):
            self.snapshot_ref = None
        elif tree != self.tree or self.snapshot_ref is None:
            self.snapshot_ref = repository.store_snapshot(tree, name)
            print_info(f"Uncommitted edits: kept locally as {self.snapshot_ref}")
        self.tree = tree
        return [
            f"tag: {self.tag or '(none)'}",
            f"commit: {commit}",
            f"branch: {repository.run_git('branch', '--show-current') or '(detached)'}",
            f"uncommitted edits: {self.snapshot_ref or '(none)'}",
            f"status:\n{repository.run_git('status', '--short')}",
        ]


def _find_repository(module: LightningModule) -> Repository:
    source_path = Path(inspect.getfile(type(module))).resolve()
    repository = Repository(source_path.parent)
    if not repository.check_git("ls-files", "--error-unmatch", source_path.name):
        repository = Repository(Path.cwd())
    repository = Repository(Path(repository.run_git("rev-parse", "--show-toplevel")))
    if not repository.check_git("rev-parse", "--verify", "HEAD"):
        raise OSError("the repository has no commit")
    return repository
