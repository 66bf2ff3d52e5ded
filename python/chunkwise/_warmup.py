"""Compiling a model's kernels ahead of its first request."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from chunkwise import _native
from chunkwise._schema import check_fields


class _Model(NamedTuple):
    variant: str
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    updates: int
    conv_width: int
    conv_activation: str | None
    conv_gated: bool
    dtype: torch.dtype
    state_dtype: torch.dtype
    journal_length: int | None
    drafts: int
    operations: Sequence[str] | None
    training: bool


check_fields("warmup", _Model)


def warmup(
    *,
    variant: str = "gated_delta_rule",
    key_heads: int = 16,
    value_heads: int = 32,
    key_dim: int = 128,
    value_dim: int = 128,
    updates: int = 2,
    conv_width: int = 4,
    conv_activation: str | None = "silu",
    conv_gated: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    state_dtype: torch.dtype = torch.float32,
    journal_length: int | None = None,
    drafts: int = 0,
    operations: Sequence[str] | None = None,
    training: bool = False,
    device: torch.device | str | int | None = None,
) -> int:
    """Compiles and loads every GPU kernel that a model's calls choose among, at any length.

    It launches no kernel and allocates no tensor. Kernels that are not in the cache on disk are
    compiled in parallel. The defaults describe Qwen3.5.

    Args:
        variant: `"linear_attn"`, `"delta_rule"`, `"simple_gla"`, `"gated_delta_rule"`, `"gla"`,
            `"kda"`, `"mamba2"` or `"gated_delta_product"`. Retention is `"simple_gla"`.
        key_heads: The number of key heads on this device.
        value_heads: The number of value heads on this device.
        key_dim: The size of a key head.
        value_dim: The size of a value head.
        updates: The number of updates for each token, in `"gated_delta_product"`.
        conv_width: The number of the convolution's taps.
        conv_activation: `"silu"` or `None`.
        conv_gated: Whether `causal_conv` gets `input_gate` and `output_gate`, as in LFM.
        dtype: The type of activations, weights and the convolution's states.
        state_dtype: The type of the attention's states.
        journal_length: The `length` of the pools' journals, if they have any.
        drafts: The number of spare columns for drafts in a convolution's state, from 0 to 7.
        operations: The names of the functions that the model calls. By default all but
            `"interleaved_linear"`.
        training: Whether to compile their backward passes too.
        device: By default the current GPU, or the CPU if there is none.

    Returns:
        The number of kernels that are now ready. The CPU needs none.

    Raises:
        ValueError: A size or a name is wrong.
        TypeError: An argument has the wrong type.
        RuntimeError: The device is a GPU, and the driver or NVRTC is missing.
    """
    model = _Model(
        variant, key_heads, value_heads, key_dim, value_dim, updates, conv_width, conv_activation,
        conv_gated, dtype, state_dtype, journal_length, drafts, operations, training,
    )  # fmt: skip
    return _native.warmup(model, _ordinal(device))


def _ordinal(device: torch.device | str | int | None) -> int | None:
    """The GPU's number, or `None` for the CPU."""
    has_gpu = torch.version.cuda is not None and torch.cuda.is_available()
    if device is None:
        device = "cuda" if has_gpu else "cpu"
    found = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if found.type == "cpu":
        return None
    if found.type != "cuda" or torch.version.hip is not None:
        raise TypeError(f"`device` must be the CPU or an NVIDIA GPU, got {found}")
    index: int | None = found.index
    if index is None:
        return torch.cuda.current_device() if has_gpu else 0
    return index
