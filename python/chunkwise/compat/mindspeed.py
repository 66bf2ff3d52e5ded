"""MindSpeed's causal convolution."""

from torch import Tensor

from chunkwise.compat._shared import conv_with_full_state, shape, wrong_shape

__all__ = ["CausalConv1dFunction", "causal_conv1d"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Convolves x `[B, T, D]` with a `[W, D]` weight, and returns `(y, final_state)`.

    States are `[N, D, W]`. `activation` is `None`, `"silu"` or `"swish"`.
    """
    if len(shape("x", x)) != 3:
        raise wrong_shape("x", "[B, T, D]", x)
    if shape("weight", weight)[1:] != x.shape[2:]:
        raise wrong_shape("weight", f"[W, D] with D = {x.shape[2]}", weight)
    return conv_with_full_state(
        x, weight.T, bias, residual, initial_state, output_final_state, activation, cu_seqlens
    )


class CausalConv1dFunction:
    """For callers of `CausalConv1dFunction.apply`, which takes `causal_conv1d`'s arguments."""

    apply = staticmethod(causal_conv1d)
