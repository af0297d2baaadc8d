"""`Actor`, fine-tuning, and the inputs that a checkpoint defines."""

import json
import shutil

import numpy as np
import pytest
import torch

import rehearse
from lerobot_data import CAMERA, edit_column, edit_info, make_image, write_dataset
from rehearse.errors import UserError
from rehearse.models.act.augmentation import Augmentation, AugmentationConfig, shift_images
from run_files import TINY_ACT, assert_same_state

STATE = np.array([0.1, 0.5, -0.3], np.float32)
OBSERVATION = {"observation.state": STATE, CAMERA: make_image(0, 3)}
FEATURES = [
    "--model.relative_actions=true",
    "--model.optimizer=muon",
    "--model.augmentation.enabled=true",
    "--ema_decay=0.9",
    "--data.image_size=[20,24]",
    "--data.image_crop={top: [2, 4, 28, 40]}",
]


def test_select_action_queues_chunks_and_reads_a_robots_observation(fit, dataset):
    actor = rehearse.load(fit(*TINY_ACT, f"--data.root={dataset}", "--model.n_action_steps=2").path)
    assert (actor.fps, actor.joint_names) == (10, ["waist", "elbow", "gripper"])
    robot_observation = dict(zip(actor.joint_names, STATE.tolist(), strict=True)) | {"top": OBSERVATION[CAMERA]}
    chunk = actor.act(OBSERVATION)
    np.testing.assert_array_equal([actor.select_action(robot_observation) for _ in range(3)], chunk[[0, 1, 0]])
    actor.reset()
    np.testing.assert_array_equal(actor.select_action(OBSERVATION), chunk[0])

    actor.temporal_ensemble_coeff = 0.0
    np.testing.assert_allclose([actor.select_action(OBSERVATION) for _ in range(3)][-1], chunk[:3].mean(0), atol=1e-6)
    with pytest.raises(UserError, match="NaN or infinite at elbow"):
        actor.act(robot_observation | {"elbow": float("nan")})


def test_actor_reads_the_trained_keys_of_a_whole_row(fit, tmp_path):
    root = write_dataset(tmp_path / "data", cameras=(), states=("observation.state", "observation.qpos"))
    run = fit(*TINY_ACT, f"--data.root={root}", "--data.state_keys=[observation.qpos]")
    actor = rehearse.load(run.path)
    row = {"observation.state": STATE, "observation.qpos": STATE + 100}
    np.testing.assert_array_equal(actor.act(row), actor.act({"observation.qpos": STATE + 100}))
    with pytest.raises(UserError, match="not available here"):
        rehearse.load(run.path, device="cuda")


@pytest.mark.parametrize("source", ["", "pretrained_model"])
def test_fine_tuning_inherits_the_architecture_and_the_behavior(fit, dataset, source):
    parent = fit(*TINY_ACT, f"--data.root={dataset}", *FEATURES, "--model.lr=1e-3")
    flags = ["--config=configs/act.yaml", f"--data.root={dataset}", "--data.episodes=2", "--trainer.max_steps=1"]
    flags += ["--model.lr=1e-12", "--init_from", parent.path / source]
    expected = rehearse.load(parent.path).act(OBSERVATION)
    np.testing.assert_allclose(rehearse.load(fit(*flags).path).act(OBSERVATION), expected, atol=1e-5)
    renormalized = rehearse.load(fit(*flags, "--model.inherit_normalization=false").path)
    assert np.abs(renormalized.act(OBSERVATION) - expected).max() > 0.01


def test_checkpoint_decides_key_order_joint_order_and_fps(fit, run_cli_ok, run_cli_error, tmp_path):
    states = ("observation.state", "observation.velocity", "observation.effort")
    root = write_dataset(tmp_path / "data", cameras=(), states=states)
    run = fit(*TINY_ACT, f"--data.root={root}", f"--data.state_keys={json.dumps(states)}", "--then_test=true")
    expected = run.results

    def reorder(info):
        info["features"] = dict(sorted(info["features"].items()))
        info["features"]["action"]["names"].reverse()

    edit_info(root, reorder)
    edit_column(next(root.glob("data/*/*")), "action", lambda rows: [row[::-1] for row in rows])
    run_cli_ok("test", "--ckpt_path", run.path, "--data.state_keys=null")
    assert run.results["joints"] == expected["joints"]
    assert run.results["scored_episodes"] == [1]
    edit_info(root, lambda info: info.update(fps=30))
    assert "fps was 10 and is now 30" in run_cli_error("test", "--ckpt_path", run.path)


def test_all_training_features_resume_exactly_and_export_without_the_dataset(
    fit, fit_until_sigterm, run_cli_ok, dataset
):
    flags = [*TINY_ACT, f"--data.root={dataset}", *FEATURES, "--trainer.max_steps=4"]
    expected = fit(*flags, "--checkpoint.keep_every_n_steps=2", "--then_test=true")
    assert_same_state(fit("--ckpt_path", fit_until_sigterm(3, *flags).last), expected)
    assert expected.events("train/augmented/observation.images.top")
    assert "data:image/png" in next(expected.path.glob("epoch*/*/report.html")).read_text()

    shutil.rmtree(dataset)
    kept = min(expected.last.parent.glob("step*"))
    for name in ("lerobot", "onnx"):
        run_cli_ok("export", "--ckpt_path", kept, f"--format={name}", f"--output={name}")
    np.testing.assert_allclose(
        rehearse.load("lerobot").act(OBSERVATION), rehearse.load(kept).act(OBSERVATION), atol=1e-5
    )


def test_relative_actions_cannot_be_ensembled(run_cli_error):
    flags = ["--model.relative_actions=true", "--model.temporal_ensemble_coeff=0.01"]
    assert "Leave one of them out" in run_cli_error("fit", *TINY_ACT, *flags)


def test_shift_equals_cropping_a_padded_image():
    images = torch.randint(256, (2, 6, 7, 3), dtype=torch.uint8)
    padded = np.pad(images, ((0, 0), (2, 2), (2, 2), (0, 0)), "edge")
    shifted = shift_images(images, torch.tensor([2, -1]), torch.tensor([0, 1]))
    np.testing.assert_array_equal(shifted, [padded[0, 0:6, 2:9], padded[1, 3:9, 1:8]])


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_color_change_equals_torchvisions_with_a_draw_for_each_sample(name):
    from torchvision.transforms.v2 import functional

    strengths = dict.fromkeys(("shift", "brightness", "contrast", "saturation", "hue", "sharpness"), 0) | {name: 0.5}
    images = torch.randint(256, (3, 128, 128, 3), dtype=torch.uint8)
    augmentation = Augmentation(AugmentationConfig(enabled=True, **strengths))
    factors = torch.tensor([0.6, 1.0, 1.4])
    augmentation._draw = lambda _, strength: (factors - 1) * (strength > 0)
    for image, factor, actual in zip(images, factors.tolist(), augmentation.augment_images(images), strict=True):
        expected = getattr(functional, f"adjust_{name}")(image.permute(2, 0, 1) / 255, factor)
        torch.testing.assert_close(actual.permute(2, 0, 1) / 255, expected, atol=0.02, rtol=0)
