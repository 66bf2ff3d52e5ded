"""The convolution and the gated norm."""

from typing import Any

from torch import Tensor

from chunkwise._conv import ConvStyle, causal_conv, shift_conv
from chunkwise._norm import gated_rms_norm
from chunkwise.compat._shared import conv_with_full_state, shape, wrong_shape
from chunkwise.compat.fla._call import accept_hints, refuse
from chunkwise.compat.fla._context import group_and_offsets

_DECODE = ConvStyle(fastest="channel", shifts_state=True)


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Convolves x `[B, T, D]` with a `[D, W]` weight, and returns `(y, final_state)`.

    States are `[N, D, W]`. The `"cuda"` and `"mix"` back ends also take the keyword `seq_idx`,
    which overrides `cu_seqlens`. A negative id gives output 0. `backend` changes nothing else.
    """
    if backend not in ("triton", "cuda", "mix"):
        raise ValueError(f'`backend` must be "triton", "cuda" or "mix", got {backend!r}')
    seq_idx = kwargs.pop("seq_idx", None)
    accept_hints(kwargs)
    if backend == "triton":
        refuse("seq_idx", seq_idx, 'fla ignores it here; pass `cu_seqlens`, or backend="cuda"')
    if seq_idx is not None and cu_seqlens is not None:
        refuse("output_final_state", bool(output_final_state), "`seq_idx` overrides `cu_seqlens`")
    has_heads = len(shape("x", x)) > 3
    inputs = x.flatten(2) if has_heads else x, _required(weight), bias
    if has_heads:
        residual = _like(x, residual, (*x.shape[:2], x.shape[2:].numel()))
    if cp_context is None:
        states = initial_state, bool(output_final_state)
        offsets = cu_seqlens if seq_idx is None else None
        y, final = conv_with_full_state(*inputs, residual, *states, activation, offsets, seq_idx)
    else:
        refuse("seq_idx", seq_idx, "`cp_context` says where sequences end")
        group, offsets = group_and_offsets(cp_context)
        y, final = causal_conv(
            *inputs,
            activation="silu" if activation == "swish" else activation,
            residual=residual,
            cu_seqlens=offsets,
            state=initial_state,
            return_state=bool(output_final_state),
            group=group,
        )
    return y.view(x.shape) if has_heads else y, final


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Convolves one token per sequence, shifts it into `cache` `[N, D, W]`, and returns both.

    x is `[N, D]`, `[N, 1, D]` or `[1, N, D]`; in the last two, D may be split into heads.
    """
    weight, given = _required(weight), shape("x", x)
    if len(given) < 2 or (len(given) > 2 and 1 not in given[:2]):
        raise wrong_shape("x", "[N, D], [N, 1, D] or [1, N, D]", x)
    if shape("cache", cache)[2:] != shape("weight", weight)[1:]:
        raise wrong_shape("cache", f"[N, D, W] with [D, W] = {list(weight.shape)}", cache)
    if len(given) == 3 and given[1] == 1:
        return shift_conv(_DECODE, x, cache, weight, bias, activation, residual), cache
    leading = min(len(given) - 1, 2)
    step = (given[:leading].numel(), 1, given[leading:].numel())
    residual = _like(x, residual, step)
    y = shift_conv(_DECODE, x.reshape(step), cache, weight, bias, activation, residual)
    return y.view(given), cache


def rms_norm_gated(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor | tuple[Tensor, Tensor]:
    """The gated RMS norm over the last axis. `bias` and `residual` must be `None`.

    With `prenorm` the result is `(y, x)`, and that x is float32 if `residual_in_fp32`.
    """
    for name, value in (("bias", bias), ("residual", residual)):
        if value is not None:
            raise NotImplementedError(f"`{name}` must be None: chunkwise's gated norm has none")
    sizes, gate_sizes = shape("x", x), shape("g", g)
    if gate_sizes != sizes and gate_sizes[-1:] == sizes[-1:] and g.numel() == x.numel():
        g = g.reshape(sizes)
    activation = "silu" if activation == "swish" else activation
    y = gated_rms_norm(x, g, weight, activation=activation, eps=eps)
    return (y, x.float() if residual_in_fp32 else x) if prenorm else y


def _required(weight: Tensor | None) -> Tensor:
    if weight is None:
        raise TypeError("`weight` must be a torch.Tensor, got None")
    return weight


def _like(x: Tensor, residual: Tensor | None, sizes: tuple[int, ...]) -> Tensor | None:
    """A residual that is shaped like x, reshaped to `sizes`."""
    if residual is None:
        return None
    if shape("residual", residual) != x.shape:
        raise wrong_shape("residual", f"of `x` = {list(x.shape)}", residual)
    return residual.reshape(sizes)
