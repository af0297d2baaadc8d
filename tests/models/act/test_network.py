"""The tuned forward pass against LeRobot's own."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch

from rehearse.core.devices import has_native_bf16
from rehearse.models.act import network
from rehearse.models.act.lerobot_policy import build_policy
from rehearse.models.act.narrow_backbone import pad_to_stock_width
from rehearse.models.kernels import winograd
from rehearse.models.kernels.dispatch import use_reference_kernels

SMALL = {"chunk_size": 6, "n_action_steps": 6, "dim_model": 32, "n_heads": 4, "dim_feedforward": 48, "dropout": 0.0}
SMALL |= {"n_encoder_layers": 2, "n_decoder_layers": 2, "n_vae_encoder_layers": 2, "latent_dim": 4}
STATE = {"observation.state": [5]}
ENVIRONMENT = {"observation.environment_state": [2]}
CAMERAS = {"observation.images.a": [3, 64, 72], "observation.images.b": [3, 35, 50]}


def make_policy(inputs, **settings):
    torch.manual_seed(0)
    policy = build_policy(
        {name: {"shape": shape} for name, shape in (inputs | {"action": [3]}).items()}, **SMALL | settings
    )
    for name, buffer in policy.named_buffers():  # a fresh batch norm would be the identity
        if "backbone" in name:
            buffer.uniform_(0.5, 1.2) if name.endswith(("weight", "var")) else buffer.normal_(0, 0.2)
    return policy


def make_batch(inputs):
    batch = {name: torch.randn(3, *shape) for name, shape in inputs.items()}
    action = batch["observation.state"][:, None, :3] * torch.linspace(0, 1, 6)[:, None] + 0.1 * torch.randn(3, 6, 3)
    return batch | {"action": action, "action_is_pad": torch.arange(6) >= torch.tensor([[6], [1], [4]])}


def get_observation(batch):
    images = [value for name, value in batch.items() if "images" in name]
    return network.NormalizedObservation(batch["observation.state"], batch.get("observation.environment_state"), images)


def compute_tuned_loss(policy, batch):
    is_pad = batch["action_is_pad"]
    return network.compute_losses(policy.model, get_observation(batch), batch["action"], is_pad, (~is_pad).sum())[
        "loss"
    ]


def compute_stock_loss(policy, batch):
    return policy(batch)[0]


def compute_loss_and_gradients(loss_function, policy, batch):
    torch.manual_seed(1)
    loss = loss_function(policy, batch)
    return loss.item(), torch.autograd.grad(loss, list(policy.parameters()))


@pytest.mark.parametrize("path", ["direct", "winograd", "reference"])
@pytest.mark.parametrize(
    ("inputs", "settings"),
    [
        (STATE | CAMERAS, {}),
        (STATE | ENVIRONMENT | dict.fromkeys(CAMERAS, (3, 35, 50)), {"pre_norm": True}),
        (STATE | ENVIRONMENT, {"use_vae": False}),
    ],
    ids=["cameras", "pre-norm", "no camera or VAE"],
)
def test_loss_gradients_and_actions_match_in_fp32(monkeypatch, path, inputs, settings):
    monkeypatch.setattr(winograd, "MIN_TILE_COUNT", 0 if path == "winograd" else 10**9)
    policy = make_policy(inputs, **settings)
    batch = make_batch(inputs)
    expected_loss, expected_gradients = compute_loss_and_gradients(compute_stock_loss, policy, batch)
    with use_reference_kernels() if path == "reference" else nullcontext():
        loss, gradients = compute_loss_and_gradients(compute_tuned_loss, policy, batch)
        with torch.inference_mode():
            actions = network.predict_actions(policy.eval().model, get_observation(batch))
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for (name, _), actual, expected in zip(policy.named_parameters(), gradients, expected_gradients, strict=True):
        # A ReLU that rounding tips over zero moves a backbone gradient by more than rounding does.
        assert (actual - expected).norm() <= (2e-2 if "backbone" in name else 1e-3) * expected.norm() + 1e-6, name
    torch.testing.assert_close(actions, policy.predict_action_chunk(batch), atol=1e-4, rtol=0)


@pytest.mark.skipif(not has_native_bf16("cpu"), reason="this CPU has no native bf16")
def test_bf16_is_as_close_to_fp32_as_lerobots_bf16():
    policy = make_policy(STATE | CAMERAS, use_vae=False)
    batch = make_batch(STATE | CAMERAS)

    def compute_gradient(loss_function, bf16):
        under_autocast = torch.autocast("cpu", enabled=bf16)(loss_function)
        return torch.cat([part.flatten() for part in compute_loss_and_gradients(under_autocast, policy, batch)[1]])

    exact = compute_gradient(compute_stock_loss, False)
    assert (compute_gradient(compute_tuned_loss, True) - exact).norm() < 1.5 * (
        compute_gradient(compute_stock_loss, True) - exact
    ).norm()


@pytest.mark.parametrize(("depth", "width"), [("resnet18", 12), ("resnet50", 5)])
def test_narrow_backbone_padded_with_zeros_acts_the_same_in_lerobots_network(depth, width):
    narrow = make_policy(STATE | CAMERAS, vision_backbone=depth, backbone_width=width).eval()
    stock = make_policy(STATE | CAMERAS, vision_backbone=depth)
    stock.load_state_dict(pad_to_stock_width(narrow.state_dict()))
    batch = make_batch(STATE | CAMERAS)
    with torch.inference_mode():
        actions = network.predict_actions(narrow.model, get_observation(batch))
    assert len(narrow.model.backbone.conv1.weight) == width
    torch.testing.assert_close(actions, stock.predict_action_chunk(batch), atol=1e-4, rtol=0)


def test_robust_loss_follows_its_formula_and_tends_to_l1():
    policy = make_policy(STATE | ENVIRONMENT, use_vae=False)
    batch = make_batch(STATE | ENVIRONMENT)
    is_pad = batch["action_is_pad"]
    arguments = (policy.model, get_observation(batch), batch["action"], is_pad, (~is_pad).sum())
    errors = (policy.predict_action_chunk(batch) - batch["action"]).abs()
    expected = (
        sum(count * 0.1 * math.log1p(row[:count].mean() / 0.1) for row, count in zip(errors, [6, 1, 4], strict=True))
        / 11
    )
    assert network.compute_losses(*arguments, 0.1)["loss"].item() == pytest.approx(expected, rel=1e-5)
    losses = network.compute_losses(*arguments, 1e6)
    assert losses["loss"].item() == pytest.approx(losses["l1_loss"].item(), rel=1e-5)


def test_three_hundred_steps_follow_lerobots_curve():
    inputs = STATE | ENVIRONMENT
    curves = []
    start = make_policy(inputs)
    for loss_function in (compute_stock_loss, compute_tuned_loss):
        policy = copy.deepcopy(start)
        curve = []
        optimizer = torch.optim.AdamW(policy.parameters(), 3e-4, fused=loss_function is compute_tuned_loss)
        torch.manual_seed(1)
        for _ in range(300):
            optimizer.zero_grad()
            loss = loss_function(policy, make_batch(inputs))
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(torch.tensor(curve).view(15, 20).mean(1))
    assert curves[0][-1] < curves[0][0] / 5
    torch.testing.assert_close(curves[1], curves[0], rtol=0.02, atol=0)
