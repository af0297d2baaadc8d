import sys
from pathlib import Path

import pytest
import torch
import yaml

from run_files import TEMPLATE

UNTRUSTED_SOURCE = """
from pathlib import Path
from torch import nn
Path("imported").touch()
class Network(nn.Conv1d):
    def __init__(self):
        super().__init__(8, 2, 5, padding=2)
"""
SPEC = {"class_path": "untrusted_module.Network"}


@pytest.fixture(autouse=True)
def untrusted_module():
    Path("untrusted_module.py").write_text(UNTRUSTED_SOURCE)
    Path("spec.yaml").write_text(yaml.safe_dump(SPEC))
    yield
    sys.modules.pop("untrusted_module", None)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model.class_path", "untrusted_module.Network"),
        ("model", "untrusted_module.Network"),
        ("model", "spec.yaml"),
        ("data", '{"class_path": "untrusted_module.Network"}'),
        ("model.init_args.network", SPEC),
        ("model.init_args.network", "untrusted_module.Network"),
        ("model.init_args", "spec.yaml"),
        ("model.dict_kwargs", {"network": SPEC}),
        ("model.class_path", "rehearse.callbacks.git_tag.Path"),
        ("trainer.callbacks", ["untrusted_module.Network"]),
        ("trainer.plugins", SPEC),
        (
            "trainer.strategy",
            {"class_path": "pytorch_lightning.strategies.DDPStrategy", "init_args": {"ddp_comm_hook": "os.system"}},
        ),
    ],
)
def test_checkpoint_cannot_import_what_it_names(fit, run_cli_error, key, value):
    checkpoint = fit(*TEMPLATE, "--trainer.max_steps=1").checkpoint
    config = section = yaml.safe_load(checkpoint["rehearse"]["config"])
    *parents, key = key.split(".")
    for parent in parents:
        section = section[parent]
    section[key] = value
    checkpoint["rehearse"]["config"] = yaml.safe_dump(config)
    torch.save(checkpoint, "gift.ckpt")
    assert "not part of Rehearse" in run_cli_error("fit", "--ckpt_path=gift.ckpt", "--trainer.max_steps=2")
    assert not Path("imported").exists()


def test_config_beside_checkpoint_is_not_read(fit, run_cli_ok):
    run = fit(*TEMPLATE, "--trainer.max_steps=1")
    (run.path / "config.yaml").write_text(yaml.safe_dump({"model": SPEC}))
    run_cli_ok("test", "--ckpt_path", run.last)
    assert not Path("imported").exists()


def test_class_that_user_names_is_imported(fit, run_cli_ok, run_cli_error):
    run = fit(*TEMPLATE, "--trainer.max_steps=1", "--model.network=untrusted_module.Network")
    assert "--trust" in run_cli_error("test", "--ckpt_path", run.last)
    run_cli_ok("test", "--ckpt_path", run.last, "--trust=untrusted_module.Network")
    run_cli_ok("test", "--ckpt_path", run.last, "--config", run.path / "config.yaml")
    assert len(list(run.path.glob("epoch0/*/results.json"))) == 2
