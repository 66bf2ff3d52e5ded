"""The causal depthwise convolution."""

from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._arguments import Pool, count_sequences
from chunkwise._autograd import without_backward
from chunkwise._operator import Backward, Gradients, Operator
from chunkwise._schema import (
    GRADIENT,
    UNSAVED,
    Differentiable,
    OptionalDifferentiable,
    State,
    Values,
)
from chunkwise._tracers import is_traced, records_a_graph


class ConvStyle(NamedTuple):
    """The conventions of a drop-in.

    Attributes:
        channel_first: Makes x, the residual, the gates and y `[B, D, T]`.
        fastest: The axis along which y is dense, whatever that of x.
        short_ids: Lets `seq_idx` cover only the last tokens.
        leading_id: The id of the other tokens. By default the first one.
        negative_ids_pad: Makes a token with a negative id padding.
        shifts_state: Updates the state in place. The extension then leaves a call that needs a
            gradient to the caller, instead of refusing it.
    """

    channel_first: bool = False
    fastest: Literal["time", "channel"] | None = None
    short_ids: bool = False
    leading_id: int | None = None
    negative_ids_pad: bool = False
    shifts_state: bool = False


_NATIVE = ConvStyle()


class ConvArguments(NamedTuple):
    """Those of `causal_conv`, and then the attributes of a `ConvStyle`."""

    x: Differentiable
    weight: Differentiable
    bias: OptionalDifferentiable
    residual: Annotated[Tensor | None, GRADIENT, UNSAVED]
    state: State
    input_gate: OptionalDifferentiable
    output_gate: OptionalDifferentiable
    cu_seqlens: Tensor | None
    seq_idx: Tensor | None
    accepted: Tensor | None
    activation: str | None
    dilation: int
    return_state: bool
    channel_first: bool
    fastest: Literal["time", "channel"] | None
    short_ids: bool
    leading_id: int | None
    negative_ids_pad: bool
    shifts_state: bool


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
    group: "torch.distributed.ProcessGroup | None" = None,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
    accepted: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolves each channel with its own taps.

    `y = activation(conv(x * input_gate) + bias) * output_gate + residual`.

    Taps are summed in float32, oldest first, and the result is rounded once. So prefill and
    decoding agree bit for bit. It is differentiable in every floating input.

    Args:
        x: `[B, T, D]`. For channel-first input, pass a transposed view.
        weight: `[D, W]`, with W up to 16 and the last tap on the current token.
        bias: `[D]`.
        activation: `None` or `"silu"`.
        residual: `[B, T, D]`, added last.
        dilation: The distance between taps, in tokens.
        cu_seqlens: `[N + 1]` offsets of the sequences packed into one batch row. Tokens after the
            last offset are padding, and their output is 0.
        seq_idx: `[1 or B, T]` ids, which pack sequences in place of `cu_seqlens`. A tap counts only
            if its token has the current token's id. A given state counts as having the first
            token's id. A stored state has zeros where the id differs from the last token's.
        state: The last L inputs `[N, D, L]`, newest last, with `L >= (W - 1) * dilation`, or a
            `Pool` of them. By default zeros.
        return_state: Whether to return each sequence's last L inputs.
        out: A tensor to write y into. By default y is new, and has x's type and memory order.
        group: A process group over which time is split, in rank order. Each rank passes its own
            tokens and ids and the global `cu_seqlens`, but no `state` or `return_state`.
        input_gate: `[B, T, D]`. Its product with x is rounded to x's type, and states hold that
            product.
        output_gate: `[B, T, D]`, multiplied in after the activation.
        accepted: `[N]`, the number of tokens to keep from each slot's previous call. It makes a
            `Pool`'s slots fill from the left, as vLLM's do. With `R = (W - 1) * dilation`, a
            sequence reads the R columns from `accepted - 1` on. It stores the R inputs that end
            with its first token, and then its other tokens, which are drafts. 0 marks a prompt,
            which reads and stores the first R columns.

    Returns:
        y `[B, T, D]`, and the final state, or `None` without `return_state`. The final state has
        the length and type of `state`. Without one it has the shortest length, and x's type.

    Raises:
        ValueError: A shape, a value or a device is wrong, or the call needs a gradient and has
            `out` or a `Pool`. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    arguments = (
        x, weight, bias, residual, state, input_gate, output_gate, cu_seqlens, seq_idx, accepted,
        activation, dilation, return_state, *_NATIVE,
    )  # fmt: skip
    if group is not None:
        from chunkwise._distributed.conv import split_conv

        return split_conv(ConvArguments(*arguments), out, group), None
    results = None if is_traced() else _native.causal_conv(arguments, out)
    return results or OPERATOR(arguments, out)


def styled_conv(
    style: ConvStyle,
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
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`causal_conv` in a drop-in's conventions, among them `"swish"` as a name for SiLU."""
    if activation == "swish":
        activation = "silu"
    arguments = (
        x, weight, bias, residual, state, input_gate, output_gate, cu_seqlens, seq_idx, None,
        activation, dilation, return_state, *style,
    )  # fmt: skip
    results = None if is_traced() else _native.causal_conv(arguments, None)
    return results or OPERATOR(arguments, None)


def shift_conv(
    style: ConvStyle,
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
    if (traced := is_traced()) and not isinstance(state, Pool):
        state = Pool(state)
    arguments = (
        x, weight, bias, residual, state, None, None, None, None, None, activation, 1, False,
        *style,
    )  # fmt: skip
    run: Any = OPERATOR if traced else _native.causal_conv
    results = run(arguments, None) if not traced or records_a_graph() else None
    y: Tensor = (
        results
        or without_backward(
            "a convolution that updates its state in place has no backward pass",
            partial(run, arguments, None),
            *(x, weight, bias, residual, state.states if isinstance(state, Pool) else state),
        )
    )[0]
    return y


class _CausalConv(Operator[ConvArguments, tuple[Tensor, Tensor | None]]):
    name = "causal_conv"
    declaration = ConvArguments
    run = staticmethod(_native.causal_conv)
    run_backward = staticmethod(_native.causal_conv_backward)

    def allocate(self, arguments: ConvArguments) -> tuple[Tensor, Tensor | None]:
        x, state = arguments.x, arguments.state
        y = _dense_like(x, arguments.channel_first, arguments.fastest)
        if not arguments.return_state:
            return y, None
        if isinstance(state, Tensor):
            return y, state.new_empty(state.shape)
        (channels, width), count = arguments.weight.shape, count_sequences(x, arguments.cu_seqlens)
        return y, x.new_empty(count, channels, (width - 1) * arguments.dilation)

    def allocate_gradient(self, name: str, arguments: ConvArguments) -> Tensor:
        if name in ("x", "residual", "input_gate", "output_gate"):
            return _dense_like(getattr(arguments, name), arguments.channel_first, None)
        return super().allocate_gradient(name, arguments)

    def gradients(
        self, run: Backward, flat: Values, d_out: Tensor, d_final: Tensor | None, wanted: list[bool]
    ) -> Gradients:
        if not wanted[_RESIDUAL]:
            return run(flat, d_out, d_final, wanted)
        # With padding, d_out stands in for the residual, whose values are not read and so were not
        # saved. Without it, the residual's gradient is d_out itself.
        arguments = ConvArguments(*flat)
        ids_pad = arguments.seq_idx is not None and arguments.negative_ids_pad
        if arguments.cu_seqlens is not None or ids_pad:
            return run(arguments._replace(residual=d_out), d_out, d_final, wanted)
        wanted[_RESIDUAL] = False
        gradients = [*run(flat, d_out, d_final, wanted)]
        gradients[_RESIDUAL] = d_out
        return gradients


def _dense_like(x: Tensor, channel_first: bool, fastest: str | None) -> Tensor:
    """An empty tensor that is dense along the `fastest` axis, by default along that of x."""
    time, channel = (2, 1) if channel_first else (1, 2)
    if fastest is None:
        fastest = "time" if 1 <= x.stride(time) < x.stride(channel) else "channel"
    if (fastest == "time") == channel_first:
        return x.new_empty(x.shape)
    return x.new_empty(x.mT.shape).mT


OPERATOR = _CausalConv()
_RESIDUAL = OPERATOR.schema.differentiable.index(ConvArguments._fields.index("residual"))
