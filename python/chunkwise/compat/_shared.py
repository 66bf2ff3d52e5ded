"""What several drop-ins need."""

import torch
from torch import Tensor

from chunkwise._conv import NATIVE, styled_conv

FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def require_tensor(name: str, value: object) -> None:
    """Guards an argument that an adapter looks at before the operation has checked it."""
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a torch.Tensor, got {type(value).__name__}")


def shape(name: str, value: Tensor) -> torch.Size:
    """The shape of an argument that the operation has not checked yet."""
    require_tensor(name, value)
    return value.shape


def wrong_shape(name: str, expected: str, value: Tensor) -> ValueError:
    """A `ValueError` in the words of the library's own."""
    return ValueError(f"`{name}` must have shape {expected}, got {list(value.shape)}")


def conv_with_full_state(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    state: Tensor | None,
    return_state: bool,
    activation: str | None,
    cu_seqlens: Tensor | None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """A convolution whose states are W long, one more than the taps need."""
    width = shape("weight", weight)[-1:]
    if state is not None and shape("initial_state", state)[-1:] != width:
        raise wrong_shape("initial_state", f"[N, D, W] with [D, W] = {list(weight.shape)}", state)
    if state is None and return_state and len(shape("x", x)) == 3:
        count = len(x) if cu_seqlens is None else shape("cu_seqlens", cu_seqlens).numel() - 1
        state = x.new_zeros(()).expand(max(count, 0), x.shape[2], *width)
    return styled_conv(
        NATIVE,
        x,
        weight,
        bias,
        activation=activation,
        residual=residual,
        cu_seqlens=cu_seqlens,
        seq_idx=seq_idx,
        state=state,
        return_state=return_state,
    )
