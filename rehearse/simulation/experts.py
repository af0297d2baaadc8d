"""Scripted experts. They read the objects' true positions, which a policy never sees."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rehearse.simulation.aloha import Joints, Scene, SimulatedEpisode

FINGERTIP_OFFSET = 0.145  # meters along the gripper's link
# With the wrist already bent, the solver finds the same branch each time.
IK_INITIAL_POSE = (0, 0, 0.2, 0, 0.8, 0)
OPEN = 1.0
CLOSED = 0.0

type Point = NDArray[np.float64]  # meters


class Waypoint(NamedTuple):
    """Where an arm's fingertips are at a time in seconds, with its pitch down and its roll in degrees."""

    time: float
    position: ArrayLike
    pitch: float
    gripper: float
    roll: float = 0.0


class Arm:
    """Inverse kinematics by damped least squares."""

    def __init__(self, scene: Scene, side: str) -> None:
        import mujoco

        self.mujoco = mujoco
        self.model = scene.model
        self.data = mujoco.MjData(scene.model)
        self.link = scene.model.body(f"vx300s_{side}/gripper_link").id
        first = scene.model.joint(f"vx300s_{side}/waist").dofadr[0]
        self.joints = slice(first, first + 6)
        self.base = scene.model.body(f"vx300s_{side}").pos

    def solve_ik(self, position: Point, pitch: float, roll: float, yaw: float | None) -> Joints:
        """The six angles. Without a `yaw`, the gripper points away from the arm's base."""
        mujoco = self.mujoco
        data = self.data
        heading = np.arctan2(*(position - self.base)[1::-1]) if yaw is None else np.radians(yaw)
        target_quaternion = np.empty(4)
        rotation_error = np.empty(3)
        jacobian = np.empty((6, self.model.nv))
        mujoco.mju_euler2Quat(target_quaternion, np.array([heading, np.radians(pitch), np.radians(roll)]), "zyx")
        data.qpos[self.joints] = IK_INITIAL_POSE
        for _ in range(100):
            mujoco.mj_kinematics(self.model, data)
            mujoco.mj_comPos(self.model, data)
            axes = data.xmat[self.link].reshape(3, 3)
            tips = data.xpos[self.link] + FINGERTIP_OFFSET * axes[:, 0]
            mujoco.mju_subQuat(rotation_error, target_quaternion, data.xquat[self.link])
            error = np.concatenate([position - tips, axes @ rotation_error])
            if np.abs(error).max() < 1e-4:
                break
            mujoco.mj_jac(self.model, data, jacobian[:3], jacobian[3:], tips, self.link)
            arm_jacobian = jacobian[:, self.joints]
            change = arm_jacobian.T @ np.linalg.solve(arm_jacobian @ arm_jacobian.T + 1e-4 * np.eye(6), error)
            data.qpos[self.joints] += change / max(1.0, 4 * np.abs(change).max())
        # Normalized, the solver's residue in a joint that stays put would look like a large and random motion.
        return np.round(data.qpos[self.joints], 3)

    def interpolate_waypoints(
        self, start: Joints, waypoints: list[Waypoint], times: NDArray[np.float64], yaw: float | None
    ) -> Joints:
        """(times, 7) commands that pass through the waypoints, moving each joint evenly from one to the next."""
        poses = [start]
        for point in waypoints:
            angles = self.solve_ik(np.asarray(point.position, float), point.pitch, point.roll, yaw)
            poses.append(np.append(angles, point.gripper))
        knots = [0.0, *(point.time for point in waypoints)]
        return np.stack([np.interp(times, knots, joint) for joint in np.transpose(poses)], axis=1)


def plan_expert_actions(scene: Scene, episode: SimulatedEpisode, fps: int) -> Joints:
    """The expert's (frames, 14) commands for an episode that has not started."""
    objects = episode.physics.data.qpos[16:].reshape(-1, 7)[:, :3] * [1, 1, 0]
    rng = np.random.default_rng(episode.seed)
    left, right = _plan_transfer(objects[0], rng) if scene.task == "transfer_cube" else _plan_insertion(objects, rng)
    times = np.arange(1, round(fps * max(left[-1].time, right[-1].time)) + 1) / fps
    yaws = (None, None) if scene.task == "transfer_cube" else (0.0, 180.0)
    start = episode.joints
    return np.hstack(
        [
            Arm(scene, "left").interpolate_waypoints(start[:7], left, times, yaws[0]),
            Arm(scene, "right").interpolate_waypoints(start[7:], right, times, yaws[1]),
        ]
    )


def _plan_pick(grip: Point, pitch: float, rng: np.random.Generator) -> list[Waypoint]:
    """The approach misses by a few centimeters, or the arm's own pose would tell a policy where the object is."""
    above = grip + np.array([*rng.uniform(-0.025, 0.025, 2), 0.1])
    return [
        Waypoint(0.7, above, pitch, OPEN),
        Waypoint(0.9, grip + np.array([0, 0, 0.06]), pitch, OPEN),
        Waypoint(1.2, grip, pitch, OPEN),
        Waypoint(1.3, grip, pitch, OPEN),
        Waypoint(1.6, grip, pitch, CLOSED),
        Waypoint(1.8, grip, pitch, CLOSED),
    ]


def _plan_transfer(cube: Point, rng: np.random.Generator) -> tuple[list[Waypoint], list[Waypoint]]:
    def get_midair_waypoint(x: float) -> Point:
        return np.array([x, 0.5, 0.25])

    left = [
        Waypoint(1.6, get_midair_waypoint(-0.12), 0, OPEN, roll=90),
        Waypoint(2.3, get_midair_waypoint(-0.1), 0, OPEN, roll=90),
        Waypoint(2.7, get_midair_waypoint(0.02), 0, OPEN, roll=90),
        Waypoint(3.0, get_midair_waypoint(0.02), 0, CLOSED, roll=90),
        Waypoint(3.3, get_midair_waypoint(0.02), 0, CLOSED, roll=90),
        Waypoint(3.7, get_midair_waypoint(-0.06), 0, CLOSED, roll=90),
        Waypoint(3.8, get_midair_waypoint(-0.06), 0, CLOSED, roll=90),
    ]
    right = [
        *_plan_pick(cube + np.array([-0.005, 0, 0.023]), 60, rng),
        Waypoint(2.4, get_midair_waypoint(0), 0, CLOSED),
        Waypoint(3.1, get_midair_waypoint(0), 0, CLOSED),
        Waypoint(3.3, get_midair_waypoint(0), 0, OPEN),
        Waypoint(3.7, get_midair_waypoint(0.08), 0, OPEN),
    ]
    return left, right


def _plan_insertion(objects: Point, rng: np.random.Generator) -> tuple[list[Waypoint], list[Waypoint]]:
    peg, socket = objects

    def carry(grip: Point, apart: float, joined: float, height: float) -> list[Waypoint]:
        lift = Waypoint(2.2, grip + np.array([0, 0, 0.04]), 70, CLOSED)  # gently, or the peg slips out
        x_by_time = {2.8: apart, 3.0: apart, 3.7: joined, 3.9: joined}
        return [
            *_plan_pick(grip, 70, rng),
            lift,
            *(Waypoint(t, [x, 0.5, height], 70, CLOSED) for t, x in x_by_time.items()),
        ]

    return carry(socket + np.array([0, 0, 0.015]), -0.08, -0.03, 0.075), carry(peg, 0.08, 0.015, 0.095)
