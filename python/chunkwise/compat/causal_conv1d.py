"""The functions of the causal-conv1d package, for any width up to 16 and any strides."""

from typing import cast

import torch
from torch import Tensor

from chunkwise._arguments import Pool
from chunkwise._conv import ConvStyle, causal_conv, shift_conv, styled_conv
from chunkwise.compat._shared import require_tensor, shape, wrong_shape

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states"]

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
    on, modulo L.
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
        rings, slots = _pick_rings(conv_state, conv_state_indices)
        in_order = rings.gather(2, _oldest_first(rings, cache_seqlens, 0))
        y = shift_conv(_DECODE, tokens, Pool(in_order, slots), weight, bias, activation)
        _store_rings(conv_state, conv_state_indices, in_order, cache_seqlens, y.shape[2])
    return y.squeeze(2) if x.ndim == 2 else y


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """The last inputs `[N, D, state_len]` of each sequence in x `[T, D]`, with zeros in front."""
    if len(shape("x", x)) != 2:
        raise wrong_shape("x", "[T, D]", x)
    if len(shape("cu_seqlens", cu_seqlens)) != 1 or len(cu_seqlens) == 0:
        raise wrong_shape("cu_seqlens", "[N + 1]", cu_seqlens)
    if not isinstance(state_len, int) or state_len < 0:
        raise ValueError(f"`state_len` must be 0 or more, got {state_len!r}")
    # A convolution of one channel checks the offsets. Its state is the tokens' numbers, from 1.
    if len(x) >= 1 << 24:
        raise wrong_shape("x", "[T, D] with T below 2^24", x)
    numbers = torch.arange(1, len(x) + 1, dtype=torch.float32, device=x.device).view(1, -1, 1)
    _, last = causal_conv(
        numbers,
        numbers.new_ones(1, 1),
        cu_seqlens=cu_seqlens,
        state=numbers.new_zeros(len(cu_seqlens) - 1, 1, state_len),
        return_state=True,
    )
    tokens = cast(Tensor, last).mT.long()
    rows = x if len(x) else x.new_zeros(1, x.shape[1])
    return rows[(tokens[:, :, 0] - 1).clamp(min=0)].masked_fill(tokens == 0, 0).mT


def _pick_rings(pool: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of each row's ring, and the rows' slots among those. Bad indices stay bad."""
    if len(shape("conv_state", pool)) != 3 or len(pool) == 0:
        raise wrong_shape("conv_state", "[slots, D, L]", pool)
    if len(shape("conv_state_indices", indices)) != 1:
        raise wrong_shape("conv_state_indices", "[B]", indices)
    rows = torch.arange(len(indices), device=indices.device)
    slots = rows.where(indices < len(pool), indices.clamp(min=len(rows))).where(indices >= 0, -1)
    return pool.detach()[indices.clamp(0, len(pool) - 1)], slots


def _store_rings(pool: Tensor, indices: Tensor, rings: Tensor, lengths: Tensor, added: int) -> None:
    """Stores `rings`, which are in the order of time, without reading the indices on the host."""
    if len(indices) == 0:
        return
    named = (indices >= 0) & (indices < len(pool))
    stored = rings.scatter(2, _oldest_first(rings, lengths + added * named, 0), rings)
    # A row without a slot repeats the store of one that has a slot, or else stores what it read.
    rows = torch.arange(len(indices), device=indices.device).where(named, named.int().argmax())
    pool[indices[rows].clamp(0, len(pool) - 1)] = stored[rows]


def _oldest_first(rings: Tensor, lengths: Tensor, added: int) -> Tensor:
    """The positions of each ring's inputs in the order of time, after `added` more tokens."""
    if len(shape("conv_state", rings)) != 3:
        raise wrong_shape("conv_state", "[B, D, L]", rings)
    if shape("cache_seqlens", lengths) != rings.shape[:1]:
        raise wrong_shape("cache_seqlens", f"[B] = [{len(rings)}]", lengths)
    size = rings.shape[2]
    steps = torch.arange(added, added + size, device=rings.device)
    return ((lengths[:, None, None] + steps) % max(size, 1)).expand(rings.shape)
