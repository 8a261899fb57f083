"""The kernels of one function, found by outline, and the launches of a recording."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.layouts import Placement
from polyfuse.target import Target
from polyfuse.tracing.fusion.blocks import Blocks
from polyfuse.tracing.fusion.kernels import steps_in, write_kernel
from polyfuse.tracing.fusion.outline import Outline, Outliner
from polyfuse.tracing.fusion.partition import partition
from polyfuse.tracing.graph import Node
from polyfuse.tracing.recording import Recording


class Launch(NamedTuple):
    kernel: Kernel
    arrays: Mapping[str, tuple[Node, Placement]]
    numbers: Mapping[str, Any]
    """The sizes and constants that are not compiled in."""
    slots: Mapping[str, int]
    """The scalar arguments, by their place on the tape."""


class _Compiled(NamedTuple):
    literals: Mapping[str, Any]
    kernel: Kernel


class Compiler:
    def __init__(self, name: str) -> None:
        self._name = name
        self._known: dict[tuple[Outline, bool], _Compiled] = {}
        self._compiles_sizes_in = True

    def launches(self, recording: Recording, target: Target) -> list[Launch]:
        nests = partition(recording.trace.graph, list(recording.outputs), recording.stores)
        blocks = (Blocks(nest, for_cpu=target.kind == "cpu") for nest in nests)
        return [self._launch(Outliner(each, recording.names), target) for each in blocks]

    def avoid_narrow_kernels(self) -> bool:
        """Take every size as an argument from now on. Return whether that is a change."""
        were_used, self._compiles_sizes_in = self._compiles_sizes_in, False
        if were_used:
            self._known.clear()
        return were_used

    def _launch(self, nest: Outliner, target: Target) -> Launch:
        literals, kernel = self._compiled(nest, target.has_float64)
        numbers = {n: x for n, x in (nest.sizes | nest.constants).items() if n not in literals}
        return Launch(kernel, nest.windows, numbers, nest.slots)

    def _compiled(self, nest: Outliner, has_float64: bool) -> _Compiled:
        """Constants and narrow sizes are compiled in until they change, and then are arguments."""
        known = self._known.get((nest.outline, has_float64))
        if known is None:
            literals = {n: value for n, value in nest.constants.items() if n not in nest.varying}
            literals |= {name: nest.sizes[name] for name in nest.narrow if self._compiles_sizes_in}
        else:
            now = nest.sizes | nest.constants
            literals = {
                name: value
                for name, value in known.literals.items()
                if np.array(value).tobytes() == np.array(now[name]).tobytes()
            }
            if len(literals) == len(known.literals):
                return known
        scalars = {n: value.dtype for n, value in nest.constants.items() if n not in literals}
        scalars |= {s.detail: s.dtype for s in steps_in(nest.outline.body) if s.kind == "scalar"}
        kernel = write_kernel(self._name, nest.outline, literals, scalars, has_float64)
        known = _Compiled(literals, kernel)
        self._known[nest.outline, has_float64] = known
        return known
