"""A workload: its inputs, its implementations, and the check of their results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

OWN, OPENCL = "polyfuse", "polyfuse on PyOpenCL"
"""The default launcher, and the same implementation in a process whose device is "cpu"."""
LAUNCHERS = (OWN, OPENCL)

Prepare = Callable[..., Callable[[], Any]]
"""From a workload's arguments to a call that returns a finished result."""
Check = Callable[[Any], None]
"""Raises `AssertionError` if a result is wrong. It is pickled, with what it expects."""


@dataclass(frozen=True)
class Workload:
    name: str
    arguments: Callable[[], Sequence[Any]]
    implementations: Mapping[str, Prepare]
    """By name: `OWN`, then the peers. A peer imports its library when it is prepared."""
    make_check: Callable[..., Check]
    """Takes the arguments."""
    flops: float = 0
    bytes: float = 0
    """The operations and the memory traffic that can't be avoided, for the roofline."""
    dtype: str = "float32"
    in_place: bool = False
    """Calls change their arguments, which are then restored before each call."""
    has_compiled_peers: bool = False
    """A peer is built once it is prepared, so its first call tells its speed."""

    @property
    def peers(self) -> list[str]:
        return [name for name in self.implementations if name != OWN]


class NoParallelLoop(Exception):
    """A parallel peer would only repeat the serial one."""


def close_to(reference: Callable[..., Any], tolerance: float) -> Callable[..., Check]:
    """A check against a NumPy function in float64, relative to the result's mean magnitude."""

    def make_check(*arguments: Any) -> Check:
        expected = np.asarray(reference(*(np.asarray(x, np.float64) for x in arguments)))
        return partial(_require_close, expected, arguments[0].dtype, tolerance)

    return make_check


def _require_close(expected: Any, dtype: Any, tolerance: float, result: Any) -> None:
    result, size = np.asarray(result), abs(expected)
    assert result.dtype == dtype and result.shape == expected.shape
    assert (abs(result - expected) <= tolerance * (size + size.mean())).all()


def called(function: Callable[..., Any]) -> Prepare:
    """For a function that takes the NumPy arrays as they are."""
    return lambda *arguments: partial(function, *arguments)


def with_torch(make: Callable[[], Callable[..., Any]], *, compiled: bool = False) -> Prepare:
    """`make` imports PyTorch and returns the function. It gets tensors that were made before."""

    def prepare(*arrays: Any) -> Callable[[], Any]:
        import torch

        torch.set_grad_enabled(False)
        function = torch.compile(make(), dynamic=False, fullgraph=True) if compiled else make()
        return partial(function, *map(torch.from_numpy, arrays))

    return prepare


def with_jax(make: Callable[[], Callable[..., Any]]) -> Prepare:
    """`make` imports JAX and returns the function. It gets JAX arrays that were made before."""

    def prepare(*arrays: Any) -> Callable[[], Any]:
        import jax

        jax.config.update("jax_enable_x64", True)
        function, on_device = jax.jit(make()), jax.device_put(arrays)
        return lambda: jax.block_until_ready(function(*on_device))

    return prepare
