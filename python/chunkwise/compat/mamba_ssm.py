"""The Mamba-2 functions of the mamba-ssm package. States are `[N, heads, V, K]`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from chunkwise._arguments import Gate, Pool
from chunkwise._attention import linear_attention
from chunkwise._conv import styled_conv
from chunkwise._mamba import NO_LIMIT, add_skip, discretize
from chunkwise._norm import gated_rms_norm
from chunkwise._tracers import records_a_graph
from chunkwise.compat._shared import PADDING_IDS, require_tensor, shape, wrong_shape

__all__ = [
    "mamba_chunk_scan_combined",
    "mamba_split_conv1d_scan_combined",
    "rmsnorm_fn",
    "selective_state_update",
]


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Any:
    """Scans x `[B, T, heads, V]` with dt `[B, T, heads]`, a negative A, and B and C `[B, T, G, K]`.

    `seq_idx` `[B, T]` starts a sequence wherever it changes. A row's initial state belongs to its
    first sequence, and its final state to its last. `return_varlen_states` also gives the state of
    each sequence of `cu_seqlens`, which must agree with `seq_idx`. `chunk_size` changes nothing.
    """
    if len(shape("x", x)) != 4:
        raise wrong_shape("x", "[B, T, heads, V]", x)
    _require_shape("dt", dt, "[B, T, heads]", x.shape[:3])
    _require_shape("A", A, "[heads]", x.shape[2:3])
    if initial_states is not None:
        expected = len(x), *x.shape[2:], *shape("B", B)[-1:]
        _require_shape("initial_states", initial_states, "[B, heads, V, K]", expected)
    scan = _Scan(A, D, dt_bias, dt_softplus, dt_limit)
    state = None if initial_states is None else initial_states.mT
    returns = return_final_states or return_varlen_states
    starts = None if seq_idx is None else _starts(seq_idx, x)
    each = None
    if return_varlen_states:
        offsets = _varlen_offsets(cu_seqlens, seq_idx)
        if state is not None:
            state = F.pad(state, (0, 0, 0, 0, 0, 0, 0, len(offsets) - 2))
        y, each = scan(x, dt, B, C, cu_seqlens=offsets, state=state, return_state=True)
        final = each[-1:]
    elif starts is not None and x.numel() > 0 and _can_wait(x):
        y, final = _scan_packed(scan, (x, dt, B, C), starts, state, returns)
    else:
        y, final = scan(x, dt, B, C, starts, state=state, return_state=returns)
    if z is not None:
        y = _gated(y, z)
    wanted = [final] * bool(return_final_states) + [each] * bool(return_varlen_states)
    return (y, *(states.mT.contiguous() for states in wanted)) if wanted else y


def mamba_split_conv1d_scan_combined(
    zxbcdt: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Tensor | None,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    chunk_size: int,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    dt_limit: tuple[float, float] = NO_LIMIT,
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Tensor | None = None,
    rmsnorm_eps: float = 1e-6,
    outproj_weight: Tensor | None = None,
    outproj_bias: Tensor | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
) -> Any:
    """A layer after its input projection: convolution, scan, gated norm and output projection.

    The channels of `zxbcdt` are z, x, B, C and dt. Any before those are the halves of a SwiGLU,
    whose result is put in front of the scan's. `headdim` is needed with a D of one axis.
    """
    if len(shape("D", D)) == 2:
        headdim = D.shape[1]
    if headdim is None:
        raise ValueError("`headdim` must be given with a `D` of one axis, got None")
    if outproj_weight is None and outproj_bias is not None:
        raise ValueError("`outproj_weight` must be given with `outproj_bias`, got None")
    heads, mixed = len(D), shape("conv1d_weight", conv1d_weight)[0]
    inner = heads * headdim
    keys = (mixed - inner) // 2
    if keys <= 0 or (mixed - inner) % (2 * ngroups):
        raise wrong_shape(
            "conv1d_weight", f"[{inner} + 2 G K, W] with G = {ngroups}", conv1d_weight
        )
    extra = shape("zxbcdt", zxbcdt)[-1] - inner - mixed - heads
    if zxbcdt.ndim != 3 or extra < 0 or extra % 2:
        raise wrong_shape("zxbcdt", f"[B, T, {inner + mixed + heads} + 2 E]", zxbcdt)
    swiglu, z, xbc, dt = zxbcdt.split([extra, inner, mixed, heads], 2)
    xbc, _ = styled_conv(
        PADDING_IDS, xbc, conv1d_weight, conv1d_bias, activation=activation, seq_idx=seq_idx
    )
    x, b, c = (
        torch.unflatten(part, 2, (count, -1))
        for part, count in zip(
            xbc.split([inner, keys, keys], 2), (heads, ngroups, ngroups), strict=True
        )
    )
    results = mamba_chunk_scan_combined(
        x, dt, A, b, c, chunk_size, D, None, dt_bias, initial_states, seq_idx, None, True, dt_limit,
        return_final_states,
    )  # fmt: skip
    y = (results[0] if return_final_states else results).flatten(2)
    if rmsnorm_weight is None:
        y = _gated(y, z)
    else:
        y = rmsnorm_fn(y, rmsnorm_weight, None, z, rmsnorm_eps, inner // ngroups, norm_before_gate)
    if extra > 0:
        gate, values = swiglu.chunk(2, 2)
        y = torch.cat([_gated(values, gate), y], 2)
    if outproj_weight is not None:
        y = F.linear(y, outproj_weight, outproj_bias)
    return (y, results[1]) if return_final_states else y


@torch.no_grad()
def selective_state_update(
    state: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    state_batch_indices: Tensor | None = None,
) -> Tensor:
    """Takes one token x `[B, heads, V]`, and updates `state` `[B, heads, V, K]` in place.

    dt `[B, heads, V]`, A `[heads, V, K]` and `dt_bias` `[heads, V]` must be expansions of one value
    for each head, as in Mamba-2. `state_batch_indices` `[B]` picks each row's state out of a larger
    `state`; a negative one gives output 0. Without an axis of heads there is one head.
    """
    if len(shape("state", state)) not in (3, 4):
        raise wrong_shape("state", "[B, heads, V, K] or [B, V, K]", state)
    has_heads = state.ndim == 4
    state, x, dt = _with_axes("state", state, 4), _with_axes("x", x, 3), _with_axes("dt", dt, 3)
    B, C = _with_axes("B", B, 3), _with_axes("C", C, 3)
    A = A[None] if len(shape("A", A)) == 2 else A
    if D is not None and len(shape("D", D)) == 1:
        D = D[None]
    if dt_bias is not None and len(shape("dt_bias", dt_bias)) == 1:
        dt_bias = dt_bias[None]
    rows = len(state) if state_batch_indices is None else len(x)
    _require_shape("x", x, "[B, heads, V]", (rows, *state.shape[1:3]))
    dt = _per_head("dt", dt, "[B, heads, V]", x.shape, 1)
    A = _per_head("A", A, "[heads, V, K]", state.shape[1:], 2)
    if dt_bias is not None:
        dt_bias = _per_head("dt_bias", dt_bias, "[heads, V]", x.shape[1:], 1)
    # Unlike the scan, the step does not clamp a negative dt.
    scan = _Scan(A, D, dt_bias, dt_softplus, NO_LIMIT if dt_softplus else (-torch.inf, torch.inf))
    pool = Pool(state.mT, state_batch_indices)
    y: Tensor = scan(x[:, None], dt[:, None], B[:, None], C[:, None], state=pool)[0][:, 0]
    if not dt_softplus and D is not None and state_batch_indices is not None:
        y = torch.where(state_batch_indices[:, None, None] < 0, 0, y)
    if z is not None:
        y = _gated(y, _with_axes("z", z, 3))
    return y if has_heads else y[:, 0]


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """An RMS norm over each `group_size` channels of x, with the gate `silu(z)` after or before it.

    Without z it runs in torch, and a bias is added there.
    """
    _require_shape("weight", weight, "[D]", shape("x", x)[-1:])
    channels = x.shape[-1]
    if group_size is not None and (group_size <= 0 or channels % group_size):
        raise ValueError(f"`group_size` must be a divisor of {channels}, got {group_size}")
    sizes = (1, channels) if group_size is None else (channels // group_size, group_size)
    groups, weights = torch.unflatten(x, -1, sizes), torch.unflatten(weight, -1, sizes)
    if z is None:
        y = F.rms_norm(groups.float(), sizes[1:], eps=eps) * weights
    else:
        _require_shape("z", z, "of `x`", x.shape)
        y = gated_rms_norm(
            groups, torch.unflatten(z, -1, sizes), weights, eps=eps, gate_first=not norm_before_gate
        )
    out: Tensor = y.flatten(-2)
    if bias is not None:
        out = out + (bias * F.silu(z.float()) if z is not None and norm_before_gate else bias)
    return out.to(x.dtype)


class _Scan:
    """The recurrence, with a layer's parameters."""

    def __init__(
        self,
        a: Tensor,
        skip: Tensor | None,
        bias: Tensor | None,
        softplus: bool,
        limit: tuple[float, float],
    ) -> None:
        self.a, self.skip, self.bias, self.softplus, self.limit = a, skip, bias, softplus, limit

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        starts: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`starts` `[B, T]` marks the tokens before which the state is forgotten."""
        if self.softplus and starts is None:
            least, most = self.limit
            gate = Gate(self.a.float().neg().log(), self.bias, None, (max(least, 0.0), most), True)
            return linear_attention(
                c, b, x, log_decay=dt, gate=gate, skip=self.skip, scale=1.0, **options
            )
        dt = dt.float() if self.bias is None else dt.float() + self.bias
        dt = (F.softplus(dt) if self.softplus else dt).clamp(*self.limit)
        v, log_decay = discretize(x, dt, self.a, NO_LIMIT)
        if starts is not None:
            log_decay = torch.where(starts[..., None], -torch.inf, log_decay)
        y, final = linear_attention(c, b, v, log_decay=log_decay, scale=1.0, **options)
        return add_skip(y, x, self.skip), final


def _scan_packed(
    scan: _Scan, tensors: tuple[Tensor, ...], starts: Tensor, state: Tensor | None, returns: bool
) -> Any:
    """Lays the rows end to end, with an offset for each sequence. Counting those waits."""
    rows, tokens = starts.shape
    marks = F.pad(F.pad(starts[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True)
    offsets = marks.nonzero().flatten()
    first_of_row = None
    if state is not None or returns:
        first_of_row = torch.searchsorted(
            offsets, torch.arange(rows + 1, device=offsets.device) * tokens
        )
    if state is not None and first_of_row is not None:
        zeros = state.new_zeros(len(offsets) - 1, *state.shape[1:])
        state = zeros.index_copy(0, first_of_row[:-1], state)
    for name, tensor in zip(("x", "dt", "B", "C"), tensors, strict=True):
        if shape(name, tensor)[:2] != starts.shape:
            raise wrong_shape(name, f"[B, T, ...] with [B, T] = {[rows, tokens]}", tensor)
    x, dt, b, c = (tensor.flatten(0, 1)[None] for tensor in tensors)
    y, final = scan(x, dt, b, c, cu_seqlens=offsets, state=state, return_state=returns)
    if final is not None and first_of_row is not None:
        final = final[first_of_row[1:] - 1]
    return y.view(tensors[0].shape), final


def _starts(seq_idx: Tensor, x: Tensor) -> Tensor:
    """Whether each token has another id than the one before it."""
    _require_shape("seq_idx", seq_idx, "[B, T]", x.shape[:2])
    return seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)


def _varlen_offsets(cu_seqlens: Tensor | None, seq_idx: Tensor | None) -> Tensor:
    if cu_seqlens is None:
        raise ValueError("`cu_seqlens` must be given with `return_varlen_states`, got None")
    if len(shape("cu_seqlens", cu_seqlens)) != 1 or len(cu_seqlens) < 2:
        raise wrong_shape("cu_seqlens", "[N + 1] with N >= 1", cu_seqlens)
    if seq_idx is None and len(cu_seqlens) > 2:
        raise ValueError("`seq_idx` must be given with the states of several sequences, got None")
    return cu_seqlens


def _can_wait(x: Tensor) -> bool:
    """Whether the host may read a tensor on x's device."""
    return not records_a_graph() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _gated(y: Tensor, z: Tensor) -> Tensor:
    _require_shape("z", z, "of the output", y.shape)
    return (y * F.silu(z.float())).to(y.dtype)


def _with_axes(name: str, tensor: Tensor, count: int) -> Tensor:
    """The tensor with an axis of one head or group, if it has none."""
    return tensor[:, None] if len(shape(name, tensor)) == count - 1 else tensor


def _per_head(
    name: str, tensor: Tensor, axes: str, sizes: tuple[int, ...], expanded: int
) -> Tensor:
    """The values that were expanded along the last axes."""
    _require_shape(name, tensor, axes, sizes)
    for _ in range(expanded):
        if tensor.shape[-1] > 1 and tensor.stride(-1) != 0:
            raise NotImplementedError(
                f"`{name}` must be one value for each head, expanded with stride 0: Mamba-1's "
                "values for each channel are not supported"
            )
        tensor = tensor[..., 0]
    return tensor


def _require_shape(name: str, tensor: Tensor, axes: str, sizes: tuple[int, ...]) -> None:
    require_tensor(name, tensor)
    if tensor.shape != sizes:
        raise wrong_shape(name, f"{axes} = {list(sizes)}", tensor)
