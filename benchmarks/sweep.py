"""Times packed Gated DeltaNet prefill over heads, lengths and batches, and lists where it jumps."""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch

import chunkwise
from benchmarks import report
from benchmarks.attention import Attention
from benchmarks.timing import find_limits, time_calls

HEADS = [(16, 16), (16, 32), (16, 48), (16, 64), (16, 128), (4, 12), (2, 8)]
LENGTHS = [64 << doublings for doublings in range(11)]
SEQUENCES = [1, 2, 3, 4, 8, 16]
# Factors on the usual decays, which run from 1e-5 to 1 a token over the heads.
DECAYS = {"fast": 100.0, "slow": 1e-4}
# The most value heads times tokens in a call, which keeps its tensors to a few GiB.
MAX_HEAD_TOKENS = 1 << 23
# A call is a jump if it takes this many times as long as one with more of the same work.
JUMP = 1.15
# Fewer than a benchmark's, since there are hundreds of calls.
ROUNDS = 3


@dataclass(frozen=True)
class Point:
    key_heads: int
    value_heads: int
    decay: str
    sequences: int
    length: int
    microseconds: float

    def is_within(self, other: "Point") -> bool:
        """Whether `other` has all of this call's work."""
        sizes = "key_heads", "value_heads", "sequences", "length"
        return self.decay == other.decay and all(
            getattr(self, size) <= getattr(other, size) for size in sizes
        )

    def __str__(self) -> str:
        heads = f"{self.key_heads}/{self.value_heads} {self.decay}"
        return f"{heads} {self.sequences}x{self.length}: {report.number(self.microseconds)} µs"


def measure(
    heads: tuple[int, int], decay: str, lengths: Sequence[int], sequences: Sequence[int]
) -> Iterator[Point]:
    """Every call reads the first tokens of one set of inputs, so short ones find them in L2."""
    batches = [x for x in product(sequences, lengths) if x[0] * x[1] * heads[1] <= MAX_HEAD_TOKENS]
    most = max(count * length for count, length in batches)
    inputs = Attention("gdn", 1, most, *heads, decay_factor=DECAYS[decay]).draw()
    if torch.get_default_device().type == "cuda":
        # The previous series ended at the GPU's power limit, which lowers its clock for a moment.
        torch.cuda.synchronize()
        time.sleep(0.25)
    for count, length in batches:
        arguments: dict[str, Any] = {
            name: value[:, : count * length] if torch.is_tensor(value) else value
            for name, value in inputs.items()
        }
        offsets = length * torch.arange(count + 1)
        call = partial(
            chunkwise.linear_attention, **arguments, cu_seqlens=offsets, return_state=True
        )
        yield Point(*heads, decay, count, length, time_calls([call], ROUNDS).median)


def find_jumps(points: Sequence[Point]) -> list[tuple[Point, Point]]:
    """Each call that is a jump, with the fastest one that has all of its work."""
    pairs = [
        (point, min(filter(point.is_within, points), key=lambda other: other.microseconds))
        for point in points
    ]
    return [(a, b) for a, b in pairs if a.microseconds > JUMP * b.microseconds]


def draw(points: Sequence[Point], path: Path) -> None:
    """A chart for each count of heads, with a line for each count of sequences and each decay."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    heads = list(dict.fromkeys((x.key_heads, x.value_heads) for x in points))
    counts = sorted({x.sequences for x in points})
    figure = Figure(figsize=(12, 3 * (len(heads) // 4 + 1)), layout="constrained")
    charts = figure.subplots(len(heads) // 4 + 1, 4, sharey=True, squeeze=False).flatten()
    for axes, pair in zip(charts, heads, strict=False):
        for (color, count), decay in product(enumerate(counts), DECAYS):
            key = *pair, count, decay
            line = [x for x in points if (x.key_heads, x.value_heads, x.sequences, x.decay) == key]
            style = f"C{color}" + ("-" if decay == "fast" else ":")
            times = [x.microseconds for x in line]
            axes.loglog([x.length for x in line], times, style, label=f"{count}, {decay}")
        axes.set(title=f"{pair[0]} / {pair[1]} heads", xlabel="tokens a sequence", ylabel="µs")
        axes.minorticks_off()
    for axes in charts[len(heads) :]:
        axes.axis("off")
    charts[-1].legend(*charts[0].get_legend_handles_labels(), title="sequences, decay", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "sweep"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--out", type=Path, help="a folder for the chart and the raw figures")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the sweep needs a GPU")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    with torch.device("cuda"):
        print(report.describe_machine(find_limits()))
        points = [
            point
            for heads, decay in product(HEADS, DECAYS)
            for point in measure(heads, decay, LENGTHS, SEQUENCES)
        ]
    jumps = find_jumps(points)
    print(f"{len(jumps)} of {len(points)} calls are {JUMP - 1:.0%} slower than one with more work")
    for point, larger in jumps:
        print(f"{point}, against {larger}")
    if options.out:
        (options.out / "sweep.json").write_text(json.dumps([asdict(point) for point in points]))
        draw(points, options.out / "sweep.svg")
    return int(bool(jumps))


if __name__ == "__main__":
    sys.exit(main())
