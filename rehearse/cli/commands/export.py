"""The `export` command. It runs as a validation that stops at its first batch."""

import argparse
import pkgutil
import tempfile
from contextlib import suppress
from pathlib import Path

from rehearse.core.files import expand_user, is_populated
from rehearse.errors import UserError

# An export is compared with the checkpoint in fp32 on the CPU, and tracing needs ordinary tensors.
FIXED_FLAGS = ["--trainer.accelerator=cpu", "--trainer.precision=32-true", "--trainer.inference_mode=false"]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rehearse export",
        description="Write a model for deployment, and verify it against the checkpoint.",
        epilog="The flags of `validate` apply too, such as --data.root if the data has moved, and --print_config.",
        allow_abbrev=False,
        exit_on_error=False,
    )
    parser.add_argument("--ckpt_path", help="A checkpoint, or a run's directory for its policy.")
    parser.add_argument("--format", choices=["lerobot", "onnx"], type=str.lower, help="lerobot is for ACT only.")
    parser.add_argument("--output", type=Path, help="A new or empty directory. Optional with --push_to_hub.")
    parser.add_argument("--push_to_hub", metavar="REPO_ID", help="Upload the verified export to this Hub repository.")
    parser.add_argument("--public", action="store_true", help="Create that repository as public, not private.")
    options, flags = parser.parse_known_args(argv)

    with tempfile.TemporaryDirectory() as temporary_directory:
        if options.push_to_hub:
            options.format = options.format or "lerobot"
            options.output = options.output or Path(temporary_directory, "export")
        output_directory = expand_user(options.output or Path()).absolute()
        if "--print_config" not in flags:
            _check_options(options, output_directory)
        _export(options, output_directory, flags)
        if options.push_to_hub:
            _upload(output_directory, options.push_to_hub, options.public)


def _check_options(options: argparse.Namespace, output_directory: Path) -> None:
    if missing := [f"--{name}" for name in ("ckpt_path", "format", "output") if getattr(options, name) is None]:
        raise UserError(f"`export` needs {' and '.join(missing)}. --help describes them.")
    if is_populated(output_directory):
        raise UserError(f"{output_directory} is in use. Give --output a new or empty directory.")
    if file := next((parent for parent in output_directory.parents if parent.is_file()), None):
        raise UserError(f"{file} is a file, so it cannot hold {output_directory}. Give another --output.")


def _export(options: argparse.Namespace, output_directory: Path, flags: list[str]) -> None:
    from rehearse.callbacks.export import Export, ExportFinished
    from rehearse.cli.arguments import resolve_arguments
    from rehearse.cli.lightning_cli import RehearseCLI

    if options.ckpt_path:
        flags = [f"--ckpt_path={options.ckpt_path}", *flags]
    arguments = resolve_arguments(["validate", *flags, *FIXED_FLAGS])
    export = Export(options.format, output_directory, options.push_to_hub)
    if arguments.checkpoint_config and options.format:
        export.require_format(pkgutil.resolve_name(arguments.checkpoint_config["model"]["class_path"]))
    with suppress(ExportFinished):
        RehearseCLI(arguments, export)


def _upload(directory: Path, repo_id: str, is_public: bool) -> None:
    from huggingface_hub import HfApi

    from rehearse.core.hub import call_hub

    def upload() -> str:
        api = HfApi()
        url = api.create_repo(repo_id, private=not is_public, exist_ok=True)
        # An existing repository keeps its visibility, so without --public it must not be a public one.
        if not is_public and not api.model_info(url.repo_id).private:
            raise UserError(f"{repo_id} already exists and is public. Add --public to upload to it anyway.")
        api.upload_folder(repo_id=url.repo_id, folder_path=directory, commit_message="Upload the policy")
        return str(url)

    print(f"Uploaded: {call_hub(upload, f'model {repo_id}', 'Uploading needs a token with write access.')}")
