"""What several drop-ins need."""

import torch
from torch import Tensor

from chunkwise._arguments import Gate
from chunkwise._conv import ConvStyle, styled_conv

PADDING_IDS = ConvStyle(negative_ids_pad=True)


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


def flat_gate(
    raw: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, lower_bound: float | None
) -> Gate:
    """The gate on `raw` `[B, T, HV]` or `[B, T, HV, K]`, from parameters in any shape."""
    channels = shape("g", raw)[2:]
    if a_log is None:
        if lower_bound is None:
            raise ValueError("`A_log` must be given with `use_gate_in_kernel`, got None")
        a_log = raw.new_zeros(channels[:1], dtype=torch.float32)
    elif len(shape("A_log", a_log)) != 1:
        a_log = a_log.flatten()
    if dt_bias is not None and shape("dt_bias", dt_bias) != channels:
        if dt_bias.numel() != channels.numel():
            raise wrong_shape("dt_bias", f"[{channels.numel()}]", dt_bias)
        dt_bias = dt_bias.reshape(channels)
    return Gate(a_log, dt_bias, lower_bound)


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
    """A convolution whose states are W long, one more than the taps need. Negative ids pad."""
    width = shape("weight", weight)[-1:]
    if state is not None and shape("initial_state", state)[-1:] != width:
        raise wrong_shape("initial_state", f"[N, D, W] with [D, W] = {list(weight.shape)}", state)
    if state is None and return_state and len(shape("x", x)) == 3:
        count = len(x) if cu_seqlens is None else shape("cu_seqlens", cu_seqlens).numel() - 1
        state = x.new_zeros(()).expand(max(count, 0), x.shape[2], *width)
    return styled_conv(
        PADDING_IDS,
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
