"""Checks and times chunkwise beside the peers that are installed. Exits 1 if chunkwise fails."""

import argparse
import dataclasses
import json
import os
import sys
from itertools import groupby
from pathlib import Path

import torch

from benchmarks import cases, models, page, report
from benchmarks.measure import OURS, Result, measure
from benchmarks.timing import find_limits, shorten_autotuning


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run the cases whose names start so")
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("--threads", type=int, default=1, help="for the CPU (default: 1)")
    parser.add_argument("--out", type=Path, help="a folder for the table, charts and raw figures")
    parser.add_argument(
        "--page", action="store_true", help="run everything on a GPU, and update the manual's page"
    )
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available() and not options.cpu
    if options.page and (options.prefixes or not on_gpu):
        parser.error("--page needs a GPU, and takes no names of cases")
    known = cases.GPU if on_gpu else cases.CPU
    names = [name for name in known if name.startswith(tuple(options.prefixes) or "")]
    # Whole models take minutes and most of a large GPU's memory, so they run only when named.
    named = "" if options.page else tuple(options.prefixes)
    whole = [name for name in models.case_names() if name.startswith(named)]
    if not names and not whole:
        listed = ", ".join([*known, *models.case_names()])
        parser.error(f"no case starts so; the cases are {listed}")
    if options.threads < 1:
        parser.error(f"--threads must be 1 or more, got {options.threads}")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)

    lines: list[str] = []
    results: list[Result] = []
    model_results: list[models.ModelResult] = []

    def show(line: str) -> None:
        lines.append(line)
        print(line, flush=True)

    # Or flash-linear-attention would hand its calls to other packages.
    os.environ.update(FLA_FLASH_QLA="0", FLA_FLASH_KDA="0")
    torch.set_num_threads(options.threads)
    device = "cuda" if on_gpu else "cpu"
    with torch.device(device):
        shorten_autotuning()
        limits = find_limits()
        show(machine := report.describe_machine(limits))
        if names:
            show(f"\n{report.HEADER}")
        for name in names:
            results.append(measure(name, known[name], limits))
            show(report.row(results[-1]))
    if whole:
        show(f"\n{models.HEADER}")
    for result in models.run_cases(whole, device):
        model_results.append(result)
        show(models.row(result))

    everything: list[Result | models.ModelResult] = [*results, *model_results]
    if options.out:
        (options.out / "table.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
        figures = [dataclasses.asdict(result) for result in everything]
        (options.out / "figures.json").write_text(json.dumps(figures, indent=1))
        for group, members in groupby(results, lambda result: result.name.split(".")[0]):
            report.draw_chart(list(members), options.out / f"{group}.svg")
    if options.page:
        text = page.filled(page.PATH.read_text("utf-8"), machine, results, model_results)
        page.PATH.write_text(text, "utf-8")
    return int(any(OURS in result.failures for result in everything))


if __name__ == "__main__":
    sys.exit(main())
