"""fla's `fused_chunk_` and `parallel_` forms, which are other kernels for the same recurrences."""

from typing import Any

from torch import Tensor

from chunkwise.compat.fla._call import Results, ResultsAndStates, refuse
from chunkwise.compat.fla._delta import chunk_delta_rule
from chunkwise.compat.fla._linear import (
    State,
    chunk_gla,
    chunk_linear_attn,
    chunk_retention,
    chunk_simple_gla,
)


def fused_chunk_linear_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: State = None,
    output_final_state: bool = False,
    normalize: bool = True,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, State]:
    """`chunk_linear_attn`."""
    states = initial_state, output_final_state
    return chunk_linear_attn(q, k, v, scale, *states, normalize, cu_seqlens)


def fused_chunk_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Results:
    """`chunk_retention`."""
    return chunk_retention(q, k, v, scale, initial_state, output_final_state, cu_seqlens)


def fused_chunk_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    g_gamma: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Results:
    """`chunk_simple_gla`."""
    states = initial_state, output_final_state
    return chunk_simple_gla(q, k, v, g, g_gamma, scale, *states, cu_seqlens=cu_seqlens)


def fused_chunk_gla(**kwargs: Any) -> ResultsAndStates:
    """`chunk_gla`. In fla it only raises."""
    return chunk_gla(**kwargs)


def fused_chunk_delta_rule(**kwargs: Any) -> Results:
    """`chunk_delta_rule`. In fla it only raises."""
    return chunk_delta_rule(**kwargs)


def parallel_retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Results:
    """`chunk_retention` without states. It returns `(o, None)`."""
    _refuse_scores(output_attentions)
    return chunk_retention(q, k, v, scale, cu_seqlens=cu_seqlens)


def parallel_simple_gla(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    scale: float | None = None,
    output_attentions: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> Results:
    """`chunk_simple_gla` without states. It returns `(o, None)`."""
    _refuse_scores(output_attentions)
    return chunk_simple_gla(q, k, v, g, scale=scale, cu_seqlens=cu_seqlens)


def parallel_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    output_attentions: bool = False,
) -> Results:
    """`chunk_delta_rule` without states. It returns `(o, None)`."""
    _refuse_scores(output_attentions)
    return chunk_delta_rule(q, k, v, beta, scale)


def _refuse_scores(output_attentions: bool) -> None:
    refuse("output_attentions", bool(output_attentions), "no kernel forms the T x T scores")
