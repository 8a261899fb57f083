"""Scheduling a kernel for one call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from polyfuse.analysis.sizes import evaluate
from polyfuse.analysis.types.assumptions import require_assumptions
from polyfuse.analysis.types.inference import infer_types, with_call_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.analysis.types.marks import with_marks_resolved
from polyfuse.codegen.interface import Launch, Signature
from polyfuse.errors import CacheMissError
from polyfuse.ir.expressions import free_names
from polyfuse.ir.fp_contract import with_fp_contract
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.variables import declared_dtype
from polyfuse.program import short_sizes
from polyfuse.runtime.backend import Device
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.variants import Scheduler, Variants, remembered
from polyfuse.schedule.cpu.contraction import ByteDots, DeepContraction, TiledContraction
from polyfuse.schedule.cpu.contraction.byte_dots import is_too_thin
from polyfuse.schedule.cpu.contraction.fixed_sizes import (
    ContractionShape,
    contraction_shapes,
    has_packed_weights,
    sizes_to_fix,
)
from polyfuse.schedule.cpu.contraction.tile_shapes import SMALL_BLOCK, few_rows_block
from polyfuse.schedule.driver import DEFAULT_RULES, autoschedule
from polyfuse.target import Target
from polyfuse.transform import assume, tile_contraction, use_instruction

_MOST_SPECIALIZATIONS = 32
"""Of one kernel: enough for the layers of a network, but not for sizes that keep changing."""
_MOST_SHORT_VARIANTS = 4


def schedule_call(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    """`autoschedule`, with the dtypes and layouts of the call."""
    return autoschedule(typed_for_call(kernel, signature), target, layouts=signature.layouts)


def schedule_contracted(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    """That of a jitted function with `contract=True`."""
    return schedule_call(with_fp_contract(kernel), signature, target)


def _schedule_deep_call(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    rules = (DeepContraction(), *DEFAULT_RULES)
    return autoschedule(typed_for_call(kernel, signature), target, rules, layouts=signature.layouts)


def _schedule_few_rows(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    kernel = typed_for_call(kernel, signature)
    rules = (TiledContraction(**few_rows_block(_widest(kernel))), *DEFAULT_RULES)
    return autoschedule(kernel, target, rules, layouts=signature.layouts)


def _schedule_small_blocks(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    small = TiledContraction(**SMALL_BLOCK)
    rules = [small if isinstance(rule, TiledContraction) else rule for rule in DEFAULT_RULES]
    return autoschedule(typed_for_call(kernel, signature), target, rules, layouts=signature.layouts)


def _schedule_widened(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    rules = [rule for rule in DEFAULT_RULES if not isinstance(rule, ByteDots)]
    return autoschedule(typed_for_call(kernel, signature), target, rules, layouts=signature.layouts)


def _widest(kernel: Kernel) -> Any:
    dtypes = (declared_dtype(kernel.nest.arrays[name]) for name in kernel.nest.outputs)
    return np.result_type(*dtypes)


class AutomaticVariants(Variants):
    """One schedule serves all sizes, but for some products and for `short_sizes`.

    The products are the very deep ones, those with few rows or blocks, thin ones of bytes, and
    those of `sizes_to_fix`. On a GPU, kernels with reductions have one for each class of sizes.
    """

    def __init__(
        self, kernel: Kernel, schedule: Scheduler = schedule_call, *, is_traced: bool = False
    ) -> None:
        """The tracer has already compiled in the short axes that it takes to stay the same."""
        if schedule is schedule_contracted:
            # On the kernel, the permission also reaches the schedules for special sizes.
            kernel, schedule = with_fp_contract(kernel), schedule_call
        super().__init__(kernel, schedule)
        self._is_traced = is_traced
        self._specializations: set[str] = set()
        self._alternatives: dict[tuple[Scheduler, str], Variants] = {}

    @cached_property
    def _contractions(self) -> list[ContractionShape]:
        has_product = self.schedule is schedule_call and len(self.kernel.inames) > 1
        find = partial(contraction_shapes, self.kernel)
        return remembered(self.kernel, "contractions", find) if has_product else []

    def specialized(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        placements: Mapping[str, Placement],
        device: Device,
    ) -> Signature:
        declared = {arg.name: declared_dtype(arg) for arg in self.kernel.entry.args}
        dtypes = {name: declared[name] or signature.dtypes.get(name) for name in placements}
        windows = [name for name, at in placements.items() if math.prod(at.shape) > at.span]
        # Of these, a GPU's rules gain only from the sizes of packed weights.
        is_cpu = device.target.kind == "cpu"
        found = (x for x in self._contractions if is_cpu or has_packed_weights(x, dtypes))
        names = {name for x in found for name in sizes_to_fix(x, sizes, dtypes, windows)}
        most = _MOST_SPECIALIZATIONS if names else _MOST_SHORT_VARIANTS
        if not (names := names or self._short_sizes(signature, sizes, placements, device)):
            return signature
        layouts = {
            name: replace(layout, strides=placements[name].strides)
            if free_names(self.kernel.entry.arg_dict[name].shape) <= names
            else layout
            for name, layout in signature.layouts.items()
        }
        fixed = replace(signature, layouts=layouts, sizes={n: sizes[n] for n in sorted(names)})
        if len(self._specializations) < most:
            self._specializations.add(repr(fixed))
        is_kept = repr(fixed) in self._specializations
        return fixed if is_kept and _has_code(self, fixed, device) else signature

    def _short_sizes(
        self,
        signature: Signature,
        sizes: Mapping[str, int],
        placements: Mapping[str, Placement],
        device: Device,
    ) -> set[str]:
        is_for_cpu = self.schedule is schedule_call and device.target.kind == "cpu"
        if not is_for_cpu or not short_sizes.is_large(placements):
            return set()
        names = set() if self._is_traced else short_sizes.short_axes(self.kernel, sizes)
        if self._contractions:
            # The rules for products have their own ways with one short side.
            return names if len(names) > 1 or len(sizes) == 2 else set()
        if names:
            return names
        launches = (x for x in self.code(signature, device).schedule if isinstance(x, Launch))
        return names.union(*(short_sizes.too_few_groups(x, sizes, device.target) for x in launches))

    def for_call(self, signature: Signature, sizes: Mapping[str, int], device: Device) -> Variants:
        if signature.sizes:
            return self
        if device.target.kind == "cpu":
            schedule, bounds = self._schedule_on_cpu(signature, sizes, device), ""
        else:
            classed = {name: sizes[name] for name in self._classed_sizes if name in sizes}
            schedule, bounds = schedule_call, short_sizes.size_class(classed)
        if schedule is schedule_call and not bounds:
            return self
        known = self._alternatives
        if (schedule, bounds) not in known and len(known) < _MOST_SPECIALIZATIONS:
            kernel = assume(self.kernel, bounds) if bounds else self.kernel
            known[schedule, bounds] = Variants(kernel, schedule)
        chosen = known.get((schedule, bounds))
        return chosen if chosen and _has_code(chosen, signature, device) else self

    def is_general(self, chosen: Variants, signature: Signature, device: Device) -> bool:
        # These two lose less at other sizes than a new trace for each would take.
        return chosen is self or chosen.schedule in (_schedule_small_blocks, _schedule_widened)

    def _schedule_on_cpu(
        self, signature: Signature, sizes: Mapping[str, int], device: Device
    ) -> Scheduler:
        """`schedule_call`, unless the kernel is a product that these sizes want tiled otherwise."""
        entry, target = self.entry(signature, device), device.target
        launches = [item for item in entry.generated.schedule if isinstance(item, Launch)]
        is_deep = any(short_sizes.needs_split_k(launch, sizes, target) for launch in launches)
        is_large = any(evaluate(x.work, sizes) >= short_sizes.LEAST_STREAMED for x in launches)
        # The scheduled kernel takes a while to load, so the launches are asked first.
        steps = entry.kernel.steps if is_large else ()
        tilings = [step for step in steps if step.transform == tile_contraction.__name__]
        if tilings and is_deep:
            return _schedule_deep_call
        if len(tilings) == 1 and self.schedule is schedule_call:
            if short_sizes.has_few_rows(self.kernel, tilings[0], sizes, target):
                return _schedule_few_rows
            largest = max(launches, key=lambda launch: evaluate(launch.work, sizes))
            if short_sizes.has_uneven_blocks(self.kernel, tilings[0], largest, sizes, target):
                return _schedule_small_blocks
        if any(step.transform == use_instruction.__name__ for step in steps):
            shapes = (x for x in self._contractions if len(x.sides) == 2)
            if any(is_too_thin(shape, sizes, target) for shape in shapes):
                return _schedule_widened
        return schedule_call

    @cached_property
    def _classed_sizes(self) -> list[str]:
        def find() -> list[str]:
            nest = self.kernel.nest
            shapes = [nest.arrays[name].shape for name in nest.arrays.keys() - nest.temporaries]
            has_totals = any(statement.accumulation for statement in nest.statements)
            return sorted(free_names(shapes)) if has_totals else []

        is_automatic = self.schedule is schedule_call
        return remembered(self.kernel, "classed sizes", find) if is_automatic else []


def _has_code(variants: Variants, signature: Signature, device: Device) -> bool:
    """Where building is forbidden, the variant for all sizes will do, and may be at hand."""
    try:
        variants.code(signature, device)
    except CacheMissError:
        return False
    return True


def typed_for_call(kernel: Kernel, signature: Signature) -> Kernel:
    kernel = with_loopy_arithmetic(kernel, signature.dtypes)
    # A Python scalar stays untyped, so that it takes the precision of what it meets. So does an
    # integer scalar: declaring it would make it a size, which calls don't know to check.
    known = {
        name: dtype
        for name, dtype in signature.dtypes.items()
        if isinstance(dtype, np.dtype) and (name in kernel.nest.arrays or dtype.kind not in "iu")
    }
    types = infer_types(kernel.nest, signature.dtypes)
    require_assumptions(kernel.nest, types)
    known |= {name: types.storage(name) for name in kernel.nest.outputs}
    args = [a.copy(dtype=known[a.name]) if a.name in known else a for a in kernel.entry.args]
    rest = {name: dtype for name, dtype in signature.dtypes.items() if name not in known}
    entry = with_call_types(kernel.entry.copy(args=args), rest)
    return with_marks_resolved(kernel.with_entry(entry))
