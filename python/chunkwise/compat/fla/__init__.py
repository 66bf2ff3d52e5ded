"""The functions of flash-linear-attention (fla-core 0.6).

Attention takes q, k `[B, T, H, K]` and v `[B, T, HV, V]`, and returns `(o, final_state)`. States
are `[N, HV, K, V]`, or `[N, HV, V, K]` with `state_v_first`. A `chunk_` and a `fused_recurrent_`
form leave the choice of a kernel to the lengths, except under batch invariance. Then the first
always computes in chunks, and the second as decoding does.
"""

from chunkwise.compat.fla._delta import (
    chunk_delta_rule,
    chunk_gated_delta_product,
    chunk_gated_delta_rule,
    chunk_kda,
    fused_recurrent_delta_rule,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
)
from chunkwise.compat.fla._linear import (
    chunk_gla,
    chunk_lightning_attn,
    chunk_linear_attn,
    chunk_retention,
    chunk_simple_gla,
    fused_recurrent_gla,
    fused_recurrent_lightning_attn,
    fused_recurrent_linear_attn,
    fused_recurrent_retention,
    fused_recurrent_simple_gla,
)
from chunkwise.compat.fla._modules import causal_conv1d, causal_conv1d_update, rms_norm_gated
from chunkwise.compat.fla._other_forms import (
    fused_chunk_delta_rule,
    fused_chunk_gla,
    fused_chunk_linear_attn,
    fused_chunk_retention,
    fused_chunk_simple_gla,
    parallel_delta_rule,
    parallel_retention,
    parallel_simple_gla,
)

chunk_gdn, fused_recurrent_gdn = chunk_gated_delta_rule, fused_recurrent_gated_delta_rule

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_delta_rule",
    "chunk_gated_delta_product",
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_gla",
    "chunk_kda",
    "chunk_lightning_attn",
    "chunk_linear_attn",
    "chunk_retention",
    "chunk_simple_gla",
    "fused_chunk_delta_rule",
    "fused_chunk_gla",
    "fused_chunk_linear_attn",
    "fused_chunk_retention",
    "fused_chunk_simple_gla",
    "fused_recurrent_delta_rule",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_gla",
    "fused_recurrent_kda",
    "fused_recurrent_lightning_attn",
    "fused_recurrent_linear_attn",
    "fused_recurrent_retention",
    "fused_recurrent_simple_gla",
    "parallel_delta_rule",
    "parallel_retention",
    "parallel_simple_gla",
    "rms_norm_gated",
]
