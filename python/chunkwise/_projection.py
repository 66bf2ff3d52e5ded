"""The interleaved projection."""

from typing import Annotated, NamedTuple

from torch import Tensor

from chunkwise import _native
from chunkwise._operator import Operator
from chunkwise._schema import SYMBOLIC
from chunkwise._tracers import is_traced


class _ProjectionArguments(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    offset: Annotated[int, SYMBOLIC]
    width: Annotated[int, SYMBOLIC]
    period: Annotated[int, SYMBOLIC]
    heads: range | None


def interleaved_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    offset: int,
    width: int,
    period: int,
    heads: range | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Computes one projection out of a weight that stores several, head by head.

    Output column `h * width + c` uses row `h * period + offset + c` of the weight and of the bias.
    The weight is read in place. The call runs while gradients are enabled, but a backward pass
    through it raises `NotImplementedError`.

    Args:
        x: `[..., in]`.
        weight: `[heads * period, in]`.
        bias: `[heads * period]`.
        offset: The projection's first row within a head.
        width: The number of the projection's rows in each head.
        period: The number of the weight's rows for each head.
        heads: The heads to compute, with step 1. By default all.
        out: A tensor to write the result into. By default the result is new, and has x's type.

    Returns:
        The projection `[..., len(heads) * width]`.

    Raises:
        ValueError: A shape, a value or a device is wrong. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    arguments = x, weight, bias, offset, width, period, heads
    results = None if is_traced() else _native.interleaved_linear(arguments, out)
    return (results or OPERATOR(arguments, out))[0]


class _InterleavedLinear(Operator[_ProjectionArguments, tuple[Tensor]]):
    name = "interleaved_linear"
    declaration = _ProjectionArguments
    run = staticmethod(_native.interleaved_linear)

    def allocate(self, arguments: _ProjectionArguments) -> tuple[Tensor]:
        x, bounds = arguments.x, arguments.heads
        heads = (
            arguments.weight.shape[0] // arguments.period
            if bounds is None
            else bounds[1] - bounds[0]
        )
        return (x.new_empty(*x.shape[:-1], heads * arguments.width),)


OPERATOR = _InterleavedLinear()
