"""The references of Helion's linear-attention examples.

Tensors are `[B, H, T, ...]`. All compute in float32, whatever the input type, and all are
differentiable.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from chunkwise._attention import linear_attention
from chunkwise._native import MAX_UPDATES
from chunkwise.compat._shared import flat_gate, require_tensor, shape, wrong_shape

__all__ = [
    "chunked_linear_attn_reference",
    "naive_recurrent_reference",
    "recurrent_step_reference",
    "rel_error",
]


def chunked_linear_attn_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    a: Tensor | None = None,
    C: int = 64,
    initial_state: Tensor | None = None,
) -> Tensor:
    """Attention with scale 1 and the log-decay g `[B, H, T]` or `[B, H, T, K]`, in q's type.

    beta `[B, H, T]` turns the delta rule on, and `a` then takes k's place. `C` changes nothing.
    """
    o, _ = linear_attention(
        _time_first("q", q),
        _time_first("k", k) if beta is None or a is None else _time_first("a", a),
        _time_first("v", v),
        log_decay=_time_first("g", g),
        beta=None if beta is None else _time_first("beta", beta),
        scale=1.0,
        state=initial_state,
    )
    return o.transpose(1, 2).to(q.dtype).contiguous()


def naive_recurrent_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None = None,
    q_scale: float = 1.0,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Attention from zeros with the log-decay `decay`, in float32.

    `dt_bias` has `H * K` values, and the norm of q and k is `x / max(norm(x), 1e-12)`. Tokens
    after the last offset continue the last sequence.
    """
    q, k, decay = _time_first("q", q), _time_first("k", k), _time_first("decay", decay)
    if use_qk_l2norm_in_kernel:
        # The kernels' norm adds its epsilon under the root, which differs for tiny vectors.
        q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
    o, _ = linear_attention(
        q,
        k,
        _time_first("v", v),
        log_decay=decay,
        beta=None if beta is None else _time_first("beta", beta),
        scale=q_scale,
        gate=flat_gate(decay, A_log, dt_bias, lower_bound) if use_gate_in_kernel else None,
        beta_sigmoid_scale=1.0 if use_beta_sigmoid_in_kernel and beta is not None else None,
        cu_seqlens=None if cu_seqlens is None else _to_the_end(cu_seqlens, q.shape[1]),
    )
    return o.transpose(1, 2).contiguous()


def recurrent_step_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor,
    alpha: float | Tensor = 1.0,
    beta_val: Tensor | None = None,
    a_val: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One token with scale 1. Returns o in q's type, and the new state in float32.

    `alpha` is the decay itself: a number, `[B, H, 1]` or `[B, H, 1, K]`. `beta_val` `[B, H, 1]`
    turns the delta rule on, and `a_val` then takes k's place. With `beta_val` `[B, H, 1, r]` and
    `a_val` `[B, H, 1, r, K]`, r updates with the same v follow the decay.
    """
    for name, token in (("q", q), ("k", k), ("v", v)):
        if len(shape(name, token)) != 4 or token.shape[2] != 1:
            raise wrong_shape(name, "[B, H, 1, size]", token)
    if len(shape("state", state)) != 4:
        raise wrong_shape("state", "[B, H, K, V]", state)
    is_one_token = False
    if beta_val is not None and len(shape("beta_val", beta_val)) == 4:
        if beta_val.shape[2] != 1 or beta_val.shape[3] == 0:
            raise wrong_shape("beta_val", "[B, H, 1, r] with r >= 1", beta_val)
        if a_val is None:
            raise ValueError("`a_val` must be given with `beta_val` [B, H, 1, r], got None")
        if shape("a_val", a_val)[:-1] != beta_val.shape:
            raise wrong_shape("a_val", f"[B, H, 1, r, K] with r = {beta_val.shape[3]}", a_val)
        beta_val, a_val = beta_val[:, :, 0], a_val[:, :, 0]
        v = v.expand(-1, -1, beta_val.shape[2], -1)
        # With more updates than one token can make, each becomes a token.
        is_one_token = beta_val.shape[2] <= MAX_UPDATES
        q = q if is_one_token else q.expand(-1, -1, beta_val.shape[2], -1)
    if isinstance(alpha, Tensor):
        if alpha.shape not in (k.shape, k.shape[:3]):
            raise wrong_shape("alpha", f"[B, H, 1] or [B, H, 1, K] = {list(k.shape)}", alpha)
        alpha = (alpha.mT if alpha.ndim == 4 else alpha[..., None]).float()
    k = _time_first("k", k) if beta_val is None or a_val is None else _time_first("a_val", a_val)
    v, beta = _time_first("v", v), None if beta_val is None else _time_first("beta_val", beta_val)
    if is_one_token and beta is not None:
        k, v, beta = k[:, None], v[:, None], beta[:, None]
    # A logarithm for the kernel would lose the gradient at a decay of 0, and any negative decay.
    o, final = linear_attention(
        _time_first("q", q),
        k,
        v,
        beta=beta,
        scale=1.0,
        state=state.float() * alpha,
        return_state=True,
    )
    return o[:, -1, :, None].to(q.dtype), cast(Tensor, final)


def rel_error(a: Tensor, b: Tensor) -> float:
    """`norm(a - b) / max(norm(b), 1e-8)`."""
    require_tensor("a", a)
    require_tensor("b", b)
    a, b = a.detach().float(), b.detach().float()
    return float(torch.dist(a, b)) / max(float(b.norm()), 1e-8)


def _to_the_end(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """The offsets with the last one moved up to the number of tokens."""
    if len(shape("cu_seqlens", cu_seqlens)) != 1 or len(cu_seqlens) < 2:
        raise wrong_shape("cu_seqlens", "[N + 1] with N >= 1", cu_seqlens)
    return torch.cat([cu_seqlens[:-1], cu_seqlens[-1:].clamp(min=tokens)])


def _time_first(name: str, tokens: Tensor) -> Tensor:
    if len(shape(name, tokens)) < 3:
        raise wrong_shape(name, "[B, H, T, ...]", tokens)
    return tokens.float().transpose(1, 2)
