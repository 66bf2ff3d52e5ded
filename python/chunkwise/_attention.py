"""Linear attention."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from chunkwise import _native
from chunkwise._arguments import Gate, Pool, count_sequences, gate_fields
from chunkwise._operator import Operator
from chunkwise._schema import Differentiable, OptionalDifferentiable, State, Values
from chunkwise._tracers import is_traced

QK_EPS = 1e-6


class AttentionArguments(NamedTuple):
    """Those of `linear_attention`, with the gate's attributes in its place.

    `form` is for a drop-in whose name says how to compute under batch invariance.
    """

    q: Differentiable
    k: Differentiable
    v: Differentiable
    return_state: bool
    form: Literal["chunked", "recurrent"] | None
    log_decay: OptionalDifferentiable
    beta: OptionalDifferentiable
    state: State
    a_log: OptionalDifferentiable
    dt_bias: OptionalDifferentiable
    lower_bound: float | None
    dt_limit: tuple[float, float] | None
    scales_values: bool
    skip: OptionalDifferentiable
    cu_seqlens: Tensor | None
    scale: float | None
    normalize_qk: bool
    qk_eps: float
    beta_sigmoid_scale: float | None


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    log_decay: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    normalize_qk: bool = False,
    qk_eps: float = QK_EPS,
    gate: Gate | None = None,
    beta_sigmoid_scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    state: Tensor | Pool | None = None,
    return_state: bool = False,
    out: Tensor | None = None,
    group: "torch.distributed.ProcessGroup | None" = None,
    skip: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Runs linear attention of any kind, for prefill or decoding.

    Each value head of each sequence has a state S of shape `[K, V]`. For each token:

        S <- diag(exp(log_decay)) S
        S <- S + k v^T                    without beta
        S <- S + beta k (v - S^T k)^T     with beta
        o  = scale S^T q + skip * v

    With an axis of n <= 4 updates in k, v and beta, a token decays the state once, makes n delta
    updates in turn, and then gives its output. That is Gated DeltaProduct.

    It is differentiable in every floating input, the state and the gate's parameters included.

    Args:
        q: `[B, T, H, K]`, with K up to 256.
        k: `[B, T, H, K]`, or `[B, T, n, H, K]`.
        v: `[B, T, HV, V]`, or `[B, T, n, HV, V]`, with V up to 1024. Value head h uses key head
            `h // (HV / H)`.
        log_decay: `[HV]`, `[B, T, HV]` or `[B, T, HV, K]`, from 0 down to `-inf`.
        beta: `[B, T, HV]`, or `[B, T, n, HV]`, from 0 to 2. Giving it turns the delta rule on.
        scale: The factor on the output, by default `K ** -0.5`.
        normalize_qk: Whether q and k become `x / sqrt(sum(x ** 2) + qk_eps)` first.
        qk_eps: The epsilon of `normalize_qk`, by default 1e-6.
        gate: If given, `log_decay` holds this gate's raw inputs.
        beta_sigmoid_scale: If given, `beta` holds logits, and the call uses this number times their
            sigmoid.
        cu_seqlens: `[N + 1]` offsets of the sequences packed into one batch row. Tokens after the
            last offset are padding, and their output is 0.
        state: The starting state `[N, HV, K, V]`, or a `Pool` of them. By default zeros.
        return_state: Whether to return each sequence's final state.
        out: A tensor to write the output into. By default the output is new, and has v's type.
        group: A process group over which time is split, in rank order. Each rank passes its own
            tokens and the global `cu_seqlens`, but no `state` or `return_state`.
        skip: `[HV]` or `[HV, V]`, the factor with which v is added to the output. It is refused
            with an axis of updates.

    Returns:
        The output `[B, T, HV, V]`, and the final state, or `None` without `return_state`. The final
        state is float32. It is a transposed view if `state` is one.

    Raises:
        ValueError: A shape, a value or a device is wrong, or the call needs a gradient and has
            `out` or a `Pool`. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    arguments = (
        q, k, v, return_state, None, log_decay, beta, state, *gate_fields(gate), skip, cu_seqlens,
        scale, normalize_qk, qk_eps, beta_sigmoid_scale,
    )  # fmt: skip
    if group is not None:
        from chunkwise._distributed.attention import split_attention

        return split_attention(AttentionArguments(*arguments), out, group), None
    if is_traced():
        return OPERATOR(arguments, out)
    return _native.linear_attention(arguments, out) or OPERATOR.record(arguments)


def run_attention(arguments: Values, out: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """`linear_attention` on one device, for a drop-in that fills `AttentionArguments` itself."""
    if is_traced():
        return OPERATOR(arguments, out)
    return _native.linear_attention(arguments, out) or OPERATOR.record(arguments)


def output_shape(v: Tensor) -> tuple[int, ...]:
    """`[B, T, HV, V]`, for a v with or without an axis of updates."""
    return *v.shape[:2], *v.shape[-2:]


def set_batch_invariant(enabled: bool) -> bool:
    """Makes a sequence's results independent of the rest of its batch, bit for bit.

    That can cost speed on a GPU. The setting applies to every later `linear_attention` and
    `decode_step`, on any thread, compiled or not. A CUDA graph keeps the setting that it was
    captured with.

    Args:
        enabled: The new setting.

    Returns:
        The previous setting. It is off by default.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"`enabled` must be a bool, got {type(enabled).__name__}")
    return _native.set_batch_invariant(enabled)


class _LinearAttention(Operator[AttentionArguments, tuple[Tensor, Tensor | None]]):
    name = "linear_attention"
    declaration = AttentionArguments
    run = staticmethod(_native.linear_attention)
    run_backward = staticmethod(_native.linear_attention_backward)

    def allocate(self, arguments: AttentionArguments) -> tuple[Tensor, Tensor | None]:
        v, state = arguments.v, arguments.state
        if not arguments.return_state:
            return v.new_empty(output_shape(v)), None
        heads = count_sequences(v, arguments.cu_seqlens), v.size(-2)
        key_dim, value_dim = arguments.k.size(-1), v.size(-1)
        if isinstance(state, Tensor) and state.stride(2) == 1 and state.stride(3) > 1:
            final = v.new_empty(*heads, value_dim, key_dim, dtype=torch.float32).mT
        else:
            final = v.new_empty(*heads, key_dim, value_dim, dtype=torch.float32)
        return v.new_empty(output_shape(v)), final


OPERATOR = _LinearAttention()
