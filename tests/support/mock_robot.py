"""Runs `lerobot-rollout` with an arm that follows its commands, and saves each observation and action in steps.pt."""

from dataclasses import dataclass

import numpy as np
import torch
from lerobot.robots import Robot, RobotConfig

JOINTS = ("waist.pos", "elbow.pos", "gripper.pos")
IMAGE_SHAPE = (32, 48, 3)


@RobotConfig.register_subclass("mock_arm")
@dataclass
class MockArmConfig(RobotConfig):
    pass


class MockArm(Robot):
    config_class = MockArmConfig
    name = "mock_arm"
    is_connected = False
    is_calibrated = True
    action_features = dict.fromkeys(JOINTS, float)
    observation_features = action_features | {"top": IMAGE_SHAPE}

    def __init__(self, config):
        super().__init__(config)
        self.cameras = {"top": None}
        self.positions = dict.fromkeys(JOINTS, 0.5)
        self.steps = []

    def connect(self, calibrate=True):
        self.is_connected = True

    def calibrate(self):
        pass

    def configure(self):
        pass

    def get_observation(self):
        image = np.random.default_rng(len(self.steps)).integers(256, size=IMAGE_SHAPE, dtype=np.uint8)
        return self.positions | {"top": image}

    def send_action(self, action):
        self.steps.append((self.get_observation(), dict(action)))
        self.positions = dict(action)
        return action

    def disconnect(self):
        self.is_connected = False
        torch.save(self.steps, "steps.pt")


if __name__ == "__main__":
    from lerobot.scripts.lerobot_rollout import main

    main()
