"""The types and GPUs that the kernels take, for adapters that can leave a call to other code."""

from functools import cache

import torch

from chunkwise import _native

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
UNUSABLE_GPU = (
    "the kernels need NVRTC and an NVIDIA GPU from Ampere on (`chunkwise doctor` says what is "
    "missing)"
)


@cache
def is_usable_gpu(ordinal: int) -> bool:
    """Whether the kernels run on the GPU that torch calls `cuda:ordinal`, which may be AMD's."""
    return torch.version.hip is None and _native.can_use_gpu(ordinal)
