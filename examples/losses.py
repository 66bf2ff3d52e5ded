"""Compares the losses and speeds of runs of `train.py`."""

import argparse
import io
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean, median

from matplotlib import rc_context
from matplotlib.figure import Figure


@dataclass
class Run:
    """Each step's loss in bits per byte, and its time."""

    label: str
    tokens_per_step: int
    bits: list[float]
    seconds: list[float]

    @property
    def final_bits(self) -> float:
        """The mean loss of the last tenth of the steps."""
        return fmean(self.bits[-max(len(self.bits) // 10, 1) :])

    @property
    def tokens_per_second(self) -> float:
        """At the median step, since the first one compiles kernels."""
        return self.tokens_per_step / median(self.seconds)

    def save(self, folder: Path) -> None:
        (folder / "run.json").write_text(json.dumps(asdict(self)), encoding="utf-8")


def table(runs: list[Run]) -> str:
    """Each run's final loss and speed, and their ratios to the first run's."""
    first = runs[0]
    lines = [f"{'':20}{'bits per byte':>14}{'ratio':>8}{'tokens/s':>12}{'ratio':>8}"]
    for run in runs:
        bits, rate = run.final_bits, run.tokens_per_second
        lines.append(
            f"{run.label:20}{bits:14.4f}{bits / first.final_bits:8.4f}"
            f"{rate:12,.0f}{rate / first.tokens_per_second:8.2f}"
        )
    return "\n".join(lines)


def plot(runs: list[Run]) -> bytes:
    """The loss curves as an SVG. Later ones are thinner, so that equal curves all show."""
    with rc_context({"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "loss"}):
        figure = Figure(figsize=(7, 3.5), layout="constrained")
        axes = figure.subplots()
        for index, run in enumerate(runs):
            steps = range(1, len(run.bits) + 1)
            axes.plot(steps, run.bits, label=run.label, linewidth=max(2.2 / (index + 1), 0.8))
        axes.set(xlabel="step", ylabel="training loss, bits per byte")
        axes.grid(alpha=0.3)
        axes.legend()
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
    return svg.getvalue()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+", help="folders that train.py has filled")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="a new SVG file for the curves")
    arguments = parser.parse_args()
    runs = []
    for path in (folder / "run.json" for folder in arguments.folders):
        try:
            runs.append(Run(**json.loads(path.read_bytes())))
            report = table(runs)
        except (OSError, ValueError, TypeError, ZeroDivisionError) as error:
            parser.error(f"cannot read a run from {path}: {error}")
    print(report)
    if arguments.plot:
        svg = plot(runs)
        try:
            with arguments.plot.open("xb") as file:
                file.write(svg)
        except OSError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
