"""Checks one case's answers, and times each contender."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import torch

from benchmarks.quoted import QUOTED
from benchmarks.timing import Limits, Timing, time_calls
from benchmarks.workload import Case

OURS = "chunkwise"
# Several times an H100's L2 cache.
COLD_BYTES = 200 << 20
MAX_INPUT_SETS = 96


@dataclass
class Result:
    name: str
    floor: float
    timings: dict[str, Timing] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    quoted: dict[str, float] = field(default_factory=dict)
    # Why a contender has no timing.
    failures: dict[str, str] = field(default_factory=dict)

    def peer_times(self) -> dict[str, float]:
        """The µs of each peer that ran, and of each that is quoted."""
        ran = {name: timing.median for name, timing in self.timings.items() if name != OURS}
        return ran | self.quoted


def measure(name: str, case: Case, limits: Limits) -> Result:
    torch.manual_seed(0)
    first = case()
    workloads = [first]
    if torch.get_default_device().type == "cuda":
        workloads += [case() for _ in range(1, min(COLD_BYTES // first.bytes, MAX_INPUT_SETS))]
    result = Result(name, limits.floor(first.bytes, first.flops))
    if torch.get_default_device().type == "cuda" and "H100" in torch.cuda.get_device_name():
        result.quoted = QUOTED.get(name, {})
    for contender in [OURS, *first.peers]:
        calls = [x.ours if contender == OURS else x.peers[contender] for x in workloads]
        try:
            with first.context() if contender == OURS else nullcontext():
                got, exact = (x.detach().double() for x in first.sample(calls[0]()))
                error = result.errors[contender] = float((got - exact).norm() / exact.norm())
                # A peer that is a little less exact still counts, and the table shows its error.
                if not error <= first.tolerance * (1 if contender == OURS else 5):
                    raise ArithmeticError(f"a wrong answer, with a relative error of {error:.1e}")
                result.timings[contender] = time_calls(calls)
        except Exception as failure:  # One contender's refusal should not hide the others' figures.
            result.failures[contender] = f"{type(failure).__name__}: {failure}".splitlines()[0]
    return result
