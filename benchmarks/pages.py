"""Copying a run's tables into the README and the manual, between their marks."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Row

_PAGES = ("README.md", "doc/benchmarks.md")
_MARKED = re.compile(r"(<!-- measured: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_SUMMARY: dict[str, Callable[[Row], str]] = {
    "Workload": lambda row: row.name,
    "Against": lambda row: row.baseline,
    "Speed": lambda row: f"{row.details['mean_speedup']:.2f}x",
    "Worst case": lambda row: row.details["worst"],
    "On PyOpenCL": lambda row: row.details.get("opencl", ""),
}


def publish(output: Path, root: Path) -> None:
    """A suite that did not run keeps its table."""
    if not (output / "results.json").exists():
        raise SystemExit(f"{output} has no results.json. Run the benchmarks first.")
    saved = json.loads((output / "results.json").read_text())
    for suite, run in saved["runs"].items():
        if partial := [name for name in ("quick", "filter", "peers") if run["options"][name]]:
            raise SystemExit(f"{suite} ran with --{partial[0]}. Only a whole suite is published.")
    suites = {name: [Row(**row) for row in saved["suites"][name]] for name in saved["runs"]}
    means = [row for rows in suites.values() for row in rows if row.details.get("is_headline")]
    texts = {name: report.table(rows) for name, rows in suites.items()}
    texts["machine"] = "\n\n".join(dict.fromkeys(run["machine"] for run in saved["runs"].values()))
    if means:
        texts["summary"] = report.table(means, _SUMMARY)

    def filled(found: re.Match[str]) -> str:
        return f"{found[1]}\n{texts[found[2]]}\n\n{found[3]}" if found[2] in texts else found[0]

    for page in _PAGES:
        (root / page).write_text(_MARKED.sub(filled, (root / page).read_text()))
