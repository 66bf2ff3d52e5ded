"""Linear attention."""

from functools import partial

from torch import Tensor

from chunkwise import _native
from chunkwise._arguments import Gate, Pool, refuse_group
from chunkwise._autograd import without_backward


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
    group: object = None,
) -> tuple[Tensor, Tensor | None]:
    """Runs linear attention of any kind, for prefill or decode. For each token::

        S <- diag(exp(log_decay)) S
        S <- S + k v^T                    without beta
        S <- S + beta k (v - S^T k)^T     with beta
        o  = scale S^T q

    It has no backward pass yet: it runs with gradients on, but asking for one raises.

    Args:
        q: `[B, T, H, K]`, with K up to 256.
        k: `[B, T, H, K]`.
        v: `[B, T, HV, V]`, with V up to 256. Value head h uses key head `h // (HV / H)`.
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
        group: Reserved for splitting time over a process group. It must be `None`.

    Returns:
        The output `[B, T, HV, V]`, and the final state in float32 or else `None`.

    Raises:
        ValueError: A shape, a value or a device is wrong, or `out` or a `Pool` comes where a
            gradient is needed. Nothing has been written.
        TypeError: An argument has the wrong type.
        RuntimeError: The tensors are on a GPU, and the driver or NVRTC is missing.
    """
    if group is not None:
        raise refuse_group("linear_attention")
    arguments = (
        q, k, v, log_decay, beta, scale, normalize_qk, qk_eps, gate, beta_sigmoid_scale,
        cu_seqlens, state, return_state, out,
    )  # fmt: skip
    results = _native.linear_attention(*arguments)
    if results is not None:
        return results
    parameters = () if gate is None else (gate.a_log, gate.dt_bias)
    o, final = without_backward(
        "chunkwise.linear_attention has no backward pass yet",
        partial(_native.linear_attention, *arguments),
        *(q, k, v, log_decay, beta, state, *parameters),
    )
    return o, final
