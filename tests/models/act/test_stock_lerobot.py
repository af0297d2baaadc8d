"""Exports in a process that has LeRobot and no Rehearse.

`.ci/run` sets LEROBOT_PYTHON to an unpatched Python 3.13 environment, since LeRobot's commands do not start on 3.14.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import rehearse
from lerobot_data import CAMERA, edit_info, write_dataset
from run_files import PROJECT, TINY_ACT

LEROBOT_PYTHON = os.environ.get("LEROBOT_PYTHON")
RELATIVE_AND_REDUCED = [
    "--model.relative_actions=true",
    "--data.image_size=[20,24]",
    "--data.image_crop={top: [2, 4, 28, 40]}",
]
CASES = [
    (
        {"cameras": (CAMERA, "observation.images.wrist")},
        [*RELATIVE_AND_REDUCED, "--model.optimizer=muon", "--ema_decay=0.9"],
    ),
    ({}, ["--model.vision_backbone=resnet34", "--model.backbone_width=24", "--model.augmentation.enabled=true"]),
    ({}, ["--model.vision_backbone=resnet50", "--model.temporal_ensemble_coeff=0.01"]),
    ({"cameras": (), "states": ("observation.state", "observation.environment_state")}, []),
]
PREDICT_WITH_LEROBOT = """
import sys, torch
sys.modules["rehearse"] = None
if sys.version_info >= (3, 14):
    import patch_draccus
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors
chunks = []
for directory, observation in torch.load("cases.pt"):
    policy = ACTPolicy.from_pretrained(directory, strict=True)
    overrides = {"device_processor": {"device": policy.config.device}}
    before, after = make_pre_post_processors(policy.config, pretrained_path=directory, preprocessor_overrides=overrides)
    chunks.append(after(policy.predict_action_chunk(before(observation)))[0])
torch.save(chunks, "chunks.pt")
"""


def run_lerobot(*argv):
    result = subprocess.run(
        [LEROBOT_PYTHON or sys.executable, *argv], capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr[-3000:]


def test_lerobot_and_onnx_give_the_checkpoints_actions(fit, run_cli_ok, tmp_path):
    rng = np.random.default_rng(0)
    cases = []
    expected = []
    for index, (layout, flags) in enumerate(CASES):
        root = write_dataset(tmp_path / f"data{index}", **layout)
        run = fit(*TINY_ACT, "--data.root", root, "--trainer.max_steps=1", "--trainer.limit_val_batches=0", *flags)
        actor = rehearse.load(run.path, bf16=False)
        observation = {
            name: rng.integers(256, size=shape, dtype=np.uint8) if len(shape) == 3 else rng.random(shape, np.float32)
            for name, shape in actor.inputs.items()
        }
        expected.append(torch.from_numpy(actor.act(observation)))
        tensors = {name: torch.from_numpy(x) for name, x in observation.items()}
        tensors = {name: x.permute(2, 0, 1) / 255 if x.ndim == 3 else x for name, x in tensors.items()}
        cases.append((str(run.path / "pretrained_model"), tensors))
        if index in (0, 2):
            run_cli_ok("export", "--ckpt_path", run.path, "--format=onnx", f"--output=onnx{index}")
            session = onnxruntime.InferenceSession(next(Path(f"onnx{index}").glob("*.onnx")))
            (actions,) = session.run(None, {name: x[None] for name, x in observation.items()})
            np.testing.assert_allclose(actions[0], expected[-1], atol=1e-4)
    torch.save(cases, "cases.pt")
    run_lerobot("-c", PREDICT_WITH_LEROBOT)
    torch.testing.assert_close(torch.load("chunks.pt"), expected, atol=1e-4, rtol=0)


@pytest.mark.skipif(not LEROBOT_PYTHON, reason="LEROBOT_PYTHON does not name a Python 3.13 environment with LeRobot")
def test_lerobot_rollout_drives_a_mock_robot_as_actor_does(fit, dataset):
    joints = ["waist.pos", "elbow.pos", "gripper.pos"]
    edit_info(
        dataset, lambda info: [info["features"][key].update(names=joints) for key in ("action", "observation.state")]
    )
    run = fit(*TINY_ACT, f"--data.root={dataset}", *RELATIVE_AND_REDUCED, "--model.n_action_steps=3")
    run_lerobot(
        PROJECT / "tests/support/mock_robot.py",
        "--strategy.type=base",
        "--robot.type=mock_arm",
        f"--policy.path={run.path / 'pretrained_model'}",
        "--fps=10",
        "--duration=3",
        "--play_sounds=false",
    )
    steps = torch.load("steps.pt", weights_only=False)[:7]
    assert len(steps) == 7
    actor = rehearse.load(run.path, bf16=False)
    for observation, action in steps:
        np.testing.assert_allclose(actor.select_action(observation), [action[name] for name in joints], atol=1e-4)
