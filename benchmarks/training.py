"""A transformer block's training step through `torch.compile`, against Inductor and eager."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.comparison import measure
from benchmarks.harness import Options, Row
from benchmarks.workload import OWN, Check, Workload

HEAD = 64
SHAPES, QUICK_SHAPES = [(8, 128, 256), (2, 512, 768)], [(2, 32, 128)]
"""The batch, the length and the width."""


def inputs(shape: tuple[int, int, int]) -> list[Any]:
    """The block's input, and the gradient of its output."""
    return list(np.random.default_rng(0).standard_normal((2, *shape), np.float32))


def step(backend: str | None, x: Any, gradient: Any) -> Callable[[], Any]:
    """A call that returns the output, and the gradients of the input and of all weights."""
    import torch

    from polyfuse.pytorch import Backend

    torch.manual_seed(0)
    width, x, gradient = x.shape[-1], torch.tensor(x, requires_grad=True), torch.tensor(gradient)
    block = torch.nn.TransformerEncoderLayer(
        width, width // HEAD, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True
    ).to(x.dtype)
    chosen = Backend() if backend == OWN else backend
    forward = torch.compile(block, backend=chosen, fullgraph=True) if backend else block

    def call() -> list[Any]:
        y = forward(x)
        return [y.detach(), *torch.autograd.grad(y, [x, *block.parameters()], gradient)]

    return call


def make_check(*arguments: Any) -> Check:
    results = step(None, *(np.asarray(x, np.float64) for x in arguments))()
    return partial(_require_close, [tensor.numpy() for tensor in results])


def _require_close(expected: Sequence[Any], results: Sequence[Any]) -> None:
    for wanted, tensor in zip(expected, results, strict=True):
        assert abs(tensor.numpy() - wanted).max() <= 1e-4 * abs(wanted).max()


def workloads(options: Options) -> list[Workload]:
    backends = {OWN: OWN, "torch.compile": "inductor", "PyTorch": None}
    return [
        Workload(
            f"transformer block's training step, {'x'.join(map(str, shape))}",
            partial(inputs, shape),
            {name: partial(step, backend) for name, backend in backends.items()},
            make_check,
        )
        for shape in (QUICK_SHAPES if options.quick else SHAPES)
    ]


def rows(options: Options) -> Iterator[Row]:
    for each in measure(workloads, options):
        yield each.row(1.0, ["torch.compile"])
