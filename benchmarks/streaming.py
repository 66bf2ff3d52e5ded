"""The operations around attention, which memory bounds."""

import torch
import torch.nn.functional as F
from torch import Tensor

import chunkwise
from benchmarks.workload import Call, Workload, gpu_peer, gradient, normal, size_of
from tests import reference

SAMPLE_TOKENS = 32
VOCABULARY = 151936


def conv(batch: int, tokens: int, channels: int, taps: int, *, time_last: bool = False) -> Workload:
    x = normal(batch, channels, tokens).mT if time_last else normal(batch, tokens, channels)
    weight = normal(channels, taps)
    exact = reference.conv(x[:1, :SAMPLE_TOKENS], weight, silu=True)[0]
    return Workload(
        lambda: chunkwise.causal_conv(x, weight, activation="silu")[0],
        lambda y: (y[:1, :SAMPLE_TOKENS], exact),
        2 * x.nbytes,
        peers=conv_peers(x, weight),
    )


def conv_training(batch: int, tokens: int, channels: int, taps: int) -> Workload:
    x, upstream = (normal(batch, tokens, channels) for _ in range(2))
    weight = normal(channels, taps)
    tail = x[:1, -SAMPLE_TOKENS:].double()
    exact = gradient(
        lambda: reference.conv(tail, weight, silu=True)[0], [tail], upstream[:1, -SAMPLE_TOKENS:]
    )()

    def with_backward(forward: Call) -> Call:
        return gradient(forward, [x, weight], upstream)

    return Workload(
        with_backward(lambda: chunkwise.causal_conv(x, weight, activation="silu")[0]),
        lambda dx: (dx[:1, taps - SAMPLE_TOKENS :], exact[:, taps:]),
        5 * x.nbytes,
        peers={name: with_backward(call) for name, call in conv_peers(x, weight).items()},
    )


def conv_peers(x: Tensor, weight: Tensor) -> dict[str, Call]:
    def plain() -> Tensor:
        channels, taps = weight.shape
        sums = F.conv1d(x.mT, weight[:, None], padding=taps - 1, groups=channels)
        return F.silu(sums[..., : x.shape[1]]).mT

    peers: dict[str, Call] = {"torch": plain}
    if fla := gpu_peer("fla.modules.causal_conv1d"):
        peers["fla"] = lambda: fla.causal_conv1d(x, weight, activation="silu")[0]
    return peers


def gated_conv(batch: int, tokens: int, channels: int) -> Workload:
    """LFM's short convolution, on three slices of one projection."""
    before, after, x = normal(batch, tokens, 3 * channels).chunk(3, -1)
    weight, head = normal(channels, 3), (slice(1), slice(SAMPLE_TOKENS))
    exact = reference.conv(x[head] * before[head], weight)[0] * after[head]
    return Workload(
        lambda: chunkwise.causal_conv(x, weight, input_gate=before, output_gate=after)[0],
        lambda y: (y[head], exact),
        4 * x.nbytes,
        peers={"gates in torch": lambda: after * chunkwise.causal_conv(before * x, weight)[0]},
    )


def conv_step(batch: int, channels: int, taps: int) -> Workload:
    x, weight = normal(batch, 1, channels), normal(channels, taps)
    states = normal(batch, channels, taps - 1)
    exact, pool = reference.conv(x[:1], weight, state=states[:1])[0], chunkwise.Pool(states)
    return Workload(
        lambda: chunkwise.causal_conv(x, weight, state=pool)[0],
        lambda y: (y[:1], exact),
        2 * size_of([x, states]),
    )


def norm(rows: int, size: int) -> Workload:
    x, gate, weight = normal(rows, size), normal(rows, size), normal(size)
    return Workload(
        lambda: chunkwise.gated_rms_norm(x, gate, weight),
        lambda y: (y[-64:], reference.gated_norm(x[-64:], gate[-64:], weight)),
        3 * x.nbytes,
        peers={"torch": lambda: F.rms_norm(x, [size], weight, 1e-6) * F.silu(gate)},
    )


def renormalised(probs: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The three cuts in plain PyTorch."""
    cut = min_p * probs.amax(-1, keepdim=True)
    if top_k > 0 or top_p < 1:
        ordered = (probs.topk(top_k) if top_k > 0 else probs.sort(descending=True)).values
        sums = ordered.cumsum(-1)
        last = (sums < top_p * sums[..., -1:]).sum(-1, keepdim=True)
        cut = cut.maximum(ordered.gather(-1, last))
    kept = probs * (probs >= cut)
    return kept / kept.sum(-1, keepdim=True)


def min_p(rows: int, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Workload:
    probs = (3 * normal(rows, VOCABULARY, dtype=torch.float32)).softmax(-1)
    return Workload(
        lambda: chunkwise.min_p_renorm(probs, min_p, top_k=top_k, top_p=top_p),
        lambda result: (result[-1], renormalised(probs[-1].double(), top_k, top_p, min_p)),
        2 * probs.nbytes,
        peers={"torch": lambda: renormalised(probs, top_k, top_p, min_p)},
        # Sums in f32 may move the cut of top-p by a token.
        tolerance=1e-5 if top_p == 1 else 1e-3,
    )


def sample(rows: int, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Workload:
    """Its check is that every token drawn is one that the cuts keep."""
    logits = 3 * normal(rows, VOCABULARY, dtype=torch.float32)

    def kept(ids: Tensor) -> tuple[Tensor, Tensor]:
        probs = renormalised(logits.double().softmax(-1), top_k, top_p, min_p)
        chances = probs.gather(1, ids[:, None])
        return (chances > 0).double(), torch.ones_like(chances)

    def plain() -> Tensor:
        probs = renormalised(logits.softmax(-1), top_k, top_p, min_p)
        return (probs / torch.empty_like(probs).exponential_()).argmax(-1)

    return Workload(
        lambda: chunkwise.sample(logits, top_k=top_k, top_p=top_p, min_p=min_p, seed=0),
        kept,
        logits.nbytes,
        peers={"torch": plain},
        tolerance=0,
    )


def projection(tokens: int, heads: int = 40, width: int = 128, inner: int = 5120) -> Workload:
    """The second of three interleaved projections. The peer's weight is split beforehand."""
    x, weight = normal(tokens, inner), normal(heads * 3 * width, inner)
    split = weight.unflatten(0, (heads, 3, width))[:, 1].reshape(-1, inner)
    return Workload(
        lambda: chunkwise.interleaved_linear(
            x, weight, offset=width, width=width, period=3 * width
        ),
        lambda y: (y[:8], x[:8].double() @ split.double().T),
        size_of([x, split]) + tokens * heads * width * x.itemsize,
        2 * tokens * split.numel(),
        {"torch, weight split beforehand": lambda: F.linear(x, split)},
    )
