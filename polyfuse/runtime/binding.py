"""All that follows from the types, shapes and strides of a call's arguments, worked out once."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from polyfuse.analysis.sizes import evaluate, evaluate_shape, solve
from polyfuse.codegen.interface import NARROW_LIMIT, Signature, Strided
from polyfuse.errors import ArgumentError
from polyfuse.kernel.expressions import Expr, add, name_of
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.cuda_arrays import CudaArray
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.launches import Launcher, require_allocation, require_fit
from polyfuse.runtime.layouts import Placement, is_addressable, overlaps_itself
from polyfuse.runtime.requirements import Requirements
from polyfuse.runtime.transfers import NewOutput
from polyfuse.runtime.variants import Check, Variant, Variants

_COPIED_SHARE = 8


@dataclass(frozen=True)
class Plan:
    """How to run every call that looks like a given one."""

    device: Device
    variant: Variant
    launcher: Launcher
    rehearsal: Launcher | None
    host_arrays: tuple[tuple[str, bool, int | None], ...]
    """Each one's name, whether it is written, and its span unless it is contiguous."""
    device_arrays: tuple[str, ...]
    outputs: tuple[str, ...]
    new_outputs: tuple[NewOutput, ...]
    may_overlap: tuple[tuple[str, str], ...]
    """Pairs of supplied arrays, of which the first is written."""
    at_risk: tuple[str, ...]
    """The supplied outputs that a failed index check would leave half written."""


@dataclass(frozen=True)
class NeedsCopies:
    """In place of a plan: the device can't use these arrays where they are."""

    device: Device
    names: tuple[str, ...]


class Binding:
    """One call's arguments, checked against the kernel's declarations."""

    def __init__(self, parameters: Parameters, values: Mapping[str, Any], device: Device) -> None:
        self._parameters, self._device = parameters, device
        self._values = {name: parameters.accept(name, value) for name, value in values.items()}
        self._arrays = {n: self._values[n] for n in parameters.arrays if n in self._values}
        require_inputs(parameters, self._values)
        self._dtypes = {name: parameters.type_of(name, v) for name, v in self._values.items()}
        given = {name: Placement.of(array) for name, array in self._arrays.items()}
        self._sizes = solve_placed(parameters, given, self._values)
        self._supplied_outputs = tuple(n for n in parameters.outputs if n in self._arrays)
        for name in self._supplied_outputs:
            require_writable(name, self._arrays[name])
        self._placements = {
            name: given.get(name) or declared_placement(parameters, name, self._sizes)
            for name in parameters.arrays
        }

    def plan(self, variants: Variants, check_bounds: bool) -> Plan | NeedsCopies:
        device = self._device
        if unusable := tuple(n for n, a in self._arrays.items() if needs_copy(device, n, a)):
            return NeedsCopies(device, unusable)

        def check(requirements: Requirements) -> None:
            requirements.check(self._arrays, self._sizes)

        placed = Placed(self._parameters, self._dtypes, self._sizes, self._placements)
        signature, variant = placed.variant(variants, device, check_bounds, check)
        generated = variant.generated
        at_risk = self._supplied_outputs if generated.checks else ()
        rehearsal = None
        if at_risk and generated.can_rehearse and not self._are_cheap_to_copy(at_risk):
            rehearsal = self._launcher(
                variants.get(replace(signature, rehearsal=True), device, check)
            )
        pairs = combinations(sorted(self._arrays, key=lambda n: n not in self._supplied_outputs), 2)
        on_device = tuple(n for n, array in self._arrays.items() if isinstance(array, DeviceArray))
        return Plan(
            device,
            variant,
            self._launcher(variant),
            rehearsal,
            tuple(
                (name, name in self._supplied_outputs, awkward_span(array))
                for name, array in self._arrays.items()
                if name not in on_device
            ),
            on_device,
            self._parameters.outputs,
            tuple(
                self._new_output(name, variant)
                for name in self._parameters.outputs
                if name not in self._arrays
            ),
            tuple(pair for pair in pairs if pair[0] in self._supplied_outputs),
            () if rehearsal else at_risk,
        )

    def _are_cheap_to_copy(self, outputs: tuple[str, ...]) -> bool:
        """A rehearsal takes a second build and reads the indices twice, as for a histogram."""
        sizes = {n: self._placements[n].span * a.dtype.itemsize for n, a in self._arrays.items()}
        return _COPIED_SHARE * sum(sizes[name] for name in outputs) < sum(sizes.values())

    def _launcher(self, variant: Variant) -> Launcher:
        return Launcher(variant, self._device, self._sizes, self._placements)

    def _new_output(self, name: str, variant: Variant) -> NewOutput:
        dtype, placement = variant.generated.dtypes[name], self._placements[name]
        require_allocation(self._device, name, placement.span * dtype.itemsize)
        return NewOutput(name, dtype, placement, name in variant.requirements.zeroed)


@dataclass(frozen=True)
class Placed:
    """All that decides which variant runs a call. It needs no array to exist yet."""

    parameters: Parameters
    dtypes: Mapping[str, Any]
    sizes: Mapping[str, int]
    placements: Mapping[str, Placement]

    def variant(
        self,
        variants: Variants,
        device: Device,
        check_bounds: bool,
        check: Check = lambda requirements: None,
    ) -> tuple[Signature, Variant]:
        signature = self.signature(device, check_bounds)
        variants = variants.shifted(self._shifts()).for_call(signature, self.sizes, device, check)
        variant = variants.get(signature, device, check)
        scratch = (evaluate(scratch.elements, self.sizes) for scratch in variant.generated.scratch)
        if not signature.wide_indices and max(scratch, default=0) >= NARROW_LIMIT:
            signature = replace(signature, wide_indices=True)
            variant = variants.get(signature, device, check)
        for name in self.sizes.keys() & variant.generated.narrowed.keys():
            require_fit(name, self.sizes[name], variant.generated.narrowed[name])
        return signature, variant

    def _shifts(self) -> dict[str, Expr]:
        """A declared offset counts from the start of the buffer, as in loopy."""
        offsets = {name: self.parameters.arrays[name].offset for name in self.placements}
        return {
            name: add(offset, -self.placements[name].start)
            for name, offset in offsets.items()
            if offset != 0 and evaluate(offset, self.sizes) != self.placements[name].start
        }

    def signature(self, device: Device, check_bounds: bool) -> Signature:
        layouts = {}
        for name, placement in self.placements.items():
            declared = self.parameters.arrays[name]
            strides = declared.strides_at(placement.shape, self.sizes)
            if declared.has_offset or not (placement.is_empty or placement.has_strides(strides)):
                layouts[name] = Strided(placement.unit_axis)
        spans = [placement.span for placement in self.placements.values()]
        largest = max(map(abs, [0, *self.sizes.values(), *spans]))
        wide = device.target.kind == "cpu" or largest >= NARROW_LIMIT
        # Whether or not a call spells out what the kernel knows, it is the same variant.
        dtypes = {
            name: dtype
            for name, dtype in self.dtypes.items()
            if name not in self.sizes and self.parameters.by_name[name].dtype is None
        }
        return Signature(dtypes, layouts, wide, check_bounds)


def solve_placed(
    parameters: Parameters, placements: Mapping[str, Placement], scalars: Mapping[str, Any]
) -> dict[str, int]:
    """The sizes, from the arrays that a call has."""
    declared = parameters.arrays
    extents = {name: declared[name].shape for name in placements}
    shapes = {name: placement.shape for name, placement in placements.items()}
    # A name that is declared as a stride or an offset is read off the array, as in loopy.
    from_strides = {
        name_of(stride): actual
        for name, placement in placements.items()
        for stride, actual in zip(declared[name].strides or (), placement.strides)
        if getattr(stride, "name", None) in parameters.strides_only
    }
    from_offsets = {
        name_of(offset): placement.start
        for name, placement in placements.items()
        if hasattr(offset := declared[name].offset, "name")
        and offset.name in parameters.default_sizes
    }
    given = {**from_strides, **from_offsets, **scalars}
    return solve(parameters.sizes, extents, shapes, given, parameters.default_sizes)


def declared_placement(parameters: Parameters, name: str, sizes: Mapping[str, int]) -> Placement:
    declared = parameters.arrays[name]
    shape = evaluate_shape(declared.shape, sizes)
    return Placement.tight(shape, declared.strides_at(shape, sizes))


def needs_copy(device: Device, name: str, array: Any) -> bool:
    if isinstance(array, DeviceArray):
        if not is_addressable(array):
            raise ArgumentError(f"The device array {name!r} is byte-swapped or misaligned.")
        return False
    if is_addressable(array) and Placement.of(array).span * array.itemsize <= device.max_allocation:
        return False
    require_allocation(device, name, array.nbytes)
    return True


def awkward_span(array: Any) -> int | None:
    """A host array's span, as `host_buffer` wants it: only if the array is no plain block."""
    return None if array.flags.forc and array.size else Placement.of(array).span


def require_inputs(parameters: Parameters, values: Mapping[str, Any]) -> None:
    optional = {*parameters.outputs, *parameters.sizes}
    require_arguments((name for name in parameters.by_name if name not in optional), values)


def require_arguments(required: Iterable[str], values: Mapping[str, Any]) -> None:
    if missing := [name for name in required if name not in values]:
        names, plural = ", ".join(map(repr, missing)), len(missing) > 1
        raise ArgumentError(
            f"The argument{'s' * plural} {names} {'are' if plural else 'is'} missing."
        )


def require_writable(name: str, array: Any) -> None:
    is_read_only = isinstance(array, CudaArray) and array.queue.is_read_only
    if is_read_only or (isinstance(array, np.ndarray) and not array.flags.writeable):
        raise ArgumentError(f"The kernel writes {name!r}, but that array is read-only.")
    if overlaps_itself(array):
        raise ArgumentError(
            f"The kernel writes {name!r}, but elements of that array share memory. Pass a copy."
        )
