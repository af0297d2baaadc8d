"""A torchvision ResNet with frozen batch norm, which is folded into each convolution's weights."""

from itertools import batched
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from rehearse.models.kernels import winograd
from rehearse.models.kernels.dispatch import get_compute_dtype, should_use_cpu_kernels

type Layers = Any  # torchvision's modules have no types

STEM_GROUP_ELEMENTS = 1 << 19


def compute_resnet_stages(resnet: Layers, images: Tensor) -> list[Tensor]:
    """Map (B, 3, H, W) images to the outputs of the four stages, at strides 4 to 32."""
    dtype = get_compute_dtype(images)
    x = _compute_stem(images, *_fold_batch_norm(resnet.conv1, resnet.bn1, dtype))
    outputs = []
    for stage in (resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4):
        for block in stage:
            compute_block = _compute_bottleneck_block if isinstance(block, Bottleneck) else _compute_basic_block
            x = compute_block(block, x, dtype)
        outputs.append(x)
    return outputs


def fold_batch_norms(resnet: Layers, dtype: torch.dtype) -> None:
    """Fold once, for inference. Later changes to the weights have no effect."""
    layers = [layer for layer in resnet.modules() if isinstance(layer, nn.Conv2d) or hasattr(layer, "running_var")]
    for convolution, norm in batched(layers, 2, strict=True):
        convolution.folded = _fold_batch_norm(convolution, norm, dtype)
        weight = convolution.folded[0]
        is_plain_3x3 = convolution.stride == (1, 1) and convolution.kernel_size == (3, 3)
        if weight.is_cpu and dtype == torch.float32 and is_plain_3x3:
            winograd.prepare_weight(weight)


def _compute_stem(images: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """ReLU commutes with max pooling, and after it has a quarter of the values to read."""
    if should_use_cpu_kernels(images):
        # In groups, so that the large output is pooled while it is still in the CPU's cache.
        groups = images.split(max(1, STEM_GROUP_ELEMENTS // (len(weight) * images.shape[2] * images.shape[3] // 4)))
        x = torch.cat([F.max_pool2d(F.conv2d(group, weight, bias, 2, 3), 3, 2, 1) for group in groups])
    else:
        x = F.max_pool2d(F.conv2d(images, weight, bias, 2, 3), 3, 2, 1)
    return F.relu(x, inplace=True)


def _compute_basic_block(block: Layers, x: Tensor, dtype: torch.dtype) -> Tensor:
    first = _fold_batch_norm(block.conv1, block.bn1, dtype)
    second = _fold_batch_norm(block.conv2, block.bn2, dtype)
    shortcut = _fold_shortcut(block, dtype)
    if should_use_cpu_kernels(x):
        return _FusedBasicBlock.apply(x, block.stride, *first, *second, *(shortcut or (None, None)))
    skip = F.conv2d(x, *shortcut, block.stride) if shortcut else x
    hidden = F.relu(F.conv2d(x, *first, block.stride, 1))
    return F.relu(F.conv2d(hidden, *second, 1, 1) + skip)


def _compute_bottleneck_block(block: Layers, x: Tensor, dtype: torch.dtype) -> Tensor:
    shortcut = _fold_shortcut(block, dtype)
    skip = F.conv2d(x, *shortcut, block.stride) if shortcut else x
    hidden = F.conv2d(x, *_fold_batch_norm(block.conv1, block.bn1, dtype)).relu_()
    hidden = F.conv2d(hidden, *_fold_batch_norm(block.conv2, block.bn2, dtype), block.stride, 1).relu_()
    return F.conv2d(hidden, *_fold_batch_norm(block.conv3, block.bn3, dtype)).add_(skip).relu_()


def _fold_shortcut(block: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    return None if block.downsample is None else _fold_batch_norm(block.downsample[0], block.downsample[1], dtype)


def _fold_batch_norm(convolution: Layers, norm: Layers, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of one convolution that equals `norm(convolution(x))`."""
    if folded := getattr(convolution, "folded", None):
        return folded
    scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
    weight = convolution.weight * scale.view(-1, 1, 1, 1)
    bias = torch.addcmul(norm.bias, norm.running_mean, scale, value=-1)
    return weight.to(dtype), bias.to(dtype)


class _FusedBasicBlock(torch.autograd.Function):
    """A basic block on the CPU, with sums and ReLUs inside the convolutions or in place. Biases get no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, stride: int, *folded: Any) -> Tensor:
        first, first_bias, second, second_bias, shortcut, shortcut_bias = folded
        x = x.contiguous(memory_format=torch.channels_last)
        skip = x if shortcut is None else F.conv2d(x, shortcut, shortcut_bias, stride)
        hidden = _convolve_relu(x, first, first_bias, stride, None)
        y = _convolve_relu(hidden, second, second_bias, 1, skip)
        ctx.save_for_backward(x, hidden, y, first, second, shortcut)
        ctx.stride = stride
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden, y, first, second, shortcut = ctx.saved_tensors
        grad = torch.ops.aten.threshold_backward(grad.contiguous(memory_format=torch.channels_last), y, 0)
        grad_hidden, grad_second = _compute_conv_gradients(grad, hidden, second, 1)
        torch.ops.aten.threshold_backward.grad_input(grad_hidden, hidden, 0, grad_input=grad_hidden)
        grad_x, grad_first = _compute_conv_gradients(grad_hidden, x, first, ctx.stride)
        grad_shortcut = None
        if shortcut is None:
            grad_x += grad
        else:
            # A strided 1x1 convolution's backward pass is slow, so it runs as products over the pixels that were read.
            strided = (slice(None), slice(None, None, ctx.stride), slice(None, None, ctx.stride))
            grad_pixels = _to_nhwc(grad)
            _to_nhwc(grad_x)[strided].add_(grad_pixels @ shortcut.flatten(1))
            grad_shortcut = (grad_pixels.flatten(0, 2).T @ _to_nhwc(x)[strided].flatten(0, 2)).view(shortcut.shape)
        return grad_x, None, grad_first, None, grad_second, None, grad_shortcut, None


def _convolve_relu(x: Tensor, weight: Tensor, bias: Tensor, stride: int, skip: Tensor | None) -> Tensor:
    """Compute `relu(conv3x3(x) + skip)`."""
    has_enough_channels = x.shape[1] >= winograd.MIN_FORWARD_CHANNELS
    if stride == 1 and has_enough_channels and winograd.should_use_winograd(_to_nhwc(x), weight):
        y = _to_nchw(winograd.convolve(_to_nhwc(x), weight).add_(bias))
        return (y if skip is None else y.add_(skip)).relu_()
    fused_convolution = torch.ops.mkldnn._convolution_pointwise
    geometry = ([1, 1], [stride, stride], [1, 1], 1)  # padding, stride, dilation, groups
    if skip is None:
        return fused_convolution(x, weight, bias, *geometry, "relu", [], "")
    return fused_convolution.binary(x, skip, weight, bias, *geometry, "add", 1.0, "relu", [], "")


def _compute_conv_gradients(grad: Tensor, x: Tensor, weight: Tensor, stride: int) -> tuple[Tensor, Tensor]:
    """Return the gradients of a 3x3 convolution's input and weight."""
    if stride == 1 and winograd.should_use_winograd(_to_nhwc(x), weight):
        grad_x, grad_weight = winograd.compute_gradients(_to_nhwc(grad), _to_nhwc(x), weight)
        return _to_nchw(grad_x), grad_weight
    grad_x, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad, x, weight, None, [stride, stride], [1, 1], [1, 1], False, [0, 0], 1, [True, True, False]
    )
    return grad_x, grad_weight


def _to_nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _to_nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)
