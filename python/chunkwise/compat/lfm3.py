"""LFM3's width-7 convolution."""

import torch
from torch import Tensor

from chunkwise._conv import ConvStyle, shift_conv, styled_conv
from chunkwise._supported import FLOATS
from chunkwise.compat._shared import shape, wrong_shape

__all__ = ["can_use_lfm3_conv", "lfm3_causal_conv1d", "lfm3_causal_conv1d_update"]

_PREFILL = ConvStyle(channel_first=True, fastest="time", short_ids=True, leading_id=-1)
_DECODE = ConvStyle(channel_first=True, fastest="time", shifts_state=True)


def can_use_lfm3_conv(hidden_states: Tensor, weight: Tensor) -> bool:
    """Whether the width is 7, types and device are equal and supported, and gradients are off."""
    return (
        (hidden_states.is_cpu or (hidden_states.is_cuda and torch.version.hip is None))
        and hidden_states.device == weight.device
        and hidden_states.dtype == weight.dtype
        and hidden_states.dtype in FLOATS
        and weight.shape[-1:] == (7,)
        and not torch.is_grad_enabled()
    )


def lfm3_causal_conv1d(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """Convolves `[B, D, T]` with a `[D, 7]` weight into a contiguous `[B, D, T]`.

    `seq_idx` `[1 or B, any length]` is aligned to the right end; positions before it have id -1.
    """
    _check_width(weight)
    if seq_idx is not None and len(shape("seq_idx", seq_idx)) == 2:
        surplus = seq_idx.shape[1] - shape("hidden_states", hidden_states)[-1:].numel()
        if seq_idx.shape[1] == 0:
            seq_idx = None
        elif surplus > 0:
            seq_idx = seq_idx[:, surplus:]
    return styled_conv(_PREFILL, hidden_states, weight, bias, seq_idx=seq_idx)[0]


def lfm3_causal_conv1d_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Convolves one token `[B, D, 1]`, and shifts it into `conv_state` `[B, D, 6 or 7]`."""
    try:
        fits = (hidden_states.shape[2], conv_state.shape[2], weight.shape[1]) in _STEPS
    except (AttributeError, IndexError):
        fits = False
    if not fits:
        _check_width(weight)
        if shape("hidden_states", hidden_states)[2:] != (1,):
            raise wrong_shape("hidden_states", "[B, D, 1]", hidden_states)
        if shape("conv_state", conv_state)[2:] not in ((6,), (7,)):
            raise wrong_shape("conv_state", "[B, D, 6 or 7]", conv_state)
    return shift_conv(_DECODE, hidden_states, conv_state, weight, bias)


# The T, L and W of a decoding step. One look-up keeps the checks off its host time.
_STEPS = ((1, 7, 7), (1, 6, 7))


def _check_width(weight: Tensor) -> None:
    if shape("weight", weight)[1:] != (7,):
        raise wrong_shape("weight", "[D, 7]", weight)
