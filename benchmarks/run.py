"""Run the benchmarks, and print each result beside its target as a Markdown table."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from benchmarks import comparison, pages, report
from benchmarks.harness import Options, Row, in_new_process

SUITES = (
    "tiny",
    "small",
    "startup",
    "host",
    "fusion",
    "contractions",
    "convolutions",
    "quantised",
    "programs",
    "sampling",
    "attention",
    "decoding",
    "training",
    "polybench",
    "assorted",
    "applications",
    "npbench",
    "demo",
    "scaling",
    "tracing",
    "overhead",
    "memory",
    "checking",
    "generation",
    "tuning",
    "gpu",
)
"""Modules of this package, each with a function `rows(options)`."""
_FOLDER: dict[str, Any] = {"metavar": "DIR", "type": lambda path: path and os.path.abspath(path)}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}; the default is all")
    add("--rounds", type=int, help="of each measurement (default 3, or 1 with --quick)")
    add("--quick", action="store_true", help="smaller sizes and shorter timings")
    add("--filter", default="", metavar="REGEX", help="only the workloads whose names match")
    add("--peers", default="", metavar="REGEX", help="only the peers whose names match")
    add("--cache", **_FOLDER, help="keep polyfuse's builds there, and skip the cold times")
    add("--peer-cache", **_FOLDER, help="keep the peers' builds there (default build/peers)")
    add("--build", action="store_true", help="only fill the caches, and time nothing")
    add("--output", **_FOLDER, help="write results.json, tables.md and speedups.png there")
    add("--resume", action="store_true", help="keep the comparisons that --output has already")
    add("--own", action="store_true", help="keep only the peers' times that --output has already")
    add("--no-opencl", dest="opencl", action="store_false", help="only the default launcher")
    add("--npbench", **_FOLDER, help="a checkout of NPBench, for that suite")
    add("--dace", metavar="PYTHON", type=_FOLDER["type"], help="one that has DaCe, for that suite")
    add("--publish", action="store_true", help="only copy the tables of --output to the manual")
    parser.set_defaults(cache="", peer_cache=Options.peer_cache, output="", npbench="", dace="")
    arguments = parser.parse_args()
    if arguments.rounds is None:
        arguments.rounds = 1 if arguments.quick else 3
    if not set(arguments.suites) <= set(SUITES) or arguments.rounds < 1:
        parser.error(f"the suites are {', '.join(SUITES)}, and there must be a round")
    if (arguments.resume or arguments.own or arguments.publish) and not arguments.output:
        parser.error("--resume, --own and --publish need the --output of a run")
    for pattern in (arguments.filter, arguments.peers):
        try:
            re.compile(pattern)
        except re.error as error:
            parser.error(f"{pattern!r} is not a regular expression: {error}")
    return arguments


def main() -> int:
    arguments = _arguments()
    options = Options(**{each.name: getattr(arguments, each.name) for each in fields(Options)})
    if arguments.publish:
        pages.publish(Path(options.output), Path(__file__).parent.parent)
        return 0
    # These would choose the kernels of NumPy's BLAS for it. Every timed process starts later.
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(name, None)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["POLYFUSE_CACHE_DIR"] = options.cache or folder
        os.environ["POLYFUSE_TUNING_DB"] = f"{folder}/tuning.sqlite"
        return (_build if arguments.build else _run)(arguments.suites or SUITES, options)


def _build(suites: Sequence[str], options: Options) -> int:
    modules = [importlib.import_module(f"benchmarks.{suite}") for suite in suites]
    built = [comparison.build(m.workloads, options) for m in modules if hasattr(m, "workloads")]
    return int(not all(built))


def _run(suites: Sequence[str], options: Options) -> int:
    machine, everything = in_new_process(report.machine), []
    print(machine)
    if options.output:
        Path(options.output).mkdir(parents=True, exist_ok=True)
    for suite in suites:
        rows: list[Row] = []
        for row in importlib.import_module(f"benchmarks.{suite}").rows(options):
            rows.append(report.with_roofline(row))
            print(f"{row.name}: {row.result or row.measured}", file=sys.stderr, flush=True)
            if options.output:
                report.save(machine, options, suite, rows)
        if rows:
            print(f"\n{report.section(suite, rows)}", flush=True)
        everything += rows
    if options.output and everything:
        report.plot(Path(options.output))
    missed = [row for row in everything if not row.met]
    return int(any(not options.quick or "failed" in row.details for row in missed))


if __name__ == "__main__":
    sys.exit(main())
