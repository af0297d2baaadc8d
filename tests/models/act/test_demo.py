"""The demo through the command line, with too little training to succeed."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from PIL import Image
from safetensors.torch import load_file, save_file

from rehearse.datamodules.aloha import recording
from rehearse.models.act.rollouts import RolloutEvaluator
from rehearse.simulation.aloha import CAMERA, Camera, Scene, SimulatedEpisode, import_gym_aloha
from rehearse.simulation.aloha_simulator import AlohaRollout, AlohaSimulator
from rehearse.simulation.experts import plan_expert_actions
from rehearse.simulation.interface import SimulationConfig
from run_files import TINY_ACT, RunDirectoryReader, assert_same_state

SMALL = [
    "--data.demonstrations=3",
    "--data.height=24",
    "--data.width=32",
    "--data.batch_size=2",
    "--trainer.max_steps=2",
    "--model.backbone_width=4",
    "--model.dim_model=16",
    "--model.dim_feedforward=16",
    "--model.n_action_steps=20",
    "--model.rollout.episodes=2",
    "--model.rollout.validation_episodes=1",
    "--model.rollout.videos=0",
]


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    directory = tmp_path_factory.mktemp("recorded") / "cube"
    recording.record_demonstrations(SimulationConfig("transfer_cube", 10, 24, 32, plain=True), 3, directory)
    return directory


@pytest.fixture
def demo(demonstrations):
    return ["--config=configs/act_demo.yaml", *SMALL, "--data.root", demonstrations, "--then_test=false"]


@pytest.fixture
def final_joints(monkeypatch):
    """The joints at the end of each rollout, by seed."""
    joints = {}
    finish = AlohaRollout.finish

    def record_joints(rollout):
        joints[rollout.episode.seed] = rollout.episode.joints
        return finish(rollout)

    monkeypatch.setattr(AlohaRollout, "finish", record_joints)
    return joints


@pytest.mark.parametrize(("config", "task"), [("act_demo", "transfer_cube"), ("act_demo_insertion", "insertion")])
def test_one_command_records_once_trains_and_shows_result(run_cli_ok, monkeypatch, final_joints, config, task):
    result = run_cli_ok("fit", f"--config=configs/{config}.yaml", *SMALL, "--model.rollout.videos=1")
    results = result.run.results
    (directory,) = result.run.path.glob("epoch0/*")
    assert f"Success rate: 0%, 0 of 2 (95% interval 0% to 66%)\nVideo: {directory}/failures.mp4" in result.output
    assert (results["success_rate"], results["simulation"]["task"]) == (0, task)
    assert [(e["seed"], e["steps"], e["success"]) for e in results["episodes"]] == [
        (1000, 400, False),
        (1001, 400, False),
    ]
    assert sorted(final_joints) == [1000, 1001, 1_000_000]
    with av.open(directory / "failures.mp4") as video:
        assert sum(1 for _ in video.decode()) == 80
    assert Image.open(directory / "failures.gif").is_animated
    assert (directory / "training_curves.png").exists()

    monkeypatch.setattr(
        "rehearse.datamodules.aloha.module.record_demonstrations", lambda *_: pytest.fail("it recorded again")
    )
    run_cli_ok("fit", f"--config=configs/{config}.yaml", *SMALL, "--then_test=false")


def test_stock_lerobot_opens_recording_and_its_pixels_are_rollouts(demonstrations):
    dataset = LeRobotDataset("local/demonstrations", demonstrations)
    assert (dataset.num_episodes, dataset.fps, dataset.meta.info.codebase_version) == (3, 10, "v3.0")
    scene = Scene("transfer_cube")
    episode = SimulatedEpisode(scene, recording.FIRST_SEED)
    with closing(Camera(scene, 24, 32, plain=True)) as camera:
        for frame in range(dataset.meta.episodes[0]["length"]):
            sample = dataset[frame]
            assert np.array_equal((sample[CAMERA] * 255).round().permute(1, 2, 0), camera.render(episode.physics))
            for _ in range(5):
                episode.step(sample["action"].numpy())
    assert 4 in episode.rewards


def test_successes_are_counted_and_rendered(tmp_path):
    simulator = AlohaSimulator(SimulationConfig("transfer_cube", 10, 24, 32, plain=True))
    evaluator = RolloutEvaluator(simulator, 80, video_count=1)
    actions = torch.from_numpy(plan_expert_actions(simulator.scene, SimulatedEpisode(simulator.scene, 7), 10))
    actions = actions[torch.arange(80).clamp(max=len(actions) - 1)]
    assert (
        evaluator.evaluate(lambda observations: actions.expand(len(observations), -1, -1), range(7, 9))["success_rate"]
        == 0.5
    )
    success, failure = evaluator.report(tmp_path)["episodes"]
    assert (success["stage"], success["reward"], failure["steps"]) == ("handed over", 4, 400)
    assert success["steps"] < 200
    assert {path.name for path in tmp_path.glob("*.*")} == {
        "successes.mp4",
        "successes.gif",
        "failures.mp4",
        "failures.gif",
    }


def test_success_chooses_best_checkpoint(fit, demo, monkeypatch):
    rates = iter([0.2, 0.9, 0.5])
    monkeypatch.setattr(RolloutEvaluator, "evaluate", lambda *_: {"success_rate": next(rates)})
    run = fit(*demo, "--trainer.max_steps=3", "--trainer.val_check_interval=1")
    assert run.events("val/success_rate") == [(1, pytest.approx(0.2)), (2, pytest.approx(0.9)), (3, 0.5)]
    assert torch.load(run.best)["global_step"] == 2
    assert run.record["policy"]["step"] == 2
    exported = load_file(run.path / "pretrained_model/model.safetensors")["model.action_head.bias"]
    assert torch.equal(exported, torch.load(run.best)["state_dict"]["policy.model.action_head.bias"])


def test_rollouts_change_nothing_in_training_or_resume(fit, demo):
    flags = [*demo, "--model.dropout=0.1", "--trainer.val_check_interval=2"]
    without = fit(*flags, "--trainer.max_steps=5", "--model.rollout.validation_episodes=0")
    run = fit(*flags, "--trainer.max_steps=3")
    assert_same_state(fit("--ckpt_path", run.last, "--trainer.max_steps=5"), without)
    assert [step for step, _ in run.events("val/success_rate")] == [2, 3, 4, 5]


def test_policy_directory_new_or_old_acts_as_its_checkpoint(fit, run_cli_ok, demo, final_joints):
    run = fit(*demo, "--model.backbone_width=64", "--model.pretrained_backbone=null")
    flags = ["--model.rollout.episodes=1", "--model.rollout.first_seed=5", "--model.rollout.videos=0"]
    run_cli_ok("test", "--ckpt_path", run.last, *flags)
    expected = final_joints.pop(5)

    old = Path(shutil.copytree(run.path / "pretrained_model", "old"))
    weights = load_file(old / "model.safetensors")
    for key, value in load_file(next(old.glob("policy_preprocessor*.safetensors"))).items():
        feature, _, moment = key.rpartition(".")
        module = "normalize_targets" if feature == "action" else "normalize_inputs"
        weights[f"{module}.buffer_{feature.replace('.', '_')}.{moment}"] = value
    save_file(weights, old / "model.safetensors")
    for path in old.glob("policy_*"):
        path.unlink()
    for number, directory in enumerate((run.path / "pretrained_model", old), 1):
        run_cli_ok("test", "--ckpt_path", directory, *flags)
        assert np.array_equal(final_joints.pop(5), expected)
        assert RunDirectoryReader(f"logs/ACT/version_{number}").results["checkpoint"] == str(directory.absolute())

    for flag in ("--model.n_action_steps=15", "--model.temporal_ensemble_coeff=0.01"):
        run_cli_ok("test", "--ckpt_path", run.last, *flags, flag)
        assert not np.array_equal(final_joints.pop(5), expected)


def test_hub_datasets_name_identifies_its_task(fit, run_cli_ok, run_cli_error, demonstrations):
    root = Path(shutil.copytree(demonstrations, "aloha_sim_insertion_human"))
    (root / "meta" / "simulation.json").unlink()
    run = fit(*TINY_ACT, "--data.root", root, "--model.chunk_size=40")
    run_cli_ok("test", "--ckpt_path", run.last, "--model.rollout.episodes=1", "--model.rollout.videos=0")
    assert run.results["simulation"].items() >= SimulationConfig("insertion", 10, 24, 32, plain=False)._asdict().items()

    directory = run.path / "pretrained_model"
    (directory / "simulation.json").unlink()
    assert "--model.rollout.task" in run_cli_error("test", "--ckpt_path", directory)
    (directory / "train_config.json").write_text(
        json.dumps({"dataset": {"repo_id": "lerobot/aloha_sim_transfer_cube_human"}})
    )
    text = run_cli_ok("test", "--ckpt_path", directory, "--model.rollout.episodes=1", "--model.rollout.videos=0").output
    assert "Simulator: transfer_cube at 50 actions a second" in text


def test_other_data_has_no_rollouts(run_cli_error, dataset):
    argv = ["fit", *TINY_ACT, "--data.root", dataset]
    assert "only 14 joints" in run_cli_error(*argv, "--model.rollout.task=insertion")
    assert "Rollouts need a simulator" in run_cli_error(*argv, "--model.rollout.validation_episodes=2")
    assert "must be 0 or more" in run_cli_error(*argv, "--model.rollout.episodes=-1")


def test_machine_that_cannot_render_is_told_before_training(run_cli_error, run_cli_ok, demo, monkeypatch):
    def fail(*arguments):
        raise RuntimeError("no EGL device")

    monkeypatch.setattr("mujoco.Renderer", fail)
    assert "apt install libegl1" in run_cli_error("fit", *demo)
    assert "apt install libegl1" in run_cli_error("fit", *demo, "--data.root=unrecorded")
    assert not Path("logs").exists()
    assert not Path("unrecorded").exists()
    text = run_cli_ok("fit", *demo, "--model.rollout.validation_episodes=0").output
    assert "apt install libegl1" in text
    assert "Training continues, but `test` will need it" in text


def test_aloha_data_trains_without_the_simulator(run_cli_ok, demo, monkeypatch):
    monkeypatch.setattr("rehearse.simulation.extras.is_extra_installed", lambda extra: False)
    import_gym_aloha.cache_clear()
    result = run_cli_ok("fit", *demo, "--model.rollout.validation_episodes=0")
    assert "--extra aloha" in result.output
    assert (result.run.path / "pretrained_model/model.safetensors").exists()


def test_missing_opengl_library_is_named(start_process):
    Path("OpenGL.py").write_text("raise ImportError('Unable to load EGL library')")
    process = start_process("fit", "--config=configs/act_demo.yaml", PYTHONPATH=".")
    text = process.communicate(timeout=180)[0]
    assert process.returncode == 1, text
    assert "apt install libegl1" in text, text
    assert "Traceback" not in text, text
