"""A `Journal` in the pages that `--use-replayssm` adds to a Gated DeltaNet layer's cache.

A page has two rings, for updates and for keys, in the state's type. The journal takes their bytes
in its own format. It has vLLM's length and folds its entries when vLLM's kernels would, so vLLM's
count of a slot's committed entries holds for it too.

With drafts, vLLM's runner keeps that count, and copies whole pages. Without them, it copies the
states alone, and only at the end of a block of the prefix cache.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from chunkwise._arguments import Pool
from chunkwise._attention import linear_attention
from chunkwise._engines.vllm.rows import NULL_SLOT, Rows, decodes, delta_tokens, undrafted_rows
from chunkwise._journal import Journal

# The column of a cursor that counts entries.
_COUNT = 1


def journal_in(cache: Sequence[Tensor], dtype: torch.dtype, length: int) -> Journal | None:
    """The journal in a layer's `kv_cache`, or `None` if the rings are too small for it."""
    states, update_ring, key_ring = cache[1].mT, cache[2], cache[3]
    layout = Journal.layout(states, key_ring.shape[1], dtype, length=length)
    free = [ring.flatten(1).view(torch.uint8) for ring in (update_ring, key_ring)]
    tensors = []
    for (shape, kind), ring in zip(layout, (1, 0, 1, 1), strict=True):
        size = math.prod(shape[1:]) * kind.itemsize
        if size > free[ring].shape[1]:
            return None
        tensors.append(free[ring][:, :size].view(kind).unflatten(1, shape[1:]))
        free[ring] = free[ring][:, size:]
    return Journal.from_tensors(states, tensors)


def journal_rows(metadata: Any, journal: Journal, committed: Tensor | None) -> list[Rows]:
    """The calls for a `GDNAttentionMetadata`. `committed` is the runner's count, if it keeps one.

    Prompts work on the states alone, and leave empty journals.
    """
    calls, (with_drafts, others) = [], delta_tokens(metadata)
    if metadata.num_spec_decodes:
        assert committed is not None
        slots = metadata.spec_state_indices_tensor[:, 0]
        rows = Rows(with_drafts, metadata.spec_query_start_loc, slots, slots, journaled=True)
        rows.accepted = metadata.num_accepted_tokens.clamp(min=1)
        rows.rewind = journal.tensors[3][slots, 0, _COUNT] - committed[slots]
        calls.append(rows)
    elif metadata.num_decodes and committed is None:
        calls.append(_decodes(metadata))
        if not metadata.num_prefills:
            return calls
        metadata, others = _without_decodes(metadata), slice(metadata.num_decode_tokens, None)
    for rows in undrafted_rows(metadata, others):
        rows.cleared = (rows.slots if rows.write is None else rows.write).flatten().long()
        calls.append(rows)
    return calls


def _decodes(metadata: Any) -> Rows:
    rows = decodes(slice(0, metadata.num_decode_tokens), metadata.non_spec_state_indices_tensor)
    rows.journaled = True
    if block := metadata.replayssm_align_block_size:
        # The token after the end of a block finds a copy of the state, beside any bytes.
        position = metadata.replayssm_seq_lens_d[: len(rows.slots)] % block
        rows.cleared = (rows.slots * (position == 1 % block)).long()
        rows.flushed = rows.slots.where((position == 0) & (rows.slots != NULL_SLOT), -1)
    return rows


def _without_decodes(metadata: Any) -> Any:
    count, checkpoint = metadata.num_decodes, metadata.checkpoint
    if checkpoint is not None:
        checkpoint = replace(
            checkpoint,
            checkpoint_offsets=checkpoint.checkpoint_offsets[count:],
            state_indices=checkpoint.state_indices[count:],
        )
    return replace(
        metadata,
        num_decodes=0,
        non_spec_query_start_loc=metadata.prefill_query_start_loc,
        non_spec_state_indices_tensor=metadata.prefill_state_indices,
        has_initial_state=metadata.prefill_has_initial_state,
        checkpoint=checkpoint,
    )


class Publisher:
    """Writes the states that a step with drafts has completed for the prefix cache.

    vLLM keeps the pages of all layers in one allocation, so one pool spans them, and the work of
    all layers takes two launches.
    """

    def __init__(self, journals: Sequence[Journal], plan: Any) -> None:
        self.plan = plan
        first = min(journals, key=lambda journal: journal.states.data_ptr())
        states, size = first.states, first.states.element_size()
        distances = [(x.states.data_ptr() - states.data_ptr()) // size for x in journals]
        step = math.gcd(states.stride(0), *distances)
        self.pages_per_slot = states.stride(0) // step
        self.first_pages = torch.tensor(distances, device=states.device)[:, None] // step
        pages = max(distances) // step + (len(states) - 1) * self.pages_per_slot + 1

        def spanning(x: Tensor) -> Tensor:
            strides = step * size // x.element_size(), *x.stride()[1:]
            return x.as_strided((pages, *x.shape[1:]), strides)

        self.journal = Journal.from_tensors(spanning(states), [*map(spanning, first.tensors)])

    def __call__(self, requests: int) -> None:
        """Stores, for each request in the plan, the state after some of a slot's entries."""
        plan, journal = self.plan, self.journal
        entries = plan.replay_prefix_len[:requests]
        source, target = (
            (self.first_pages + self.pages_per_slot * slots[:, :requests]).where(
                (entries >= 0) & (slots[:, :requests] != NULL_SLOT), -1
            )
            for slots in (plan.src_slots, plan.dst_slots)
        )
        rewind = journal.tensors[3][source, 0, _COUNT] - entries
        source, target, rewind = source.flatten(), target.flatten(), rewind.flatten()
        keys, (_, heads, _, value_dim) = journal.tensors[0], journal.states.shape
        k = keys.new_empty(len(source), 0, keys.shape[1], keys.shape[3])
        v = keys.new_empty(len(source), 0, heads, value_dim)
        pool = Pool(journal.states, source, target, journal=journal, rewind=rewind)
        linear_attention(k, k, v, state=pool)
        # Where a slot is its own target, that call has only rewound it.
        journal.flush(target)
