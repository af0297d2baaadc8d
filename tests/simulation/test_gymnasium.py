"""Rollouts in PushT and in a user's own environment."""

from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

from lerobot_data import write_dataset
from rehearse.models.act.rollouts import RolloutEvaluator
from rehearse.simulation.interface import EpisodeResult, SimulationConfig
from rehearse.simulation.pusht import PushTSimulator
from run_files import TINY_ACT

USER_ENVIRONMENT = """
import gymnasium, numpy as np

class Reach(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict({"agent_pos": gymnasium.spaces.Box(-9, 9, (3,))})
    action_space = gymnasium.spaces.Box(-99, 99, (3,))
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, seed=None, options=None):
        self.is_success = seed % 4 == 0
        return {"agent_pos": np.zeros(3, np.float32)}, {}

    def step(self, action):
        return {"agent_pos": action}, float(self.is_success), self.is_success, False, {"is_success": self.is_success}

    def render(self):
        return np.zeros((32, 32, 3), np.uint8)

gymnasium.register("Reach-v0", Reach, max_episode_steps=6)
"""


def test_users_environment_validates_tests_and_compares(fit, run_cli_ok, run_cli_error, tmp_path):
    Path("reach_task.py").write_text(USER_ENVIRONMENT)
    flags = ["--model.rollout.env_id=reach_task:Reach-v0", "--model.rollout.episodes=8"]
    training_flags = ["--model.rollout.validation_episodes=4", "--checkpoint.keep_every_n_steps=1", "--then_test=true"]
    run = fit(*TINY_ACT, "--data.root", write_dataset(tmp_path / "data", cameras=()), *flags, *training_flags)
    assert run.events("val/success_rate") == [(2, 0.25)]
    assert [episode["steps"] for episode in run.results["episodes"]] == [1, 6, 6, 6] * 2
    assert list(run.path.glob("epoch*/*/failures.mp4"))
    assert "--trust" in run_cli_error("test", "--ckpt_path", run.path)

    compared = [f"--model.rollout.compare_checkpoints=[{run.path}/checkpoints/step*1.ckpt]"]
    run_cli_ok("test", "--ckpt_path", run.path, *flags, *compared, "--model.rollout.compare_n_action_steps=[2]")
    assert {(row["step"], row["n_action_steps"]) for row in run.results["comparison"]} == {
        (2, 5),
        (2, 2),
        (1, 5),
        (1, 2),
    }


def plan_actions(position, other_input):
    """Four actions that depend on everything observed, and that sweep through the middle of the table."""
    angle = float(np.mean(other_input, dtype=np.float64)) * 50
    target = 256 + 120 * np.array([np.cos(angle), np.sin(angle)])
    return np.linspace(position, target, 5)[1:].astype(np.float32)


@pytest.mark.parametrize("has_camera", [False, True])
def test_pusht_equals_the_stock_environment_seed_by_seed(has_camera):
    pytest.importorskip("gym_pusht", reason="the pusht extra is not installed")
    key, stock_key = (
        ("observation.image", "pixels") if has_camera else ("observation.environment_state", "environment_state")
    )

    def policy(observations):
        return torch.from_numpy(np.stack([plan_actions(x["observation.state"], x[key]) for x in observations]))

    simulator = PushTSimulator(SimulationConfig("pusht", 10, 96, 96), has_camera, max_steps=60)
    results = RolloutEvaluator(simulator, 4).run_episodes(policy, range(1000, 1012))
    assert any(len(set(result.rewards)) > 1 for result in results)
    environment = gymnasium.make("gym_pusht/PushT-v0", obs_type=f"{stock_key}_agent_pos")
    for result in results:
        observation, _ = environment.reset(seed=result.seed)
        rewards = []
        for _ in range(15):
            for action in plan_actions(observation["agent_pos"], observation[stock_key]):
                observation, reward, _, _, info = environment.step(action)
                rewards.append(reward)
        assert result.rewards == pytest.approx(rewards, abs=1e-12)
        assert result.success == info["is_success"]


def test_one_failure_is_not_printed_as_full_success(capsys, tmp_path):
    evaluator = RolloutEvaluator(SimpleNamespace(settings={}, describe_stage=str), 1)
    evaluator.results = [EpisodeResult(seed=seed, success=seed > 0, rewards=[1.0], trace=[]) for seed in range(300)]
    evaluator.report(tmp_path)
    assert "Success rate: 99.67%, 299 of 300" in capsys.readouterr().out
