"""The time to generate source, beside loopy's own generator on the same schedule."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import loopy as lp
import numpy as np

import polyfuse as pf
from benchmarks.harness import Options, Row


def register_tile() -> pf.Kernel:
    kernel = pf.make_kernel("{[i,j,k]: 0<=i,j,k<n}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
    kernel = pf.split_iname(kernel, "i", 6, outer_tag="g.0", inner_tag="ilp")
    return pf.split_iname(pf.add_dtypes(kernel, {"a,b": np.float32}), "j", 16, inner_tag="ilp")


def long_body() -> pf.Kernel:
    lines = [f"<> t{n + 1} = 2*t{n} + x[i]" for n in range(100)]
    kernel = pf.make_kernel("{[i]: 0<=i<n}", ["<> t0 = x[i]", *lines, "y[i] = t100"])
    return pf.add_dtypes(kernel, {"x": np.float32})


def _seconds(generate: Callable[[Any], Any], make: Callable[[], Any], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        kernel = make()
        start = time.perf_counter()
        generate(kernel)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _exported(make: Callable[[], pf.Kernel]) -> Any:
    lp.clear_in_mem_caches()
    return make().to_loopy()


def rows(options: Options) -> Iterator[Row]:
    for name, make in {"a 6x16 register tile": register_tile, "100 statements": long_body}.items():
        if not options.wants(name):
            continue
        ours = _seconds(pf.generate_code, make, options.rounds)
        with lp.CacheMode(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            theirs = _seconds(lp.generate_code_v2, partial(_exported, make), options.rounds)
        yield Row(
            f"source for {name}",
            f"{1e3 * ours:.0f} ms",
            f"loopy: {1e3 * theirs:.0f} ms",
            f"{theirs / ours:.1f}x",
            "1x or more",
            ours <= theirs,
        )
