"""A trained PHNet for deployment: from Python, or as one frame's step for ONNX."""

import numpy as np
import torch
from torch import Tensor, nn

from rehearse.core.images import RGBImage
from rehearse.datamodules.lanes.datasets import FrameBatch, FrameInfo, stack_images
from rehearse.datamodules.lanes.encoding import XS
from rehearse.datamodules.lanes.transforms import CropResize
from rehearse.errors import UserError
from rehearse.models.lanes.geometry import get_lane_probability, get_visible_rows
from rehearse.models.lanes.memory import Memory
from rehearse.models.lanes.network import PHNetNetwork
from rehearse.models.lanes.streaming import LaneDetections, StreamingPredictor
from rehearse.models.onnx_export import OnnxExportSpec


class Detector:
    """Give it a video's frames in order. `crop` is the fraction of their height to cut from the top."""

    def __init__(self, network: PHNetNetwork, threshold: float, crop: float, bf16: bool) -> None:
        self.predictor = StreamingPredictor(network, threshold)
        self.crop = crop
        self.bf16 = bf16

    def reset(self) -> None:
        """Forget the frames so far, before another video."""
        self.predictor.memory = self.predictor.network.make_empty_memory(1)

    @torch.inference_mode()
    def detect(self, image: RGBImage) -> LaneDetections:
        """The lanes in (H, W, 3) uint8 RGB of any size, in that image's pixels."""
        if not isinstance(image, np.ndarray):
            raise UserError(f"The image is a {type(image).__name__}. Give a NumPy array of (H, W, 3) uint8 RGB.")
        if image.dtype != np.uint8 or not image.size or image.shape[2:] != (3,):
            raise UserError(f"The image is {image.dtype} of shape {image.shape}. Give (H, W, 3) uint8 RGB.")
        network = self.predictor.network
        transform = CropResize(image.shape[1], len(image), self.crop, network.grid)
        device = network.priors.device
        images = stack_images([transform.apply(image)]).to(device)
        with torch.autocast(device.type, torch.bfloat16, self.bf16):
            _, detections = next(self.predictor(FrameBatch(images, [FrameInfo("", transform, is_first=False)])))
        return detections


class OnnxFrameStep(nn.Module):
    """One frame, with the memory passed in and out. docs/deploy.md gives the shapes."""

    def __init__(self, network: PHNetNetwork, threshold: float) -> None:
        super().__init__()
        self.network = network
        self.threshold = threshold

    def forward(self, image: Tensor, memory: Tensor, memory_valid: Tensor) -> tuple[Tensor, ...]:
        memories = [Memory(*stage) for stage in zip(memory.unbind(), memory_valid.unbind(), strict=True)]
        detections, next_memories = self.network.detect(self.network.encoder(image), memories, self.threshold)
        visible = get_visible_rows(detections.lanes, self.network.grid) & detections.is_kept[..., None]
        xs = torch.where(visible, detections.lanes[..., XS], -1)
        scores = get_lane_probability(detections.lanes) * detections.is_kept
        return xs, scores, *(torch.stack(parts) for parts in zip(*next_memories, strict=True))

    def get_export_spec(self, images: Tensor) -> OnnxExportSpec:
        """On the last of (N, H, W, 3) frames, so that the check covers a memory in use."""
        state = [torch.stack(parts) for parts in zip(*self.network.make_empty_memory(1), strict=True)]
        for image in images[:-1]:
            state = self(image[None], *state)[2:]
        inputs = {"image": images[-1:], "memory": state[0], "memory_valid": state[1]}
        return OnnxExportSpec(self, inputs, ["xs", "scores", "next_memory", "next_memory_valid"])
