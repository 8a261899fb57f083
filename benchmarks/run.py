"""Run the benchmarks, and print each result beside its target as a Markdown table."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import sys
import tempfile

import numpy as np

from polyfuse.runtime.devices import get_device

SUITES = (
    "throughput",
    "fusion",
    "tracing",
    "overhead",
    "startup",
    "memory",
    "checking",
    "generation",
)
"""Modules of this package, each with a function `rows(rounds)`."""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    parser.add_argument("--rounds", type=int, default=3, help="processes per measurement")
    options = parser.parse_args()
    if not set(options.suites) <= set(SUITES) or options.rounds < 1:
        parser.error(f"the suites are {', '.join(SUITES)}, and there must be a round")

    device = get_device()
    print(
        f"{device.name}, {device.target.cores} cores, {8 * device.target.vector_bytes}-bit "
        f"vectors, driver {device.cl_device.driver_version}, Python {platform.python_version()}, "
        f"NumPy {np.__version__}\n"
    )
    print("| Benchmark | polyfuse | Baseline | Result | Target | Met |\n" + "|---" * 6 + "|")
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        os.environ["POLYFUSE_CACHE_DIR"] = folder
        for suite in options.suites or SUITES:
            for row in importlib.import_module(f"benchmarks.{suite}").rows(options.rounds):
                cells = [row.name, row.measured, row.baseline, row.result, row.target]
                print(f"| {' | '.join(cells)} | {'yes' if row.met else 'NO'} |", flush=True)
                missed |= not row.met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
