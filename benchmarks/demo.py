"""The demo's kernels, written as loops, against NumPy and against loopy's own executor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import polyfuse as pf
from benchmarks.comparison import measure
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN, Workload, called, close_to
from polyfuse.cli.demo_kernels import EXAMPLES, Example
from polyfuse.runtime.devices import get_device

SIZE = (4096, 1024)


def _arrays(example: Example) -> list[Any]:
    return list(example.arguments(*SIZE).values())


def _jitted(example: Example, *arrays: Any) -> Callable[[], Any]:
    return partial(pf.jit(example.kernel()), **dict(zip(("x", *example.vectors), arrays)))


def _with_loopy(example: Example, *arrays: Any) -> Callable[[], Any]:
    """A row per group. Loopy's `vec` can't take these loops."""
    device, named = get_device("cpu"), dict(zip(("x", *example.vectors), arrays))
    kernel = pf.add_dtypes(example.kernel(), {"y": arrays[0].dtype})
    executor = pf.tag_inames(kernel, "i:g.0").to_loopy().executor(device.context)
    return lambda: executor(device.queue, **named)[1][0]


def workloads(options: Options) -> Iterator[Workload]:
    for example in EXAMPLES:
        yield Workload(
            f"{example.name} as loops, {SIZE[0]}x{SIZE[1]}",
            partial(_arrays, example),
            {
                OWN: partial(_jitted, example),
                "NumPy": called(example.with_numpy),
                "loopy": partial(_with_loopy, example),
            },
            close_to(example.with_numpy, 1e-5),
            bytes=2 * 4 * SIZE[0] * SIZE[1],
        )


def rows(options: Options) -> Iterator[Row]:
    for each in measure(workloads, options):
        yield each.row(4, ["NumPy"])
        yield each.row(None, ["loopy"])
