"""The gated RMS norm."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._autograd import Results, first_derivative, in_memory


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    activation: str = "silu",
    eps: float = 1e-6,
    out: Tensor | None = None,
) -> Tensor:
    """Over the last axis: `x / sqrt(mean(x ** 2) + eps) * weight * activation(gate)`.

    The arithmetic is float32, rounded once. It is differentiable in x, the gate and the weight.

    Args:
        x: `[..., D]`.
        gate: `[..., D]`.
        weight: `[D]`. By default ones.
        activation: `"silu"` or `"sigmoid"`.
        eps: Added to the mean square.
        out: Takes the result, in place of a new tensor of x's type.

    Raises:
        ValueError: A shape, a value or a device is wrong, or `out` comes where a gradient is
            needed. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    y = _native.gated_rms_norm(x, gate, weight, activation, eps, out)
    if y is None:
        return cast(Tensor, _GatedRmsNorm.apply(x, gate, weight, activation, eps))
    return y


class _GatedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gate: Tensor, weight: Tensor | None, activation: str, eps: float
    ) -> Tensor | None:
        ctx.save_for_backward(x, gate, weight)
        ctx.options = activation, eps
        return _native.gated_rms_norm(x, gate, weight, activation, eps, None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Results:
        (x, gate, weight), (activation, eps) = ctx.saved_tensors, ctx.options
        d_out, wanted = in_memory(d_out), ctx.needs_input_grad[:3]
        run = partial(
            _native.gated_rms_norm_backward, x, gate, weight, activation, eps, d_out, wanted
        )
        return *first_derivative("gated_rms_norm", run, x, gate, weight, d_out), None, None
