"""The delta rules: DeltaNet, Gated DeltaNet, KDA and DeltaProduct."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chunkwise._arguments import Gate
from chunkwise._native import MAX_UPDATES
from chunkwise.compat._shared import flat_gate, require_tensor, shape, wrong_shape
from chunkwise.compat.fla._call import (
    Results,
    ResultsAndStates,
    accept_hints,
    attend,
    is_v_first,
    refuse,
    saved_chunks,
)


def chunk_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """DeltaNet, with beta `[B, T, H]`."""
    require_tensor("beta", beta)
    accept_hints(kwargs)
    arguments = q, k, v, None, scale, initial_state, output_final_state, cu_seqlens
    return attend("chunked", *arguments, beta=beta, normalize_qk=use_qk_l2norm_in_kernel)


def fused_recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Results:
    """`chunk_delta_rule`, with beta 1 by default."""
    arguments = q, k, v, None, scale, initial_state, output_final_state, cu_seqlens
    return attend(
        "recurrent", *arguments, beta=_or_ones(beta, v), normalize_qk=use_qk_l2norm_in_kernel
    )


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> ResultsAndStates:
    """Gated DeltaNet, with the log-decay g and beta `[B, T, HV]`.

    `use_gate_in_kernel` makes the log-decay `-exp(A_log) * softplus(g + dt_bias)`.
    `use_beta_sigmoid_in_kernel` makes beta logits, and `allow_neg_eigval` doubles their sigmoid.
    """
    require_tensor("beta", beta)
    return attend(
        "chunked",
        *(q, k, v, g, scale, initial_state, output_final_state, cu_seqlens),
        v_first=is_v_first(state_v_first, kwargs),
        beta=beta,
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=_gate(g, A_log, dt_bias, None) if use_gate_in_kernel else None,
        beta_sigmoid_scale=_sigmoid_scale(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        cp_context=cp_context,
        chunk_size=saved_chunks(return_intermediate_states, use_graph, kwargs),
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """`chunk_gated_delta_rule`, with beta 1 by default. `gk` `[B, T, HV, K]` may take g's place."""
    refuse("gv", gv, "chunkwise has no decay along V")
    if g is not None:
        refuse("gk", gk, "add g to it, and leave g out")
    decay = gk if g is None else g
    return attend(
        "recurrent",
        *(q, k, v, decay, scale, initial_state, output_final_state, cu_seqlens),
        v_first=is_v_first(state_v_first, kwargs),
        beta=_or_ones(beta, v),
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=_gate(g, A_log, dt_bias, None) if use_gate_in_kernel else None,
        beta_sigmoid_scale=_sigmoid_scale(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    **kwargs: Any,
) -> ResultsAndStates:
    """`fused_recurrent_kda` in another argument order. `safe_gate` changes nothing."""
    require_tensor("beta", beta)
    return attend(
        "chunked",
        *(q, k, v, g, scale, initial_state, output_final_state, cu_seqlens),
        v_first=is_v_first(state_v_first, kwargs),
        beta=beta,
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None,
        beta_sigmoid_scale=_sigmoid_scale(use_beta_sigmoid_in_kernel, allow_neg_eigval),
        cp_context=cp_context,
        chunk_size=saved_chunks(return_intermediate_states, use_graph, kwargs),
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Results:
    """Kimi delta attention: `chunk_gated_delta_rule` with g `[B, T, HV, K]`.

    `dt_bias` has `HV * K` values. With `lower_bound`, the gate is
    `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))`, and `A_log` is 0 by default.
    """
    require_tensor("beta", beta)
    return attend(
        "recurrent",
        *(q, k, v, g, scale, initial_state, output_final_state, cu_seqlens),
        v_first=is_v_first(state_v_first, kwargs),
        beta=beta,
        normalize_qk=use_qk_l2norm_in_kernel,
        gate=_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None,
        beta_sigmoid_scale=_sigmoid_scale(use_beta_sigmoid_in_kernel, allow_neg_eigval),
    )


def chunk_gated_delta_product(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    num_householder: int,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
) -> Results:
    """DeltaProduct: each token decays once by g `[B, T, H]`, and makes `num_householder` updates.

    k, v and beta have that many rows for each token. `cu_seqlens` counts tokens.
    """
    refuse("cp_context", cp_context, "pass `group` to chunkwise's own operation")
    require_tensor("beta", beta)
    if not isinstance(num_householder, int) or num_householder < 1:
        raise ValueError(f"`num_householder` must be 1 or more, got {num_householder!r}")
    if len(shape("q", q)) != 4:
        raise wrong_shape("q", "[B, T, H, K]", q)
    if g is not None and (len(shape("g", g)) != 3 or g.shape[:2] != q.shape[:2]):
        raise wrong_shape("g", f"[B, T, H] with [B, T] = {list(q.shape[:2])}", g)
    for name, rows in (("k", k), ("v", v), ("beta", beta)):
        if shape(name, rows)[1:2] != (q.shape[1] * num_householder,):
            raise wrong_shape(name, f"[B, {q.shape[1]} x {num_householder}, ...]", rows)
    if num_householder <= MAX_UPDATES:
        k, v, beta = (
            torch.unflatten(rows, 1, (q.shape[1], num_householder)) for rows in (k, v, beta)
        )
        arguments = q, k, v, g, scale, initial_state, output_final_state, cu_seqlens
        return attend("chunked", *arguments, beta=beta, normalize_qk=use_qk_l2norm_in_kernel)
    if g is not None:
        g = F.pad(g[:, :, None], (0, 0, 0, num_householder - 1)).flatten(1, 2)
    if cu_seqlens is not None:
        require_tensor("cu_seqlens", cu_seqlens)
        cu_seqlens = cu_seqlens * num_householder
    # Each update becomes a token of its own, and the last one's output counts.
    q = q.repeat_interleave(num_householder, 1)
    arguments = q, k, v, g, scale, initial_state, output_final_state, cu_seqlens
    o, final = attend("chunked", *arguments, beta=beta, normalize_qk=use_qk_l2norm_in_kernel)
    return o[:, num_householder - 1 :: num_householder].contiguous(), final


def _or_ones(beta: Tensor | None, v: Tensor) -> Tensor:
    if beta is not None:
        return beta
    sizes = shape("v", v)[:3]
    return v.new_ones(()).expand(sizes)


def _gate(
    g: Tensor | None, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Gate:
    if g is None:
        raise ValueError("`g` must be given with `use_gate_in_kernel`, got None")
    return flat_gate(g, a_log, dt_bias, lower_bound)


def _sigmoid_scale(logits: bool, allow_neg_eigval: bool) -> float | None:
    if logits:
        return 2.0 if allow_neg_eigval else 1.0
    if allow_neg_eigval:
        raise ValueError("`allow_neg_eigval` must come with `use_beta_sigmoid_in_kernel`")
    return None
