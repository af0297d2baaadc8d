"""`inspect`: find the faulty episodes of a LeRobot dataset."""

from inspect import signature
from pathlib import Path

from jsonargparse import ArgumentParser

from rehearse.core.files import expand_user
from rehearse.errors import UserError

DATA_FLAGS = {
    "root",
    "repo_id",
    "revision",
    "episodes",
    "exclude_episodes",
    "action_keys",
    "state_keys",
    "camera_keys",
    "rename_map",
    "image_size",
}


def main(argv: list[str]) -> None:
    from rehearse.datamodules.lerobot.inspection.report import inspect_dataset
    from rehearse.datamodules.lerobot.module import LeRobotData

    parser = ArgumentParser(prog="rehearse inspect", description=__doc__, exit_on_error=False)
    parameters = {name for cls in LeRobotData.__mro__[:2] for name in signature(cls).parameters}
    parser.add_class_arguments(LeRobotData, "data", skip=parameters - DATA_FLAGS)
    parser.add_argument("--output", type=Path, default=Path("logs/inspect"), help="For report.html and report.json.")
    options = parser.parse_args(argv)
    arguments = options.data.as_dict()
    if root := arguments["root"]:
        arguments["root"] = [expand_user(path) for path in (root if isinstance(root, list) else [root])]
    data = LeRobotData(**arguments)
    if not data.sources:
        raise UserError("There is no dataset. Give its directory as --data.root or its Hub id as --data.repo_id.")
    output_directory = expand_user(options.output).resolve()
    if any(source.root and output_directory.is_relative_to(source.root.resolve()) for source in data.sources):
        raise UserError(f"{output_directory} is inside the dataset, which is only read. Give another --output.")
    inspect_dataset(data, output_directory)
