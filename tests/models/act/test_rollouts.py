"""Rollouts against gym-aloha's own environment."""

import gymnasium
import numpy as np
import pytest
import torch

from rehearse.models.act.rollouts import RolloutEvaluator
from rehearse.simulation.aloha import Scene, SimulatedEpisode, import_gym_aloha
from rehearse.simulation.aloha_simulator import AlohaSimulator
from rehearse.simulation.experts import plan_expert_actions
from rehearse.simulation.interface import EpisodeResult, SimulationConfig

CHUNK = 150


class Replay:
    """Plays the expert's plan for the first seed, in which the others fail, nudged by all that it sees."""

    def __init__(self, task, seed):
        scene = Scene(task)
        self.plan = plan_expert_actions(scene, SimulatedEpisode(scene, seed), 50)
        self.seen = []

    def chunk(self, step, joints, image):
        self.seen.append((joints, image))
        actions = self.plan[np.minimum(np.arange(step, step + CHUNK), len(self.plan) - 1)]
        return (actions + 1e-6 * image.mean() + 1e-4 * joints).astype(np.float32)


def run_stock_episode(task, seed, policy):
    import_gym_aloha()
    name = {"transfer_cube": "AlohaTransferCube", "insertion": "AlohaInsertion"}[task]
    environment = gymnasium.make(
        f"gym_aloha/{name}-v0", obs_type="pixels_agent_pos", max_episode_steps=400, disable_env_checker=True
    )
    physics = environment.unwrapped._env.physics
    rewards = []
    render = physics.render
    blank = np.zeros((480, 640, 3), np.uint8)
    observation, _ = environment.reset(seed=seed)
    for step in range(1000):
        if step % CHUNK == 0:
            chunk = policy.chunk(step, observation["agent_pos"].astype(np.float32), observation["pixels"]["top"])
        # Images that nothing reads would take minutes.
        physics.render = render if (step + 1) % CHUNK == 0 else lambda **_: blank
        observation, reward, terminated, truncated, info = environment.step(chunk[step % CHUNK])
        rewards.append(reward)
        if terminated or truncated:
            physics.free()
            return rewards, info["is_success"]


@pytest.mark.parametrize("task", ["transfer_cube", "insertion"])
def test_observations_rewards_and_outcomes_equal_stock_environments(task):
    seeds = [7, 8]
    actual = Replay(task, 7)
    steps = iter(range(0, 400, CHUNK))

    def policy(observations):
        step = next(steps)
        chunks = [
            actual.chunk(step, x["observation.state"].astype(np.float32), x["observation.images.top"])
            for x in observations
        ]
        return torch.from_numpy(np.stack(chunks))

    outcomes = RolloutEvaluator(AlohaSimulator(SimulationConfig(task)), CHUNK).run_episodes(policy, seeds)
    assert [result.success for result in outcomes] == [True, False]
    stock = [Replay(task, 7) for _ in seeds]
    for result, seed, reference in zip(outcomes, seeds, stock, strict=True):
        assert (result.rewards, result.success) == run_stock_episode(task, seed, reference)
    interleaved = [r.seen[look] for look in range(3) for r in stock if look < len(r.seen)]
    assert len(interleaved) == len(actual.seen)
    for (joints, image), (stock_joints, stock_image) in zip(actual.seen, interleaved, strict=True):
        assert np.array_equal(joints, stock_joints)
        assert np.array_equal(image, stock_image)


@pytest.mark.parametrize(("executed", "coefficient"), [(2, None), (1, 0.3)])
def test_shorter_chunks_and_ensembling_execute_right_actions(monkeypatch, executed, coefficient):
    torch.manual_seed(0)
    chunks = []
    commanded = []
    step = SimulatedEpisode.step
    monkeypatch.setattr("rehearse.simulation.aloha_simulator.EPISODE_STEPS", 30)
    monkeypatch.setattr(SimulatedEpisode, "step", lambda self, action: (commanded.append(action), step(self, action)))

    def policy(observations):
        chunks.append(0.1 * torch.randn(1, 4, 14))
        return chunks[-1].clone()

    simulator = AlohaSimulator(SimulationConfig("transfer_cube", 10, 16, 16, plain=True))
    RolloutEvaluator(simulator, executed, coefficient).run_episodes(policy, [0])
    assert len(chunks) == 6 // executed
    assert len(commanded) == 30
    for number, action in enumerate(commanded):
        frame = number // 5
        if coefficient is None:
            expected = chunks[frame // executed][0, frame % executed]
        else:
            oldest_first = [chunks[made][0, frame - made] for made in range(max(0, frame - 3), frame + 1)]
            expected = np.average(oldest_first, axis=0, weights=np.exp(-coefficient * np.arange(len(oldest_first))))
        np.testing.assert_allclose(action, expected, atol=1e-6)


def test_interval_matches_published_wilson_example():
    evaluator = RolloutEvaluator(None, 1)
    evaluator.results = [EpisodeResult(seed, seed < 81, [0], []) for seed in range(263)]
    assert evaluator.summarize()["success_rate_interval"] == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe, 1998
