"""The kernels that hybrid language models run, on CUDA and on the CPU."""

import os
import sys

from chunkwise import _native
from chunkwise._arguments import Gate, Pool
from chunkwise._attention import linear_attention, set_batch_invariant
from chunkwise._check import check
from chunkwise._conv import causal_conv
from chunkwise._journal import Journal
from chunkwise._norm import gated_rms_norm
from chunkwise._patch import Patch, patch_fla, patch_transformers
from chunkwise._projection import interleaved_linear
from chunkwise._sampling import min_p_renorm, sample
from chunkwise._step import decode_step
from chunkwise._trace import Call, trace
from chunkwise._warmup import warmup

__all__ = [
    "Call",
    "Gate",
    "Journal",
    "Patch",
    "Pool",
    "causal_conv",
    "check",
    "decode_step",
    "gated_rms_norm",
    "interleaved_linear",
    "linear_attention",
    "min_p_renorm",
    "patch_fla",
    "patch_transformers",
    "sample",
    "set_batch_invariant",
    "trace",
    "warmup",
]
__version__ = _native.VERSION

_native.add_package_folders([p for p in sys.path if isinstance(p, str) and os.path.isabs(p)])
os.register_at_fork(after_in_child=_native.note_fork)
