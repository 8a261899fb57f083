"""Run the benchmarks, and print each result beside its target as a Markdown table."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import re
import sys
import tempfile
from dataclasses import fields
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.harness import Options, Row
from polyfuse.runtime.devices import get_device

SUITES = (
    "demo",
    "fusion",
    "contractions",
    "programs",
    "sampling",
    "polybench",
    "assorted",
    "scaling",
    "tracing",
    "overhead",
    "startup",
    "memory",
    "checking",
    "generation",
    "tuning",
    "gpu",
)
"""Modules of this package, each with a function `rows(options)`."""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; the default is all")
    add("--rounds", type=int, help="processes per measurement (default 3, or 1 with --quick)")
    add("--quick", action="store_true", help="smaller sizes and shorter timings")
    add("--filter", default="", metavar="REGEX", help="only the workloads whose names match")
    add("--peers", default="", metavar="REGEX", help="only the peers whose names match")
    add("--cache", default="", metavar="DIR", help="keep builds there, and skip the cold times")
    add("--output", type=Path, metavar="DIR", help="write results.json and speedups.png there")
    arguments = parser.parse_args()
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else 3
    if not set(arguments.suites) <= set(SUITES) or arguments.rounds < 1:
        parser.error(f"the suites are {', '.join(SUITES)}, and there must be a round")
    for pattern in (arguments.filter, arguments.peers):
        try:
            re.compile(pattern)
        except re.error as error:
            parser.error(f"{pattern!r} is not a regular expression: {error}")
    return arguments


def main() -> int:
    arguments = _arguments()
    options = Options(**{each.name: getattr(arguments, each.name) for each in fields(Options)})
    device = get_device()
    machine = (
        f"{device.name}, {device.target.cores} cores, {8 * device.target.vector_bytes}-bit "
        f"vectors, driver {device.cl_device.driver_version}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}"
    )
    print(machine)
    results: dict[str, list[Row]] = {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["POLYFUSE_CACHE_DIR"] = options.cache or folder
        os.environ["POLYFUSE_TUNING_DB"] = f"{folder}/tuning.sqlite"
        for suite in arguments.suites or SUITES:
            rows = importlib.import_module(f"benchmarks.{suite}").rows(options)
            if found := list(map(report.with_roofline, rows)):
                results[suite] = found
                print(f"\n### {suite}\n\n{report.table(found)}", flush=True)
                if arguments.output:
                    report.save(arguments.output, machine, options, results)
    return int(not options.quick and any(not r.met for rows in results.values() for r in rows))


if __name__ == "__main__":
    sys.exit(main())
