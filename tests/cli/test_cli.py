from importlib.resources import files
from pathlib import Path

import pytest
import yaml

from run_files import PROJECT, TEMPLATE


@pytest.mark.parametrize("command", ["fit", "validate", "test", "predict", "export"])
def test_help_and_print_config(run_cli_ok, command):
    assert "--ckpt_path" in run_cli_ok(command, "--help").output
    config = yaml.safe_load(run_cli_ok(command, "--config=configs/act.yaml", "--print_config").output)
    assert config["model"]["init_args"]["chunk_size"] == 100


def test_help_with_config_lists_workloads_flags(run_cli_ok):
    text = run_cli_ok("fit", "--config=configs/act.yaml", "--help").output
    assert "--model.backbone_lr" in text
    assert "--data.video_backend" in text


@pytest.mark.parametrize(("argv", "code"), [(["fit", "--help"], 0), (["fit", "--config=configs/act_rocm.yaml"], 1)])
def test_help_and_rocm_rejection_do_not_import_lerobot(start_process, argv, code):
    process = start_process(*argv, program=["-X", "importtime", PROJECT / "main.py"], HIP_VISIBLE_DEVICES="-1")
    imported = {line.split("|")[-1].strip() for line in process.communicate()[0].splitlines()}
    assert process.returncode == code
    assert "torch" in imported
    assert "lerobot" not in imported


def test_two_act_configs_are_one_recipe():
    plain, rocm = (
        yaml.safe_load((files("rehearse.configs") / f"{name}.yaml").read_text()) for name in ("act", "act_rocm")
    )
    assert rocm == plain | {"require_rocm": True}
    assert all(plain[part]["class_path"].startswith("rehearse.") for part in ("model", "data"))


def test_flags_override_configs_which_override_checkpoint(fit, run_cli_ok):
    run = fit(*TEMPLATE, "--trainer.max_steps=1", "--model.lr=0.5", "--exp_name=saved", "--seed_everything=5")
    Path("mine.yaml").write_text("exp_name: mine\nseed_everything: 6\n")
    text = run_cli_ok(
        "fit", "--seed_everything=7", "--config=mine.yaml", "--ckpt_path", run.last, "--print_config"
    ).output
    config = yaml.safe_load(text)
    assert (config["model"]["init_args"]["lr"], config["exp_name"], config["seed_everything"]) == (0.5, "mine", 7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_saved_on_windows(run_cli_ok, encoding):
    Path("mine.yaml").write_text("exp_name: 实验\nmodel:\n  init_args:\n    lr: 1e-5\n", encoding, newline="\r\n")
    config = yaml.safe_load(run_cli_ok("fit", *TEMPLATE, "--config=mine.yaml", "--print_config").output)
    assert (config["exp_name"], config["model"]["init_args"]["lr"]) == ("实验", 1e-5)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--model.lr=0", "--model.lr must be above 0"),
        ("--model.lr=nan", "lr"),
        ("--model.lr=fast", "lr"),
        ("--model.learning_rate=1", "learning_rate"),
        ("--model.chunk_size=0", "--model.chunk_size must be above 0"),
        ("--model.n_action_steps=101", "more than the chunk"),
        ("--model.kl_weight=-1", "--model.kl_weight must be 0 or more"),
        ("--model.n_heads=7", "multiple"),
        ("--data.batch_size=0", "--data.batch_size must be above 0"),
        ("--data.num_workers=-1", "--data.num_workers must be 0 or more"),
        ("--data.episodes=[-1]", "--data.episodes must be 0 or more"),
        ("--data.episodes=[]", "--data.episodes is empty"),
        ("--data.video_backend=ffmpeg", "pyav"),
        ("--data.root=typo", "meta/info.json"),
        ("--trainer.max_steps=0", "--trainer.max_steps must be above 0"),
        ("--trainer.gradient_clip_val=-1", "--trainer.gradient_clip_val must be above 0"),
        ("--trainer.max_stepz=1", "max_stepz"),
        ("--trainer.accelerator=tpu", "not available here"),
        ("--trainer.precision=64-true", "Choose 32-true"),
        ("--trainer.strategy=dpp", "dpp"),
        ("--trainer.max_time=soon", "DD:HH:MM:SS"),
        ("--seed_everything=-1", "seed_everything"),
        ("--checkpoint.every_minutes=0", "--checkpoint.every_minutes must be above 0"),
        ("--ckpt_path=last", "no checkpoint at last"),
        ("--config=nowhere.yaml", "configs/act.yaml"),
    ],
)
def test_invalid_input_gets_one_short_message_before_any_work(run_cli_error, flag, expected):
    message = run_cli_error("fit", "--config=configs/act.yaml", flag)
    assert expected in message, message
    assert len(message) < 400, message
    assert not list(Path().iterdir())


def test_commands_say_what_they_need(run_cli_error):
    assert "--config" in run_cli_error("fit")
    assert "--ckpt_path" in run_cli_error("test", *TEMPLATE)
    assert "fewer than one batch" in run_cli_error("fit", *TEMPLATE, "--data.batch_size=13")
    assert not Path("logs").exists()
    Path("file").touch()
    assert "--trainer.default_root_dir" in run_cli_error("fit", *TEMPLATE, "--trainer.default_root_dir=file")
