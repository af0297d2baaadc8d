import pytest
from packaging.specifiers import SpecifierSet

from run_files import TEMPLATE, TINY_ACT

AUTOMATIC = [*TEMPLATE, "--trainer.precision=null"]


@pytest.fixture
def simulate_cpu(monkeypatch):
    def simulate_cpu(bf16):
        monkeypatch.setattr("rehearse.cli.hardware.has_native_bf16", lambda *_: bf16)

    return simulate_cpu


def test_precision_follows_cpu_across_resume(fit, simulate_cpu):
    simulate_cpu(bf16=True)
    run = fit(*AUTOMATIC, "--trainer.max_steps=1")
    assert run.record["precision"] == "bf16-mixed"
    simulate_cpu(bf16=False)
    assert fit("--ckpt_path", run.last, "--trainer.max_steps=2").record["precision"] == "32-true"


@pytest.mark.parametrize(("native", "resumed_in"), [(True, "32-true"), (False, "bf16-mixed")])
def test_bf16_is_emulated_only_if_it_was_asked_for_where_it_is_not_native(run_cli_ok, simulate_cpu, native, resumed_in):
    simulate_cpu(bf16=native)
    result = run_cli_ok("fit", *TEMPLATE, "--trainer.precision=bf16-mixed", "--trainer.max_steps=1")
    assert ("no native bf16" not in result.output) == native
    assert result.run.record["precision"] == "bf16-mixed"
    simulate_cpu(bf16=False)
    assert ("in fp32" in run_cli_ok("fit", "--ckpt_path", result.run.last, "--trainer.max_steps=2").output) == native
    assert result.run.record["precision"] == resumed_in


def test_act_trains_in_bf16_on_any_cpu(fit, dataset):
    run = fit(*TINY_ACT, f"--data.root={dataset}", "--trainer.precision=bf16-mixed", "--trainer.limit_val_batches=0")
    assert (run.record["status"], run.record["precision"]) == ("finished", "bf16-mixed")


def test_unsupported_pytorch_is_named(run_cli_ok, monkeypatch):
    monkeypatch.setattr("rehearse.core.devices.SUPPORTED_TORCH", SpecifierSet("<2"))
    assert "outside the supported range" in run_cli_ok("fit", *TEMPLATE, "--trainer.max_steps=1").output
