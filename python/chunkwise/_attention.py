"""Linear attention."""

from typing import Literal

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._arguments import Gate, Pool, count_sequences, gate_fields
from chunkwise._operator import Arguments, Operator
from chunkwise._tracers import is_traced


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    qk_eps: float = 1e-6,
    gate: Gate | None = None,
    beta_sigmoid_scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    state: Tensor | Pool | None = None,
    return_state: bool = False,
    out: Tensor | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
) -> tuple[Tensor, Tensor | None]:
    """Runs linear attention of any kind, for prefill or decode. For each token::

        S <- diag(exp(log_decay)) S
        S <- S + k v^T                    without beta
        S <- S + beta k (v - S^T k)^T     with beta
        o  = scale S^T q

    It is differentiable in every floating input, the state and the gate's parameters included.

    Args:
        q: `[B, T, H, K]`, with K up to 256.
        k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`, with V up to 1024. Value head h uses key head `h // (HV / H)`.
        log_decay: `[HV]`, `[B, T, HV]` or `[B, T, HV, K]`, from 0 down to `-inf`.
        beta: `[B, T, HV]`, from 0 to 2. Giving it turns the delta rule on.
        scale: By default `K ** -0.5`.
        normalize_qk: Whether q and k become `x / sqrt(sum(x ** 2) + qk_eps)` first.
        qk_eps: See `normalize_qk`.
        gate: Makes `log_decay` the raw input of this gate.
        beta_sigmoid_scale: Makes `beta` logits: this number times their sigmoid is used.
        cu_seqlens: `[N + 1]` offsets of the sequences packed into one batch row. Tokens after the
            last offset are padding, and their output is 0.
        state: The starting state `[N, HV, K, V]`, or a `Pool` of them. By default zeros.
        return_state: Whether to return each sequence's final state.
        out: Takes the output, in place of a new tensor of v's type.
        group: A process group over which time is split, in rank order. Each rank passes its own
            tokens and the global `cu_seqlens`, but no `state` or `return_state`.

    Returns:
        The output `[B, T, HV, V]`, and the final state or else `None`. That is float32, and a
        transposed view if the given one is.

    Raises:
        ValueError: A shape, a value or a device is wrong, or `out` or a `Pool` comes where a
            gradient is needed. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    a_log, dt_bias, lower_bound = gate_fields(gate)
    tensors = q, k, v, log_decay, beta, state, a_log, dt_bias, cu_seqlens
    options = scale, normalize_qk, qk_eps, lower_bound, beta_sigmoid_scale, None, return_state
    if group is not None:
        from chunkwise._distributed.attention import split_attention

        return split_attention(tensors, options, out, group), None
    if is_traced():
        return OPERATOR(tensors, options, out)
    return _native.linear_attention(tensors, options, out) or OPERATOR.record(tensors, options)


def attention_in_form(
    form: Literal["chunked", "recurrent"],
    tensors: Arguments,
    options: Arguments,
    return_state: bool,
    out: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """`linear_attention` for a drop-in whose name says how to compute under batch invariance.

    The tensors are those of `OPERATOR`, and the options are its first five.
    """
    options = *options, form, return_state
    if is_traced():
        return OPERATOR(tensors, options, out)
    return _native.linear_attention(tensors, options, out) or OPERATOR.record(tensors, options)


def set_batch_invariant(enabled: bool) -> bool:
    """Makes a sequence's bits independent of its neighbours and its offset, at a cost in speed.

    It holds for every later `linear_attention` and `decode_step`, on any thread, compiled or not.
    A CUDA graph keeps the setting that it was captured with.

    Returns:
        The setting before the call. It is off at first.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"`enabled` must be a bool, got {type(enabled).__name__}")
    return _native.set_batch_invariant(enabled)


class _LinearAttention(Operator[tuple[Tensor, Tensor | None]]):
    name = "linear_attention"
    tensors = ("q", "k", "v", "log_decay", "beta", "state", "a_log", "dt_bias", "cu_seqlens")
    options = (
        "float? scale, bool normalize_qk, float qk_eps, float? lower_bound, "
        "float? beta_sigmoid_scale, str? form, bool return_state"
    )
    pools = ("state",)
    differentiable = 8
    run = staticmethod(_native.linear_attention)
    run_backward = staticmethod(_native.linear_attention_backward)

    def allocate(self, tensors: Arguments, options: Arguments) -> tuple[Tensor, Tensor | None]:
        _, k, v, _, _, state, _, _, cu_seqlens = tensors
        if not options[-1]:
            return v.new_empty(v.shape), None
        heads = count_sequences(v, cu_seqlens), v.size(2)
        key_dim, value_dim = k.size(3), v.size(3)
        if state is not None and state.stride(2) == 1 and state.stride(3) > 1:
            final = v.new_empty(*heads, value_dim, key_dim, dtype=torch.float32).mT
        else:
            final = v.new_empty(*heads, key_dim, value_dim, dtype=torch.float32)
        return v.new_empty(v.shape), final


OPERATOR = _LinearAttention()
