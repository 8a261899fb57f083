"""What follows for one kernel from the types, shapes and strides of its arguments."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from polyfuse.analysis.sizes import evaluate, evaluate_shape, solve
from polyfuse.codegen.interface import NARROW_LIMIT, Signature
from polyfuse.errors import ArgumentError
from polyfuse.ir.expressions import Expr, add, name_of
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.cuda.arrays import CudaArray
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.launches import require_allocation, require_fit
from polyfuse.runtime.layouts import Placement, is_addressable, overlaps_itself
from polyfuse.runtime.symbols import fix, has_symbols, traced_value
from polyfuse.runtime.variants import Variant, Variants
from polyfuse.target import Strided


@dataclass(frozen=True)
class Placed:
    """All that decides which variant runs a call. It needs no array to exist yet."""

    parameters: Parameters
    dtypes: Mapping[str, Any]
    sizes: Mapping[str, int]
    placements: Mapping[str, Placement]

    def variant(
        self, variants: Variants, device: Device, check_bounds: bool, *, dry_run: bool = False
    ) -> Variant:
        variants, signature = self._chosen(variants, self.signature(device, check_bounds), device)
        signature = replace(signature, dry_run=dry_run)
        variant = variants.get(signature, device)
        scratch = (evaluate(scratch.elements, self.sizes) for scratch in variant.generated.scratch)
        if not signature.wide_indices and max(scratch, default=0) >= NARROW_LIMIT:
            signature = replace(signature, wide_indices=True)
            variant = variants.get(signature, device)
        for name in self.sizes.keys() & variant.generated.narrowed.keys():
            require_fit(name, self.sizes[name], variant.generated.narrowed[name])
        return variant

    def _chosen(
        self, variants: Variants, signature: Signature, device: Device
    ) -> tuple[Variants, Signature]:
        """Symbolic sizes choose by their traced values. What was chosen for those fixes them."""
        sizes = {name: traced_value(size) for name, size in self.sizes.items()}
        placements = {name: at.with_numbers(traced_value) for name, at in self.placements.items()}
        signature = variants.specialized(signature, sizes, placements, device)
        chosen = variants.for_call(signature, sizes, device)
        may_vary = has_symbols(*self.sizes.values())
        is_general = may_vary and variants.is_general(chosen, signature, device)
        for name in signature.sizes if is_general else sizes:
            fix(self.sizes[name])
        for name in (name for name, layout in signature.layouts.items() if layout.strides):
            fix(*self.placements[name].strides)
        return chosen, signature

    def shifts(self) -> dict[str, Expr]:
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
        numbers = map(abs, [*self.sizes.values(), *spans])
        wide = device.target.kind == "cpu" or any(number >= NARROW_LIMIT for number in numbers)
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
