"""The optional hooks of a workload, as structural protocols. A plain `LightningModule` may define any subset."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from rehearse.models.accelerated_step import AcceleratedStep
from rehearse.models.onnx_export import OnnxExportSpec, OutputPairs


@runtime_checkable
class HasArchitecture(Protocol):
    """Names the arguments that determine what the weights mean. A resume keeps them and `--init_from` inherits them."""

    ARCHITECTURE: ClassVar[tuple[str, ...]]


@runtime_checkable
class HasMonitor(Protocol):
    """Names the validation metric that chooses best.ckpt."""

    monitor: str


@runtime_checkable
class HasMonitorMode(Protocol):
    """Says whether the lowest or the highest value of `monitor` is best."""

    monitor_mode: Literal["min", "max"]


@runtime_checkable
class HasPolicyRule(Protocol):
    """Says which checkpoint stands for the run. The default is "best"."""

    policy_rule: Literal["best", "last"]


@runtime_checkable
class HasResultsDirectory(Protocol):
    """Receives the output directory of an evaluation before it starts."""

    results_folder: Path | None


@runtime_checkable
class SupportsReport(Protocol):
    def report(self, directory: Path, /) -> dict[str, Any]:
        """Write plots into `directory` and return extra entries for results.json. Called on rank 0."""


@runtime_checkable
class SupportsFlopCount(Protocol):
    def forward_for_flops(self, batch: Any, /) -> Any:
        """Run inference on a batch of one sample."""


@runtime_checkable
class SupportsPretrained(Protocol):
    def load_pretrained(self, missing_keys: list[str], /) -> None:
        """Fill whichever of `missing_keys` has a pretrained source. Called for a new run only."""


@runtime_checkable
class SupportsWeightDirectory(Protocol):
    def weights_in_folder(self, directory: Path, /) -> dict[str, Tensor]:
        """Return a state dict for `--init_from` from a directory in the model's own format."""


@runtime_checkable
class SupportsWeightConversion(Protocol):
    def weights_in_checkpoint(self, checkpoint: dict[str, Any], /) -> dict[str, Tensor]:
        """Return the state dict that `--init_from` takes from another run's checkpoint."""


@runtime_checkable
class SupportsFinalExport(Protocol):
    def export(self, run_directory: Path, /) -> None:
        """Write a deployable model. The module holds the weights of the run's policy. Called on rank 0."""


@runtime_checkable
class SupportsExportInvalidation(Protocol):
    def invalidate_export(self, run_directory: Path, /) -> None:
        """Set aside what `export` wrote, because training continues past it. Called on rank 0."""


@runtime_checkable
class SupportsOnnx(Protocol):
    def onnx_graph(self, batch: Any, /) -> OnnxExportSpec:
        """Return the module to trace, with example inputs taken from a validation batch."""


@runtime_checkable
class SupportsLeRobotExport(Protocol):
    def export_lerobot(self, directory: Path, batch: Any, /) -> OutputPairs:
        """Write a LeRobot policy, and return its outputs beside the checkpoint's on `batch`."""

    def write_hub_files(self, directory: Path, repo_id: str, /) -> None:
        """Add the model card and the training config to an export that will be uploaded."""


@runtime_checkable
class SupportsInference(Protocol):
    def for_inference(self, checkpoint: dict[str, Any], device: torch.device, bf16: bool, /) -> Any:
        """Return the object that `rehearse.load` gives to the user."""


@runtime_checkable
class SupportsAcceleratedStep(Protocol):
    """A model whose `training_step` returns `accelerated_step(self, *self.get_step_inputs(batch))`."""

    accelerated_step: AcceleratedStep

    def get_step_inputs(self, batch: Any, /) -> tuple[Any, ...]:
        """Return the arguments of `compute_losses`. Collectives belong here, outside the captured region."""

    def compute_losses(self, *inputs: Any) -> dict[str, Tensor]:
        """Return "loss" and any detached scalars to log, without a host sync."""
