"""The kernels of one function, found by outline, and the launches of a recording."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from polyfuse.codegen.interface import Signature, Strided
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.binding import NARROW_LIMIT
from polyfuse.runtime.devices import Device
from polyfuse.runtime.launches import Launcher
from polyfuse.runtime.layouts import dense_strides
from polyfuse.runtime.variants import Scheduler, Variant, Variants
from polyfuse.tracing.blocks import Blocks
from polyfuse.tracing.graph import Node
from polyfuse.tracing.kernels import steps_in, write_kernel
from polyfuse.tracing.outline import Outline, Outliner
from polyfuse.tracing.partition import partition
from polyfuse.tracing.recording import Recording


class Launch(NamedTuple):
    launcher: Launcher
    buffers: Mapping[str, Node]
    constants: Mapping[str, Any]
    slots: Mapping[str, int]
    """The scalar arguments, by their place on the tape."""


class _Compiled(NamedTuple):
    literals: Mapping[str, Any]
    kernel: Kernel
    variants: Variants


class Compiler:
    def __init__(self, name: str, schedule: Scheduler) -> None:
        self._name, self._schedule = name, schedule
        self._known: dict[tuple[Outline, bool], _Compiled] = {}
        self.variants: dict[Variant, Kernel] = {}
        """All that were compiled, or read from the disk cache, and what from."""

    def launches(self, recording: Recording, device: Device) -> list[Launch]:
        nests = partition(recording.trace.graph, list(recording.outputs), recording.stores)
        return [self._launch(Outliner(Blocks(nest), recording.names), device) for nest in nests]

    def _launch(self, nest: Outliner, device: Device) -> Launch:
        compiled, places = self._compiled(nest, device.target.has_float64), nest.placements
        layouts = {
            name: Strided(place.unit_axis)
            for name, place in places.items()
            if not place.has_strides(dense_strides(place.shape))
        }
        largest = max([*nest.sizes.values(), *(place.span for place in places.values())])
        is_wide = device.target.kind == "cpu" or largest >= NARROW_LIMIT
        signature = Signature({}, layouts, is_wide, check_bounds=False)
        variant = compiled.variants.get(signature, device, lambda requirements: None)
        self.variants[variant] = compiled.kernel
        constants = {n: value for n, value in nest.constants.items() if n not in compiled.literals}
        launcher = Launcher(variant, device, nest.sizes, places)
        return Launch(launcher, nest.buffers, constants, nest.slots)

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
        known = _Compiled(literals, kernel, Variants(kernel, Parameters(kernel), self._schedule))
        self._known[nest.outline, has_float64] = known
        return known
