"""Winograd's convolution for a network of ordinary `nn.Conv2d` layers."""

from typing import Any

import torch
from torch import Tensor, nn

from rehearse.models.kernels import winograd
from rehearse.models.kernels.dispatch import get_compute_dtype, should_use_cpu_kernels


def enable_winograd_convolutions(network: nn.Module) -> None:
    """Change its plain 3x3 layers in place. Their weights keep their names."""
    for layer in network.modules():
        if type(layer) is nn.Conv2d and layer.groups == 1:
            shape = layer.kernel_size, layer.stride, layer.padding, layer.dilation
            if shape == ((3, 3), (1, 1), (1, 1), (1, 1)):
                layer.__class__ = Conv3x3


class Conv3x3(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1)
        if not (
            should_use_cpu_kernels(x)
            and get_compute_dtype(x) == torch.float32
            and winograd.should_use_winograd(pixels, self.weight)
        ):
            return super().forward(x)
        y: Tensor = _Winograd.apply(pixels, self.weight)
        return (y if self.bias is None else y + self.bias).permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return winograd.convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        return winograd.compute_gradients(grad, *ctx.saved_tensors)
