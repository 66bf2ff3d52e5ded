"""The interleaved projection."""

from torch import Tensor

from chunkwise import _native
from chunkwise._autograd import inference_only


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
    The weight is read where it is. It is for inference: it runs with gradients on, but asking for
    one raises.

    Args:
        x: `[..., in]`.
        weight: `[heads * period, in]`.
        bias: `[heads * period]`.
        offset: The projection's first row within a head.
        width: Its rows in each head.
        period: All rows of a head.
        heads: The heads to compute, with step 1. By default all.
        out: Takes the result `[..., len(heads) * width]`, in place of a new tensor of x's type.

    Raises:
        ValueError: A shape, a value or a device is wrong. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    arguments = x, weight, bias, offset, width, period, heads, out
    y = _native.interleaved_linear(*arguments)
    if y is None:
        return inference_only("interleaved_linear", _native.interleaved_linear, *arguments)
    return y
