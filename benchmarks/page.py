"""The manual's performance page, whose tables all come from one run.

The page's prose is written by hand. Each table lies between `<!-- WORDS -->` and `<!-- end -->`,
and the words say what it holds:

    machine            the GPU and the versions
    models             the whole models
    losses             the cases in which a peer is faster, or nearly as fast
    cases PATTERN...   the cases that match a pattern, and that no earlier table has
"""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks import models, report
from benchmarks.measure import OURS, Result

PATH = Path(__file__).parents[1] / "docs/reference/performance.md"
# A smaller gain is within the differences between two GPUs of one model.
LEVEL = 1.03
_TABLE = re.compile(r"^<!-- ([^\n]+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def filled(
    page: str, machine: str, results: Sequence[Result], whole: Sequence[models.ModelResult]
) -> str:
    """The page with every table replaced. A result that no table takes is a `ValueError`."""
    unplaced = {result.name: result for result in results}

    def cases(*patterns: str) -> list[str]:
        names = [x for x in unplaced if any(fnmatchcase(x, pattern) for pattern in patterns)]
        return [report.HEADER, *(report.row(unplaced.pop(name)) for name in names)]

    def table(found: re.Match[str]) -> str:
        match found[1].split():
            case ["machine"]:
                lines = [machine]
            case ["models"]:
                lines = [models.HEADER, *map(models.row, whole)]
            case ["losses"]:
                lines = losses(results)
            case ["cases", *patterns]:
                lines = cases(*patterns)
            case _:
                raise ValueError(f"the page asks for an unknown table: {found[1]}")
        return "\n\n".join([f"<!-- {found[1]} -->", "\n".join(lines), "<!-- end -->"])

    page = _TABLE.sub(table, page)
    if unplaced:
        raise ValueError(f"the page has no table for {', '.join(unplaced)}")
    return page


def losses(results: Sequence[Result]) -> list[str]:
    """The worst come first."""
    rows = []
    for result in results:
        if OURS in result.timings and (peers := result.peer_times()):
            ours, best = result.timings[OURS].median, min(peers, key=peers.__getitem__)
            times = f"{report.number(ours)} | {best} | {report.number(peers[best])}"
            rows.append((peers[best] / ours, f"| `{result.name}` | {times}"))
    header = "| Case | µs | Peer | Its µs | Speed-up |\n|---|--:|---|--:|--:|"
    return [header, *(f"{row} | {gain:.2f} |" for gain, row in sorted(rows) if gain < LEVEL)]
