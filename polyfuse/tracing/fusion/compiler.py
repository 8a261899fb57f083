"""The kernels of one function, found by outline, and the launches of a recording."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polyfuse.adapter import library
from polyfuse.ir.kernel import Kernel
from polyfuse.program.variants import AutomaticVariants
from polyfuse.runtime.layouts import Placement, dense_strides
from polyfuse.runtime.symbols import has_symbols
from polyfuse.runtime.variants import Scheduler, Variants
from polyfuse.target import Target
from polyfuse.tracing.fusion.blocks import Blocks
from polyfuse.tracing.fusion.kernels import steps_in, write_kernel
from polyfuse.tracing.fusion.nests import Band, FusedNest
from polyfuse.tracing.fusion.outline import NumberStep, Outline, Outliner
from polyfuse.tracing.fusion.partition import partition
from polyfuse.tracing.fusion.provenance import provenances
from polyfuse.tracing.graph import CallNode, LoadNode, Node, TapeNode
from polyfuse.tracing.origins import Provenance
from polyfuse.tracing.recording import Recording
from polyfuse.tracing.views import View

_NAME_IN_CODE = "fused"


class TracedLaunch(NamedTuple):
    kernel: Kernel
    arrays: Mapping[str, tuple[Node, Placement]]
    numbers: Mapping[str, Any]
    """The sizes and constants that are not compiled in."""
    slots: Mapping[str, int]
    """The scalar arguments, by their place on the tape."""
    is_given: bool = False
    has_band: bool = False
    provenance: Provenance = Provenance()


def placement_of(view: View) -> Placement:
    place = Placement(*view)
    dense = dense_strides(view.shape)
    return Placement(view.shape, dense, view.offset) if place.has_strides(dense) else place


class _Compiled(NamedTuple):
    literals: Mapping[str, Any]
    kernel: Kernel
    names: Mapping[str, str]
    """The kernel's for each of the outline's. They come from the first nest that needed it."""


class TraceCompiler:
    def __init__(self, name: str) -> None:
        self._name = name
        self._known: dict[tuple[Outline, bool, int], _Compiled] = {}
        self._schedulers: dict[Kernel, Scheduler] = {}
        """Those of the kernels that were given, and not written here."""
        self._compiles_sizes_in = True
        self.skips_hidden_scores = True
        """Until a call has operands for which that is not exact."""

    def launches(self, recording: Recording, target: Target) -> list[TracedLaunch]:
        graph, outputs = recording.trace.graph, list(recording.outputs)
        skips = self.skips_hidden_scores
        nests = partition(graph, outputs, recording.stores, target=target, skips=skips)
        names, widths = recording.names, dict[Outline, list[Any]]()
        launches = [
            self._given(nest.call) if nest.call else self._launch(nest, names, target, widths)
            for nest in nests
        ]
        origins = provenances(nests, recording.trace.graph.origins)
        return [each._replace(provenance=origin) for each, origin in zip(launches, origins)]

    def variants_of(self, kernel: Kernel, schedule: Scheduler) -> Variants:
        """The function's name stays out of the code, and so out of the disk cache's key."""
        if kernel in self._schedulers:
            return Variants(kernel, self._schedulers[kernel])
        if kernel.name != _NAME_IN_CODE:
            unit = library.rename_callable(kernel.unit, kernel.name, _NAME_IN_CODE)
            kernel = replace(kernel, unit=unit)
        return AutomaticVariants(kernel, schedule, is_traced=True)

    def avoid_narrow_kernels(self) -> bool:
        """Take every size as an argument from now on. Return whether that is a change."""
        were_used, self._compiles_sizes_in = self._compiles_sizes_in, False
        if were_used:
            self._known.clear()
        return were_used

    def _given(self, call: CallNode) -> TracedLaunch:
        self._schedulers[call.kernel] = call.scheduler
        operands = dict(zip(call.names, call.operands))
        slots = {name: x.slot for name, x in operands.items() if isinstance(x, TapeNode)}
        loads = {name: x for name, x in operands.items() if isinstance(x, LoadNode)}
        arrays = {name: (x.operands[0], placement_of(x.view)) for name, x in loads.items()}
        return TracedLaunch(call.kernel, arrays, dict(call.sizes), slots, is_given=True)

    def _launch(
        self,
        nest: FusedNest,
        names: Mapping[Any, str],
        target: Target,
        widths: dict[Outline, list[Any]],
    ) -> TracedLaunch:
        """`widths` has the narrow sizes of the call's nests so far. Each set keeps its kernel."""
        # Without their names, layers that differ only in their weights have one outline.
        blocks = Blocks(nest, for_cpu=target.kind == "cpu")
        anonymous = Outliner(blocks, None)
        seen = widths.setdefault(anonymous.outline, [])
        if (width := {name: anonymous.sizes[name] for name in anonymous.narrow}) not in seen:
            seen.append(width)
        key = (anonymous.outline, target.has_float64, seen.index(width))
        known, numbers = self._known.get(key), anonymous.sizes | anonymous.constants
        literals = self._literals(anonymous, known)
        if known is None or len(literals) < len(known.literals):
            named = Outliner(blocks, names)
            own = dict(zip(anonymous.arguments, named.arguments))
            kernel = self._written(named, {own[n]: x for n, x in literals.items()}, target)
            known = self._known[key] = _Compiled(literals, kernel, own)

        def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
            return {known.names[n]: value for n, value in values.items() if n not in literals}

        arrays, slots = renamed(anonymous.windows), renamed(anonymous.slots)
        return TracedLaunch(
            known.kernel, arrays, renamed(numbers), slots, has_band=nest.band != Band()
        )

    def _literals(self, nest: Outliner, known: _Compiled | None) -> dict[str, Any]:
        """Constants and narrow sizes are compiled in until they change, and then are arguments."""
        if known is None:
            literals = {n: value for n, value in nest.constants.items() if n not in nest.varying}
            fixed = {n: nest.sizes[n] for n in nest.narrow if not has_symbols(nest.sizes[n])}
            return literals | (fixed if self._compiles_sizes_in else {})
        now = nest.sizes | nest.constants
        return {
            name: value
            for name, value in known.literals.items()
            if name in now
            and not has_symbols(now[name])
            and np.array(value).tobytes() == np.array(now[name]).tobytes()
        }

    def _written(self, nest: Outliner, literals: Mapping[str, Any], target: Target) -> Kernel:
        numbers = (step for step in steps_in(nest.outline.body) if isinstance(step, NumberStep))
        scalars = {step.name: step.dtype for step in numbers if step.name not in literals}
        return write_kernel(self._name, nest.outline, literals, scalars, target.has_float64)
