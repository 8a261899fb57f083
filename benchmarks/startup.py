"""The import and the first call in a new process, with the caches empty and then filled."""

from __future__ import annotations

import statistics
import tempfile
from collections.abc import Iterator
from typing import Any

from benchmarks.first_call import time_import_and_call
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.formatting import format_seconds

NAMES = ("bias + GELU", "softmax", "layer norm")
COLD_SECONDS, IMPORT_SECONDS = 0.5, 0.37


def _first_calls(name: str, processes: int, **environment: str) -> list[Any]:
    """Only polyfuse's cache passes from one process to the next."""
    with tempfile.TemporaryDirectory() as folder:
        return [
            in_new_process(
                time_import_and_call,
                name,
                POLYFUSE_CACHE_DIR=f"{folder}/polyfuse",
                POCL_CACHE_DIR=f"{folder}/pocl-{run}",
                XDG_CACHE_HOME=f"{folder}/others-{run}",
                **environment,
            )
            for run in range(processes)
        ]


def _row(name: str, seconds: float, limit: float, **details: str) -> Row:
    result, target = f"{seconds / limit:.2f} of the target", f"{format_seconds(limit)} or less"
    return Row(name, format_seconds(seconds), "", result, target, seconds <= limit, details)


def rows(options: Options) -> Iterator[Row]:
    imports = []
    for name in filter(options.wants, NAMES):
        first, warm = _first_calls(name, 2)
        cold = [first, *(_first_calls(name, 1)[0] for _ in range(options.rounds - 1))]
        imports += [imported for imported, _ in cold]
        on_opencl = _first_calls(name, 2, POLYFUSE_DEVICE="cpu") if options.opencl else []
        beside = [{"opencl": format_seconds(called)} for _, called in on_opencl] or [{}, {}]
        seconds = statistics.median(called for _, called in cold)
        yield _row(f"{name}, first call, empty caches", seconds, COLD_SECONDS, **beside[0])
        share = f"{warm[1] / seconds:.0%} of that with empty caches"
        label = f"{name}, first call, filled cache"
        yield Row(label, format_seconds(warm[1]), "", share, details=beside[1])
    if imports:
        yield _row("`import polyfuse`", statistics.median(imports), IMPORT_SECONDS)
