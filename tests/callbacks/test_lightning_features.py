"""Weight averaging, and Lightning's own callbacks and strategies."""

import json

import pytest
import torch

from run_files import NOISY, TEMPLATE, TINY_ACT, assert_same_run, assert_same_state


def make_callback_flag(name, **arguments):
    callback = {"class_path": f"pytorch_lightning.callbacks.{name}", "init_args": arguments}
    return f"--trainer.callbacks+={json.dumps(callback)}"


def test_ema_resumes_exactly_and_is_what_gets_evaluated(fit, fit_until_sigterm, run_cli_ok):
    flags = [*NOISY, "--ema_decay=0.9"]
    expected = fit(*flags)
    run = fit_until_sigterm(6, *flags)
    assert_same_run(fit(*flags, "--ckpt_path", run.last), expected)

    plain = fit(*NOISY)
    assert plain.events("train/loss")[:4] == expected.events("train/loss")[:4]
    assert plain.events("val/loss")[0] != expected.events("val/loss")[0]
    run_cli_ok("validate", *flags, "--ckpt_path", expected.last)
    assert expected.results["loss"] == pytest.approx(expected.events("val/loss")[-1][1])


@pytest.mark.parametrize(
    ("flag", "fourth_decay"),
    [
        ("--ema_decay=0.1", 0.1),
        ("--ema_decay=0.999", 3 / 12),
        (make_callback_flag("EMAWeightAveraging", decay=0.999), 0.999),
    ],
)
def test_ema_follows_its_recurrence(fit, flag, fourth_decay):
    run = fit(*TEMPLATE, "--model.lr=0.1", "--trainer.max_steps=4", "--checkpoint.keep_every_n_steps=1", flag)
    *_, third, fourth = (torch.load(path) for path in sorted(run.last.parent.glob("step*")))
    expected = fourth["current_model_state"]["network.bias"].lerp(third["state_dict"]["network.bias"], fourth_decay)
    torch.testing.assert_close(fourth["state_dict"]["network.bias"], expected)


def test_lightnings_ema_resumes_exactly_with_act(fit, fit_until_sigterm, dataset):
    flags = [*TINY_ACT, f"--data.root={dataset}", "--trainer.max_steps=4", "--model.lr=1e-3"]
    flags.append(make_callback_flag("EMAWeightAveraging", decay=0.5))
    expected = fit(*flags)
    assert expected.checkpoint["state_dict"]
    assert_same_state(fit("--ckpt_path", fit_until_sigterm(2, *flags).last), expected)


@pytest.mark.parametrize("name", ["LearningRateMonitor", "DeviceStatsMonitor"])
def test_monitor_callback_works(fit, name):
    run = fit(*TEMPLATE, "--trainer.max_steps=2", "--then_test=true", make_callback_flag(name))
    assert run.results["step"] == 2


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        (make_callback_flag("StochasticWeightAveraging", swa_lrs=0.01), "--ema_decay"),
        (make_callback_flag("EarlyStopping", monitor="val_loss"), "val/loss"),
        ("--trainer.strategy=ddp_spawn", "ddp"),
    ],
)
def test_unsupported_setting_is_one_message(run_cli_error, flag, expected):
    assert expected in run_cli_error("fit", *TEMPLATE, "--trainer.max_steps=2", flag)
