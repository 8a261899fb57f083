"""Causal attention in plain NumPy, against PyTorch's `scaled_dot_product_attention`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.comparison import mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.transformers import causal_attention
from benchmarks.workload import OWN, Check, Workload, with_torch

CASES = [*((12, 12, length, 64) for length in (512, 1024, 2048, 4096)), (16, 4, 1501, 128)]
"""The heads of the queries, those of the keys and values, the length and the width."""
QUICK_CASES = [(4, 2, 256, 64)]


def inputs(heads: int, groups: int, length: int, width: int) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, n, length, width), np.float32) for n in (heads, groups, groups)]


def attention(q: Any, k: Any, v: Any) -> Any:
    return causal_attention(q, *(np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v)))


def in_torch() -> Callable[..., Any]:
    from torch.nn.functional import scaled_dot_product_attention

    return partial(scaled_dot_product_attention, is_causal=True, enable_gqa=True)


def make_check(*arrays: Any) -> Check:
    """Of the last head, since all the scores in float64 would take gigabytes."""
    return partial(_require_close, causal_attention(*(x[0, -1].astype(float) for x in arrays)))


def _require_close(expected: Any, result: Any) -> None:
    assert abs(np.asarray(result)[0, -1] - expected).max() < 1e-5


def workloads(options: Options) -> list[Workload]:
    return [
        Workload(
            f"causal attention, {heads} heads{f' in {groups} groups' * (groups < heads)} of "
            f"{width}, length {length}",
            partial(inputs, heads, groups, length, width),
            {OWN: lambda *x: partial(pf.jit(attention), *x), "PyTorch": with_torch(in_torch)},
            make_check,
            flops=2 * heads * length * (length + 1) * width,
        )
        for heads, groups, length, width in (QUICK_CASES if options.quick else CASES)
    ]


def rows(options: Options) -> Iterator[Row]:
    found = []
    for each in measure(workloads, options):
        found.append(each)
        yield each.row(1.1)
    yield mean_row("causal attention", found, 1.1, baseline="PyTorch")
