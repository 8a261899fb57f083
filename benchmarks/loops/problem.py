"""A kernel with its sizes and its inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import loopy as lp
import numpy as np

import polyfuse as pf


@dataclass(frozen=True)
class Problem:
    name: str
    sizes: Mapping[str, int]
    """Those at which it is timed."""
    arrays: str
    """The arguments with their shapes, like "a[n,m] x[m]"."""
    domain: str | list[str]
    loops: str
    scalars: Mapping[str, float] = field(default_factory=dict)
    shaped: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """What makes a fit input of uniform random numbers, for the arrays that need it."""
    compared: Callable[[Any], Any] = np.asarray
    """The part of each output that is checked at the timed sizes."""

    @cached_property
    def shapes(self) -> dict[str, str]:
        return dict(re.findall(r"(\w+)\[(.*?)\]", self.arrays))

    def kernel(self) -> pf.Kernel:
        arrays = [lp.GlobalArg(name, np.float64, shape) for name, shape in self.shapes.items()]
        scalars = [lp.ValueArg(name, np.float64) for name in self.scalars]
        name = "kernel_" + self.name.replace("-", "_")
        return pf.make_kernel(self.domain, self.loops, [*arrays, *scalars, ...], name=name)

    def arguments(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """Every array, outputs included, then the scalars and the sizes."""
        random, arrays = np.random.default_rng(0), {}
        for name, shape in self.shapes.items():
            values = random.random(eval(f"({shape},)", {}, dict(sizes)))
            arrays[name] = self.shaped[name](values) if name in self.shaped else values
        return {**arrays, **self.scalars, **sizes}


def dominant(a: Any) -> Any:
    """Symmetric, and so heavy on the diagonal that it factorises without pivoting."""
    return (a + a.T) / 2 + len(a) * np.eye(len(a))
