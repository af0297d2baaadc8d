import numpy as np
import pytest

from rehearse.simulation.aloha import SUCCESS_REWARD, Scene, SimulatedEpisode
from rehearse.simulation.experts import plan_expert_actions


@pytest.mark.parametrize("task", ["transfer_cube", "insertion"])
def test_experts_succeed(task):
    scene = Scene(task)
    successes = 0
    for seed in range(10):
        episode = SimulatedEpisode(scene, seed)
        for action in np.repeat(plan_expert_actions(scene, episode, 10), 5, axis=0):
            episode.step(action)
        successes += SUCCESS_REWARD in episode.rewards
    assert successes >= 9
