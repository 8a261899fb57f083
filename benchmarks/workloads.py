"""The computations that are timed against their peers. Add one by adding to `WORKLOADS`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import polyfuse as pf
from polyfuse.cli.demo_kernels import EXAMPLES, Example


@dataclass(frozen=True)
class Workload:
    size: str
    arguments: Callable[[], dict[str, Any]]
    implementations: Mapping[str, Callable[[], Callable[..., Any]]]
    """Each makes a function from NumPy arrays to a finished result. "polyfuse" is the one under
    test, and "numpy" gives the right answer. A peer imports its library when it is made."""
    speedups: Mapping[str, float]
    """By how much polyfuse should beat each peer."""


def _from_demo(example: Example) -> Workload:
    return Workload(
        "4096x1024 float32",
        lambda: example.arguments(4096, 1024),
        {"polyfuse": lambda: pf.jit(example.kernel()), "numpy": lambda: example.with_numpy},
        {"numpy": 4},
    )


WORKLOADS = {example.name: _from_demo(example) for example in EXAMPLES}
