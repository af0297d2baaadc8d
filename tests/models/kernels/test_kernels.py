import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from rehearse.models.kernels import dropout, transformer, winograd
from rehearse.models.kernels.cross_entropy import compute_summed_cross_entropy

side = st.integers(1, 13)
few = st.integers(1, 5)


def assert_near(actual, expected, tolerance=2e-5):
    for actual_value, expected_value in zip(actual, expected, strict=True):
        assert actual_value.shape == expected_value.shape
        assert (actual_value - expected_value).norm() <= tolerance * expected_value.norm() + 1e-6


def with_gradients(output, inputs):
    return output, *torch.autograd.grad(output.sin().sum(), inputs)


@given(count=few, height=side, width=side, channels=few, filters=few, chunk=st.sampled_from([1, 300, 1 << 20]))
def test_winograd_is_convolution(count, height, width, channels, filters, chunk):
    torch.manual_seed(0)
    x = torch.randn(count, height, width, channels)
    weight = torch.randn(filters, channels, 3, 3)
    grad = torch.randn(count, height, width, filters)
    expected = torch.autograd.functional.vjp(
        lambda x, weight: F.conv2d(x.permute(0, 3, 1, 2), weight, padding=1).permute(0, 2, 3, 1), (x, weight), grad
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(winograd, "CHUNK_VALUES", chunk)
        assert_near(
            [winograd.convolve(x, weight), *winograd.compute_gradients(grad, x, weight)],
            [expected[0], *expected[1]],
            1e-4,
        )
        winograd.prepare_weight(weight)
        assert_near([winograd.convolve(x, weight)], [expected[0]], 1e-4)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_masks_are_bernoulli_fresh_and_seeded(p):
    like = torch.empty(200_000)
    torch.manual_seed(0)
    first = dropout.sample_keep_mask(like, p)
    second = dropout.sample_keep_mask(like, p)
    assert first.unique().tolist() == [0, 1]
    assert first.mean() == pytest.approx(1 - p, abs=0.005)
    assert torch.corrcoef(torch.stack([first, second, first.roll(1)])).triu(1).abs().max() < 0.01
    torch.manual_seed(0)
    assert torch.equal(dropout.sample_keep_mask(like, p), first)


def test_blocks_with_dropout_match_their_definitions_under_same_mask():
    torch.manual_seed(0)
    p = 0.3
    x = torch.randn(2, 5, 8, requires_grad=True)
    first = nn.Linear(8, 12)
    second = nn.Linear(12, 8)
    layer = nn.MultiheadAttention(8, 2, p, batch_first=True)
    ignored = torch.tensor([[False] * 5, [False, False, False, True, True]])

    def dropped(values):
        return values * dropout.sample_keep_mask(values, p) / (1 - p)

    def attend():
        weights = layer.eval()(x, 2 * x, -x, ignored, average_attn_weights=False)[1]
        values = F.linear(-x, layer.in_proj_weight[16:], layer.in_proj_bias[16:]).view(2, 5, 2, 4).transpose(1, 2)
        return layer.out_proj((dropped(weights) @ values).transpose(1, 2).flatten(2))

    cases = [
        (lambda: dropout.add_with_dropout(x, x**2, p), lambda: x + dropped(x**2), []),
        (
            lambda: transformer.compute_feed_forward(x, first, second, p),
            lambda: second(dropped(first(x).relu())),
            [first, second],
        ),
        (lambda: transformer.compute_multihead_attention(layer.train(), x, 2 * x, -x, ignored), attend, [layer]),
    ]
    for fast, definition, modules in cases:
        inputs = [x, *(parameter for module in modules for parameter in module.parameters())]
        results = []
        for compute in (fast, definition):
            torch.manual_seed(1)
            results.append(with_gradients(compute(), inputs))
        assert_near(*results)


def test_fused_cross_entropy_is_pytorchs():
    x = torch.randn(70, 9, requires_grad=True)
    weight = torch.randn(30, 9, requires_grad=True)
    targets = torch.arange(70) % 30
    bias = torch.randn(30)
    own = compute_summed_cross_entropy(x, weight, bias, targets)
    plain = F.cross_entropy(x @ weight.T + bias, targets, reduction="sum")
    torch.testing.assert_close(own, plain)
    torch.testing.assert_close(*(torch.autograd.grad(loss / 3, (x, weight)) for loss in (own, plain)))
