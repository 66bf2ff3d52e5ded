"""`return_intermediate_states`: the state before each chunk, stored through a `Pool`."""

from itertools import pairwise

import torch
from torch import Tensor

from chunkwise._arguments import Pool
from chunkwise._attention import AttentionArguments, run_attention
from chunkwise.compat._shared import shape, wrong_shape


def attend_and_save(
    arguments: AttentionArguments, chunk_size: int, v_first: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The output, the final state if it is wanted, and `[B, chunks, HV, K, V]` in k's type."""
    k, v, start, offsets = arguments.k, arguments.v, arguments.state, arguments.cu_seqlens
    if torch.is_grad_enabled():
        raise ValueError("`return_intermediate_states` must come with gradients switched off")
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ValueError(f"`chunk_size` must be 1 or more, got {chunk_size!r}")
    for name, x in ("k", k), ("v", v):
        if len(shape(name, x)) != 4:
            raise wrong_shape(name, "[B, T, heads, size]", x)
    batch, tokens = v.shape[:2]
    if offsets is None:
        lengths = [tokens] * batch
    elif len(shape("cu_seqlens", offsets)) == 1:
        lengths = [min(max(stop - begin, 0), tokens) for begin, stop in pairwise(offsets.tolist())]
    else:
        raise wrong_shape("cu_seqlens", "[N + 1]", offsets)

    # A sequence has its own slot, and after all those come the slots of its chunks.
    chunks = torch.tensor([-(-n // chunk_size) for n in lengths], dtype=torch.int64, device="cpu")
    count, total = len(lengths), int(chunks.sum())
    index = torch.arange(-(-max(lengths, default=0) // chunk_size), device="cpu")
    slots = (count + (chunks.cumsum(0) - chunks)[:, None] + index).where(
        index < chunks[:, None], -1
    )
    write = torch.cat((slots, torch.arange(count, device="cpu")[:, None]), 1)
    after = torch.cat((index * chunk_size, index.new_tensor([tokens]))).expand_as(write)

    sizes = (v.shape[3], k.shape[3]) if v_first else (k.shape[3], v.shape[3])
    stored = v.new_empty(count + total, v.shape[2], *sizes, dtype=torch.float32)
    states = stored.mT if v_first else stored
    if not isinstance(start, Tensor):
        states[:count] = 0
    elif start.shape == states[:count].shape:
        states[:count] = start
    else:
        raise wrong_shape("initial_state", str(list(stored[:count].shape)), start)
    pool = Pool(states, write=write.to(v.device), after=after.to(v.device))
    o, _ = run_attention(arguments._replace(state=pool, return_state=False), None)
    final = stored[:count].clone() if arguments.return_state else None
    return o, final, stored[count:].to(k.dtype).unflatten(0, (batch, total // max(batch, 1)))
