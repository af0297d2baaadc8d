"""What a machine without a GPU can prove about the accelerated step."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._pytree import tree_map_only

from lane_data import TINY_LANES, write_roads
from poetry_data import TINY_POETRY, write_poems
from rehearse.callbacks.step_acceleration import StepAccelerator
from rehearse.models.accelerated_step import _PrecomputedGradients, call_compute_losses
from rehearse.models.kernels.dispatch import use_reference_kernels
from run_files import TINY_ACT, assert_same_state


@pytest.fixture
def act_flags(dataset):
    return [*TINY_ACT, f"--data.root={dataset}", "--model.augmentation.enabled=true", "--model.relative_actions=true"]


@pytest.fixture(params=["act", "lanes", "poetry"])
def model_and_inputs(request, act_flags, fit, monkeypatch):
    """A model after three steps, and the inputs of each."""
    write_roads("roads", "VIL-100")
    flags = {
        "act": act_flags,
        "lanes": [*TINY_LANES, "--data.root=roads"],
        "poetry": [*TINY_POETRY, f"--data.path={write_poems('poems.json')}", "--data.batch_size=12"],
    }[request.param]
    steps = []

    def record_inputs(callback, trainer, model, batch, batch_index):
        steps.append((model, model.get_step_inputs(batch)))

    monkeypatch.setattr(StepAccelerator, "on_train_batch_start", record_inputs)
    fit(*flags, "--trainer.max_steps=3", "--trainer.limit_val_batches=0")
    return steps[0][0].train(), [inputs for _, inputs in steps]


def test_step_has_no_host_sync_and_no_stray_cpu_tensor(model_and_inputs, monkeypatch):
    """A meta tensor has no values to read, and cannot be combined with a CPU tensor."""
    model, inputs = model_and_inputs
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)
    monkeypatch.setattr(torch, "get_autocast_dtype", lambda *_: torch.float32)
    model.zero_grad()
    model.to("meta").compute_losses(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), inputs[0]))["loss"].backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


def test_step_compiles_to_one_graph_for_all_batches(model_and_inputs):
    model, inputs = model_and_inputs
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    is_dynamic = not model.accelerated_step.has_static_shapes
    compiled = torch.compile(call_compute_losses, fullgraph=True, backend=record_graph, dynamic=is_dynamic)
    with use_reference_kernels():
        for step_inputs in inputs:
            torch.manual_seed(0)
            expected = call_compute_losses(model, *step_inputs)["loss"]
            torch.manual_seed(0)
            torch.testing.assert_close(compiled(model, *step_inputs)["loss"], expected)
    assert len(graphs) == 1


def scale_loss(model, *inputs):
    return {"loss": 1.1 * call_compute_losses(model, *inputs)["loss"]}


def corrupt_one_gradient(model, *inputs):
    bias_sum = model.policy.model.action_head.bias.sum()
    return {"loss": call_compute_losses(model, *inputs)["loss"] + 10 * (bias_sum - bias_sum.detach())}


def raise_error(model, *inputs):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("compiled", "path", "message"),
    [
        (call_compute_losses, "compiled", "verified against the eager step"),
        (scale_loss, "eager", "its loss is"),
        (corrupt_one_gradient, "eager", "its gradients differ"),
        (raise_error, "eager", "no kernel image"),
    ],
)
def test_path_is_adopted_only_if_it_matches(act_flags, fit, run_cli_ok, monkeypatch, compiled, path, message):
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compiled)
    result = run_cli_ok("fit", *act_flags, "--model.compile=true")
    assert message in result.output
    assert result.run.record["step_path"] == path
    assert_same_state(result.run, fit(*act_flags, "--model.compile=false"))


def test_compiler_abort_does_not_recur_on_resume(act_flags, start_process, run_cli_ok, monkeypatch):
    program = (
        "import os, torch, rehearse.cli\ntorch.compile = lambda *a, **k: lambda *a: os._exit(134)\nrehearse.cli.main()"
    )
    process = start_process("fit", *act_flags, "--model.compile=true", program=["-c", program])
    assert process.wait(180) == 134
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: lambda *_: pytest.fail("it compiled again"))
    result = run_cli_ok("fit", "--ckpt_path=logs/ACT/version_0")
    assert "an earlier command died" in result.output
    assert result.run.record["status"] == "finished"


def test_precomputed_gradients_scale_and_accumulate():
    parameter = torch.nn.Parameter(torch.zeros(2))
    buffer = torch.ones(2)
    for value in (2, 4):  # as two replays overwrite the graph's output
        (_PrecomputedGradients.apply(torch.tensor(1.0), [buffer.fill_(value)], parameter) / 2).backward()
    assert parameter.grad.tolist() == [3, 3]
