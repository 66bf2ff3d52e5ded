"""The causal depthwise convolution."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._arguments import Pool, refuse_group
from chunkwise._autograd import Results, first_derivative, in_memory, without_backward

NATIVE = _native.ConvStyle()


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state: Tensor | Pool | None = None,
    return_state: bool = False,
    out: Tensor | None = None,
    group: object = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolves each channel with its own taps: `y = activation(taps + bias) + residual`.

    Taps are summed in float32, oldest first, and the result is rounded once, so prefill and decode
    agree to the bit. It is differentiable in x, the weight, the bias, the residual and the state.

    Args:
        x: `[B, T, D]`. For channel-first input, pass a transposed view.
        weight: `[D, W]`, with W up to 16 and the last tap on the current token.
        bias: `[D]`.
        activation: `None` or `"silu"`.
        residual: `[B, T, D]`.
        dilation: The distance between taps, in tokens.
        cu_seqlens: `[N + 1]` offsets of the sequences packed into one batch row. Tokens after the
            last offset are padding, and their output is 0.
        seq_idx: `[1 or B, T]`, the other way to pack: a tap counts only where its id equals the
            current token's. A given state has the first token's id.
        state: The last L inputs `[N, D, L]`, newest last, with `L >= (W - 1) * dilation`, or a
            `Pool` of them. By default zeros.
        return_state: Whether to return each sequence's last L inputs.
        out: Takes y, in place of a new tensor of x's type and memory order.
        group: Reserved for splitting time over a process group. It must be `None`.

    Returns:
        y `[B, T, D]`, and the final state or else `None`. That has the given state's L and type, or
        else the least L and x's type.

    Raises:
        ValueError: A shape, a value or a device is wrong, or `out` or a `Pool` comes where a
            gradient is needed. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    if group is not None:
        raise refuse_group("causal_conv")
    arguments = NATIVE, x, weight, bias, residual, state, cu_seqlens, seq_idx, activation, dilation
    return _native.causal_conv(arguments, return_state, out) or _record(arguments, return_state)


def styled_conv(
    style: _native.ConvStyle,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    dilation: int = 1,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
    state: Tensor | Pool | None = None,
    return_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`causal_conv` in a drop-in's conventions, among them `"swish"` as a name for SiLU."""
    if activation == "swish":
        activation = "silu"
    arguments = style, x, weight, bias, residual, state, cu_seqlens, seq_idx, activation, dilation
    return _native.causal_conv(arguments, return_state, None) or _record(arguments, return_state)


def shift_conv(
    style: _native.ConvStyle,
    x: Tensor,
    state: Tensor | Pool,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """A drop-in's decoding step, in a style that `shifts_state`.

    Like the functions that it stands in for, it runs with gradients on but has none to give.
    """
    if activation == "swish":
        activation = "silu"
    arguments = style, x, weight, bias, residual, state, None, None, activation, 1
    y, _ = _native.causal_conv(arguments, False, None) or without_backward(
        "a convolution that updates its state in place has no backward pass",
        partial(_native.causal_conv, arguments, False, None),
        *(x, weight, bias, residual, state.states if isinstance(state, Pool) else state),
    )
    return y


def _record(arguments: tuple[object, ...], return_state: bool) -> tuple[Tensor, Tensor | None]:
    y, final = _CausalConv.apply(*arguments, return_state)
    return y, final


class _CausalConv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Results | None:
        style, x, weight, bias, _, state, cu_seqlens, seq_idx, activation, dilation = inputs[:-1]
        ctx.save_for_backward(x, weight, bias, state, cu_seqlens, seq_idx)
        ctx.options = style, activation, dilation
        ctx.set_materialize_grads(False)
        return _native.causal_conv(inputs[:-1], inputs[-1], None)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_final: Tensor | None) -> Results:
        x, weight, bias, state, cu_seqlens, seq_idx = ctx.saved_tensors
        style, activation, dilation = ctx.options
        d_out = x.new_zeros(()).expand(x.shape) if d_out is None else in_memory(d_out)
        d_final = None if d_final is None else in_memory(d_final)
        # Without padding, the residual's gradient is d_out itself. With it, d_out stands in for
        # the residual, whose values are not read and so were not saved.
        wanted = ctx.needs_input_grad[1:6]
        padded = cu_seqlens is not None or (seq_idx is not None and style.negative_ids_pad)
        residual = d_out if padded and wanted[3] else None
        arguments = (
            style, x, weight, bias, residual, state, cu_seqlens, seq_idx, activation, dilation,
        )  # fmt: skip
        run = partial(_native.causal_conv_backward, arguments, d_out, d_final, wanted)
        gradients = [*first_derivative("causal_conv", run, x, weight, bias, state, d_out, d_final)]
        if wanted[3] and not padded:
            gradients[3] = d_out
        return None, *gradients, None, None, None, None, None
