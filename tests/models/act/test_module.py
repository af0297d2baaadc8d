import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

from lerobot_data import edit_column, make_trajectory, write_dataset
from run_files import TINY_ACT


def predict(run_cli_ok, run):
    run_cli_ok("predict", "--ckpt_path", run.last)
    (path,) = run.path.glob("epoch*/*/predictions.parquet")
    return {name: torch.tensor(values) for name, values in pq.read_table(path).to_pydict().items()}


def get_backbone_weights(run):
    return {name: value for name, value in run.checkpoint["state_dict"].items() if "backbone" in name}


def test_test_report_matches_count_by_formula(fit, run_cli_ok, dataset):
    run = fit(*TINY_ACT, "--data.root", dataset, "--data.val_episodes=[1]")
    text = run_cli_ok("test", "--ckpt_path", run.last, "--data.batch_size=3").output
    results = run.results
    predicted = predict(run_cli_ok, run)
    chunks = predicted["predicted_actions"][predicted["episode_index"] == 1].numpy()
    motion = make_trajectory(1, 12)
    pairs = [(frame, ahead) for frame in range(11) for ahead in range(5) if frame + ahead < 11]
    errors = np.mean([abs(chunks[frame, ahead] - motion[frame + ahead + 1]) for frame, ahead in pairs], 0)
    still = np.mean([abs(motion[frame] - motion[frame + ahead + 1]) for frame, ahead in pairs], 0)
    by_position = [np.mean([abs(chunks[f, a] - motion[f + a + 1]) for f in range(11 - a)]) for a in range(5)]
    assert results["mae_by_chunk_position"] == pytest.approx(by_position, rel=1e-4)
    assert results["mae_by_episode"] == {"1": pytest.approx(errors.mean(), rel=1e-4)}
    np.testing.assert_array_equal(predicted["recorded_actions"][14:25, 0], motion[1:])
    assert list(results["joints"]) == ["waist", "elbow", "gripper"]
    assert "gripper" in text
    assert [joint["mae"] for joint in results["joints"].values()] == pytest.approx(errors, rel=1e-4)
    assert [joint["hold_still_mae"] for joint in results["joints"].values()] == pytest.approx(still, rel=1e-4)
    assert (results["held_out"], results["scored_episodes"], results["mae"]) == (
        True,
        [1],
        pytest.approx(errors.mean(), rel=1e-4),
    )
    assert run.events("val/mae") == [(2, pytest.approx(errors.mean(), rel=1e-4))]
    assert len(run.events("val/actions")) == 1
    assert len(Image.open(next(run.path.glob("epoch0/*/actions.png"))).getcolors(1 << 20)) > 50


def test_state_in_another_space_is_not_baseline(fit, run_cli_ok, tmp_path):
    root = write_dataset(tmp_path / "data", cameras=())
    edit_column(next(root.glob("data/*/*")), "observation.state", lambda rows: (np.array(rows) * 57.3).tolist())
    run = fit(*TINY_ACT, "--data.root", root)
    run_cli_ok("test", "--ckpt_path", run.last)
    assert run.results["hold_still_repeats"] == "the previous action"
    assert run.results["hold_still_mae"] < 2


def test_model_learns_to_beat_holding_still_on_unseen_episodes(fit, run_cli_ok, tmp_path):
    root = write_dataset(tmp_path / "data", cameras=(), lengths=(6,) * 60)
    table = next(root.glob("data/*/*"))
    states = np.random.default_rng(0).normal(size=(60, 1, 3)) * 0.8 ** np.arange(7)[:, None]
    edit_column(table, "observation.state", lambda _: states[:, :-1].reshape(-1, 3).tolist())
    edit_column(table, "action", lambda _: states[:, 1:].reshape(-1, 3).tolist())
    flags = ["--model.lr=3e-3", "--model.dropout=0", "--model.use_vae=false", "--data.batch_size=32"]
    run = fit(*TINY_ACT, "--data.root", root, *flags, "--trainer.max_steps=400")
    run_cli_ok("test", "--ckpt_path", run.last)
    assert run.results["held_out"]
    assert run.results["mae"] < 0.7 * run.results["hold_still_mae"]


def test_test_on_other_data_leaves_out_what_was_trained_on(fit, run_cli_ok, tmp_path):
    run = fit(*TINY_ACT, "--data.root", write_dataset(tmp_path / "one", cameras=(), lengths=(14,)))
    assert not run.best.exists()
    assert run.record["status"] == "finished"
    assert "trained on every one" in run_cli_ok("test", "--ckpt_path", run.last).output
    assert not run.results["held_out"]
    run_cli_ok("test", "--ckpt_path", run.last, "--data.root", write_dataset(tmp_path / "more", 2, cameras=()))
    assert (run.results["held_out"], run.results["scored_episodes"]) == (True, [1, 2])


def test_backbone_starts_pretrained_and_has_its_own_rate(fit, dataset):
    weights = torchvision.models.resnet18().state_dict()
    save_file(weights, "resnet.safetensors")
    flags = [
        *TINY_ACT,
        "--data.root",
        dataset,
        "--model.pretrained_backbone=resnet.safetensors",
        "--model.backbone_width=64",
        "--trainer.max_steps=1",
    ]
    run = fit(*flags, "--model.lr=1e-2", "--model.backbone_lr=1e-4", "--model.weight_decay=0")
    moved = (get_backbone_weights(run)["policy.model.backbone.conv1.weight"] - weights["conv1.weight"]).abs().max()
    assert moved == pytest.approx(1e-4, rel=0.01)  # Adam's first step is as long as its rate
    assert run.events("lr-AdamW/backbone") == [(1, pytest.approx(1e-4))]
    assert list(run.rows[0])[:5] == ["step", "loss", "l1_loss", "kld_loss", "grad_norm"]
    assert run.rows[0]["loss"] == pytest.approx(run.rows[0]["l1_loss"] + 10 * run.rows[0]["kld_loss"])

    Path("resnet.safetensors").unlink()  # a resume does not need it
    before = get_backbone_weights(run)
    fit("--ckpt_path", run.last, "--trainer.max_steps=2", "--model.backbone_lr=0")
    torch.testing.assert_close(get_backbone_weights(run), before, rtol=0, atol=0)


def test_frozen_backbone_stages_keep_their_weights(fit, dataset):
    flags = ["--model.frozen_backbone_stages=2", "--model.optimizer=muon", "--checkpoint.keep_initial=true"]
    run = fit(*TINY_ACT, f"--data.root={dataset}", *flags, "--model.lr=1e-3", "--model.backbone_lr=5e-4")
    initial = torch.load(run.last.with_name("initial.ckpt"))["state_dict"]
    changed = {name.split(".")[3] for name, x in get_backbone_weights(run).items() if not torch.equal(x, initial[name])}
    assert changed == {"layer2", "layer3", "layer4"}
    groups = {group["name"]: group["lr"] for group in run.checkpoint["optimizer_states"][0]["param_groups"]}
    assert groups == pytest.approx({"transformer": 1e-3, "muon": 1e-2, "backbone_muon": 5e-3})


def test_backbone_that_cannot_be_fetched_names_way_out(run_cli_error, dataset):
    assert "null to start from random" in run_cli_error(
        "fit", *TINY_ACT, "--data.root", dataset, "--model.pretrained_backbone=a/b"
    )
    assert not Path("logs").exists()


def test_init_from_lerobot_directory_lists_what_does_not_fit(fit, run_cli_ok, run_cli_error, tmp_path):
    flags = [*TINY_ACT, "--data.root", write_dataset(tmp_path / "data", cameras=())]
    directory = Path(shutil.copytree(fit(*flags).path / "pretrained_model", "policy"))
    result = run_cli_ok(
        "fit", *flags, "--init_from", directory, "--model.lr=1e-30", "--model.chunk_size=7", "--seed_everything=1"
    )
    assert "decoder_pos_embed" in result.output
    actual = result.run.checkpoint["state_dict"]
    expected = load_file(directory / "model.safetensors")
    for name in expected.keys() - {"model.decoder_pos_embed.weight", "model.vae_encoder_pos_enc"}:
        torch.testing.assert_close(actual[f"policy.{name}"], expected[name])
    (directory / "config.json").write_text(json.dumps({"type": "diffusion"}))
    assert "type diffusion" in run_cli_error("fit", *flags, "--init_from", directory)


def test_reference_recipe_takes_step_on_real_recordings(fit, real_recordings):
    flags = [
        "--model.pretrained_backbone=null",
        "--data.batch_size=1",
        "--data.val_fraction=0",
        "--trainer.max_steps=1",
    ]
    run = fit("--config=configs/act.yaml", "--data.root", real_recordings / "g1_bottle_v30", *flags)
    assert run.record["parameters"] == 51_638_170
    assert run.record["data"]["training_samples"] == 1093
    shutil.rmtree(run.path)
