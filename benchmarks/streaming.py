"""The operations around attention, which memory bounds."""

import torch
import torch.nn.functional as F
from torch import Tensor

import chunkwise
from benchmarks.workload import Call, Workload, gpu_peer, gradient, normal, size_of
from tests import reference

SAMPLE_TOKENS = 32
VOCABULARY = 151936
MIN_P = 0.05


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
        peers["flash-linear-attention"] = lambda: fla.causal_conv1d(x, weight, activation="silu")[0]
    return peers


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


def renormalised(probs: Tensor) -> Tensor:
    kept = probs * (probs >= MIN_P * probs.amax(-1, keepdim=True))
    return kept / kept.sum(-1, keepdim=True)


def min_p(rows: int) -> Workload:
    probs = (3 * normal(rows, VOCABULARY, dtype=torch.float32)).softmax(-1)
    return Workload(
        lambda: chunkwise.min_p_renorm(probs, MIN_P),
        lambda result: (result[-1], renormalised(probs[-1].double())),
        2 * probs.nbytes,
        peers={"torch": lambda: renormalised(probs)},
        tolerance=1e-5,
    )


def sample(rows: int) -> Workload:
    """Its check is that every token drawn is one that min-p keeps."""
    logits = 3 * normal(rows, VOCABULARY, dtype=torch.float32)

    def kept(ids: Tensor) -> tuple[Tensor, Tensor]:
        chances = renormalised(logits.softmax(-1)).gather(1, ids[:, None])
        return (chances > 0).double(), torch.ones_like(chances)

    return Workload(
        lambda: chunkwise.sample(logits, min_p=MIN_P, seed=0), kept, logits.nbytes, tolerance=0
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
