import csv
import json
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import SESSION_START_INFO_TAG, parse_session_start_info_plugin_data

from run_files import TEMPLATE, TINY_ACT


def test_tensorboard_has_hyperparameters(fit):
    run = fit(*TEMPLATE, "--trainer.max_steps=1", "--model.lr=0.25")
    contents = EventAccumulator(str(run.path)).Reload().PluginTagToContent("hparams")
    assert (
        parse_session_start_info_plugin_data(contents[SESSION_START_INFO_TAG]).hparams["model.lr"].number_value == 0.25
    )


def make_logger_flag(name, **arguments):
    return "--trainer.logger=" + json.dumps({"class_path": f"pytorch_lightning.loggers.{name}", "init_args": arguments})


def fit_and_resume(fit, *flags):
    run = fit(*TEMPLATE, "--model.lr=0.25", "--trainer.max_steps=2", "--trainer.log_every_n_steps=1", *flags)
    fit("--ckpt_path", run.last, "--trainer.max_steps=4", *flags)
    return run


def test_csv_logger_continues_after_resume(fit):
    fit_and_resume(fit, make_logger_flag("CSVLogger", save_dir="csv"))
    (path,) = Path("csv").rglob("metrics.csv")
    assert [row["step"] for row in csv.DictReader(path.read_text().splitlines()) if row["train/loss"]] == list("1234")
    assert "model.lr: 0.25" in path.with_name("hparams.yaml").read_text()


def test_mlflow_continues_one_run(fit, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    uri = Path("mlruns").absolute().as_uri()
    fit_and_resume(fit, make_logger_flag("MLFlowLogger", tracking_uri=uri, experiment_name="arm"))
    client = mlflow.MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("arm").experiment_id])
    assert run.data.params["model.lr"] == "0.25"
    assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "train/loss")) == [1, 2, 3, 4]


def test_wandb_gets_plots_and_continues_one_run(fit, dataset, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    flag = make_logger_flag("WandbLogger", offline=True, save_dir=".")
    run = fit(*TINY_ACT, f"--data.root={dataset}", flag)
    assert wandb.run.config["model.chunk_size"] == 5
    wandb.finish()
    fit("--ckpt_path", run.last, "--trainer.max_steps=3", flag)
    wandb.teardown()
    assert len({path.name for path in Path("wandb").glob("offline-run-*/*.wandb")}) == 1
    assert list(Path("wandb").rglob("actions*.png"))


def test_missing_logger_package_is_one_line(run_cli_error):
    assert "comet" in run_cli_error("fit", *TEMPLATE, make_logger_flag("CometLogger")).lower()
