"""From the options that fla's attention functions share to `linear_attention`."""

import warnings
from typing import Any, Literal, cast

import torch
from torch import Tensor

from chunkwise._arguments import Gate, gate_fields
from chunkwise._attention import QK_EPS, AttentionArguments, run_attention
from chunkwise.compat._shared import shape, wrong_shape
from chunkwise.compat.fla._context import attend_in_context
from chunkwise.compat.fla._states import attend_and_save

Results = tuple[Tensor, Tensor | None]
# With `return_intermediate_states`, those follow the `Results`.
ResultsAndStates = tuple[Any, ...]

Form = Literal["chunked", "recurrent"]

# Keywords that tune fla's kernels, and cannot change a result.
_HINTS = (
    "chunk_indices", "chunk_size", "cu_seqlens_cpu", "disable_recompute", "max_num_seqs",
    "safe_gate", "use_graph",
)  # fmt: skip
# Options of fla's other functions, of older releases and of servers' forks. They may come if off.
_FOREIGN = (
    "cp_context", "head_first", "inplace_final_state", "num_accepted_tokens", "out",
    "return_intermediate_states", "ssm_state_indices", "state_v_first", "transpose_state_layout",
)  # fmt: skip


def refuse(name: str, value: object, reason: str) -> None:
    """Raises unless the option is off."""
    if value is not None and value is not False:
        raise NotImplementedError(f"`{name}` is not supported: {reason}")


def saved_chunks(wanted: bool, use_graph: bool, keywords: dict[str, Any]) -> int | None:
    """The tokens between two of a delta rule's intermediate states, if those are `wanted`."""
    if not wanted:
        return None
    refuse("use_graph", use_graph, "the number of intermediate states is read on the host")
    size: int = keywords.get("chunk_size", 64)
    return size


def accept_hints(keywords: dict[str, Any]) -> None:
    """Refuses the keywords that no signature names, unless they are hints."""
    for name, value in keywords.items():
        if name in _FOREIGN:
            refuse(name, value, "this function has no such option in fla-core 0.6")
        elif name not in _HINTS:
            raise TypeError(f"unexpected keyword `{name}`: only tuning hints are passed over")


def is_v_first(state_v_first: bool, keywords: dict[str, Any]) -> bool:
    """Whether states are `[V, K]`, in a function that also takes this option's old name.

    It checks the other keywords too.
    """
    if not keywords:
        return state_v_first
    accept_hints({name: x for name, x in keywords.items() if name != "transpose_state_layout"})
    if "transpose_state_layout" not in keywords:
        return state_v_first
    if state_v_first:
        raise ValueError("`transpose_state_layout` must be left out with `state_v_first`")
    message = "`transpose_state_layout` is the old name of `state_v_first`"
    warnings.warn(message, DeprecationWarning, stacklevel=3)
    return bool(keywords["transpose_state_layout"])


def attend(
    form: Form,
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
    out: Tensor | None = None,
    cp_context: Any = None,
    chunk_size: int | None = None,
) -> Results:
    """`linear_attention` with states in either orientation, and time in either direction.

    With a `chunk_size`, the `Results` are followed by the state before each chunk of that size.
    """
    if v_first and state is not None:
        if len(shape("initial_state", state)) != 4:
            raise wrong_shape("initial_state", "[N, HV, V, K]", state)
        state = state.mT
    elif v_first and form == "recurrent":
        # A state's orientation decides the order of decoding's sums, so a first call needs one too.
        state = _zeros_v_first(k, v, cu_seqlens)
    if reverse:
        order = _backwards(q, cu_seqlens)
        q, k, v = _reorder("q", q, order), _reorder("k", k, order), _reorder("v", v, order)
        if log_decay is not None and len(shape("g", log_decay)) > 1:
            log_decay = _reorder("g", log_decay, order)
    arguments = AttentionArguments(
        q, k, v, return_state, form, log_decay, beta, state, *gate_fields(gate), skip=None,
        cu_seqlens=cu_seqlens, scale=scale, normalize_qk=normalize_qk, qk_eps=QK_EPS,
        beta_sigmoid_scale=beta_sigmoid_scale,
    )  # fmt: skip
    if cp_context is not None:
        refuse("return_intermediate_states", chunk_size, "it cannot come with `cp_context`")
        return attend_in_context(arguments, cp_context), None
    if chunk_size is not None:
        return cast(Results, attend_and_save(arguments, chunk_size, v_first))
    o, final = run_attention(arguments, out)
    if v_first and final is not None:
        final = final.mT.contiguous()
    if reverse:
        o = o[:, order] if out is None else out.copy_(o[:, order])
    return o, final


def _zeros_v_first(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> Tensor | None:
    """Zeros `[N, HV, K, V]` that are dense along K. `None` leaves bad shapes to the operation."""
    if len(shape("k", k)) != 4 or len(shape("v", v)) != 4:
        return None
    count = (
        v.shape[0] if cu_seqlens is None else max(shape("cu_seqlens", cu_seqlens).numel() - 1, 0)
    )
    zeros = v.new_zeros(v.shape[3], k.shape[3], dtype=torch.float32)
    return zeros.mT.expand(count, v.shape[2], -1, -1)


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
