"""fla's `cp_context`, as a process group and global offsets."""

from typing import Any

import torch
from torch import Tensor

from chunkwise._attention import AttentionArguments


def group_and_offsets(context: Any) -> tuple[Any, Tensor]:
    """The `group` and `cu_seqlens` that an `FLACPContext` stands for. All ranks must call it."""
    if getattr(context, "layout", None) != "contiguous" or context.group is None:
        raise NotImplementedError("`cp_context` must have a group, and the contiguous layout")
    # The context has only this rank's offsets, and whether its first token starts a sequence.
    local = context.cu_seqlens if context.cu_seqlens_cpu is None else context.cu_seqlens_cpu
    shards: list[Any] = [None] * context.group.size()
    own = bool(context.is_first_rank), local.tolist()
    torch.distributed.all_gather_object(shards, own, context.group)
    offsets, start = [], 0
    for starts_a_sequence, bounds in shards:
        offsets += [start + bound for bound in bounds[0 if starts_a_sequence else 1 : -1]]
        start += bounds[-1]
    return context.group, torch.tensor([*offsets, start], device="cpu")


def attend_in_context(arguments: AttentionArguments, context: Any) -> Tensor:
    """This rank's output. As in fla, the context's offsets take the place of `cu_seqlens`."""
    from chunkwise._distributed.attention import split_attention

    group, offsets = group_and_offsets(context)
    return split_attention(arguments._replace(cu_seqlens=offsets), None, group)
