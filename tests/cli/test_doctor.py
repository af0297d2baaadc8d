from pathlib import Path

import torch

from rehearse.cli.commands import doctor


def test_doctor_names_each_fault_with_its_remedy(run_cli, monkeypatch):
    Path("pci/card").mkdir(parents=True)
    Path("pci/card/class").write_text("0x030000\n")
    Path("pci/card/vendor").write_text("0x1002\n")
    monkeypatch.setattr(doctor, "PCI_DEVICES", Path("pci"))
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("MUJOCO_GL", "none-such")
    result = run_cli("doctor")
    faults = {line.split()[1]: line for line in result.output.splitlines() if line.startswith("FAULT")}
    assert result.exit_code == 1
    assert "ok     PyAV" in result.output
    assert "uv pip uninstall torch torchvision triton" in faults["GPUs:"]
    assert "libegl1" in faults["Rendering:"]
