import copy

import pytest
import torch
import yaml
from torch import nn

from lerobot_data import write_dataset
from rehearse.callbacks.flops import count_flops
from run_files import NOISY, TEMPLATE, TINY_ACT, assert_same_state

pytestmark = pytest.mark.model_report


def read_report(run):
    return yaml.safe_load((run.path / "FLOPs.yaml").read_text())


def test_template_matches_count_by_formula(fit):
    run = fit(*TEMPLATE, "--trainer.max_steps=1")
    macs = 64 * 2 * 8 * 5
    assert read_report(run).items() >= {"macs": macs, "flops": 2 * macs, "macs_by_module": {"network": macs}}.items()
    assert "Conv1d(8, 2" in (run.path / "model.txt").read_text()


def test_act_matches_count_by_formula(fit, tmp_path):
    report = read_report(fit(*TINY_ACT, "--data.root", write_dataset(tmp_path / "data", cameras=())))
    width = 16
    hidden = 32
    tokens = 3
    chunk = 5
    joints = 3
    latent = 4

    def attention(queries, keys):
        return 2 * (queries + keys) * width**2 + 2 * queries * keys * width

    encoder = attention(tokens, tokens) + 2 * tokens * width * hidden
    decoder = attention(chunk, chunk) + attention(chunk, tokens) + 2 * chunk * width * hidden
    ends = (latent + 2 * joints) * width + chunk * width * joints
    assert report["macs"] - report["macs_by_operator"]["layer_norm"] == encoder + decoder + ends
    assert report["macs_by_module"]["policy.model.encoder.layers.0.self_attn"] == attention(tokens, tokens)


def test_fused_attention_is_counted():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    by_operator = count_flops(layer, torch.randn(4, 10, 8))["macs_by_operator"]
    assert by_operator["scaled_dot_product_attention"] == 2 * 10 * 10 * 8


def test_counting_disturbs_nothing():
    class StatefulLayer(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean += torch.rand(4)
            return super().forward(x)

    model = StatefulLayer(4)
    batch = torch.randn(3, 4)
    state = copy.deepcopy(model.state_dict())
    random_state = torch.get_rng_state()
    count_flops(model, batch)
    torch.testing.assert_close(model.state_dict(), state)
    assert model.training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_failed_count_is_reported_and_run_is_same(fit, monkeypatch):
    counted = fit(*NOISY)
    monkeypatch.setattr("rehearse.callbacks.flops.count_flops", lambda *_: 1 / 0)
    uncounted = fit(*NOISY)
    assert "ZeroDivisionError" in read_report(uncounted)["error"]
    assert_same_state(counted, uncounted)
