"""The table and the charts."""

import platform
from importlib import metadata
from pathlib import Path

import torch

import chunkwise
from benchmarks.measure import OURS, Result
from benchmarks.timing import Limits

PACKAGES = [
    "transformers",
    "fla-core",
    "flash-qla",
    "mamba-ssm",
    "triton",
    "tilelang",
    "onnxruntime",
]
HEADER = (
    "| Case | µs | Spread | Host µs | Floor | Error | Speed-up | Peers: µs (host µs, error) |\n"
    "|---|--:|--:|--:|--:|--:|--:|---|"
)


def describe_machine(limits: Limits) -> str:
    if torch.get_default_device().type == "cuda":
        device = f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"
    else:
        level = torch.backends.cpu.get_cpu_capability()
        device = f"{platform.machine()} CPU with {level}, threads: {torch.get_num_threads()}"
    versions = [f"chunkwise {chunkwise.__version__}", f"torch {torch.__version__}"]
    for package in PACKAGES:
        versions += [f"{package} {x.version}" for x in metadata.distributions(name=package)][:1]
    return (
        f"{device}; {', '.join(versions)}. Floors are by a copy at "
        f"{limits.bytes_per_second / 1e9:.0f} GB/s or a matrix product at "
        f"{limits.flops_per_second / 1e12:.3g} TFLOP/s."
    )


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.1f}" if value < 100 else f"{value:.0f}"


def failure_of(message: str) -> str:
    """As a code span, since the text is another package's."""
    text = message[:120].replace("`", "'").replace("|", "/")
    return f"failed: `{text}`"


def row(result: Result) -> str:
    peers = [
        f"{name} {failure_of(result.failures[name])}" for name in result.failures if name != OURS
    ]
    for name, timing in result.timings.items():
        if name != OURS:
            details = filter(None, [number(timing.host), f"{result.errors[name]:.0e}"])
            peers.append(f"{name} {number(timing.median)} ({', '.join(details)})")
    peers += [f"*{name}: {figure:g}*" for name, figure in result.quoted.items()]
    cells = [failure_of(result.failures[OURS]), *[""] * 5] if OURS in result.failures else []
    if ours := result.timings.get(OURS):
        spread = (ours.most - ours.least) / ours.median
        cells = [number(ours.median), f"{spread:.0%}", number(ours.host), number(result.floor)]
        best = min(result.peer_times().values(), default=None)
        cells += [f"{result.errors[OURS]:.0e}", f"{best / ours.median:.2f}" if best else ""]
    return f"| `{result.name}` | {' | '.join([*cells, '; '.join(peers)])} |"


def draw_chart(results: list[Result], path: Path) -> None:
    """A bar for each contender in each case, as a multiple of the floor."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    contenders = list(dict.fromkeys(name for result in results for name in result.timings))
    thickness = 0.8 / max(len(contenders), 1)
    figure = Figure(figsize=(8, 1.2 + 0.25 * len(results) * (len(contenders) + 0.5)))
    axes = figure.subplots()
    for place, contender in enumerate(contenders):
        timed = [(n, x) for n, x in enumerate(results) if contender in x.timings]
        bars = axes.barh(
            [n - 0.4 + (place + 0.5) * thickness for n, _ in timed],
            [x.timings[contender].median / x.floor for _, x in timed],
            thickness,
            label=contender,
        )
        labels = [f"{number(x.timings[contender].median)} µs" for _, x in timed]
        axes.bar_label(bars, labels, padding=3)
    axes.axvline(1, color="black", linestyle="--", label="the floor")
    axes.set_yticks(range(len(results)), [result.name for result in results])
    axes.set_xlabel("time, as a multiple of the floor")
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": OURS}):
        figure.savefig(path, bbox_inches="tight", metadata={"Date": None})
