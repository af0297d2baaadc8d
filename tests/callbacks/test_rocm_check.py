"""No AMD GPU is used: PyTorch's answers are substituted, and the probe computes on the CPU."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rehearse.callbacks import rocm_check, rocm_install, rocm_probe
from rehearse.cli import hardware
from rehearse.core.devices import has_native_bf16
from run_files import PROJECT

RECIPE = ["fit", "--config=configs/act_rocm.yaml"]


@pytest.fixture
def rocm(monkeypatch, tmp_path):
    """A machine with one working card. Returns a function that breaks something in the probe's process."""
    monkeypatch.setattr(torch.version, "hip", "7.2.0")
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda index: "Radeon Test",
        "get_device_properties": lambda index: SimpleNamespace(gcnArchName="gfx1201"),
        "get_arch_list": lambda: ["gfx90a", "gfx1100"],
        "manual_seed_all": lambda seed: None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, answer)
    monkeypatch.setattr(rocm_check, "KERNEL_DRIVER", tmp_path / "kfd")
    monkeypatch.setattr(rocm_check, "WSL_DRIVER", tmp_path / "dxg")
    monkeypatch.setattr(rocm_check, "RENDER_NODES", tmp_path / "dri")
    real_probe = rocm_check.run_probe
    monkeypatch.setattr(rocm_check, "run_probe", lambda device, dtype: real_probe("cpu", dtype))

    def patch_probe(code):
        (tmp_path / "sitecustomize.py").write_text(f"import os, torch, torch.nn.functional as F\n{code}")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return patch_probe


@pytest.fixture(autouse=True)
def nothing_is_started(monkeypatch):
    monkeypatch.setattr("rehearse.datamodules.lerobot.hub.download_dataset", lambda *_: pytest.fail("it downloaded"))
    yield
    assert not Path("logs").exists()
    assert not Path("cache").exists()


def test_another_build_is_rejected(run_cli_error, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    message = run_cli_error(*RECIPE)
    assert "torch.version.hip is not set" in message
    assert "rocm10.0" in message
    assert "--no-sync" in message


def test_each_reason_for_invisible_gpu_has_its_remedy(rocm, run_cli_error, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name in rocm_check.VISIBILITY_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    assert "amdgpu driver" in run_cli_error(*RECIPE)
    rocm_check.WSL_DRIVER.touch()
    assert "WSL" in run_cli_error(*RECIPE)
    rocm_check.WSL_DRIVER.unlink()
    rocm_check.KERNEL_DRIVER.touch()
    assert "rocminfo" in run_cli_error(*RECIPE)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "7")
    assert "HIP_VISIBLE_DEVICES=7" in run_cli_error(*RECIPE)
    access = rocm_check.os.access
    monkeypatch.setattr(rocm_check.os, "access", lambda path, mode: access(path, mode) and Path(path).name != "kfd")
    assert "usermod -aG render,video" in run_cli_error(*RECIPE)


@pytest.mark.parametrize("devices", ["[3]", "0,3", "4"])
def test_missing_index_is_rejected(rocm, run_cli_error, devices):
    assert "does not exist; PyTorch sees 0: Radeon Test" in run_cli_error(*RECIPE, f"--trainer.devices={devices}")


def test_model_never_falls_back_to_cpu(rocm, run_cli_error):
    assert "only on a ROCm GPU" in run_cli_error(*RECIPE, "--trainer.accelerator=cpu")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("torch.arange = lambda n, device: torch.ones(4)", ["simple computation", "answer is 22", "gfx1201", "gfx90a"]),
        ("F.conv2d = lambda *_: os.abort()", ["at convolution in bfloat16", "SIGABRT", "HSA_OVERRIDE_GFX_VERSION"]),
        (
            "F.scaled_dot_product_attention = lambda q, k, v: (q + k + v) * q.element_size()",
            ["at attention", "differs from the CPU", "AOTRITON"],
        ),
    ],
    ids=rocm_probe.STAGES,
)
def test_card_that_computes_wrongly_or_aborts_is_rejected(rocm, run_cli_error, code, expected):
    rocm(code)
    message = run_cli_error(*RECIPE)
    assert all(part in message for part in expected), message


def test_card_that_hangs_is_rejected(rocm, run_cli_error, monkeypatch):
    monkeypatch.setattr(rocm_check, "PROBE_TIMEOUT_SECONDS", 0.01)
    assert "no answer" in run_cli_error(*RECIPE)


def test_working_card_passes_and_is_named(rocm, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    settings = {"accelerator": "auto", "devices": 1, "precision": None, "benchmark": None, "deterministic": None}
    assert hardware.select_hardware(settings, True, False).trainer_kwargs == {
        "accelerator": "cuda",
        "precision": "bf16-mixed",
    }
    assert "Device: ROCm (Radeon Test)" in capsys.readouterr().out


def test_install_command_fits_the_card_and_the_lock_file(monkeypatch, tmp_path):
    monkeypatch.setattr(rocm_install, "KFD_NODES", tmp_path)
    for node, version in enumerate((0, 110001, 90010)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "properties").write_text(f"simd_count 0\ngfx_target_version {version}\n")
    assert '"torch[device-gfx1101,device-gfx90a]==2.15.*"' in rocm_install.get_install_command()
    locked = {p["name"]: p["version"] for p in tomllib.loads((PROJECT / "uv.lock").read_text())["package"]}
    for name, pattern in rocm_install.TORCH_REQUIREMENTS.items():
        assert locked[name].startswith(pattern.rstrip("*"))


@pytest.mark.parametrize(
    ("architecture", "expected"), [("gfx1030", False), ("gfx1010:xnack-", False), ("gfx1100", True)]
)
def test_bf16_follows_the_architecture(rocm, monkeypatch, architecture, expected):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture))
    assert has_native_bf16("cuda") == expected
