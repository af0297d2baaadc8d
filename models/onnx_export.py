"""Exporting a module to ONNX, and comparing an export's outputs with the checkpoint's."""

import logging
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rehearse.core.console import print_info
from rehearse.errors import UserError
from rehearse.models.kernels.dispatch import use_reference_kernels

EXPORT_TOLERANCE = 1e-3  # relative to an output's largest magnitude

type OutputPairs = dict[str, tuple[Tensor, Tensor]]  # by output name: the export's values, then the checkpoint's


class OnnxExportSpec(NamedTuple):
    """What a workload hands over to be traced.

    Attributes:
        module: The module to trace.
        inputs: Example values by input name, in the order of `module.forward`.
        outputs: The names of its outputs.
        dynamic_axes: The axes that may have any size, in every input.
    """

    module: nn.Module
    inputs: dict[str, Tensor]
    outputs: list[str]
    dynamic_axes: tuple[int, ...] = ()


def write_onnx(spec: OnnxExportSpec, directory: Path) -> OutputPairs:
    """Write `directory`/model.onnx, and run it in ONNX Runtime on the example inputs."""
    import onnxruntime

    directory.mkdir()
    path = directory / "model.onnx"
    _trace(spec).save(path)

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    exported = session.run(None, {name: value.numpy() for name, value in spec.inputs.items()})
    expected = spec.module(*spec.inputs.values())
    if isinstance(expected, Tensor):
        expected = [expected]
    pairs = zip(map(torch.from_numpy, exported), expected, strict=True)
    return dict(zip(spec.outputs, pairs, strict=True))


def _trace(spec: OnnxExportSpec) -> torch.onnx.ONNXProgram:
    inputs = tuple(spec.inputs.values())
    if 0 in spec.dynamic_axes:  # the exporter treats an axis of size 1 as constant
        inputs = tuple(torch.cat([x, x]) if len(x) == 1 else x for x in inputs)
    shapes = torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = dict.fromkeys(spec.dynamic_axes, torch.export.Dim.AUTO)
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), use_reference_kernels():
            program = torch.export.export(spec.module.eval(), inputs, dynamic_shapes=shapes)
            onnx_program = torch.onnx.export(
                program, input_names=list(spec.inputs), output_names=spec.outputs, verbose=False
            )
    except RuntimeError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0]
        raise UserError(f"ONNX cannot express this network: {cause}. Use `rehearse.load` from Python.") from error
    assert onnx_program is not None
    for node in onnx_program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain this machine's paths
    return onnx_program


def verify_outputs(pairs: OutputPairs, input_description: str) -> None:
    for name, (exported, expected) in pairs.items():
        if not expected.numel():
            continue
        error = float((exported.float() - expected.float()).abs().max())
        scale = float(expected.float().abs().max())
        if not error <= EXPORT_TOLERANCE * scale + 1e-6:
            raise UserError(f"The export's {name} differ from the checkpoint's by {error:.3g}, so it was not kept.")
        print_info(
            f"Checked on {input_description}: {name} within {error:.2g} of the checkpoint's, which reach {scale:.3g}"
        )
