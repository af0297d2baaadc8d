"""The forward and backward pass of a training step, replayed as a CUDA graph, compiled, or both.

These models are bound by kernel launches on a GPU, so a graph replay gives most of the gain and takes a second to
capture. The optimizer stays outside the graph, so schedulers, accumulation, DDP and callbacks work unchanged.
`callbacks/step_acceleration.py` verifies a path and decides whether to adopt it.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map_only

type Losses = dict[str, Tensor]
type Gradients = list[Tensor | None]  # one for each trainable parameter; None where it is unused
type LossFunction = Callable[..., Losses]  # takes the module, then the step's inputs
type AutocastFactory = Callable[[], AbstractContextManager[Any]]

CAPTURE_WARMUP_COUNT = 2


def get_trainable_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def call_compute_losses(module: Any, *inputs: Any) -> Losses:
    return module.compute_losses(*inputs)


class AcceleratedStep:
    """Computes a model's losses eagerly until another path is adopted.

    Args:
        compile: The model's `compile` flag: None is automatic, True forces `torch.compile`, and False stays eager.
        has_static_shapes: Whether every training batch has the same shapes, which a CUDA graph requires.
        min_seconds_to_compile: The remaining training time above which compiling pays for itself.
    """

    def __init__(self, compile: bool | None, has_static_shapes: bool, min_seconds_to_compile: float) -> None:
        self.compile = compile
        self.has_static_shapes = has_static_shapes
        self.min_seconds_to_compile = min_seconds_to_compile
        self.path: DirectPath | GraphPath | None = None

    def __call__(self, module: nn.Module, *inputs: Any) -> Losses:
        if self.path is None:
            return call_compute_losses(module, *inputs)
        return self.path.compute_losses(inputs)


class _BoundLoss(nn.Module):
    """Exposes a loss function as `forward`, for `functional_call`."""

    def __init__(self, module: nn.Module, loss_function: LossFunction) -> None:
        super().__init__()
        self.module = module
        self.loss_function = loss_function

    def forward(self, *inputs: Any) -> Losses:
        return self.loss_function(self.module, *inputs)


class DirectPath:
    """Calls an eager or a compiled loss function."""

    def __init__(self, module: nn.Module, loss_function: LossFunction, autocast: AutocastFactory) -> None:
        self.module = module
        self.loss_function = loss_function
        self.autocast = autocast

    def compute_losses(self, inputs: tuple[Any, ...]) -> Losses:
        # A recompilation in the middle of a run would be neither verified nor protected against an abort.
        with torch.compiler.set_stance("eager_on_recompile"):
            return self.loss_function(self.module, *inputs)

    def compute_gradients(self, inputs: tuple[Any, ...]) -> tuple[Losses, Gradients]:
        """Run forward and backward without touching any `.grad`."""
        # Aliases share the parameters' memory but not their autograd nodes, which carry DDP's hooks and are bound to
        # the default stream.
        aliases: dict[str, Tensor] = {
            f"module.{name}": nn.Parameter(parameter.detach())
            for name, parameter in get_trainable_parameters(self.module).items()
        }
        with self.autocast():
            losses = functional_call(_BoundLoss(self.module, self.loss_function), aliases, inputs)
        gradients = torch.autograd.grad(losses["loss"], list(aliases.values()), allow_unused=True)
        return {name: value.detach() for name, value in losses.items()}, list(gradients)


class GraphPath:
    """Captures the forward and backward pass of `path` in one CUDA graph. ROCm has the same interface."""

    def __init__(self, path: DirectPath, example_inputs: tuple[Any, ...]) -> None:
        self.parameters = list(get_trainable_parameters(path.module).values())
        static_inputs = tree_map_only(Tensor, torch.clone, example_inputs)
        self.input_buffers = _get_tensors(static_inputs)
        self.graph = torch.cuda.CUDAGraph()

        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream), _recover_generator_on_error():
            for _ in range(CAPTURE_WARMUP_COUNT):
                path.compute_gradients(static_inputs)
            # "thread_local" lets the pin-memory thread and NCCL's watchdog use the device meanwhile.
            with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
                losses, gradients = path.compute_gradients(static_inputs)
                self.loss_names = list(losses)
                self.loss_values = torch.stack([value.float() for value in losses.values()])
                self.gradients = list(map(_match_strides, gradients, self.parameters, strict=True))
        torch.cuda.current_stream().wait_stream(stream)

        self.used_parameters = [p for p, grad in zip(self.parameters, self.gradients, strict=True) if grad is not None]
        self.used_gradients = [gradient for gradient in self.gradients if gradient is not None]

    def compute_gradients(self, inputs: tuple[Any, ...]) -> tuple[Losses, Gradients]:
        """Replay the graph. The next replay overwrites the returned gradients."""
        for buffer, value in zip(self.input_buffers, _get_tensors(inputs), strict=True):
            buffer.copy_(value)
        self.graph.replay()
        return dict(zip(self.loss_names, self.loss_values.clone().unbind(), strict=True)), self.gradients

    def compute_losses(self, inputs: tuple[Any, ...]) -> Losses:
        losses, _ = self.compute_gradients(inputs)
        losses["loss"] = _PrecomputedGradients.apply(losses["loss"], self.used_gradients, *self.used_parameters)
        return losses


class _PrecomputedGradients(torch.autograd.Function):
    """Connects a loss to its parameters through gradients that are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        # The product is a copy, so accumulated gradients survive the next replay.
        return None, None, *torch._foreach_mul(ctx.gradients, grad_loss)


def _get_tensors(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


def _match_strides(gradient: Tensor | None, parameter: Tensor) -> Tensor | None:
    """Autograd would otherwise make this copy at every step, outside the graph."""
    if gradient is None or gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)


@contextmanager
def _recover_generator_on_error() -> Iterator[None]:
    """A failed capture leaves the generator in capture mode, in which every later random operation raises."""
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    state = generator.clone_state()
    try:
        yield
    except Exception:
        generator.graphsafe_set_state(state)
        raise
