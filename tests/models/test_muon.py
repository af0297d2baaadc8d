import pytest
import torch
from torch import nn

from rehearse.models.optim.muon import MuonWithAdamW, orthogonalize


def setup():
    torch.manual_seed(0)
    weights = [nn.Parameter(torch.randn(shape) / 100) for shape in ((24, 8), (8, 24), (8, 24), (5,))]
    groups = [{"params": weights[:3], "muon": True, "lr": 0.02}, {"params": weights[3:]}]
    return weights, MuonWithAdamW(groups, torch.float32, lr=0.01, weight_decay=0.1)


def test_model_follows_pytorchs_muon_and_adamw():
    own, optimizer = setup()
    expected, _ = setup()
    muon = torch.optim.Muon(expected[:3], 0.02, weight_decay=0.1, momentum=0.9)
    adamw = torch.optim.AdamW(expected[3:], 0.01, weight_decay=0.1)
    for scale in (1.0, 8.0, 2.0):
        for first, second in zip(own, expected, strict=True):
            second.grad = torch.randn_like(second)
            first.grad = second.grad * scale
        optimizer.grad_scale = torch.tensor(scale)
        for each in (optimizer, muon, adamw):
            each.step()
    for first, second in zip(own, expected, strict=True):
        assert (first - second).norm() < 0.03 * second.norm()  # PyTorch's works in bf16


def test_step_marked_bad_changes_nothing():
    weights, optimizer = setup()
    before, _ = setup()
    for weight in weights:
        weight.grad = torch.full_like(weight, torch.nan)
    optimizer.found_inf = torch.ones(())
    optimizer.step()
    torch.testing.assert_close(weights, before, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_gram_iteration_equals_the_direct_one(rank):
    torch.manual_seed(0)
    matrices = torch.randn(2, 64, rank) @ torch.randn(2, rank, 256)
    expected = orthogonalize(matrices.double(), torch.float64)
    assert (orthogonalize(matrices, torch.float32) - expected).norm() < 5e-3 * expected.norm()


def test_convolution_is_updated_as_its_flattened_matrix():
    torch.manual_seed(0)
    weight, gradient = torch.randn(2, 8, 4, 3, 3)
    results = []
    for convert in (lambda x: x.flatten(1).clone(), lambda x: x.contiguous(memory_format=torch.channels_last)):
        parameter = torch.nn.Parameter(convert(weight))
        parameter.grad = convert(gradient)
        MuonWithAdamW([{"params": [parameter], "muon": True}], "32-true", lr=0.1).step()
        results.append(parameter.flatten(1))
    torch.testing.assert_close(*results)
