"""Downloads from a stand-in for the Hub on this machine."""

from pathlib import Path

import huggingface_hub
import pytest
import torch

from hub_server import serve_hub
from lerobot_data import write_dataset
from run_files import TINY_ACT

FROM_HUB = [*TINY_ACT, "--data.repo_id=lab/arm", "--data.revision=v2.1"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    root = write_dataset(tmp_path / "served", version=2)
    with serve_hub(monkeypatch, tmp_path / "hub") as server:
        paths = [path for path in root.rglob("*") if path.is_file()]
        server.repositories["lab/arm"] = {str(path.relative_to(root)): path.read_bytes() for path in paths}
        yield server


def test_download_trains_as_directory_does_and_then_works_offline(hub, run_cli_ok, fit, monkeypatch):
    result = run_cli_ok("fit", *FROM_HUB)
    assert "lab/arm at revision v2.1: 3 episodes, 37 frames, 10 fps" in result.output
    assert result.run.rows[-1]["loss"] == fit(*TINY_ACT, "--data.root=served").rows[-1]["loss"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert fit("--ckpt_path", result.run.last, "--trainer.max_steps=3").record["step"] == 3


def test_only_chosen_episodes_are_fetched(hub, fit):
    fit(*FROM_HUB, "--data.episodes=[1]")
    assert {path[-14:] for path in hub.fetched if not path.startswith("meta")} == {"000001.parquet", "ode_000001.mp4"}


def test_what_hub_lacks_is_named(hub, run_cli_error):
    assert "revision v9 does not exist" in run_cli_error("fit", *FROM_HUB, "--data.revision=v9")
    assert "no dataset lab/leg" in run_cli_error("fit", *FROM_HUB, "--data.repo_id=lab/leg")
    assert "Episode 5 does not exist" in run_cli_error("fit", *FROM_HUB, "--data.episodes=[5]")


def test_no_network_names_local_flag(run_cli_error):
    assert "--data.root" in run_cli_error("fit", *FROM_HUB)


def test_transient_failures_are_retried(hub, fit, run_cli_error):
    hub.failures = [None] * 100
    assert "Check the network" in run_cli_error("fit", *FROM_HUB)
    hub.failures = [429, 503, None]
    assert fit(*FROM_HUB).record["status"] == "finished"


def test_gated_dataset_is_reported_as_gated(hub, run_cli_error):
    assert "is gated" in run_cli_error("fit", *FROM_HUB, "--data.repo_id=lab/gated")


def test_local_recording_takes_precedence_over_hub(hub, run_cli_ok, monkeypatch, tmp_path):
    monkeypatch.setenv("HF_LEROBOT_HOME", str(tmp_path))
    write_dataset(tmp_path / "lab/arm", cameras=(), lengths=(9, 9))
    assert "2 episodes, 18 frames" in run_cli_ok("fit", *TINY_ACT, "--data.repo_id=lab/arm").output
    assert not hub.fetched


def test_pushed_policy_is_private_and_loads_by_its_id(hub, fit, run_cli_ok, run_cli_error):
    flags = [*TINY_ACT, "--data.root=served", "--data.camera_keys=[]"]
    run = fit(*flags, "--then_test=true")
    run_cli_ok("export", "--ckpt_path", run.path, "--push_to_hub=lab/policy")
    assert hub.is_private["lab/policy"]
    files = hub.repositories["lab/policy"]
    assert {"README.md", "train_config.json", "config.json", "model.safetensors"} <= files.keys()
    assert not any(str(Path.cwd()).encode() in content for content in files.values())

    output = run_cli_ok("test", "--ckpt_path=lab/policy", "--data.root=served", "--data.episodes=1").output
    assert f"test/mae: {run.results['mae']:.6g}" in output
    child = fit(*flags, "--init_from=lab/policy", "--model.lr=1e-20")
    torch.testing.assert_close(child.checkpoint["state_dict"], run.checkpoint["state_dict"])

    hub.is_private["lab/policy"] = False
    assert "--public" in run_cli_error("export", "--ckpt_path", run.path, "--push_to_hub=lab/policy")
