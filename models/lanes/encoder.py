"""ResNet-18 and a feature pyramid."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet18

from rehearse.core.images import IMAGENET_MEAN, IMAGENET_STD
from rehearse.models.kernels.convolution import enable_winograd_convolutions
from rehearse.models.kernels.dispatch import should_use_cpu_kernels
from rehearse.models.kernels.resnet import compute_resnet_stages


class Encoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, channels: int, stages: int) -> None:
        super().__init__()
        self.backbone = resnet18()
        del self.backbone.fc, self.backbone.avgpool
        if stages == 3:
            self.backbone.layer4 = nn.Sequential()
        self.stage_count = stages
        widths = (512, 256, 128, 64)[4 - stages :][:3]
        self.laterals = nn.ModuleList(nn.Conv2d(width, channels, 1) for width in widths)
        self.outputs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in self.laterals)
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD), persistent=False)
        enable_winograd_convolutions(self)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> list[Tensor]:
        """(N, H, W, 3) bytes to maps at the last three stages' strides, the coarsest first."""
        stages = self._run_backbone(((images - self.mean) / self.std).permute(0, 3, 1, 2))
        feature_maps = []
        top_down = None
        for stage, lateral, output in zip(
            reversed(stages[: self.stage_count]), self.laterals, self.outputs, strict=False
        ):
            x = lateral(stage)
            top_down = x if top_down is None else x + F.interpolate(top_down, x.shape[2:])
            feature_maps.append(output(top_down))
        return feature_maps

    def _run_backbone(self, x: Tensor) -> list[Tensor]:
        resnet = self.backbone
        if not (self.training or resnet.bn1.training) and should_use_cpu_kernels(x):
            return compute_resnet_stages(resnet, x)
        stages = [resnet.maxpool(resnet.bn1(resnet.conv1(x))).relu()]  # ReLU commutes with a maximum
        for layer in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
            stages.append(layer(stages[-1]))
        return stages[1:]
