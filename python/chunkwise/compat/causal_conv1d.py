"""The functions of the causal-conv1d package, for any width up to 16 and any strides."""

import torch
from torch import Tensor

from chunkwise._arguments import Pool
from chunkwise._conv import ConvStyle, shift_conv, styled_conv
from chunkwise.compat._shared import require_tensor, shape, wrong_shape

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]

_PREFILL = ConvStyle(channel_first=True, negative_ids_pad=True)
_DECODE = ConvStyle(channel_first=True, shifts_state=True)


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolves x `[B, D, T]` with a `[D, W]` weight. A negative `seq_idx` gives output 0.

    States are `[B, D, W - 1]`. With `return_final_states` the result is `(y, final_states)`, and
    `final_states_out`, if given, takes them.
    """
    y, final = styled_conv(
        _PREFILL,
        x,
        weight,
        bias,
        activation=activation,
        seq_idx=seq_idx,
        state=initial_states,
        return_state=return_final_states,
    )
    if final is None:
        return y
    if final_states_out is None:
        return y, final
    if shape("final_states_out", final_states_out) != final.shape:
        raise wrong_shape("final_states_out", str(list(final.shape)), final_states_out)
    return y, final_states_out.copy_(final)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """Convolves x `[B, D]` or `[B, D, T]`, and updates `conv_state` `[B, D, L]` in place.

    `conv_state_indices` `[B]` picks each row's state out of a larger `conv_state`; a negative one
    gives output 0. `cache_seqlens` `[B]` makes each state a ring that is written from that position
    on, modulo L. The two cannot be combined.
    """
    require_tensor("x", x)
    tokens = x.unsqueeze(2) if x.ndim == 2 else x
    if cache_seqlens is None:
        state = conv_state if conv_state_indices is None else Pool(conv_state, conv_state_indices)
        y = shift_conv(_DECODE, tokens, state, weight, bias, activation)
    elif conv_state_indices is None:
        positions = _oldest_first(conv_state, cache_seqlens, 0)
        in_order = conv_state.detach().gather(2, positions)
        y = shift_conv(_DECODE, tokens, in_order, weight, bias, activation)
        conv_state.scatter_(2, _oldest_first(conv_state, cache_seqlens, y.shape[2]), in_order)
    else:
        raise NotImplementedError("`cache_seqlens` must be None with `conv_state_indices`")
    return y.squeeze(2) if x.ndim == 2 else y


def _oldest_first(rings: Tensor, lengths: Tensor, added: int) -> Tensor:
    """The positions of each ring's inputs in the order of time, after `added` more tokens."""
    if len(shape("conv_state", rings)) != 3:
        raise wrong_shape("conv_state", "[B, D, L]", rings)
    if shape("cache_seqlens", lengths) != rings.shape[:1]:
        raise wrong_shape("cache_seqlens", f"[B] = [{len(rings)}]", lengths)
    size = rings.shape[2]
    steps = torch.arange(added, added + size, device=rings.device)
    return ((lengths[:, None, None] + steps) % max(size, 1)).expand(rings.shape)
