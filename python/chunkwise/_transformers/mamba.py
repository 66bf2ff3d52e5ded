"""Mamba-2 layers. Their scan is linear attention with q = C, k = B, v = x and a gate that
scales v by dt.

transformers keeps the state as `[B, heads, V, K]`, so the kernels get its transposed view.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chunkwise._arguments import Gate, Pool
from chunkwise._mamba import NO_LIMIT, add_skip, discretize
from chunkwise._norm import gated_rms_norm
from chunkwise._step import decode_step
from chunkwise._transformers.call import LayerCall, masked
from chunkwise._transformers.support import (
    CONV_ACTIVATIONS,
    is_plain,
    unsupported_conv,
    unsupported_heads,
)


def unsupported_mamba2(layer: Any) -> str | None:
    """Why no kernel takes this layer, or `None`."""
    heads = unsupported_heads(layer.ssm_state_size, layer.head_dim)
    return heads or unsupported_conv(layer.conv_kernel_size, layer.activation)


def mamba2(layer: Any, x: Tensor, mask: Tensor | None, call: LayerCall) -> Any:
    """The layer of Mamba-2, Nemotron-H, Granite, Bamba and Zamba2."""
    y = _mix(layer, layer.in_proj(masked(x, mask)), mask, call, layer.norm)
    return layer.out_proj(y.to(x.dtype))


def falcon_h1(layer: Any, x: Tensor, mask: Tensor | None, call: LayerCall) -> Any:
    """Falcon-H1 scales the projection's input and output, and may gate without a norm."""
    projected = layer.in_proj(masked(x, mask) * layer.ssm_in_multiplier) * layer.mup_vector
    y = _mix(layer, projected, mask, call, layer.norm if layer.mamba_rms_norm else None)
    return layer.out_proj(y.to(x.dtype))


def _mix(layer: Any, projected: Tensor, mask: Tensor | None, call: LayerCall, norm: Any) -> Tensor:
    """Convolution, scan and gate, with the `norm` if there is one: `[B, T, heads * V]`."""
    rows, tokens, _ = projected.shape
    heads, inner = layer.num_heads, layer.intermediate_size
    z, xbc, dt = projected.split_with_sizes([inner, layer.conv_dim, heads], 2)
    conv, activation = layer.conv1d, CONV_ACTIVATIONS[layer.activation]
    weight = conv.weight.squeeze(1)
    conv_state = call.conv_state(xbc, weight)
    state = call.recurrent_state(z, heads, layer.head_dim, layer.ssm_state_size)
    state = None if state is None else state.mT
    # The stock decoding step does not clamp the time step.
    limit = NO_LIMIT if tokens == 1 and call.continues else tuple(layer.time_step_limit)
    gate = Gate(layer.A_log, layer.dt_bias, dt_limit=limit, scales_values=True)

    groups = _norm_groups(norm, inner)
    gate_first = not getattr(norm, "norm_before_gate", False)
    is_step = tokens == 1 and call.in_place and mask is None
    if groups and is_step and conv_state is not None and state is not None:
        return decode_step(
            xbc,
            weight,
            torch.unflatten(z, 2, groups),
            conv_state=Pool(conv_state),
            state=Pool(state),
            conv_bias=conv.bias,
            conv_activation=activation,
            channel_order="vkq",
            log_decay=dt,
            gate=gate,
            scale=1.0,
            skip=layer.D,
            norm_weight=norm.weight.view(groups),
            norm_eps=norm.variance_epsilon,
            norm_gate_first=gate_first,
        ).flatten(2)

    xbc = call.convolve(xbc, weight, conv.bias, conv_state, activation=activation)
    y = _scan(layer, masked(xbc, mask), dt, gate, state, call)
    if groups:
        y, z = torch.unflatten(y, 2, groups), torch.unflatten(z, 2, groups)
        weight, eps = norm.weight.view(groups), norm.variance_epsilon
        return gated_rms_norm(y, z, weight, eps=eps, gate_first=gate_first).flatten(2)
    if norm is None:
        return y * F.silu(z)
    if hasattr(norm, "n_groups"):
        # Some releases of Falcon-H1's norm drop a time axis of length 1, so the rows are joined.
        y, z = y.flatten(0, 1)[None], z.flatten(0, 1)[None]
    normed: Tensor = norm(y, z)
    return normed.view(rows, tokens, inner)


def _norm_groups(norm: Any, channels: int) -> tuple[int, int] | None:
    """The number and the size of its groups, if a kernel can stand in for this module."""
    if norm is None or not is_plain(norm) or not type(norm).__name__.endswith("RMSNormGated"):
        return None
    size = getattr(norm, "group_size", None) or channels // getattr(norm, "n_groups", 1)
    return channels // size, size


def _scan(
    layer: Any, xbc: Tensor, dt: Tensor, gate: Gate, state: Tensor | None, call: LayerCall
) -> Tensor:
    """The scan's output, `[B, T, heads * V]`."""
    keys = layer.n_groups * layer.ssm_state_size
    x, b, c = xbc.split_with_sizes([layer.intermediate_size, keys, keys], 2)
    x = torch.unflatten(x, 2, (layer.num_heads, layer.head_dim))
    b, c = (torch.unflatten(part, 2, (layer.n_groups, layer.ssm_state_size)) for part in (b, c))
    if call.documents.ids is None:
        return call.recur(c, b, x, dt, gate, state, scale=1.0, skip=layer.D).flatten(2)
    # Ids separate documents by an infinite decay, which the gate would also give to dt.
    dt = F.softplus(dt.float() + layer.dt_bias)
    v, log_decay = discretize(x, dt, -layer.A_log.float().exp(), gate.dt_limit or NO_LIMIT)
    return add_skip(call.recur(c, b, v, log_decay, None, state, scale=1.0), x, layer.D).flatten(2)
