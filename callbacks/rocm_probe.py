"""Real computations on a GPU, compared with the CPU.

Run as `python rocm_probe.py DEVICE DTYPE`, in a process of its own because an unsupported card can abort it. It prints
each stage's name once that stage has passed, and imports only torch, to be quick.
"""

import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

STAGES = ("arithmetic", "convolution", "attention")


def check_arithmetic(device: torch.device) -> None:
    matrix = torch.arange(4.0, device=device).view(2, 2)
    result = (matrix @ matrix).sum()
    torch.get_device_module(device).synchronize(device)
    if result.item() != 22:
        raise ArithmeticError(f"got {result.item()} where the answer is 22")


def check_layer(stage: str, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)
    layers: dict[str, tuple[Callable[..., Tensor], list[tuple[int, ...]]]] = {
        "convolution": (F.conv2d, [(2, 16, 24, 24), (32, 16, 3, 3)]),
        "attention": (F.scaled_dot_product_attention, [(2, 4, 48, 64)] * 3),
    }
    layer, shapes = layers[stage]
    values = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]

    def run_forward_and_backward(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
        inputs = [value.to(device, dtype, copy=True).requires_grad_() for value in values]
        output = layer(*inputs)
        return [output, *torch.autograd.grad(output.float().square().mean() * 256, inputs)]

    expected = run_forward_and_backward(torch.device("cpu"), torch.float32)
    for actual, expected_value in zip(run_forward_and_backward(device, dtype), expected, strict=True):
        error = float((actual.detach().cpu().float() - expected_value.detach()).norm() / expected_value.detach().norm())
        if not error < (5e-3 if dtype == torch.float32 else 5e-2):
            raise ArithmeticError(f"the result differs from the CPU's by {error:.1%}")


def main(device_name: str, dtype_name: str) -> None:
    device = torch.device(device_name)
    for stage in STAGES:
        if stage == "arithmetic":
            check_arithmetic(device)
        else:
            check_layer(stage, device, getattr(torch, dtype_name))
        print(stage, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
