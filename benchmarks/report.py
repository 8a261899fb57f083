"""The results as a Markdown table, as JSON, and as a plot."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.comparison import OWN
from benchmarks.harness import Options, Row
from polyfuse.testing.ceilings import peak_bandwidth, peak_flops
from polyfuse.testing.timing import format_seconds


def with_roofline(row: Row) -> Row:
    """Adds the share of the time that the device's ceilings need. In a cache it may pass 1."""
    details = row.details
    if not details.get("bytes"):
        return row
    least = details["bytes"] / peak_bandwidth()
    if details["flops"]:
        least = max(least, details["flops"] / peak_flops(np.dtype(details["dtype"])))
    return replace(row, details={**details, "roofline": least / median(details["seconds"][OWN])})


def _detail(key: str, show: Callable[[Any], str]) -> Callable[[Row], str]:
    return lambda row: "" if row.details.get(key) is None else show(row.details[key])


_COLUMNS: dict[str, Callable[[Row], str]] = {
    "Benchmark": lambda row: row.name,
    "polyfuse": lambda row: row.measured,
    "Baseline": lambda row: row.baseline,
    "Result": lambda row: row.result,
    "Target": lambda row: row.target + ("" if row.met else " **missed**"),
    "Roofline": _detail("roofline", "{:.0%}".format),
    "Cold": _detail("cold_seconds", format_seconds),
    "Warm": _detail("warm_seconds", format_seconds),
    "Peak": _detail("peak_bytes", lambda peaks: f"{peaks[OWN] / 2**20:.0f} MiB"),
}


def table(rows: Sequence[Row]) -> str:
    columns = {title: cell for title, cell in _COLUMNS.items() if any(map(cell, rows))}
    lines = [list(columns), ["---"] * len(columns)]
    lines += [[cell(row) for cell in columns.values()] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def save(folder: Path, machine: str, options: Options, results: Mapping[str, list[Row]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    suites = {suite: list(map(asdict, rows)) for suite, rows in results.items()}
    everything = {"machine": machine, "options": asdict(options), "suites": suites}
    (folder / "results.json").write_text(json.dumps(everything, indent=1))
    if compared := [r for rows in results.values() for r in rows if "speedup" in r.details]:
        _plot(compared, machine).savefig(folder / "speedups.png", dpi=110)


def _plot(rows: Sequence[Row], machine: str) -> Any:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.5 + 0.22 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, row in enumerate(rows):
        ratio, spread = row.details["speedup"], row.details["speedups"]
        axes.barh(place, ratio - 1, left=1, color="tab:blue" if row.met else "tab:orange")
        axes.plot([min(spread), max(spread)], [place, place], color="black", linewidth=1)
    labels = [f"{row.name} ({row.details['peer']})" for row in rows]
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set(xscale="log", ylim=(len(rows), -1))
    axes.set_xlabel("speed-up over the peer; lines span the rounds; orange misses its target")
    axes.axvline(1, color="grey")
    figure.suptitle(machine, fontsize=8)
    return figure
