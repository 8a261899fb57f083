"""Products with quantised weights under `jit`, against NumPy's BLAS on the float32 weights.

The peer's weights are decoded beforehand. In float32 they exceed the cache.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import polyfuse as pf
from benchmarks.comparison import mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN, Check, Workload

TARGET = 2
OUTPUTS, DEPTH = 11008, 4096
_TOLERANCE = 1e-4


def interleaved(q: Any, scales: Any) -> Any:
    w = np.stack([q & 15, q >> 4], -1).astype(np.float32) - 8
    return (w.reshape(*scales.shape, -1) * scales[..., None]).reshape(len(q), -1).T


def split(q: Any, scales: Any) -> Any:
    q = q.reshape(*scales.shape, -1)
    w = np.concatenate([q & 15, q >> 4], -1).astype(np.int8) - 8
    return (w * scales[..., None].astype(np.float32)).reshape(len(q), -1).T


def in_words(q: Any, scales: Any, zeros: Any) -> Any:
    fields = q[:, None] >> np.arange(0, 32, 4, dtype=np.int32)[:, None] & 15
    w = fields.astype(np.float32).reshape(len(scales), -1, q.shape[1])
    return ((w - zeros[:, None]) * scales[:, None]).reshape(-1, q.shape[1])


def in_bytes(q: Any, scales: Any) -> Any:
    return (q.reshape(*scales.shape, -1) * scales[..., None]).reshape(len(q), -1).T


class Format(NamedTuple):
    decode: Callable[..., Any]
    bits: int
    group: int
    packed: str
    scales: str = "f4"


FORMATS = {
    "4 bits, interleaved, groups of 32": Format(interleaved, 4, 32, "u1"),
    "4 bits, interleaved, groups of 128": Format(interleaved, 4, 128, "u1"),
    "4 bits, split, float16 scales of 32": Format(split, 4, 32, "u1", "f2"),
    "4 bits in int32, by columns, zero points": Format(in_words, 4, 128, "i4"),
    "8 bits, groups of 128": Format(in_bytes, 8, 128, "i1"),
}


def _arguments(form: Format, rows: int, outputs: int, depth: int) -> list[Any]:
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, depth) if rows > 1 else depth, np.float32)
    q = np.frombuffer(random.bytes(outputs * depth * form.bits // 8), form.packed).copy()
    scales = random.random((outputs, depth // form.group), np.float32).astype(form.scales)
    if form.decode is in_words:
        return [x, q.reshape(-1, outputs), scales.T.copy(), np.round(15 * scales.T).copy("C")]
    return [x, q.reshape(outputs, -1), scales]


def _require_close(expected: Any, result: Any) -> None:
    assert result.dtype == np.float32 and result.shape == expected.shape
    assert abs(result - expected).max() <= _TOLERANCE * abs(expected).mean()


def _workload(name: str, rows: int, outputs: int, depth: int) -> Workload:
    form = FORMATS[name]

    def product(x: Any, *weights: Any) -> Any:
        return x @ form.decode(*weights)

    def make_check(*arguments: Any) -> Check:
        return partial(_require_close, product(*arguments))

    return Workload(
        f"{'GEMV' if rows == 1 else f'{rows} rows'}, {name}, {outputs}x{depth}",
        partial(_arguments, form, rows, outputs, depth),
        {
            OWN: lambda *arguments: partial(pf.jit(product, strict=True), *arguments),
            "NumPy": lambda x, *weights: partial(np.matmul, x, form.decode(*weights)),
        },
        make_check,
        flops=2 * rows * outputs * depth,
        bytes=outputs * depth * (form.bits / 8 + np.dtype(form.scales).itemsize / form.group),
    )


def workloads(options: Options) -> Iterator[Workload]:
    sizes = (512, 1024) if options.quick else (OUTPUTS, DEPTH)
    names = list(FORMATS)
    yield from (_workload(name, 1, *sizes) for name in (names[:1] if options.quick else names))
    yield from (_workload(names[1], rows, *sizes) for rows in (() if options.quick else (4, 32)))


def rows(options: Options) -> Iterator[Row]:
    targeted = []
    for each in measure(workloads, options):
        has_target = each.workload.name.startswith("GEMV, 4 bits")
        targeted += [each] * has_target
        yield each.row(TARGET if has_target else None)
    if targeted:
        yield mean_row("4-bit GEMV", targeted, TARGET, baseline="NumPy's BLAS in float32")
