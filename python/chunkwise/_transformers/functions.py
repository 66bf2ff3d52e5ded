"""The module-level functions that transformers' layers call, under transformers' signatures.

Each takes the stock function first, and calls it for what no kernel takes. Layers hand all their
keywords on, so unknown ones are ignored. Where documents are packed into a row, a state belongs to
the row: its first document goes on from it, and its last one is kept.
"""

from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from chunkwise._conv import ConvStyle, styled_conv
from chunkwise._mamba import NO_LIMIT, add_skip, discretize
from chunkwise._native import MAX_TAPS
from chunkwise._transformers.call import LayerCall, can_update_in_place
from chunkwise._transformers.documents import (
    UNPACKED,
    attend,
    documents_in,
    is_marked,
    offsets_in,
    refuse_packing,
)
from chunkwise._transformers.support import (
    CONV_ACTIVATIONS,
    Forward,
    Keywords,
    unsupported_heads,
    unsupported_tensor,
)

# Every model transposes the result next, and attention reads channel-dense input in place. Cached
# columns in front have no ids, and join the first document.
_PREFILL = ConvStyle(channel_first=True, fastest="channel", short_ids=True)
_STOCK_MIXES = (
    "transformers' stock code runs here, and cannot keep packed documents apart: pass each "
    "document as a row of its own"
)


def replacement(module: ModuleType, name: str, stock: Forward) -> Forward:
    """What takes the place of the function `name` in a model's module."""
    ours = FUNCTIONS[name]
    # A Mamba-1 layer would separate documents in its convolution, and mix them in its stock scan.
    guards = name.startswith("causal_conv1d") and hasattr(module, "mamba_selective_scan")
    x_index = 1 if name == "causal_conv1d_forward" else 0

    @wraps(stock)
    def function(*arguments: Any, **keywords: Any) -> Any:
        if guards and is_marked(keywords):
            x = arguments[x_index] if len(arguments) > x_index else keywords["hidden_states"]
            keywords = refuse_packing(keywords, x.mT, _STOCK_MIXES)
        return ours(stock, *arguments, **keywords)

    return function


def causal_conv1d_fn(
    stock: Forward,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Any:
    """x is `[B, D, T]`. Tokens after the last offset are padding."""
    x = hidden_states
    if unsupported_tensor(x) or weight.shape[-1] > MAX_TAPS:
        keywords = refuse_packing(keywords, x.mT, _STOCK_MIXES)
        return stock(x, weight, bias, activation=activation, dilation=dilation, **keywords)
    ids = keywords.get("seq_idx")
    offsets = offsets_in(keywords) if ids is None else None
    rows, channels, tokens = x.shape
    y, _ = styled_conv(
        _PREFILL,
        x if offsets is None else x.mT.reshape(1, -1, channels).mT,
        weight,
        bias,
        activation=CONV_ACTIVATIONS.get(activation),
        dilation=dilation,
        cu_seqlens=offsets,
        seq_idx=ids,
    )
    return _activate(activation, y if offsets is None else y.mT.view(rows, tokens, channels).mT)


def causal_conv1d_update(
    stock: Forward,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Any:
    """x is `[B, D, T]`, and the state is updated in place."""
    x = hidden_states
    if unsupported_tensor(x) or weight.shape[-1] > MAX_TAPS:
        return stock(x, conv_state, weight, bias, activation=activation, **keywords)
    fused, dilation = CONV_ACTIVATIONS.get(activation), keywords.get("dilation", 1)
    y = LayerCall(UNPACKED, None).convolve(
        x.mT, weight, bias, conv_state, through_cache=True, activation=fused, dilation=dilation
    )
    return _activate(activation, y.mT)


def causal_conv1d_forward(
    stock: Forward,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **keywords: Any,
) -> Any:
    """x is `[B, D, T]`. With a cache, the stock function would put its columns in front of x."""
    x, weight = hidden_states, conv1d.weight.squeeze(1)
    if cache is None:
        return stock(conv1d, x, cache, layer_idx, activation, state_idx, **keywords)
    is_supported = not unsupported_tensor(x) and weight.shape[-1] <= MAX_TAPS
    if not (is_supported and can_update_in_place(cache, layer_idx)):
        keywords = refuse_packing(keywords, x.mT, _STOCK_MIXES)
        return stock(conv1d, x, cache, layer_idx, activation, state_idx, **keywords)
    x = x.mT
    call = LayerCall(documents_in(keywords, x, has_state=True), cache.layers[layer_idx], state_idx)
    state, fused = call.conv_state(x, weight), CONV_ACTIVATIONS.get(activation)
    y = call.convolve(x, weight, conv1d.bias, state, through_cache=True, activation=fused)
    call.finish(x.shape[1])
    return _activate(activation, y.mT)


def chunk_delta_rule(
    stock: Forward,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """`delta_rule` after the chunk size, which only the stock function needs."""

    def chunked(*tensors: Tensor, **options: Any) -> Any:
        return stock(*tensors, chunk_size=chunk_size, **options)

    return delta_rule(chunked, query, key, value, g, beta, *arguments, **keywords)


def delta_rule(
    stock: Forward,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> Any:
    """Gated DeltaNet and KDA, which differ in the shape of the log-decay `g`."""
    if unsupported_tensor(value) or unsupported_heads(key.shape[-1], value.shape[-1]):
        keywords = refuse_packing(keywords, value, _STOCK_MIXES)
        keywords |= {"initial_state": initial_state, "output_final_state": output_final_state}
        keywords["use_qk_l2norm_in_kernel"] = use_qk_l2norm_in_kernel
        return stock(query, key, value, g, beta, **keywords)
    tensors, state = (query, key, value, g, beta), initial_state
    return _recur(
        tensors, state, output_final_state, keywords, normalize_qk=use_qk_l2norm_in_kernel
    )


def mamba2_chunk_scan(
    stock: Forward,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False,
    **keywords: Any,
) -> Any:
    """x is `[B, T, heads, V]`, and states are `[B, heads, V, K]`."""
    x = hidden_states
    has_gate = keywords.get("z") is not None
    if has_gate or unsupported_tensor(x) or unsupported_heads(B.shape[-1], x.shape[-1]):
        keywords = refuse_packing(keywords, x, _STOCK_MIXES)
        keywords |= {"D": D, "dt_bias": dt_bias, "initial_states": initial_states}
        keywords |= {"dt_softplus": dt_softplus, "dt_limit": dt_limit}
        return stock(
            x, dt, A, B, C, chunk_size, return_final_states=return_final_states, **keywords
        )
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    v, log_decay = discretize(x, F.softplus(dt) if dt_softplus else dt.clamp(min=0), A, dt_limit)
    state = None if initial_states is None else initial_states.mT
    y, state = _recur((C, B, v, log_decay, None), state, return_final_states, keywords, scale=1.0)
    y = add_skip(y, x, D)
    return y if state is None else (y, state.mT.contiguous())


FUNCTIONS: dict[str, Callable[..., object]] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_forward": causal_conv1d_forward,
    "causal_conv1d_update": causal_conv1d_update,
    "chunk_kimi_delta_attention": chunk_delta_rule,
    "mamba2_chunk_scan": mamba2_chunk_scan,
    "recurrent_kimi_delta_attention": delta_rule,
    "torch_chunk_gated_delta_rule": chunk_delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
}


def _activate(activation: str | None, y: Tensor) -> Any:
    """Applies an activation that the convolution's kernel did not."""
    return y if activation in CONV_ACTIVATIONS else ACT2FN[activation](y)


def _recur(
    tensors: tuple[Any, ...],
    state: Tensor | None,
    return_state: bool,
    keywords: Keywords,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Linear attention on q, k, v, the log-decay and beta, with a state for each row."""
    shape = tensors[2].shape
    documents = documents_in(keywords, tensors[2], state is not None or return_state)
    if documents.offsets is not None:
        tensors = tuple(None if x is None else x.flatten(0, 1)[None] for x in tensors)
    if state is not None and torch.is_grad_enabled():
        # The caller overwrites the cached state before the backward pass reads it.
        state = state.clone()
    q, k, v, log_decay, options["beta"] = tensors
    o, state = attend(documents, q, k, v, log_decay, None, state, return_state, options)
    return o.view(shape), state
