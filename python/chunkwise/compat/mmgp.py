"""The row-view kernel of mmgp, which keeps a fused, interleaved weight whole."""

import importlib

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._projection import interleaved_linear
from chunkwise._supported import is_usable_gpu

__all__ = ["available", "register", "rows"]


def rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    slot: int,
    slots: int,
    head_dim: int,
    start: int,
    stop: int,
) -> Tensor:
    """Output columns `start` to `stop` of projection `slot`, contiguous.

    The weight's rows are `(heads, slots, head_dim)`. `start` and `stop` are multiples of
    `head_dim`.
    """
    if head_dim < 1:
        raise ValueError(f"`head_dim` must be 1 or more, got {head_dim}")
    if not 0 <= slot < slots:
        raise ValueError(f"`slot` must be 0 or more and below `slots` = {slots}, got {slot}")
    if start % head_dim or stop % head_dim or not 0 <= start <= stop:
        expected = f"rising multiples of `head_dim` = {head_dim}"
        raise ValueError(f"`start` and `stop` must be {expected}, got {start} and {stop}")
    return interleaved_linear(
        x,
        weight,
        bias,
        offset=slot * head_dim,
        width=head_dim,
        period=slots * head_dim,
        heads=range(start // head_dim, stop // head_dim),
    )


def available(dtype: torch.dtype, head_dim: int) -> bool:
    """Whether the current GPU computes such rows about as fast as it would from split weights."""
    return (
        head_dim > 0
        and _native.projection_is_tuned(dtype, head_dim)
        and torch.cuda.is_available()
        and is_usable_gpu(torch.cuda.current_device())
    )


def register() -> None:
    """Hands `rows` and `available` to mmgp.

    Raises:
        ImportError: mmgp is missing, or has no `row_views`.
    """
    try:
        row_views = importlib.import_module("mmgp.row_views")
    except ModuleNotFoundError as error:
        if error.name == "mmgp":
            cause = "mmgp is not installed"
        elif error.name == "mmgp.row_views":
            cause = "the installed mmgp lacks it, as release 3.8.2 does"
        else:
            raise
        raise ImportError(f"registering needs `mmgp.row_views`, but {cause}") from error
    row_views.register_kernel(rows, available)
