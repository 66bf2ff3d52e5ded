"""Packed documents as a layer sees them.

Offsets give the kernels independent sequences, but their number is a shape, which only the host can
know. Ids need no wait for the GPU and keep one state for each row, so they serve compiled code and
caches: the convolution takes them as they are, and a recurrence forgets its state at a document's
first token, through a log-decay of `-inf`.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.utils.import_utils import is_tracing

from chunkwise._arguments import Gate, Pool
from chunkwise._attention import linear_attention
from chunkwise._tracers import is_jit_tracing, records_a_graph
from chunkwise._transformers.support import Keywords

MARKS = ("seq_idx", "cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Documents(NamedTuple):
    """At most one of the two is given.

    Attributes:
        offsets: `[N + 1]`, into the rows laid end to end.
        ids: `[B, T]`. A document starts where the id changes.
    """

    offsets: Tensor | None = None
    ids: Tensor | None = None


UNPACKED = Documents()


def offsets_in(keywords: Keywords) -> Tensor | None:
    """The documents' offsets, under either of their names."""
    offsets: Tensor | None = keywords.get("cu_seq_lens_q")
    return keywords.get("cu_seqlens") if offsets is None else offsets


def is_marked(keywords: Keywords) -> bool:
    """Whether there are ids or offsets, which may still describe one document for each row."""
    return keywords.get("seq_idx") is not None or offsets_in(keywords) is not None


def without_marks(keywords: Keywords) -> Keywords:
    """The keywords of a call that is not packed."""
    return {name: value for name, value in keywords.items() if name not in MARKS}


def documents_in(keywords: Keywords, x: Tensor, has_state: bool) -> Documents:
    """The documents of `x` `[B, T, ...]`. With a state for each row, they are always ids."""
    offsets, ids = offsets_in(keywords), keywords.get("seq_idx")
    if offsets is None and ids is None:
        return UNPACKED
    rows, tokens = x.shape[:2]
    if tokens == 1:
        return UNPACKED
    if offsets is not None and not has_state:
        return Documents(offsets=offsets.to(x.device))
    if ids is None:
        assert offsets is not None
        return Documents(ids=ids_of(offsets.to(x.device), rows * tokens).view(rows, tokens))
    # Layers that keep intermediate states pass only the leading tokens, with all the ids.
    return Documents(ids=ids[:, :tokens].to(x.device).expand(rows, tokens))


def ids_of(offsets: Tensor, tokens: int) -> Tensor:
    """A number for each token that is the same within a document, or within the padding."""
    index = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets.contiguous(), index, right=True)


def changes_of(ids: Tensor) -> Tensor:
    """`[B, T]`: where a document starts that is not the first of its row."""
    return F.pad(ids[:, 1:] != ids[:, :-1], (1, 0))


def can_wait(x: Tensor) -> bool:
    """Whether the host may read values: no compiler, tracer or graph capture is at work."""
    return not (records_a_graph() or is_tracing(x) or x.is_meta)


def refuse_if(condition: Tensor, message: str) -> None:
    """Raises `ValueError`, or leaves an assertion in the graph that is being traced.

    A GPU's assertion prints up to 255 characters of `message`.
    """
    if can_wait(condition) or not hasattr(torch, "_assert_async"):
        _raise_if(condition, message)
    elif is_jit_tracing():
        # This tracer drops torch's assertions, but keeps a call to a scripted function.
        torch.jit.script(_raise_if)(condition, message)
    else:
        torch._assert_async(~condition, message)


def _raise_if(condition: Tensor, message: str) -> Tensor:
    if condition:
        raise ValueError(message)
    return condition


def refuse_packing(keywords: Keywords, x: Tensor, message: str) -> Keywords:
    """Refuses several documents in a row of `x` `[B, T, ...]`, and returns the other keywords."""
    if not is_marked(keywords):
        return keywords
    ids = documents_in(keywords, x, has_state=True).ids
    if ids is not None:
        refuse_if(changes_of(ids).any(), message)
    return without_marks(keywords)


def attend(
    documents: Documents,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    gate: Gate | None,
    state: Tensor | Pool | None,
    return_state: bool,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`linear_attention` on each document. With offsets, the tensors have one row."""
    if documents.ids is not None:
        if gate is not None:
            log_decay, gate = _apply_gate(gate, log_decay), None
        starts = changes_of(documents.ids)[:, :, None]
        starts = starts[..., None] if log_decay.ndim == 4 else starts
        log_decay = torch.where(starts, -torch.inf, log_decay)
    return linear_attention(
        q,
        k,
        v,
        log_decay=log_decay,
        gate=gate,
        cu_seqlens=documents.offsets,
        state=state,
        return_state=return_state,
        **options,
    )


def _apply_gate(gate: Gate, raw: Tensor) -> Tensor:
    rate = gate.a_log.float().exp()
    rate = rate[:, None] if raw.ndim == 4 else rate
    x = raw.float() if gate.dt_bias is None else raw.float() + gate.dt_bias
    if gate.lower_bound is None:
        return -rate * F.softplus(x)
    return gate.lower_bound * torch.sigmoid(rate * x)
