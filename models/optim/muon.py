"""Muon (Jordan et al., 2024) for hidden matrices and AdamW for the rest, as one optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, override

import torch
from torch import Tensor

NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # of the quintic that moves singular values toward 1 fastest


def orthogonalize(matrices: Tensor, dtype: torch.dtype, iteration_count: int = 5) -> Tensor:
    """Approximate the nearest semi-orthogonal matrix to each of (N, rows, columns), by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT, dtype, iteration_count).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype).contiguous()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    if x.is_cpu and dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]:  # a GPU would use TF32
        return _iterate_on_gram_matrix(x, iteration_count)
    for _ in range(iteration_count):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _iterate_on_gram_matrix(x: Tensor, iteration_count: int) -> Tensor:
    """The same iteration with square matrices only, which is cheaper for wide ones. It is unstable in 16 bits.

    Each step multiplies x by a polynomial P of its Gram matrix G, so the next G is P G P.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    gram = x @ x.mT
    product = None
    for index in range(iteration_count):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        product = polynomial if product is None else polynomial @ product
        if index < iteration_count - 1:
            gram = polynomial @ gram @ polynomial
    return x if product is None else product @ x


class MuonWithAdamW(torch.optim.AdamW):
    """Groups marked `"muon": True` take Muon's step, with the first of `betas` as their Nesterov momentum.

    `torch.optim.Muon` always computes in bf16, which is very slow on a CPU without it, and would be a second optimizer.

    Args:
        groups: Parameter groups, as for AdamW.
        precision: The Trainer's. Orthogonalization runs in bf16 under "bf16-mixed", and otherwise in fp32.
    """

    def __init__(self, groups: list[dict[str, Any]], precision: str, **adamw_options: Any) -> None:
        super().__init__(groups, fused=True, **adamw_options)
        self.dtype = torch.bfloat16 if precision == "bf16-mixed" else torch.float32

    @override
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if group.get("muon"):
                parameters_by_shape = defaultdict(list)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameters_by_shape[parameter.shape].append(parameter)
                for parameters in parameters_by_shape.values():
                    self._step_muon(parameters, group)
        super().step()  # it skips the parameters whose gradients Muon has consumed
        return loss

    @torch.no_grad()
    def _step_muon(self, parameters: list[Any], group: dict[str, Any]) -> None:
        """Update matrices of one shape together."""
        for parameter in parameters:
            if not self.state[parameter]:
                self.state[parameter].update(step=torch.zeros(()), momentum=torch.zeros_like(parameter))
        momentum_buffers = [self.state[parameter]["momentum"] for parameter in parameters]
        momenta = torch.stack(momentum_buffers)
        gradients = torch.stack([parameter.grad for parameter in parameters])
        learning_rate = group["lr"]

        # A fused optimizer receives the gradients' scale, and a flag on the device that skips the step.
        if (grad_scale := getattr(self, "grad_scale", None)) is not None:
            gradients /= grad_scale
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            gradients = torch.where(found_inf > 0, momenta, gradients)
            learning_rate = learning_rate * (found_inf == 0)

        beta = group["betas"][0]
        momenta.lerp_(gradients, 1 - beta)
        updates = orthogonalize(gradients.lerp_(momenta, beta).flatten(2), self.dtype)  # a convolution is (out, rest)
        _, row_count, column_count = updates.shape
        step_size = learning_rate * max(1, row_count / column_count) ** 0.5
        updates = (updates.float() * step_size).contiguous().view(momenta.shape)

        torch._foreach_copy_(momentum_buffers, list(momenta.unbind()))
        torch._foreach_mul_(parameters, 1 - learning_rate * group["weight_decay"])
        torch._foreach_sub_(parameters, list(updates.unbind()))
        for parameter in parameters:
            parameter.grad = None
