"""From the options that fla's attention functions share to `linear_attention`."""

import warnings
from typing import Any

import torch
from torch import Tensor

from chunkwise._arguments import Gate
from chunkwise._attention import linear_attention
from chunkwise.compat._shared import shape, wrong_shape

Results = tuple[Tensor, Tensor | None]

# Keywords of older releases and of servers' forks. They would change the result.
_FOREIGN = ("head_first", "inplace_final_state", "ssm_state_indices", "num_accepted_tokens")


def refuse(name: str, value: object, reason: str) -> None:
    """Raises unless the option is off."""
    if value is not None and value is not False:
        raise NotImplementedError(f"`{name}` is not supported: {reason}")


def refuse_context(cp_context: object) -> None:
    refuse("cp_context", cp_context, "pass `group` to chunkwise's own operation")


def is_v_first(state_v_first: bool, keywords: dict[str, Any]) -> bool:
    """Reads the keywords that no signature names, and says whether states are `[V, K]`."""
    if not keywords:
        return state_v_first
    for name in _FOREIGN:
        refuse(name, keywords.get(name), "fla-core 0.6 has no such option")
    if "transpose_state_layout" not in keywords:
        return state_v_first
    if state_v_first:
        raise ValueError("`transpose_state_layout` must be left out with `state_v_first`")
    message = "`transpose_state_layout` is the old name of `state_v_first`"
    warnings.warn(message, DeprecationWarning, stacklevel=3)
    return bool(keywords["transpose_state_layout"])


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    scale: float | None,
    state: Tensor | None,
    return_state: bool,
    cu_seqlens: Tensor | None,
    *,
    v_first: bool = False,
    reverse: bool = False,
    beta: Tensor | None = None,
    normalize_qk: bool = False,
    gate: Gate | None = None,
    beta_sigmoid_scale: float | None = None,
) -> Results:
    """`linear_attention` with states in either orientation, and time in either direction."""
    if v_first and state is not None:
        if len(shape("initial_state", state)) != 4:
            raise wrong_shape("initial_state", "[N, HV, V, K]", state)
        state = state.mT
    if reverse:
        order = _backwards(q, cu_seqlens)
        q, k, v = _reorder("q", q, order), _reorder("k", k, order), _reorder("v", v, order)
        if log_decay is not None and len(shape("g", log_decay)) > 1:
            log_decay = _reorder("g", log_decay, order)
    o, final = linear_attention(
        q,
        k,
        v,
        log_decay=log_decay,
        beta=beta,
        scale=scale,
        normalize_qk=normalize_qk,
        gate=gate,
        beta_sigmoid_scale=beta_sigmoid_scale,
        cu_seqlens=cu_seqlens,
        state=state,
        return_state=return_state,
    )
    if v_first and final is not None:
        final = final.mT.contiguous()
    return o[:, order] if reverse else o, final


def _backwards(q: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """The tokens' positions with each sequence reversed where it lies. Padding stays put."""
    if len(shape("q", q)) != 4:
        raise wrong_shape("q", "[B, T, H, K]", q)
    positions = torch.arange(q.shape[1], device=q.device)
    if cu_seqlens is None:
        return positions.flip(0)
    if len(shape("cu_seqlens", cu_seqlens)) != 1 or len(cu_seqlens) == 0:
        raise wrong_shape("cu_seqlens", "[N + 1]", cu_seqlens)
    offsets = cu_seqlens.clamp(0, len(positions))
    ends = torch.searchsorted(offsets, positions, right=True).clamp(max=len(offsets) - 1)
    mirrored = offsets[ends - 1] + offsets[ends] - 1 - positions
    return torch.where(positions < offsets[-1], mirrored, positions).clamp(0, len(positions) - 1)


def _reorder(name: str, tokens: Tensor, order: Tensor) -> Tensor:
    if shape(name, tokens)[1:2] != order.shape:
        raise wrong_shape(name, f"[B, T, ...] with T = {len(order)}", tokens)
    return tokens[:, order]
