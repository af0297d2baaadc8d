"""A git working tree. Nothing here changes its index, branch or files, or moves an existing ref."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

GIT_TIMEOUT_SECONDS = 60
FALLBACK_GIT_IDENTITY = {
    "GIT_AUTHOR_NAME": "Rehearse",
    "GIT_AUTHOR_EMAIL": "rehearse@localhost",
    "GIT_COMMITTER_NAME": "Rehearse",
    "GIT_COMMITTER_EMAIL": "rehearse@localhost",
}


class Repository:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}  # otherwise `git status` rewrites the index

    def run_git(self, *arguments: str, stdin: str = "", **environment: str) -> str:
        return subprocess.run(
            ["git", *arguments],
            cwd=self.directory,
            env=self.environment | environment,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            check=True,
            timeout=GIT_TIMEOUT_SECONDS,
        ).stdout.removesuffix("\n")

    def check_git(self, *arguments: str) -> bool:
        """Return whether the git command succeeds."""
        try:
            self.run_git(*arguments)
        except subprocess.CalledProcessError:
            return False
        return True

    def write_working_tree(self) -> str:
        """Return the tree object of the tracked files as they are on disk, built through a copy of the index."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            index_path = self.directory / self.run_git("rev-parse", "--git-path", "index")
            index_copy = shutil.copy2(index_path, temporary_directory)
            self.run_git("add", "--update", GIT_INDEX_FILE=index_copy)
            return self.run_git("write-tree", GIT_INDEX_FILE=index_copy)

    def tag_head(self, name: str, message: str) -> str:
        """Create an annotated tag of HEAD, and return its name."""

        def create_tag(tag: str) -> None:
            self.run_git("tag", "--no-sign", "-a", "--cleanup=verbatim", "-F", "-", tag, "HEAD", stdin=message + "\n")

        self._ensure_identity()
        return self._create_unique_ref("refs/tags/", name, create_tag)

    def store_snapshot(self, tree: str, name: str) -> str:
        """Commit `tree` on top of HEAD under refs/rehearse/, which `git push --tags` and `--all` skip."""
        self._ensure_identity()
        commit = self.run_git("commit-tree", "--no-gpg-sign", "-p", "HEAD", tree, stdin=f"Uncommitted edits of {name}")
        # The empty old value makes the update fail if the ref exists.
        return self._create_unique_ref(
            "", f"refs/rehearse/{name}", lambda ref: self.run_git("update-ref", ref, commit, "")
        )

    def _ensure_identity(self) -> None:
        if not (self.check_git("var", "GIT_AUTHOR_IDENT") and self.check_git("var", "GIT_COMMITTER_IDENT")):
            self.environment |= FALLBACK_GIT_IDENTITY

    def _create_unique_ref(self, prefix: str, name: str, create: Callable[[str], object]) -> str:
        """Call `create` with `name`, then `name-2` and so on, until one is not in use."""
        candidate = name
        suffix = 1
        while True:
            try:
                create(candidate)
            except subprocess.CalledProcessError:
                if not self.check_git("rev-parse", "--verify", prefix + candidate):
                    raise
                suffix += 1
                candidate = f"{name}-{suffix}"
            else:
                return candidate
