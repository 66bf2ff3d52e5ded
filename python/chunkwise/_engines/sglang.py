"""The recurrence of SGLang's Gated DeltaNet back end on chunkwise, for prefill and decoding.

SGLang keeps its convolution, and its kernels for drafts. Those write each token's state to a buffer
outside the pool, which here would cost a copy of every state.
"""

import logging
from functools import cache
from typing import Any

import sglang
import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor

from chunkwise._arguments import Gate, Pool
from chunkwise._attention import linear_attention
from chunkwise._engines import ALL_TOKENS
from chunkwise._supported import UNUSABLE_GPU, is_usable_gpu
from chunkwise._warmup import warmup

# The hooked method and its metadata are private, and change from release to release.
VERSIONS = ("1.0.1",)
# SGLang numbers slots from 1. Rows that pad a batch have this one, or -1.
NULL_SLOT = 0

_BACKEND = "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend"
_log = logging.getLogger("sglang.chunkwise")


@cache
def register() -> None:
    """Makes each Gated DeltaNet back end take our kernel as it is built."""
    if sglang.__version__.partition("+")[0] in VERSIONS:
        HookRegistry.register(f"{_BACKEND}._create_kernel_dispatcher", _install, HookType.AFTER)
    else:
        message = "SGLang keeps its own kernels: chunkwise supports SGLang %s, and this is %s"
        _log.warning(message, " and ".join(VERSIONS), sglang.__version__)


def _install(dispatcher: Any, backend: Any, choices: Any) -> None:
    if reason := _unsupported(backend) or _warm_up(backend):
        _log.warning("Gated DeltaNet keeps SGLang's kernels, not chunkwise's: %s", reason)
        return
    kernel = Kernel(backend)
    dispatcher.decode_kernel = dispatcher.extend_kernel = kernel
    dispatcher.supports_packed_decode = False
    backend._track_mamba_state_extend = kernel.save_final_states
    _log.info("chunkwise runs Gated DeltaNet's prefill and decoding")


def _unsupported(backend: Any) -> str | None:
    # A plugin is loaded before SGLang has chosen its platform.
    from sglang.srt.runtime_context import get_exec
    from sglang.srt.utils import is_cpu, is_cuda

    kind, pool, dtype = type(backend), backend.state_pool, backend._model_runner.dtype
    if is_cuda():
        if not is_usable_gpu(torch.cuda.current_device()):
            return UNUSABLE_GPU
    elif is_cpu() or backend.device != "cpu":
        return "it does not support this platform"
    if f"{kind.__module__}.{kind.__name__}" != _BACKEND:
        return f"it does not know the back end {kind.__name__}"
    if dtype not in (torch.bfloat16, torch.float16):
        return f"it is not tuned for {dtype}"
    if not pool.mamba_cache.temporal[0, 0].is_contiguous():
        return "a slot's state is not contiguous"
    if pool.enable_linear_replayssm:
        return "it does not read SGLang's ReplaySSM buffers"
    if backend.enable_mis:
        return "it does not support multi-item scoring"
    if backend._round_beta_to_input_dtype:
        return "it does not round beta to the model's type"
    if get_exec().deterministic.enable_deterministic_inference:
        return "in deterministic inference, its bits would differ from those of SGLang's drafts"
    return None


def _warm_up(backend: Any) -> str | None:
    """Compiles the kernels, or says why there are none for these sizes."""
    states = backend.state_pool.mamba_cache.temporal
    heads, value_dim, key_dim = states.shape[-3:]
    try:
        warmup(
            key_heads=(backend.conv_states_shape[-2] - heads * value_dim) // (2 * key_dim),
            value_heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            dtype=backend._model_runner.dtype,
            state_dtype=states.dtype,
            operations=("linear_attention",),
        )
    except ValueError as error:
        return str(error)
    return None


class Kernel:
    """The part of SGLang's `LinearAttnKernelBase` that prefill and decoding use."""

    defers_prefill_gates = True
    extend_honors_slot_pitch = True
    supports_track_state_snapshot = False
    uses_state_checkpoints = False

    def __init__(self, backend: Any) -> None:
        self.backend = backend

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **call: Any) -> Tensor:
        """One token for each row. q, k, v and the output are `[1, rows, heads, size]`."""
        slots = call["cache_indices"][: len(a)]
        pool = Pool(call["ssm_states"].mT, slots, null_slot=NULL_SLOT)
        q, k, v = (x.transpose(0, 1) for x in (q, k, v))
        return _attend(q, k, v, a[:, None], b[:, None], pool, None, call).transpose(0, 1)

    def extend(
        self, q: Tensor, k: Tensor, v: Tensor, g: None, beta: None, **call: Any
    ) -> tuple[Tensor, None, None]:
        """Packed prompts. A state for the prefix cache goes straight to its slot."""
        slots, write, after = call["cache_indices"], None, None
        if call["needs_track_state"]:
            metadata = self.backend.forward_metadata
            saved = torch.full_like(slots, NULL_SLOT)
            saved[metadata.track_ssm_h_batch_src] = metadata.track_ssm_h_dst.to(slots.dtype)
            positions = metadata.track_chunk_idx.clamp(min=0) * self.backend.mamba_chunk_size
            write = torch.stack((slots, saved), 1)
            after = torch.stack((torch.full_like(positions, ALL_TOKENS), positions), 1)
        pool = Pool(call["ssm_states"].mT, slots, write, after, NULL_SLOT)
        gates = call["a"][None], call["b"][None]
        return _attend(q, k, v, *gates, pool, call["query_start_loc"], call), None, None

    @staticmethod
    def save_final_states(batch: Any, h: None, states: Tensor, metadata: Any, **_: Any) -> None:
        """What `extend` leaves of `_track_mamba_state_extend`: prompts that end with a chunk."""
        if metadata.track_ssm_final_src.numel():
            states[metadata.track_ssm_final_dst] = states[metadata.track_ssm_final_src]


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    pool: Pool,
    offsets: Tensor | None,
    call: dict[str, Any],
) -> Tensor:
    return linear_attention(
        q,
        k,
        v,
        log_decay=a,
        gate=Gate(call["A_log"], call["dt_bias"]),
        beta=b,
        beta_sigmoid_scale=1.0,
        normalize_qk=True,
        cu_seqlens=offsets,
        state=pool,
    )[0]
