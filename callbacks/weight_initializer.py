"""The weights that a new run starts from."""

from pathlib import Path
from typing import override

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from rehearse.core.console import print_info, print_warning
from rehearse.core.formatting import format_truncated_list
from rehearse.errors import UserError
from rehearse.models.hooks import SupportsPretrained, SupportsWeightConversion, SupportsWeightDirectory
from rehearse.storage.checkpoint_io import get_metadata, read_checkpoint


class WeightInitializer(Callback):
    """Loads the matching tensors from `--init_from`, then lets the model fetch pretrained weights for the rest."""

    def __init__(self, source: Path | None) -> None:
        self.source = source

    @override
    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        missing_keys = _load_matching_weights(pl_module, self.source) if self.source else list(pl_module.state_dict())
        if isinstance(pl_module, SupportsPretrained):
            pl_module.load_pretrained(missing_keys)


def _read_source_state(module: LightningModule, source: Path) -> tuple[dict[str, Tensor], str]:
    """Return the state dict in `source`, and a description of its origin."""
    if source.is_dir() and isinstance(module, SupportsWeightDirectory):
        return module.weights_in_folder(source), str(source)
    checkpoint = read_checkpoint(source, mmap=True)
    origin = get_metadata(checkpoint).get("converted_from", str(source))
    if isinstance(module, SupportsWeightConversion):
        return module.weights_in_checkpoint(checkpoint), origin
    return checkpoint["state_dict"], origin


def _load_matching_weights(module: LightningModule, source: Path) -> list[str]:
    """Load the tensors whose name and shape match, and return the names of the others."""
    source_state, origin = _read_source_state(module, source)
    state = module.state_dict()
    matching_state = {
        name: value for name, value in source_state.items() if name in state and state[name].shape == value.shape
    }
    if not matching_state:
        raise UserError(f"None of the weights in {origin} fit this network. Give --init_from a model like this one.")
    module.load_state_dict(matching_state, strict=False)
    print_info(f"Initial weights: {len(matching_state)} of {len(state)} tensors from {origin}")

    missing_keys = [name for name in state if name not in matching_state]
    mismatched_keys = {
        "have another shape in the source": [name for name in missing_keys if name in source_state],
        "are missing from the source": [name for name in missing_keys if name not in source_state],
        "of the source are not used by this network": [name for name in source_state if name not in state],
    }
    for reason, names in mismatched_keys.items():
        if names:
            print_warning(f"{len(names)} tensors {reason}: {format_truncated_list(names, 12)}")
    return missing_keys
