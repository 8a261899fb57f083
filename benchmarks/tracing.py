"""What tracing costs: the first call as a function grows, and a warm call on a tiny array."""

from __future__ import annotations

import runpy
import statistics
import tempfile
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import polyfuse as pf
from benchmarks.harness import Options, Row, in_new_process
from polyfuse.formatting import format_seconds
from polyfuse.testing.timing import time_calls

SHORT, LONG = 10, 100
PROGRAMS = {
    # Each step uses its input three times, so a tree would explode.
    "traced steps": ("", "x = np.maximum(x * x * 0.25, x) * {c} / 2 + 0.125"),
    "traced totals": ("", "s = s + (x * {c} + y).sum()"),
    "traced layers": ("", "x = np.tanh(x @ w[{k}] + y[{j}])"),
    "loops": ("", "for i in range(1, len(x)):\n    x[i, {j}] += x[i - 1, 0] * {c}"),
    "branches": ("", "if x[{j}, 0] > s:\n    s += y[0, {j}]\nelse:\n    s -= {c}"),
    "steps in a loop": ("for _ in range(len(x)):", "    x = np.maximum(x * {c}, y) - 0.5"),
}
"""A first line, and what is repeated."""
MOST_EXTRA_SECONDS = 5e-6


def time_first_call(kind: str, count: int) -> float:
    first, repeated = PROGRAMS[kind]
    steps = (repeated.format(k=k, j=k % 32, c=1 - k / 999) for k in range(count))
    body = textwrap.indent("\n".join([first, *steps, "return x, s"]), "    ")
    rng = np.random.default_rng(0)
    x, y, w = rng.random((32, 32)), rng.random((32, 32)), list(rng.random((count, 32, 32)) / 32)
    # The first build of a process also builds the launcher.
    pf.jit(lambda x: -x)(x)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(f"import numpy as np\ndef program(x, y, w, s=0.0):\n{body}\n")
        program = runpy.run_path(str(path))["program"]
        start = time.perf_counter()
        results = pf.jit(program)(x.copy(), y, w)
        seconds = time.perf_counter() - start
    for result, expected in zip(results, program(x, y, w)):
        np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-9)
    return seconds


def time_warm_calls() -> tuple[float, float]:
    """A traced function and the same kernel under `jit`. They take turns."""
    x, traced = np.ones(16, np.float32), pf.jit(lambda x: 2 * x)
    kernel = pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"))
    np.testing.assert_array_equal(traced(x), kernel(x=x))
    calls = (lambda: traced(x), lambda: kernel(x=x))
    pairs = [[time_calls(call).median for call in calls] for _ in range(15)]
    return statistics.median(p[0] for p in pairs), statistics.median(p[1] for p in pairs)


def rows(options: Options) -> Iterator[Row]:
    uncached = {"POLYFUSE_NO_CACHE": "1", "POCL_KERNEL_CACHE": "0"}
    for kind in filter(options.wants, PROGRAMS):
        short, long = (
            statistics.median(
                in_new_process(time_first_call, kind, n, **uncached) for _ in range(options.rounds)
            )
            for n in (SHORT, LONG)
        )
        yield Row(
            f"first call of {LONG} {kind}",
            format_seconds(long),
            f"{format_seconds(short)} (of {SHORT})",
            f"{long / short:.1f}x as long",
            f"{LONG // SHORT}x or less",
            long / short <= LONG / SHORT,
        )
    if not options.wants("traced"):
        return
    samples = [in_new_process(time_warm_calls) for _ in range(options.rounds)]
    own, kernel = map(statistics.median, zip(*samples))
    yield Row(
        "a traced call on 16 floats",
        format_seconds(own),
        f"{format_seconds(kernel)} (the kernel under jit)",
        f"{(own - kernel) * 1e6:+.1f} us",
        f"{format_seconds(MOST_EXTRA_SECONDS)} more, or less",
        own - kernel <= MOST_EXTRA_SECONDS,
    )
