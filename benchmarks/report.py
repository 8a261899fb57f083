"""The results as a Markdown table, as JSON, and as a plot."""

from __future__ import annotations

import json
import platform
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.harness import Options, Row
from benchmarks.workload import LAUNCHERS, OWN
from polyfuse.formatting import format_seconds
from polyfuse.runtime.devices import get_device
from polyfuse.testing.ceilings import peak_bandwidth, peak_flops


def machine() -> str:
    """The device, the versions, and the kernels that NumPy's BLAS has chosen."""
    device, opencl = get_device(), get_device("cpu")
    packages = filter(find_spec, ("numpy", "numba", "numexpr", "torch", "jax"))
    facts = [
        f"{device.name}, {device.target.cores} cores, {8 * device.target.vector_bytes}-bit vectors",
        f"OpenCL driver {opencl.cl_device.driver_version}, Python {platform.python_version()}",
        *(f"{name} {metadata.version(name)}" for name in packages),
    ]
    if find_spec("threadpoolctl"):
        from threadpoolctl import threadpool_info

        facts += [
            f"{pool['internal_api']} {pool['version']} with {pool.get('architecture')} kernels"
            f" on {pool['num_threads']} threads"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ]
    return ", ".join(facts)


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
    "On PyOpenCL": _detail("opencl", str),
    "Roofline": _detail("roofline", "{:.0%}".format),
    "Cold": _detail("cold_seconds", format_seconds),
    "Warm": _detail("warm_seconds", format_seconds),
}
_OUTCOMES = ("seconds", "slower_than", "missing")


def section(suite: str, rows: Sequence[Row]) -> str:
    """The suite's table, and every peer's time where there are several."""
    tables = [table(rows)]
    compared = [row for row in rows if "seconds" in row.details]
    names = (name for row in compared for key in _OUTCOMES for name in row.details[key])
    times = {name: partial(_time_of, name) for name in names}
    if len(times.keys() - set(LAUNCHERS)) > 1:
        tables.append(table(compared, {"Benchmark": _COLUMNS["Benchmark"], **times}))
    return "\n\n".join([f"### {suite}", *tables])


def _time_of(implementation: str, row: Row) -> str:
    seconds, bound, reason = (row.details[key].get(implementation) for key in _OUTCOMES)
    if seconds:
        return format_seconds(median(seconds))
    return f"over {format_seconds(bound)}" if bound else reason or ""


def table(rows: Sequence[Row], cells: dict[str, Callable[[Row], str]] = _COLUMNS) -> str:
    columns = {title: cell for title, cell in cells.items() if any(map(cell, rows))}
    lines = [list(columns), ["---"] * len(columns)]
    lines += [[cell(row) for cell in columns.values()] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def save(machine: str, options: Options, suite: str, rows: Sequence[Row]) -> None:
    """Replace one suite in the report. The others stay, each with the settings of its run."""
    path = Path(options.output, "results.json")
    saved = json.loads(path.read_text()) if path.exists() else {}
    runs = saved.get("runs", {}) | {suite: {"machine": machine, "options": asdict(options)}}
    suites = {name: saved["suites"][name] for name in runs if name != suite}
    suites[suite] = list(map(asdict, rows))
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps({"runs": runs, "suites": suites}, indent=1))
    draft.replace(path)
    machines = dict.fromkeys(run["machine"] for run in runs.values())
    sections = [section(name, [Row(**row) for row in suites[name]]) for name in runs]
    path.with_name("tables.md").write_text("\n\n".join([*machines, *sections]) + "\n")


def plot(folder: Path) -> None:
    saved = json.loads((folder / "results.json").read_text())
    rows = [Row(**row) for rows in saved["suites"].values() for row in rows]
    machines = dict.fromkeys(run["machine"] for run in saved["runs"].values())
    if compared := [row for row in rows if "speedup" in row.details]:
        _plot(compared, "\n".join(machines)).savefig(folder / "speedups.png", dpi=110)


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
    figure.suptitle(machine, fontsize=8, wrap=True)
    return figure
