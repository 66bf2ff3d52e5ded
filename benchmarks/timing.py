"""Timing a call, and the device's limits."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from benchmarks.workload import gpu_peer, normal

ROUNDS = 7
# On a GPU, calls shorter than this are replayed from a graph, where a launch costs the least.
SHORT_SECONDS = 200e-6
# An upper bound, to turn a wait into cycles.
GPU_HERTZ = 2.5e9


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call. On a GPU, `host` is the time to queue it."""

    median: float
    least: float
    most: float
    host: float | None = None


@dataclass(frozen=True)
class Limits:
    bytes_per_second: float
    flops_per_second: float

    def floor(self, size: int, flops: int) -> float:
        """The microseconds that either the bytes or the arithmetic need."""
        return 1e6 * max(size / self.bytes_per_second, flops / self.flops_per_second)


def shorten_autotuning() -> None:
    """Gives each candidate of a Triton kernel 6 ms instead of 125. The peers have thousands."""
    if testing := gpu_peer("triton.testing"):
        vars(testing)["do_bench"] = partial(testing.do_bench, warmup=1, rep=5)


def find_limits() -> Limits:
    """Measures a large copy and a large matrix product, both by torch."""
    side = 8192 if torch.get_default_device().type == "cuda" else 1536
    matrix, source = normal(side, side), torch.ones(1 << 26)
    target = torch.empty_like(source)
    copying, multiplying = (
        time_calls([call]).least for call in (lambda: target.copy_(source), lambda: matrix @ matrix)
    )
    return Limits(2e6 * source.nbytes / copying, 2e6 * side**3 / multiplying)


def time_calls(calls: Sequence[Callable[[], object]], rounds: int = ROUNDS) -> Timing:
    """Times calls that do the same work on different inputs, which keeps caches cold."""

    def run_all() -> None:
        for call in calls:
            call()

    on_gpu = torch.get_default_device().type == "cuda"
    # A default device puts Python code in front of every torch call, which users would not pay for.
    with torch._C.DisableTorchFunction():
        run_all()
        if on_gpu:
            return time_on_gpu(run_all, len(calls), rounds)
        return summary([1e6 * seconds_of(run_all) / len(calls) for _ in range(rounds)])


def time_on_gpu(run: Callable[[], None], calls: int, rounds: int) -> Timing:
    torch.cuda.synchronize()
    whole = seconds_of(run) + seconds_of(torch.cuda.synchronize)
    repeats = max(1, min(10, int(0.005 / whole)))

    def repeated() -> None:
        for _ in range(repeats):
            run()

    queued: Callable[[], None] = repeated
    if whole < SHORT_SECONDS * calls:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            repeated()
        queued = graph.replay
    hosts, times = [], []
    for _ in range(rounds):
        hosts.append(seconds_of(repeated))
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # The GPU sleeps while the host queues, so that the host's time stays out of the figure.
        torch.cuda._sleep(int(GPU_HERTZ * hosts[-1]))
        start.record()
        queued()
        stop.record()
        stop.synchronize()
        times.append(1e3 * start.elapsed_time(stop) / (repeats * calls))
    return summary(times, 1e6 * statistics.median(hosts) / (repeats * calls))


def seconds_of(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def summary(times: list[float], host: float | None = None) -> Timing:
    return Timing(statistics.median(times), min(times), max(times), host)
