"""Attention without the delta rule: plain, retention, simple GLA and GLA."""

from typing import Any, cast

import torch
from torch import Tensor

from chunkwise.compat._shared import shape, wrong_shape
from chunkwise.compat.fla._call import (
    Form,
    Results,
    ResultsAndStates,
    accept_hints,
    attend,
    is_v_first,
    refuse,
)

# With `normalize`, a state is a pair whose second part is the sum of the keys, `[N, 1, H, K]`.
State = Tensor | tuple[Tensor | None, Tensor | None] | None


def chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, State]:
    """`fused_recurrent_linear_attn`, but with `normalize` on by default."""
    arguments = q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens
    return _undecayed("chunked", *arguments)


def fused_recurrent_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    reverse: bool = False,
    normalize: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, State]:
    """Linear attention without decay.

    `normalize` divides o by `scale * q . z + 1e-10`, where z is the sum of the keys so far. The
    returned state is then the pair `(final_state, z)`, and the initial one may be such a pair.
    """
    if normalize:
        refuse("out", out, "with `normalize`, the output is divided after the kernel")
    arguments = q, k, v, scale, initial_state, output_final_state, normalize, cu_seqlens
    return _undecayed("recurrent", *arguments, reverse, out)


def _undecayed(
    form: Form,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    initial_state: State,
    return_state: bool,
    normalize: bool,
    cu_seqlens: Tensor | None,
    reverse: bool = False,
    out: Tensor | None = None,
) -> tuple[Tensor, State]:
    is_pair = normalize and isinstance(initial_state, tuple)
    state, keys = cast(Any, initial_state if is_pair else (initial_state, None))
    widened = normalize and isinstance(v, Tensor) and v.dtype == torch.float16
    if widened:
        # The dividend and the divisor grow with the length, and would leave float16's range.
        v = v.float()
    o, final = attend(
        form, q, k, v, None, scale, state, return_state, cu_seqlens, reverse=reverse, out=out
    )
    if not normalize:
        return o, final
    if keys is not None:
        if len(shape("initial_state[1]", keys)) != 4 or keys.shape[1] != 1:
            raise wrong_shape("initial_state[1]", "[N, 1, H, K]", keys)
        keys = keys.permute(0, 2, 3, 1)
    # The divisor is the same attention over values of 1, and z is its state.
    ones = v.new_ones(*v.shape[:3], 1)
    total, sums = attend(form, q, k, ones, None, scale, keys, True, cu_seqlens, reverse=reverse)
    o = (o / (total.float() + 1e-10)).to(torch.float16 if widened else o.dtype)
    return o, (final, cast(Tensor, sums).permute(0, 3, 1, 2))


def chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Retention: head h keeps `1 - 2 ** (-5 - h)` of its state at each token."""
    accept_hints(kwargs)
    arguments = q, k, v, _retention(v), scale, initial_state, output_final_state, cu_seqlens
    return attend("chunked", *arguments)


def fused_recurrent_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """`chunk_retention`, in either direction."""
    v_first = is_v_first(state_v_first, kwargs)
    arguments = q, k, v, _retention(v), scale, initial_state, output_final_state, cu_seqlens
    return attend("recurrent", *arguments, v_first=v_first, reverse=reverse, out=out)


def chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Attention with a log-decay for each head: g `[B, T, H]`, `g_gamma` `[H]`, or their sum."""
    arguments = q, k, v, _sum(g, g_gamma), scale, initial_state, output_final_state, cu_seqlens
    accept_hints(kwargs)
    return attend("chunked", *arguments, v_first=state_v_first)


def fused_recurrent_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """`chunk_simple_gla`, in either direction."""
    arguments = q, k, v, _sum(g, g_gamma), scale, initial_state, output_final_state, cu_seqlens
    return attend(
        "recurrent", *arguments, v_first=is_v_first(state_v_first, kwargs), reverse=reverse, out=out
    )


def chunk_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    return_intermediate_states: bool = False,
) -> ResultsAndStates:
    """Attention with a log-decay g `[B, T, H, K]` for each key channel."""
    # fla's chunks are shorter only where one holds all tokens.
    chunk_size = 64 if return_intermediate_states else None
    arguments = q, k, v, g, scale, initial_state, output_final_state, cu_seqlens
    return attend("chunked", *arguments, v_first=state_v_first, chunk_size=chunk_size)


def fused_recurrent_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """`chunk_gla`, in either direction. `gv` must be `None`."""
    refuse("gv", gv, "chunkwise has no decay along V")
    arguments = q, k, v, gk, scale, initial_state, output_final_state, cu_seqlens
    return attend(
        "recurrent", *arguments, v_first=is_v_first(state_v_first, kwargs), reverse=reverse, out=out
    )


def chunk_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Lightning attention: head h has the log-decay `-8 (1 - layer_idx / num_layers) h / H`."""
    accept_hints(kwargs)
    decay = _lightning(v, layer_idx, num_layers)
    return attend("chunked", q, k, v, decay, scale, initial_state, output_final_state, cu_seqlens)


def fused_recurrent_lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    layer_idx: int,
    num_layers: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    reverse: bool = False,
    cu_seqlens: Tensor | None = None,
    out: Tensor | None = None,
) -> Results:
    """`chunk_lightning_attn`, in either direction."""
    decay = _lightning(v, layer_idx, num_layers)
    arguments = q, k, v, decay, scale, initial_state, output_final_state, cu_seqlens
    return attend("recurrent", *arguments, reverse=reverse, out=out)


def _lightning(v: Tensor, layer: int, layers: int) -> Tensor:
    if not 0 <= layer <= layers or layers == 0:
        raise ValueError(f"`layer_idx` must be from 0 to a positive `num_layers`, got {layer}")
    heads = torch.arange(shape("v", v)[2:3].numel(), dtype=torch.float32, device=v.device)
    return heads * (-8 * (1 - layer / layers) / max(len(heads), 1))


def _retention(v: Tensor) -> Tensor:
    heads = torch.arange(shape("v", v)[2:3].numel(), dtype=torch.float32, device=v.device)
    return torch.log1p(-torch.exp2(-5 - heads))


def _sum(g: Tensor | None, g_gamma: Tensor | None) -> Tensor | None:
    if g is None or g_gamma is None:
        return g_gamma if g is None else g
    if shape("g_gamma", g_gamma) != shape("g", g)[2:]:
        raise wrong_shape("g_gamma", f"[H] with [B, T, H] = {list(g.shape)}", g_gamma)
    return g.float() + g_gamma
