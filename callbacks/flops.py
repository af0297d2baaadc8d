"""model.txt and FLOPs.yaml."""

import copy
import math
import warnings
from typing import Any

import torch
import yaml
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor, nn

from rehearse.core.console import print_info, print_warning
from rehearse.core.files import write_text_atomically
from rehearse.core.rng import preserve_rng_state
from rehearse.models.hooks import SupportsFlopCount
from rehearse.storage.run_directory import RunDirectory

UNIT = "one forward pass of one sample in evaluation mode; a MAC is a multiply-add, which is two FLOPs"


class ModelReport(Callback):
    """Describes the model, and counts its FLOPs on the first sample of the first batch.

    The model is called on the batch, or on its first item if that is a plain tuple or list. A model that needs
    another call defines `forward_for_flops(batch)`.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory
        self.is_pending = True

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if not self.is_pending:
            return
        self.is_pending = False
        if not trainer.is_global_zero or (self.directory.path / "FLOPs.yaml").exists():
            return
        parameters = sum(parameter.numel() for parameter in pl_module.parameters())
        write_text_atomically(self.directory.path / "model.txt", f"{pl_module}\n\nParameters: {parameters:,}\n")
        try:
            report = count_flops(pl_module, batch)
            print_info(f"Model: {parameters:,} parameters, {report['flops'] / 1e9:.4g} GFLOP to infer one sample")
        except Exception as error:  # noqa: BLE001  # a model that cannot be traced can still be trained
            report = {"error": f"{type(error).__name__}: {error}"}
            print_warning("FLOPs could not be counted; FLOPs.yaml says why.")
        write_text_atomically(
            self.directory.path / "FLOPs.yaml", yaml.safe_dump({"parameters": parameters} | report, sort_keys=False)
        )


class _SingleSampleForward(nn.Module):
    def __init__(self, model: nn.Module, batch: Any) -> None:
        super().__init__()
        self.model = model
        self.batch = apply_to_collection(batch, Tensor, lambda x: x[:1].clone() if x.ndim else x)

    def forward(self) -> Any:
        if isinstance(self.model, SupportsFlopCount):
            return self.model.forward_for_flops(self.batch)
        return self.model(self.batch[0] if type(self.batch) in (tuple, list) else self.batch)


def count_flops(model: nn.Module, batch: Any) -> dict[str, Any]:
    """Count on an uncompiled copy. Gradients are enabled, since PyTorch's fused inference path hides attention."""
    device = next(model.parameters(), torch.empty(0)).device
    with warnings.catch_warnings(action="ignore"), preserve_rng_state(device), torch.enable_grad():
        from fvcore.nn import FlopCountAnalysis

        analysis = FlopCountAnalysis(_SingleSampleForward(copy.deepcopy(model), batch).eval(), ())
        analysis.set_op_handle("aten::scaled_dot_product_attention", _count_attention_macs)
        analysis.set_op_handle("aten::baddbmm", _count_baddbmm_macs)
        analysis.set_op_handle("aten::_convolution_mode", _count_convolution_macs)
        analysis.unsupported_ops_warnings(False).uncalled_modules_warnings(False)
        macs = int(analysis.total())
    return {
        "unit": UNIT,
        "macs": macs,
        "flops": 2 * macs,
        "macs_by_operator": {name: int(count) for name, count in analysis.by_operator().items()},
        "macs_by_module": {
            name.removeprefix("model."): int(count)
            for name, count in analysis.by_module().items()
            if count and name.startswith("model.")
        },
        "uncounted_operators": dict(analysis.unsupported_ops()),
    }


def _count_attention_macs(inputs: list[Any], outputs: list[Any]) -> int:
    query, key, value = (tensor.type().sizes() for tensor in inputs[:3])
    return int(math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))


def _count_baddbmm_macs(inputs: list[Any], outputs: list[Any]) -> int:
    left, right = (tensor.type().sizes() for tensor in inputs[1:3])
    return int(math.prod(left) * right[-1])


def _count_convolution_macs(inputs: list[Any], outputs: list[Any]) -> int:
    """Count a convolution with padding="same"."""
    return int(math.prod(outputs[0].type().sizes()) * math.prod(inputs[1].type().sizes()[1:]))
