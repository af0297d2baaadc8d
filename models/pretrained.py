"""Pretrained backbone weights from the Hugging Face Hub."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from rehearse.core.files import wrap_read_errors
from rehearse.errors import UserError

RESNET18 = "timm/resnet18.tv_in1k"  # torchvision's IMAGENET1K_V1 weights


def load_backbone(model: nn.Module, module_path: str, source: str | None, missing_keys: list[str]) -> None:
    """Fill those weights of the ResNet at `module_path` in `model` that `missing_keys` names."""
    names = [key.removeprefix(f"{module_path}.") for key in missing_keys if key.startswith(f"{module_path}.")]
    if not names or source is None:
        return
    backbone = model.get_submodule(module_path)
    state = backbone.state_dict()
    pretrained_state = _read_weights(source)
    for name in names:
        if name not in pretrained_state or pretrained_state[name].shape != state[name].shape:
            raise UserError(f"{source} lacks {name}. Give --model.pretrained_backbone a ResNet of the model's size.")
    backbone.load_state_dict({name: pretrained_state[name] for name in names}, strict=False)


def _read_weights(source: str) -> dict[str, Tensor]:
    """Read a safetensors file or a Hub repository. A repository that was downloaded before needs no network."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    from rehearse.core.hub import call_hub

    hint = "Give --model.pretrained_backbone a local .safetensors file, or null to start from random weights."
    with wrap_read_errors(source, "a safetensors file or a Hub id", hint):
        path = source if Path(source).is_file() else try_to_load_from_cache(source, "model.safetensors")
        if not isinstance(path, str):
            path = call_hub(partial(hf_hub_download, source, "model.safetensors"), f"model {source}", hint)
        try:
            return load_file(path)
        except SafetensorError as error:
            raise ValueError(error) from error
