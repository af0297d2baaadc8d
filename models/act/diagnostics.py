"""Offline evidence of why a policy will fail on the robot.

Differences are measured in the network's output space, so that joints in different units weigh alike.
Shapes: N samples, T the chunk size, A the action's size.
"""

from collections.abc import Callable, Iterator
from itertools import batched
from typing import Any

import torch
from torch import Tensor

from rehearse.datamodules.lerobot.dataset import ActionChunkDataset, Batch
from rehearse.datamodules.lerobot.features import ACTION, ENVIRONMENT, STATE, get_camera_names
from rehearse.datamodules.lerobot.inspection.findings import Finding
from rehearse.datamodules.lerobot.module import LeRobotData
from rehearse.models.act.augmentation import shift_images
from rehearse.models.act.metrics import ActionErrors
from rehearse.models.act.normalization import FeatureNormalizer, ObservationLike, RawObservation

type PredictFunction = Callable[[ObservationLike], Tensor]

MAX_SAMPLE_COUNT = 64
MAX_START_COUNT = 16
MAX_REPLAY_FRAMES = 200
BATCH_SIZE = 8
PAPER_ENSEMBLE_COEFF = 0.01
MIN_OUTPUT_SPREAD = 0.1  # as a fraction of the recorded actions' spread
MIN_INPUT_SENSITIVITY = 0.02  # likewise
MIN_START_MOTION = 0.1  # as a fraction of the usual motion in as many steps
MAX_CHUNK_JUMP = 0.5  # in standard deviations of the action
RANGE_MARGIN = 0.25  # as a fraction of a joint's recorded range
MAX_OUT_OF_RANGE_FRACTION = 0.05


class PolicyDiagnostics:
    """Probes a policy on a sample of the evaluated episodes."""

    def __init__(
        self,
        predict: PredictFunction,
        normalizer: FeatureNormalizer,
        data: LeRobotData,
        n_action_steps: int,
        ensemble_coeff: float | None,
    ) -> None:
        self.predict = predict
        self.normalizer = normalizer
        self.data = data
        self.n_action_steps = n_action_steps
        self.ensemble_coeff = ensemble_coeff
        self.supports_ensembling = normalizer.relative_mask is None
        self.recorded_actions = torch.cat([torch.from_numpy(episode.arrays[ACTION]) for episode in data.episodes])
        # The normalizer's own is that of the offsets if actions are relative, and has a floor for still joints.
        self.action_std = torch.maximum(self.recorded_actions.std(0, correction=0), normalizer.action.std.cpu())
        sample_count = min(MAX_SAMPLE_COUNT, data.max_samples["test"])
        dataset = ActionChunkDataset(data.evaluated_episodes, data.chunk_size, max_count=sample_count)
        self.batch = dataset.batch(range(len(dataset)))
        self.observation = RawObservation(self.batch.state, self.batch.environment, self.batch.images)
        self.actions = self._predict_in_batches(self.observation)
        self.outputs = self._encode(self.actions, self.batch.state)
        self.target_spread = _compute_spread(self._encode(self.batch.actions, self.batch.state))

    def run(self, errors: ActionErrors) -> dict[str, Any]:
        """Return the entries for results.json."""
        sensitivities = self._measure_input_sensitivities()
        replay = self._replay_episode()
        findings = [
            *self._check_dependence(sensitivities),
            *self._check_baseline(errors),
            *self._check_starting_pose(),
            *self._check_chunk_jumps(replay),
            *self._check_range(),
        ]
        return {
            "findings": [finding.to_dict() for finding in findings],
            "input_sensitivity": sensitivities,
            "perturbed_mae": self._measure_perturbed_errors(),
            "replay": replay,
        }

    def _predict_in_batches(self, observation: RawObservation) -> Tensor:
        def select(x: Tensor | None, start: int) -> Any:
            return None if x is None else x[start : start + BATCH_SIZE]

        state, environment, images = observation
        batches = [
            RawObservation(select(state, start), select(environment, start), [select(x, start) for x in images])
            for start in range(0, len(self.batch.frame), BATCH_SIZE)
        ]
        return torch.cat([self.predict(batch).cpu() for batch in batches])

    def _encode(self, actions: Tensor, state: Tensor | None) -> Tensor:
        device = self.normalizer.action.std.device
        return self.normalizer.encode_actions(actions.to(device), None if state is None else state.to(device)).cpu()

    def _measure_input_sensitivities(self) -> dict[str, float]:
        """Return how far the output moves when one input comes from another sample, over the targets' spread."""
        state, environment, images = self.observation
        order = torch.randperm(len(self.actions), generator=torch.Generator().manual_seed(0))
        shuffled = {}
        if state is not None:
            shuffled[STATE] = RawObservation(state[order], environment, images)
        if environment is not None:
            shuffled[ENVIRONMENT] = RawObservation(state, environment[order], images)
        for index, name in enumerate(get_camera_names(self.data.recordings.features)):
            shuffled[name] = RawObservation(
                state, environment, [*images[:index], images[index][order], *images[index + 1 :]]
            )
        sensitivities = {}
        for name, observation in shuffled.items():
            outputs = self._encode(self._predict_in_batches(observation), observation.state)
            sensitivities[name] = float((outputs - self.outputs).abs().mean()) / max(self.target_spread, 1e-12)
        return sensitivities

    def _measure_perturbed_errors(self) -> dict[str, float]:
        def shift(images: Tensor) -> Tensor:
            return shift_images(images, *(torch.full((len(images),), round(0.04 * size)) for size in images.shape[1:3]))

        perturbations: dict[str, Callable[[Tensor], Tensor]] = {
            "brightness x0.7": lambda images: (images * 0.7).byte(),
            "brightness x1.3": lambda images: (images * 1.3).clamp(max=255).byte(),
            "camera shifted by 4%": shift,
        }
        predictions = {"unchanged": self.actions}
        for name, perturb in perturbations.items():
            if images := [perturb(x) for x in self.batch.images]:
                predictions[name] = self._predict_in_batches(self.observation._replace(images=images))
        return {
            name: float((x - self.batch.actions)[~self.batch.is_pad].abs().mean()) for name, x in predictions.items()
        }

    def _replay_episode(self) -> list[dict[str, Any]]:
        """Score the actions that each way of executing chunks would send, given one episode's recorded observations."""
        chunk_size = self.data.chunk_size
        dataset = ActionChunkDataset(self.data.evaluated_episodes[:1], chunk_size)
        frame_count = min(len(dataset), MAX_REPLAY_FRAMES, self.data.max_samples["test"])
        if frame_count < 2:
            return []
        chunks = []
        recorded = []
        for indices in batched(range(frame_count), BATCH_SIZE, strict=False):
            batch = dataset.batch(indices)
            chunks.append(self.predict(batch).cpu())
            recorded.append(batch.actions[:, 0])
        step_counts = sorted({1, max(1, chunk_size // 4), max(1, chunk_size // 2), chunk_size, self.n_action_steps})
        settings: list[tuple[int, float | None]] = [(step_count, None) for step_count in step_counts]
        if self.supports_ensembling:
            settings.append((1, PAPER_ENSEMBLE_COEFF if self.ensemble_coeff is None else self.ensemble_coeff))

        rows = []
        targets = torch.cat(recorded)
        recorded_steps = (targets.diff(dim=0) / self.action_std).abs().mean(1)
        for step_count, coefficient in settings:
            executed = select_executed_actions(torch.cat(chunks), step_count, coefficient)
            steps = (executed.diff(dim=0) / self.action_std).abs().mean(1)
            boundaries = slice(step_count - 1, None, step_count)
            excess = (steps - recorded_steps)[boundaries]
            rows.append(
                {
                    "n_action_steps": step_count,
                    "temporal_ensemble_coeff": coefficient,
                    "mae": float((executed - targets).abs().mean()),
                    "chunk_jump": float(excess.clamp(min=0).mean()) if len(excess) else 0.0,
                }
            )
        return rows

    def _check_dependence(self, sensitivities: dict[str, float]) -> Iterator[Finding]:
        if self.target_spread < 1e-6:  # the sample has nothing to tell apart
            return
        spread_ratio = _compute_spread(self.outputs) / self.target_spread
        if spread_ratio < MIN_OUTPUT_SPREAD:
            message = (
                f"The output is nearly constant: it varies {spread_ratio:.1%} as much as the recorded actions. Train "
                "for longer, or lower --model.lr."
            )
            yield Finding("constant_output", "error", message)
        for name, sensitivity in sensitivities.items():
            if sensitivity < MIN_INPUT_SENSITIVITY:
                check = "unused_state" if name in (STATE, ENVIRONMENT) else "unused_camera"
                message = (
                    f"{name} makes no difference: taken from another frame, it moves the output by {sensitivity:.1%}."
                )
                yield Finding(check, "warning", message)

    def _check_baseline(self, errors: ActionErrors) -> Iterator[Finding]:
        error = float(errors.policy.mean())
        baseline = float(errors.baseline.mean())
        if error >= baseline:
            message = f"Its error of {error:.3g} is no lower than the {baseline:.3g} of a robot that holds still."
            yield Finding("no_better_than_holding_still", "warning", message)

    def _check_starting_pose(self) -> Iterator[Finding]:
        """A policy whose executed actions stay at the start sees the same observation again, and so never leaves."""
        step_count = self.n_action_steps if self.ensemble_coeff is None else self.data.chunk_size

        def measure_motion(actions: Tensor, batch: Batch) -> Tensor:
            displacements = (actions[:, :step_count] - batch.previous_action[:, None]) / self.action_std
            return displacements.abs().mean(2).amax(1)

        limit = MIN_START_MOTION * measure_motion(self.batch.actions, self.batch).mean()
        episodes = self.data.evaluated_episodes[:MAX_START_COUNT]
        starts = [ActionChunkDataset([episode], self.data.chunk_size)[0] for episode in episodes]
        stuck_count = sum(bool(measure_motion(self.predict(start).cpu(), start) < limit) for start in starts)
        if 2 * stuck_count > len(starts):
            message = (
                f"It would not leave its starting pose in {stuck_count} of {len(starts)} episodes. Train with "
                "--data.trim_idle true, or raise --model.n_action_steps."
            )
            yield Finding("stuck_at_start", "error", message)

    def _check_chunk_jumps(self, replay: list[dict[str, Any]]) -> Iterator[Finding]:
        for row in replay:
            is_in_use = (row["n_action_steps"], row["temporal_ensemble_coeff"]) == (
                self.n_action_steps,
                self.ensemble_coeff,
            )
            if is_in_use and row["chunk_jump"] > MAX_CHUNK_JUMP:
                alternative = ", or set --model.temporal_ensemble_coeff" if self.supports_ensembling else ""
                message = (
                    f"The action jumps by {row['chunk_jump']:.2f} standard deviations between chunks. Lower "
                    f"--model.n_action_steps{alternative}."
                )
                yield Finding("chunk_jumps", "warning", message)

    def _check_range(self) -> Iterator[Finding]:
        low, high = self.recorded_actions.aminmax(dim=0)
        margin = RANGE_MARGIN * torch.maximum(high - low, self.action_std)
        fractions = ((self.actions < low - margin) | (self.actions > high + margin)).float().mean((0, 1))
        if fractions.max() > MAX_OUT_OF_RANGE_FRACTION:
            name = self.data.recordings.features[ACTION]["names"][int(fractions.argmax())]
            message = f"{fractions.max():.0%} of the actions for {name} are far outside the recorded range."
            yield Finding("out_of_range", "error", message)


def select_executed_actions(chunks: Tensor, n_action_steps: int, ensemble_coeff: float | None) -> Tensor:
    """Map the (N, T, A) chunks of consecutive frames to the (N, A) actions that a robot would execute."""
    frames = torch.arange(len(chunks))
    if ensemble_coeff is None:
        offsets = frames % n_action_steps
        return chunks[frames - offsets, offsets]
    ages = torch.arange(chunks.shape[1])
    sources = frames[:, None] - ages
    weights = (ensemble_coeff * ages).masked_fill(sources < 0, -torch.inf).softmax(1)  # older predictions weigh more
    return (chunks[sources.clamp(min=0), ages] * weights[..., None]).sum(1)


def _compute_spread(values: Tensor) -> float:
    """Return the mean absolute deviation over the first axis."""
    return float((values - values.mean(0)).abs().mean())
