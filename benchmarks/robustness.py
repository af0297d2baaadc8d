"""An ALOHA policy's success when the lighting and the camera differ from its demonstrations.

python benchmarks/robustness.py RUN_DIRECTORY [--episodes 100]
"""

import argparse
from pathlib import Path

import rehearse
from rehearse.models.act.rollouts import RolloutEvaluator
from rehearse.simulation.aloha_simulator import AlohaSimulator
from rehearse.simulation.interface import SimulationConfig
from rehearse.storage.checkpoint_io import read_checkpoint
from rehearse.storage.run_policy import find_run_policy

FIRST_SEED = 1000
LIGHT_SCALE = 0.7
CAMERA_OFFSET_METERS = (0.03, 0.02, 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--episodes", type=int, default=100)
    options = parser.parse_args()
    actor = rehearse.load(options.run)
    simulator = AlohaSimulator(
        SimulationConfig(**read_checkpoint(find_run_policy(options.run).path)["act"]["simulation"])
    )
    import mujoco  # after the simulator has chosen the OpenGL backend

    model = simulator.scene.model
    model.light_diffuse[:] *= LIGHT_SCALE
    model.vis.headlight.diffuse[:] *= LIGHT_SCALE
    model.vis.headlight.ambient[:] *= LIGHT_SCALE
    camera = model.camera("top")
    # gym-aloha's camera aims at the table from straight above, so moving it in that mode would also rotate the image.
    camera.mode[:] = mujoco.mjtCamLight.mjCAMLIGHT_FIXED
    camera.pos[:] += CAMERA_OFFSET_METERS
    evaluator = RolloutEvaluator(simulator, actor.n_action_steps, actor.temporal_ensemble_coeff)
    evaluator.evaluate(actor.act_on_batch, range(FIRST_SEED, FIRST_SEED + options.episodes))
    print(evaluator.summarize())


if __name__ == "__main__":
    main()
