"""The operations in float64, one token at a time, and how close a kernel must come.

The kernels' numerics are the subject of the Rust conformance suite. Here the question is whether
each Python argument reaches the right place.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F

FLOATS = [torch.float32, torch.bfloat16, torch.float16]
# Bounds on the relative L2 error.
TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def assert_near(got, want, tolerance=None):
    tolerance = tolerance or TOLERANCE[got.dtype]
    assert got.shape == want.shape
    got, want = got.detach().double(), want.detach().double()
    difference = got - want
    assert difference.norm() <= tolerance * want.norm()
    assert want.numel() == 0 or difference.abs().max() <= 4 * tolerance * want.abs().max()


def assert_same_gradients(got, want, inputs):
    """Compares two tuples of results, and their gradients under one random upstream gradient."""
    upstream = [torch.randn_like(result) for result in got]
    ours = torch.autograd.grad(got, inputs, upstream)
    theirs = torch.autograd.grad(want, inputs, [gradient.double() for gradient in upstream])
    for a, b in zip([*got, *ours], [*want, *theirs], strict=True):
        assert_near(a, b)


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def spans(x, cu_seqlens):
    """The row and the tokens of each sequence."""
    if cu_seqlens is None:
        return [(row, range(x.shape[1])) for row in range(len(x))]
    return [(0, range(start, stop)) for start, stop in pairwise(cu_seqlens.tolist())]


def attention(q, k, v, log_decay=None, beta=None, scale=None, cu_seqlens=None, state=None):
    batch, tokens, heads, _ = v.shape
    q, k = (x.double().repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    decay = torch.ones(heads) if log_decay is None else log_decay.double().exp()
    if decay.ndim < 4:
        decay = decay[..., None].expand(batch, tokens, heads, 1)
    o, finals = torch.zeros(v.shape, dtype=torch.float64), []
    for n, (row, positions) in enumerate(spans(v, cu_seqlens)):
        s = o.new_zeros(heads, k.shape[3], v.shape[3]) if state is None else state[n].double()
        for t in positions:
            s = s * decay[row, t, :, :, None]
            written = v[row, t].double()
            if beta is not None:
                known = torch.einsum("hk,hkv->hv", k[row, t], s)
                written = beta[row, t, :, None].double() * (written - known)
            s = s + torch.einsum("hk,hv->hkv", k[row, t], written)
            o[row, t] = torch.einsum("hk,hkv->hv", q[row, t], s)
        finals.append(s)
    return o * (q.shape[3] ** -0.5 if scale is None else scale), torch.stack(finals)


def conv(x, weight, bias=None, silu=False, residual=None, dilation=1, cu_seqlens=None, state=None):
    x, weight, bias = x.double(), weight.double(), 0 if bias is None else bias.double()
    reach = (weight.shape[1] - 1) * dilation
    y, finals = torch.zeros(x.shape, dtype=torch.float64), []
    for n, (row, positions) in enumerate(spans(x, cu_seqlens)):
        window = y.new_zeros(x.shape[2], reach) if state is None else state[n].double()
        for t in positions:
            window = torch.cat([window, x[row, t, :, None]], 1)
            total = (window[:, -reach - 1 :: dilation] * weight).sum(1) + bias
            total = F.silu(total) if silu else total
            y[row, t] = total if residual is None else total + residual[row, t]
            window = window[:, 1:]
        finals.append(window)
    return y, torch.stack(finals)


def gated_norm(x, gate, weight=None, activation=F.silu, eps=1e-6):
    weight = None if weight is None else weight.double()
    return F.rms_norm(x.double(), x.shape[-1:], weight, eps) * activation(gate.double())
