"""ACT's exports: the run's `pretrained_model`, and the `export` command's LeRobot and ONNX formats."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from rehearse.core.console import print_info
from rehearse.core.files import staging_directory, write_json
from rehearse.datamodules.lerobot.features import get_camera_names
from rehearse.datamodules.lerobot.image_reduction import ImageReduction
from rehearse.datamodules.lerobot.module import LeRobotData
from rehearse.models.act.actor import Actor
from rehearse.models.act.lerobot_policy import (
    POLICY_DIRECTORY,
    WEIGHTS_FILENAME,
    Policy,
    move_export_files,
    remove_export_files,
    save_policy,
)
from rehearse.models.act.model_card import write_model_card, write_train_config
from rehearse.models.onnx_export import OnnxExportSpec
from rehearse.simulation.interface import SIMULATION_CONFIG_FILENAME, SimulationConfig

OUTDATED_POLICY_DIRECTORY = "pretrained_model_outdated"


@dataclass
class PolicyExport:
    """A policy with everything that its export records.

    Attributes:
        policy: LeRobot's policy.
        actor: The same weights behind Rehearse's inference path.
        absolute_joints: For relative actions, the joints that stay absolute; otherwise None.
        simulation: How to run it in a simulator, if it has one.
        data: Its DataModule, which may have no dataset.
        step: The training step of the weights.
    """

    policy: Policy
    actor: Actor
    absolute_joints: list[str] | None
    simulation: SimulationConfig | None
    data: LeRobotData
    step: int

    def write_lerobot(self, directory: Path) -> None:
        lineage = self.data.lineage
        provenance = {
            "step": self.step,
            "fps": self.actor.fps,
            "features": self.actor.features,
            "lineage": lineage.to_dict() | {"trained": lineage.trained.tolist(), "held_out": lineage.held_out.tolist()},
        }
        statistics = self.actor.normalizer.statistics
        save_policy(directory, self.policy, self.actor.features, statistics, self.absolute_joints, provenance)
        simulation = self.simulation
        if simulation and simulation != SimulationConfig(simulation.task):
            write_json(directory / SIMULATION_CONFIG_FILENAME, simulation._asdict())

    def write_into_run(self, run_directory: Path) -> None:
        directory = run_directory / POLICY_DIRECTORY
        with staging_directory(directory) as temporary_directory:
            self.write_lerobot(temporary_directory)
            move_export_files(temporary_directory, directory)
        remove_export_files(run_directory / OUTDATED_POLICY_DIRECTORY)
        print_info(f"LeRobot policy of step {self.step}: {directory}")

    def write_hub_files(self, directory: Path, repo_id: str) -> None:
        dataset_ids = [source.repo_id for source in self.data.sources if source.repo_id]
        write_model_card(directory, repo_id, self.actor, self.step, dataset_ids)
        write_train_config(directory, next(iter(dataset_ids), "local/dataset"), self.step, self.data.batch_size)

    def get_onnx_spec(self) -> OnnxExportSpec:
        inputs = self._read_example_inputs() if self.data.has_data else self._generate_example_inputs()
        return OnnxExportSpec(self.actor, {name: inputs[name][None] for name in self.actor.inputs}, ["actions"])

    def _read_example_inputs(self) -> dict[str, Tensor]:
        """Return the first evaluated observation, with the cameras' own frames."""
        episode = self.data.evaluated_episodes[0]
        frame = int(episode.get_sample_frames()[0])
        inputs = {name: torch.tensor(values[frame]) for name, values in episode.arrays.items()}
        for name, camera in zip(get_camera_names(self.actor.features), episode.cameras, strict=True):
            ((_, image),) = camera.source.decode(frame, with_neighbors=False)
            # Only a resized camera can differ in size here. The export takes the first training dataset's.
            inputs[name] = ImageReduction(size=list(self.actor.inputs[name][:2])).apply(torch.tensor(image)[None])[0]
        return inputs

    def _generate_example_inputs(self) -> dict[str, Tensor]:
        """Return vectors drawn from the training statistics, and smooth random images."""
        generator = torch.Generator().manual_seed(0)
        inputs = {}
        for name, shape in self.actor.inputs.items():
            if len(shape) == 1:
                statistics = self.actor.normalizer.statistics[name]
                inputs[name] = statistics["mean"] + statistics["std"] * torch.randn(shape, generator=generator)
            else:
                coarse_image = torch.randint(256, (1, 9, 12, 3), dtype=torch.uint8, generator=generator)
                inputs[name] = ImageReduction(size=list(shape[:2])).apply(coarse_image)[0].contiguous()
        return inputs


def set_export_aside(run_directory: Path) -> None:
    """Keep an earlier step's export from passing for the current one while training continues."""
    if (run_directory / POLICY_DIRECTORY / WEIGHTS_FILENAME).exists():
        move_export_files(run_directory / POLICY_DIRECTORY, run_directory / OUTDATED_POLICY_DIRECTORY)
        print_info(f"The earlier export is in {OUTDATED_POLICY_DIRECTORY} until this run finishes.")
