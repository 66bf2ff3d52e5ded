"""The gated RMS norm."""

from typing import NamedTuple

from torch import Tensor

from chunkwise import _native
from chunkwise._operator import Operator
from chunkwise._schema import Differentiable, OptionalDifferentiable
from chunkwise._tracers import is_traced


class _NormArguments(NamedTuple):
    x: Differentiable
    gate: Differentiable
    weight: OptionalDifferentiable
    activation: str
    eps: float
    gate_first: bool


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    activation: str = "silu",
    eps: float = 1e-6,
    gate_first: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Normalises the last axis, and multiplies it by a gate.

    `y = x / sqrt(mean(x ** 2) + eps) * weight * activation(gate)`.

    The arithmetic is float32, rounded once. It is differentiable in x, the gate and the weight.

    Args:
        x: `[..., D]`.
        gate: `[..., D]`.
        weight: `[D]`, or `[G, D]` with a row for each group of an x `[..., G, D]`.
            By default ones.
        activation: `"silu"` or `"sigmoid"`.
        eps: Added to the mean square.
        gate_first: Whether `x * activation(gate)` is normalised instead, as in Mamba-2.
        out: A tensor to write y into. By default y is new, and has x's type.

    Returns:
        y `[..., D]`.

    Raises:
        ValueError: A shape, a value or a device is wrong, or the call needs a gradient and has
            `out`. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    arguments = x, gate, weight, activation, eps, gate_first
    results = None if is_traced() else _native.gated_rms_norm(arguments, out)
    return (results or OPERATOR(arguments, out))[0]


class _GatedRmsNorm(Operator[_NormArguments, tuple[Tensor]]):
    name = "gated_rms_norm"
    declaration = _NormArguments
    run = staticmethod(_native.gated_rms_norm)
    run_backward = staticmethod(_native.gated_rms_norm_backward)

    def allocate(self, arguments: _NormArguments) -> tuple[Tensor]:
        return (arguments.x.new_empty(arguments.x.shape),)


OPERATOR = _GatedRmsNorm()
