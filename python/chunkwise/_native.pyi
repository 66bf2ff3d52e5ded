"""The extension. An operation returns `None`, without running, where autograd must record it."""

from collections.abc import Sequence
from typing import Literal, TypeAlias, final

import torch
from torch import Tensor

from chunkwise._arguments import Gate, Pool

VERSION: str

def add_package_folders(folders: list[str]) -> None: ...
def can_use_gpu(ordinal: int) -> bool: ...
def note_fork() -> None: ...
def set_tracing(on: bool) -> None: ...
def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    normalize_qk: bool,
    qk_eps: float,
    gate: Gate | None,
    beta_sigmoid_scale: float | None,
    cu_seqlens: Tensor | None,
    state: Tensor | Pool | None,
    return_state: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None] | None: ...

@final
class ConvStyle:
    def __new__(
        cls,
        *,
        channel_first: bool = False,
        fastest: Literal["time", "channel"] | None = None,
        short_ids: bool = False,
        leading_id: int | None = None,
        negative_ids_pad: bool = False,
        shifts_state: bool = False,
    ) -> ConvStyle: ...
    @property
    def negative_ids_pad(self) -> bool: ...

_ConvArguments: TypeAlias = tuple[
    ConvStyle,
    Tensor,  # x
    Tensor,  # weight
    Tensor | None,  # bias
    Tensor | None,  # residual
    Tensor | Pool | None,  # state
    Tensor | None,  # cu_seqlens
    Tensor | None,  # seq_idx
    str | None,  # activation
    int,  # dilation
]

def causal_conv(
    arguments: _ConvArguments, return_state: bool, out: Tensor | None
) -> tuple[Tensor, Tensor | None] | None: ...
def causal_conv_backward(
    arguments: _ConvArguments, d_out: Tensor, d_final_state: Tensor | None, wanted: Sequence[bool]
) -> list[Tensor | None] | None: ...
def decode_step(
    x: Tensor,
    conv_weight: Tensor,
    output_gate: Tensor,
    conv_state: Pool,
    state: Pool,
    conv_bias: Tensor | None,
    conv_activation: str | None,
    log_decay: Tensor | None,
    beta: Tensor | None,
    scale: float | None,
    normalize_qk: bool,
    qk_eps: float,
    gate: Gate | None,
    beta_sigmoid_scale: float | None,
    cu_seqlens: Tensor | None,
    norm_weight: Tensor | None,
    norm_activation: str,
    norm_eps: float,
    out: Tensor | None,
) -> Tensor: ...
def gated_rms_norm(
    x: Tensor, gate: Tensor, weight: Tensor | None, activation: str, eps: float, out: Tensor | None
) -> Tensor | None: ...
def gated_rms_norm_backward(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    activation: str,
    eps: float,
    d_out: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None] | None: ...
def min_p_renorm(
    probs: Tensor, min_p: float | Tensor, pdl: bool, out: Tensor | None
) -> Tensor | None: ...
def sample(
    logits: Tensor,
    temperature: float | Tensor,
    min_p: float | Tensor,
    seed: int | Tensor,
    offset: int | Tensor,
    pdl: bool,
    out: Tensor | None,
) -> Tensor: ...
def interleaved_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offset: int,
    width: int,
    period: int,
    heads: range | None,
    out: Tensor | None,
) -> Tensor | None: ...
def projection_is_tuned(dtype: torch.dtype, width: int) -> bool: ...
