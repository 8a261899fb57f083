"""The kernels of one function, found by outline, and the launches of a recording."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from polyfuse.codegen.interface import Target
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.layouts import Placement
from polyfuse.tracing.blocks import Blocks
from polyfuse.tracing.graph import Node
from polyfuse.tracing.kernels import steps_in, write_kernel
from polyfuse.tracing.outline import Outline, Outliner
from polyfuse.tracing.partition import partition
from polyfuse.tracing.recording import Recording


class Launch(NamedTuple):
    kernel: Kernel
    arrays: Mapping[str, tuple[Node, Placement]]
    numbers: Mapping[str, Any]
    """The sizes, and the constants that are not compiled in."""
    slots: Mapping[str, int]
    """The scalar arguments, by their place on the tape."""


class _Compiled(NamedTuple):
    literals: Mapping[str, Any]
    kernel: Kernel


class Compiler:
    def __init__(self, name: str) -> None:
        self._name = name
        self._known: dict[tuple[Outline, bool], _Compiled] = {}

    def launches(self, recording: Recording, target: Target) -> list[Launch]:
        nests = partition(recording.trace.graph, list(recording.outputs), recording.stores)
        # On a GPU each work-item's row would be global memory, and computing is cheaper than that.
        blocks = (Blocks(nest, keeps_rows=target.kind == "cpu") for nest in nests)
        return [self._launch(Outliner(each, recording.names), target) for each in blocks]

    def _launch(self, nest: Outliner, target: Target) -> Launch:
        literals, kernel = self._compiled(nest, target.has_float64)
        arrays = {name: (node, nest.placements[name]) for name, node in nest.buffers.items()}
        constants = {name: x for name, x in nest.constants.items() if name not in literals}
        return Launch(kernel, arrays, {**nest.sizes, **constants}, nest.slots)

    def _compiled(self, nest: Outliner, has_float64: bool) -> _Compiled:
        """A constant is compiled in until it is seen to change. From then on it is an argument."""
        known = self._known.get((nest.outline, has_float64))
        if known is None:
            literals = {n: value for n, value in nest.constants.items() if n not in nest.varying}
        else:
            literals = {
                name: value
                for name, value in known.literals.items()
                if value.tobytes() == nest.constants[name].tobytes()
            }
            if len(literals) == len(known.literals):
                return known
        scalars = {n: value.dtype for n, value in nest.constants.items() if n not in literals}
        scalars |= {s.detail: s.dtype for s in steps_in(nest.outline.body) if s.kind == "scalar"}
        kernel = write_kernel(self._name, nest.outline, literals, scalars, has_float64)
        known = _Compiled(literals, kernel)
        self._known[nest.outline, has_float64] = known
        return known
