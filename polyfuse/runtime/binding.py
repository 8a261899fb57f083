"""All that follows from the types, shapes and strides of a call's arguments, worked out once."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from polyfuse.analysis.sizes import evaluate, evaluate_shape, solve
from polyfuse.codegen.interface import NARROW_LIMIT, Signature, Strided
from polyfuse.errors import ArgumentError
from polyfuse.kernel.expressions import name_of
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.launches import Launcher, require_allocation, require_fit
from polyfuse.runtime.layouts import Placement, is_addressable, overlaps_itself
from polyfuse.runtime.transfers import NewOutput
from polyfuse.runtime.variants import Variant, Variants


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
        self._require_inputs()
        self._dtypes = {name: parameters.type_of(name, v) for name, v in self._values.items()}
        self._sizes = self._solve_sizes()
        self._supplied_outputs = tuple(n for n in parameters.outputs if n in self._arrays)
        for name in self._supplied_outputs:
            _require_writable(name, self._arrays[name])
        self._placements = {name: self._place(name) for name in parameters.arrays}

    def _require_inputs(self) -> None:
        parameters = self._parameters
        optional = {*parameters.outputs, *parameters.sizes}
        missing = [n for n in parameters.by_name if n not in self._values and n not in optional]
        if missing:
            names = ", ".join(map(repr, missing))
            plural = len(missing) > 1
            raise ArgumentError(
                f"The argument{'s' * plural} {names} {'are' if plural else 'is'} missing."
            )

    def _solve_sizes(self) -> dict[str, int]:
        declared, given = self._parameters.arrays, dict(self._values)
        extents = {name: declared[name].shape for name in self._arrays}
        shapes = {name: array.shape for name, array in self._arrays.items()}
        # A name that is declared as a stride is read off the array, as in loopy.
        from_strides = {
            name_of(stride): actual // array.dtype.itemsize
            for name, array in self._arrays.items()
            for stride, actual in zip(declared[name].strides or (), array.strides)
            if getattr(stride, "name", None) in self._parameters.strides_only
        }
        parameters = self._parameters
        return solve(
            parameters.sizes, extents, shapes, from_strides | given, parameters.default_sizes
        )

    def _place(self, name: str) -> Placement:
        if name in self._arrays:
            return Placement.of(self._arrays[name])
        declared = self._parameters.arrays[name]
        shape = evaluate_shape(declared.shape, self._sizes)
        return Placement.tight(shape, declared.strides_at(shape, self._sizes))

    def plan(self, variants: Variants, check_bounds: bool) -> Plan | NeedsCopies:
        device = self._device
        if unusable := tuple(name for name in self._arrays if self._needs_copy(name)):
            return NeedsCopies(device, unusable)

        def variant_for(signature: Signature) -> Variant:
            return variants.get(
                signature, device, lambda needs: needs.check(self._arrays, self._sizes)
            )

        signature = self._signature(check_bounds)
        variant = variant_for(signature)
        if (revised := self._revised(signature, variant)) is not signature:
            signature, variant = revised, variant_for(revised)
        generated = variant.generated
        for name in self._sizes.keys() & generated.narrowed.keys():
            require_fit(name, self._sizes[name], generated.narrowed[name])

        at_risk = self._supplied_outputs if generated.checks else ()
        rehearsal = None
        if at_risk and generated.can_rehearse:
            rehearsal = self._launcher(variant_for(replace(signature, rehearsal=True)))
        pairs = combinations(sorted(self._arrays, key=lambda n: n not in self._supplied_outputs), 2)
        on_device = tuple(n for n, array in self._arrays.items() if isinstance(array, DeviceArray))
        return Plan(
            device,
            variant,
            self._launcher(variant),
            rehearsal,
            tuple(self._host_array(name) for name in self._arrays if name not in on_device),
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

    def _needs_copy(self, name: str) -> bool:
        array = self._arrays[name]
        if isinstance(array, DeviceArray):
            if not is_addressable(array):
                raise ArgumentError(f"The device array {name!r} is byte-swapped or misaligned.")
            return False
        span = self._placements[name].span * array.itemsize
        if is_addressable(array) and span <= self._device.max_allocation:
            return False
        require_allocation(self._device, name, array.nbytes)
        return True

    def _signature(self, check_bounds: bool) -> Signature:
        layouts = {}
        for name, placement in self._placements.items():
            declared = self._parameters.arrays[name]
            strides = declared.strides_at(placement.shape, self._sizes)
            if declared.has_offset or not (placement.is_empty or placement.has_strides(strides)):
                layouts[name] = Strided(placement.unit_axis)
        spans = [placement.span for placement in self._placements.values()]
        largest = max(map(abs, [0, *self._sizes.values(), *spans]))
        wide = self._device.target.kind == "cpu" or largest >= NARROW_LIMIT
        # Whether or not a call spells out what the kernel knows, it is the same variant.
        dtypes = {
            name: dtype
            for name, dtype in self._dtypes.items()
            if name not in self._sizes and self._parameters.by_name[name].dtype is None
        }
        return Signature(dtypes, layouts, wide, check_bounds)

    def _revised(self, signature: Signature, variant: Variant) -> Signature:
        """The signature, with wide indices if a temporary needs them."""
        scratch = [evaluate(scratch.elements, self._sizes) for scratch in variant.generated.scratch]
        if not signature.wide_indices and max(scratch, default=0) >= NARROW_LIMIT:
            signature = replace(signature, wide_indices=True)
        return signature

    def _launcher(self, variant: Variant) -> Launcher:
        return Launcher(variant, self._device, self._sizes, self._placements)

    def _host_array(self, name: str) -> tuple[str, bool, int | None]:
        array, span = self._arrays[name], self._placements[name].span
        is_plain = array.flags.forc and span > 0
        return name, name in self._supplied_outputs, None if is_plain else span

    def _new_output(self, name: str, variant: Variant) -> NewOutput:
        dtype, placement = variant.generated.dtypes[name], self._placements[name]
        require_allocation(self._device, name, placement.span * dtype.itemsize)
        return NewOutput(name, dtype, placement, name in variant.requirements.zeroed)


def _require_writable(name: str, array: Any) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ArgumentError(f"The kernel writes {name!r}, but that array is read-only.")
    if overlaps_itself(array):
        raise ArgumentError(
            f"The kernel writes {name!r}, but elements of that array share memory. Pass a copy."
        )
