"""What `patch_transformers` puts in, under transformers' signatures.

Models hand all their keywords on, so unknown ones are ignored. Where documents are packed into a
row, the cache belongs to the row: its first document goes on from it, and its last one is kept.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from chunkwise import _native
from chunkwise._attention import linear_attention
from chunkwise._conv import ConvStyle, styled_conv
from chunkwise._norm import gated_rms_norm

# Every model transposes the result next, and attention reads channel-dense input in place.
_PREFILL = ConvStyle(channel_first=True, fastest="channel", short_ids=True)
_DECODE = ConvStyle(channel_first=True, fastest="channel", shifts_state=True)
_FUSED = {None: None, "silu": "silu", "swish": "silu"}
_GATES = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **keywords: Any,
) -> Tensor:
    seq_idx = keywords.get("seq_idx")
    offsets = _offsets(keywords) if seq_idx is None else None
    if offsets is not None:
        # They do not count the cached columns in front, which join the first document.
        offsets = torch.where(offsets > 0, offsets + (hidden_states.shape[-1] - offsets[-1]), 0)
    y, _ = styled_conv(
        _PREFILL,
        hidden_states,
        weight,
        bias,
        activation=_FUSED.get(activation),
        dilation=dilation,
        cu_seqlens=offsets,
        seq_idx=seq_idx,
    )
    return y if activation in _FUSED else _activate(activation, y)


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **keywords: Any,
) -> Tensor:
    fused, dilation = _FUSED.get(activation), keywords.get("dilation", 1)
    tensors = hidden_states, weight, bias, None, conv_state, None, None
    options = (fused, dilation, False, *_DECODE)
    results = None if is_compiling() else _native.causal_conv(tensors, options, None)
    if results is None:
        # Autograd needs the old state unchanged, and must see the new one being written.
        results = styled_conv(
            _PREFILL,
            hidden_states,
            weight,
            bias,
            activation=fused,
            dilation=dilation,
            state=conv_state.clone(),
            return_state=True,
        )
        conv_state.copy_(cast(Tensor, results[1]))
    return results[0] if activation in _FUSED else _activate(activation, results[0])


def chunk_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    *arguments: Any,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    return delta_rule(query, key, value, g, beta, *arguments, **keywords)


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    rows, tokens = value.shape[:2]
    offsets = _offsets(keywords) if tokens > 1 else None
    if tokens > 1 and offsets is None and (seq_idx := keywords.get("seq_idx")) is not None:
        # A model that keeps its last states passes only the leading tokens, with all the ids.
        offsets = _offsets_of_runs(seq_idx[:, :tokens].expand(rows, tokens))
        query, key, value, g, beta = (x.flatten(0, 1)[None] for x in (query, key, value, g, beta))
    if offsets is not None and initial_state is not None:
        states = initial_state.new_zeros(len(offsets) - 1, *initial_state.shape[1:])
        initial_state = states.index_copy(0, _documents_at(offsets, 0, rows, tokens), initial_state)
    o, state = linear_attention(
        query,
        key,
        value,
        log_decay=g,
        beta=beta,
        normalize_qk=use_qk_l2norm_in_kernel,
        cu_seqlens=offsets,
        state=initial_state,
        return_state=output_final_state,
    )
    if offsets is None:
        return o, state
    if state is not None:
        state = state[_documents_at(offsets, tokens - 1, rows, tokens)]
    return o.view(rows, tokens, *o.shape[2:]), state


def gated_norm_forward(stock: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A gated norm's `forward`, which leaves activations that we lack to the `stock` one."""

    def forward(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
        activation = _GATES.get(self.activation)
        if activation is None:
            return stock(self, hidden_states, gate)
        eps = self.variance_epsilon
        return gated_rms_norm(hidden_states, gate, self.weight, activation=activation, eps=eps)

    return forward


FUNCTIONS: dict[str, Callable[..., object]] = {
    "causal_conv1d_fn": causal_conv1d_fn,
    "causal_conv1d_update": causal_conv1d_update,
    "torch_chunk_gated_delta_rule": chunk_delta_rule,
    "torch_recurrent_gated_delta_rule": delta_rule,
    "chunk_kimi_delta_attention": chunk_delta_rule,
    "recurrent_kimi_delta_attention": delta_rule,
}


def _activate(activation: str | None, y: Tensor) -> Tensor:
    from transformers.activations import ACT2FN

    return cast(Tensor, ACT2FN[activation](y))


def _offsets(keywords: dict[str, Any]) -> Tensor | None:
    offsets: Tensor | None = keywords.get("cu_seqlens")
    return keywords.get("cu_seq_lens_q") if offsets is None else offsets


def _offsets_of_runs(seq_idx: Tensor) -> Tensor:
    """Where the id changes or a row begins, with the rows laid end to end. It waits for a GPU."""
    starts = torch.nn.functional.pad(seq_idx[:, 1:] != seq_idx[:, :-1], (1, 0), value=True)
    return torch.nn.functional.pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0]


def _documents_at(offsets: Tensor, token: int, rows: int, tokens: int) -> Tensor:
    """The document that holds position `token` of each row."""
    positions = torch.arange(token, rows * tokens, tokens, device=offsets.device)
    return torch.searchsorted(offsets[1:-1].contiguous(), positions, right=True)
