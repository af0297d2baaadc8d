"""A trained ACT policy, ready for a robot's control loop."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from rehearse.core.formatting import format_truncated_list
from rehearse.core.images import RGBImage
from rehearse.datamodules.lerobot.features import ACTION, ENVIRONMENT, STATE, PolicyFeatures, get_camera_names
from rehearse.datamodules.lerobot.image_reduction import ImageReduction
from rehearse.errors import UserError
from rehearse.models.act.lerobot_policy import build_temporal_ensembler
from rehearse.models.act.network import predict_actions
from rehearse.models.act.normalization import FeatureNormalizer, RawObservation
from rehearse.models.kernels.resnet import fold_batch_norms

type Observation = Mapping[str, ArrayLike]


class Actor(nn.Module):
    """Maps a robot's observations to actions, both in the robot's units.

    Attributes:
        inputs: The name and shape of each array that it needs. Cameras have the (H, W, 3) of their own frames.
        joint_names: The name of each value of an action.
        fps: The rate at which actions are meant to be executed, if the checkpoint says.
        n_action_steps: How many actions of a chunk `select_action` returns before it runs inference again.
        temporal_ensemble_coeff: If set, `select_action` runs inference at every step and averages the predictions.
    """

    def __init__(self, model: Any, normalizer: FeatureNormalizer, features: PolicyFeatures, fps: float | None) -> None:
        super().__init__()
        self.model = model
        self.normalizer = normalizer
        self.features = features
        self.fps = fps
        self.joint_names = features[ACTION]["names"]
        self.n_action_steps: int = model.config.n_action_steps
        self.temporal_ensemble_coeff: float | None = model.config.temporal_ensemble_coeff
        self.bf16 = False
        self.reductions = {name: ImageReduction.from_feature(features[name]) for name in get_camera_names(features)}
        self.inputs: dict[str, tuple[int, ...]] = {}
        for name, feature in features.items():
            if name != ACTION:
                size, *image_size = feature.get("source_shape", feature["shape"])
                self.inputs[name] = (*image_size, size)
        self.queue: deque[NDArray[np.float32]] = deque()
        self.ensembler: Any = None

    def optimize_for_inference(self, device: torch.device, bf16: bool) -> Self:
        """Do once what every call would repeat. The weights cannot be trained afterwards."""
        self.to(device).eval().requires_grad_(False)
        self.bf16 = bf16
        dtype = torch.bfloat16 if bf16 else torch.float32
        if self.reductions:
            fold_batch_norms(self.model.backbone.to(memory_format=torch.channels_last), dtype)
        for parameter in (*self.model.encoder.parameters(), *self.model.decoder.parameters()):
            if parameter.ndim > 1:
                parameter.data = parameter.to(dtype)
        return self

    def forward(self, *inputs: Tensor) -> Tensor:
        """Map batches, in the order of `self.inputs`, to (B, T, A) actions."""
        values = dict(zip(self.inputs, inputs, strict=True))
        images = [_reduce_images(values[name], reduction) for name, reduction in self.reductions.items()]
        observation = RawObservation(values.get(STATE), values.get(ENVIRONMENT), images)
        return self.normalizer.decode_actions(
            predict_actions(self.model, self.normalizer(observation)), observation.state
        )

    def act(self, observation: Observation) -> NDArray[np.float32]:
        """Return the next (T, A) actions for one observation. Images are (H, W, 3) uint8 RGB."""
        return self.act_on_batch([observation])[0].numpy()

    @torch.inference_mode()
    def act_on_batch(self, observations: Sequence[Observation]) -> Tensor:
        """Return (B, T, A) actions on the CPU."""
        device = self.normalizer.action.mean.device
        columns = zip(*map(self._read_inputs, observations), strict=True)
        inputs = [torch.from_numpy(np.stack(column)).to(device) for column in columns]
        with torch.autocast(device.type, torch.bfloat16, self.bf16):
            actions = self(*inputs).cpu()
        if not actions.isfinite().all():
            raise UserError("The policy's actions are not finite. Check the observation, or use an earlier checkpoint.")
        return actions

    def select_action(self, observation: Observation) -> NDArray[np.float32]:
        """Return the (A,) action for this control step. While actions are queued, `observation` is not read."""
        if self.temporal_ensemble_coeff is not None:
            chunk = self.act_on_batch([observation])
            if self.ensembler is None:
                self.ensembler = build_temporal_ensembler(self.temporal_ensemble_coeff, chunk.shape[1])
            return self.ensembler.update(chunk.clone())[0].numpy().copy()
        if not self.queue:
            self.queue.extend(self.act(observation)[: self.n_action_steps])
        return self.queue.popleft()

    def reset(self) -> None:
        """Discard queued and ensembled actions. Call it before each episode."""
        self.queue.clear()
        self.ensembler = None

    def _read_inputs(self, observation: Observation) -> list[NDArray[Any]]:
        if not isinstance(observation, Mapping):
            raise UserError(f"The observation is a {type(observation).__name__}. Give a dictionary with {self.inputs}.")
        # A whole dataset row may also hold an untrained feature under the policy's name for a trained one.
        has_dataset_keys = all(key in observation for name in self.inputs for key in self.features[name]["keys"])
        values = []
        for name in self.inputs:
            keys = self.features[name]["keys"] if has_dataset_keys else self._find_keys(observation, name)
            read = self._read_image if name in self.reductions else self._read_vector
            values.append(read([observation[key] for key in keys], name))
        return values

    def _find_keys(self, observation: Observation, name: str) -> list[str]:
        """Look for the policy's name, the dataset's keys, then a LeRobot robot's: "front" or "shoulder_pan.pos"."""
        feature = self.features[name]
        robot_keys = [name.removeprefix("observation.images.")] if name in self.reductions else feature["names"]
        for keys in ([name], feature["keys"], robot_keys):
            if all(key in observation for key in keys):
                return keys
        missing = [key for key in robot_keys if key not in observation]
        raise UserError(
            f"The observation lacks {name}, and a robot's own {format_truncated_list(missing)}. The policy needs "
            f"{self.inputs}."
        )

    def _read_vector(self, parts: list[Any], name: str) -> NDArray[np.float32]:
        try:
            with np.errstate(over="ignore"):
                vector = np.concatenate([np.asarray(part, np.float32).ravel() for part in parts])
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"{name} is not an array of numbers on the CPU ({error}).") from error
        if vector.shape != self.inputs[name]:
            raise UserError(f"{name} has the shape {vector.shape}. Give it the shape {self.inputs[name]}.")
        if not np.isfinite(vector).all():
            joint = self.features[name]["names"][int(np.argmin(np.isfinite(vector)))]
            raise UserError(f"{name} is NaN or infinite at {joint}, so no action was computed. Check that sensor.")
        return vector

    def _read_image(self, parts: list[Any], name: str) -> RGBImage:
        image = np.asarray(parts[0])
        shape = self.inputs[name]
        if image.dtype != np.uint8:
            raise UserError(f"{name} is of type {image.dtype}. Give an RGB array of type uint8 and shape {shape}.")
        reduction = self.reductions[name]
        accepts_any_size = reduction.size is not None and reduction.crop is None
        if image.shape != shape and not (accepts_any_size and image.shape[2:] == (3,) and image.size):
            raise UserError(f"{name} has the shape {image.shape}. Give it the shape {shape}.")
        return image


def _reduce_images(images: Tensor, reduction: ImageReduction) -> Tensor:
    """Resize in floating point, as LeRobot's processor does. The training frames differ only by their rounding."""
    images = reduction.apply_crop(images)
    if reduction.size is None:
        return images
    if not torch.compiler.is_exporting():
        return ImageReduction(size=reduction.size).apply(images.float())
    # ONNX runtimes differ in their antialiasing, so the resize is written out as two matrix products.
    row_matrix = _get_resize_matrix(images.shape[1], reduction.size[0])
    column_matrix = _get_resize_matrix(images.shape[2], reduction.size[1])
    return (row_matrix @ images.float().permute(0, 3, 1, 2) @ column_matrix.T).permute(0, 2, 3, 1)


def _get_resize_matrix(source_size: int, size: int) -> Tensor:
    """Return the (size, source_size) weights of an antialiased bilinear resize: a triangle filter for each output."""
    scale = source_size / size
    centers = (np.arange(size) + 0.5) * scale
    weights = np.maximum(0, 1 - np.abs(np.arange(source_size) + 0.5 - centers[:, None]) / max(scale, 1))
    return torch.from_numpy((weights / weights.sum(1, keepdims=True)).astype(np.float32))
