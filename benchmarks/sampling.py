"""Fused token sampling against PyTorch, which sorts for top-p and has `topk` for top-k."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.comparison import Measurement, mean_row, measure
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN, Workload, with_torch
from polyfuse.analysis.sizes import evaluate_shape
from polyfuse.logits import LogitsPipe, Sample, Softmax, Temperature, TopK, TopP
from polyfuse.lowering.passes import lower
from polyfuse.runtime.devices import get_device

TEMPERATURE, TOP_K, TOP_P = 0.8, 50, 0.9
VOCABULARIES, BATCHES = (32_000, 128_256), (1, 32)
WANTED = {"top-p": 30.0, "top-k, top-p": 1.0}


def logits(batch: int, vocabulary: int) -> list[Any]:
    """The nucleus has thousands of tokens in most blocks, which is the slow case for polyfuse."""
    return [2 * np.random.default_rng(0).standard_normal((batch, vocabulary), np.float32)]


def pipe(has_top_k: bool) -> tuple[LogitsPipe, dict[str, Any]]:
    ops = [Temperature(), Softmax(), *[TopK()] * has_top_k, TopP(), Sample()]
    values = {"temperature": TEMPERATURE, "top_p": TOP_P, **({"top_k": TOP_K} if has_top_k else {})}
    return LogitsPipe(ops), values


def own(has_top_k: bool, x: Any) -> Callable[[], Any]:
    function, values = pipe(has_top_k)
    return partial(function, x, **values, seed=np.random.default_rng(0))


def in_pytorch(has_top_k: bool) -> Callable[[Any], Any]:
    import torch

    def sample(x: Any) -> Any:
        if has_top_k:
            values, ids = torch.topk(x, TOP_K)
            probs = torch.softmax(values / TEMPERATURE, -1)
        else:
            probs, ids = torch.sort(torch.softmax(x / TEMPERATURE, -1), descending=True)
        probs.masked_fill_(probs.cumsum(-1) - probs >= TOP_P, 0)
        return ids.gather(-1, torch.multinomial(probs, 1))[:, 0]

    return sample


def check(has_top_k: bool, x: Any, ids: Any) -> None:
    """Each id is in its row's nucleus. The tests check the distribution."""
    assert len(ids) == len(x)
    for token, row in zip(np.asarray(ids), x.astype(np.float64)):
        kept = np.sort(row)[-TOP_K:] if has_top_k else row
        weights = np.exp((kept - kept.max()) / TEMPERATURE)
        assert row[token] >= kept.min() and weights[kept > row[token]].sum() < TOP_P * weights.sum()


def workloads(options: Options) -> Iterator[Workload]:
    vocabularies = VOCABULARIES[:1] if options.quick else VOCABULARIES
    for filters, vocabulary, batch in product(WANTED, vocabularies, BATCHES):
        has_top_k = "top-k" in filters
        yield Workload(
            f"{filters} sampling, {batch} x {vocabulary:,}",
            partial(logits, batch, vocabulary),
            {OWN: partial(own, has_top_k), "PyTorch": with_torch(partial(in_pytorch, has_top_k))},
            partial(partial, check, has_top_k),
            bytes=4 * batch * vocabulary,
        )


def scratch_row(vocabulary: int) -> Row:
    """All temporaries, the stack's included, where the input is smallest. They are float32."""
    (x,), (function, values) = logits(1, vocabulary), pipe(has_top_k=True)
    (kernel,) = function.kernels(x, **values)
    target = get_device().target
    arrays = lower(kernel.nest, target).storage.values()
    size = 4 * sum(math.prod(evaluate_shape(a.shape, {"n": 1, "m": vocabulary})) for a in arrays)
    return Row(
        f"scratch memory of sampling, 1 x {vocabulary:,}",
        f"{size / 1024:.0f} KiB",
        f"{x.nbytes / 1024:.0f} KiB (the input)",
        f"{size / x.nbytes:.0%}",
        "at most 100%",
        size <= x.nbytes,
    )


def rows(options: Options) -> Iterator[Row]:
    by_filters: dict[str, list[Measurement]] = {}
    for each in measure(workloads, options):
        filters = each.workload.name.partition(" sampling")[0]
        by_filters.setdefault(filters, []).append(each)
        yield each.row(WANTED[filters])
    for filters, measurements in by_filters.items():
        peer = "PyTorch's `topk`" if "top-k" in filters else "sorting in PyTorch"
        yield mean_row(f"Sampling with {filters}", measurements, baseline=peer)
    if options.wants("scratch memory of sampling"):
        yield scratch_row(VOCABULARIES[0])
