"""Mamba-2's scan where the gate cannot give dt, so that torch must make passes of its own."""

import math
from typing import Any

import torch
from torch import Tensor

NO_LIMIT = (0.0, math.inf)


def discretize(
    x: Tensor, dt: Tensor, a: Tensor, limit: tuple[float, float]
) -> tuple[Tensor, Tensor]:
    """The values and the log-decay, from x `[B, T, heads, V]` and time steps `[B, T, heads]`."""
    if tuple(limit) != NO_LIMIT:
        dt = dt.clamp(*limit)
    return (x * dt[..., None]).to(x.dtype), dt * a


def add_skip(y: Tensor, x: Tensor, skip: Any) -> Tensor:
    """`y + skip * x`, for a skip that is `[heads]`, `[heads, V]` or `None`."""
    return y if skip is None else torch.addcmul(y, x, skip.reshape(x.shape[2], -1)).to(y.dtype)
