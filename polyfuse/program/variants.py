"""Scheduling a kernel for one call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from polyfuse.analysis.sizes import evaluate, evaluate_shape
from polyfuse.analysis.types.assumptions import require_assumptions
from polyfuse.analysis.types.inference import declared_dtype, infer_types, with_call_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.analysis.types.marks import with_marks_resolved
from polyfuse.codegen.interface import Launch, Signature
from polyfuse.errors import CacheMissError
from polyfuse.ir.expressions import free_names
from polyfuse.ir.fp_contract import with_fp_contract
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import Step
from polyfuse.program import short_sizes
from polyfuse.runtime.backend import Device
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.variants import Scheduler, Variants, remembered
from polyfuse.schedule.cpu.contraction import DeepContraction, TiledContraction
from polyfuse.schedule.cpu.contraction.fixed_sizes import (
    ContractionShape,
    contraction_shapes,
    has_packed_weights,
    sizes_to_fix,
)
from polyfuse.schedule.cpu.contraction.tile_shapes import few_rows_block
from polyfuse.schedule.driver import DEFAULT_RULES, autoschedule
from polyfuse.target import Target
from polyfuse.transform import assume, tile_contraction
from polyfuse.transform.reductions.register_tiles import ACROSS_DEPTH

_LONG_WORK = 1 << 27
"""Statement instances that take a core about a millisecond in a register tile."""
_LEAST_STREAMED = 1 << 22
_MOST_SPECIALIZATIONS = 32
"""Of one kernel: enough for the layers of a network, but not for sizes that keep changing."""
_MOST_SHORT_VARIANTS = 4
_SIZE_CLASSES = (16, 64, 128, 256, 1024, 4096, 16384)
_LEAST_CLASSED_WORK = 1 << 17
"""With less, any schedule takes a GPU about as long as a launch does."""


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


def _widest(kernel: Kernel) -> Any:
    dtypes = (declared_dtype(kernel.nest.arrays[name]) for name in kernel.nest.outputs)
    return np.result_type(*dtypes)


class AutomaticVariants(Variants):
    """One schedule serves all sizes, but for some products and for `short_sizes`.

    The products are the very deep ones, those with few rows, and those of `sizes_to_fix`. On a
    GPU, kernels with reductions have one for each class of sizes.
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
        self._deep = Variants(kernel, _schedule_deep_call)
        self._few_rows = Variants(kernel, _schedule_few_rows)
        self._specializations: set[str] = set()
        self._classes: dict[str, Variants] = {}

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
        if repr(fixed) in self._specializations:
            # Where building is forbidden, the variant for all sizes may be at hand.
            with suppress(CacheMissError):
                self.code(fixed, device)
                return fixed
        return signature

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
        if device.target.kind != "cpu":
            return self._for_class(signature, sizes, device)
        entry = self.entry(signature, device)
        launches = [item for item in entry.generated.schedule if isinstance(item, Launch)]
        is_idle = any(_leaves_cores_idle(launch, sizes, device.target) for launch in launches)
        # The scheduled kernel takes a while to load, so the launches are asked first.
        if not is_idle and not any(evaluate(x.work, sizes) >= _LEAST_STREAMED for x in launches):
            return self
        tilings = [x for x in entry.kernel.steps if x.transform == tile_contraction.__name__]
        has_few_rows = len(tilings) == 1 and self._has_few_rows(tilings[0], sizes, device.target)
        if tilings and (is_idle or has_few_rows):
            chosen = self._deep if is_idle else self._few_rows
            # Where building is forbidden, the usual schedule will do.
            with suppress(CacheMissError):
                chosen.code(signature, device)
                return chosen
        return self

    @cached_property
    def _classed_sizes(self) -> list[str]:
        def find() -> list[str]:
            nest = self.kernel.nest
            shapes = [nest.arrays[name].shape for name in nest.arrays.keys() - nest.temporaries]
            has_totals = any(statement.accumulation for statement in nest.statements)
            return sorted(free_names(shapes)) if has_totals else []

        is_automatic = self.schedule is schedule_call
        return remembered(self.kernel, "classed sizes", find) if is_automatic else []

    def _for_class(
        self, signature: Signature, sizes: Mapping[str, int], device: Device
    ) -> Variants:
        """Bounds tell the rules whether a row fits in registers, and whether to split a sum."""
        own = {name: sizes[name] for name in self._classed_sizes if name in sizes}
        limits = {x: next((c for c in _SIZE_CLASSES if c >= n), 0) for x, n in own.items()}
        bounds = " and ".join(f"{name} <= {limit}" for name, limit in limits.items() if limit)
        if not bounds or math.prod(own.values()) < _LEAST_CLASSED_WORK:
            return self
        if bounds not in self._classes and len(self._classes) < _MOST_SPECIALIZATIONS:
            self._classes[bounds] = Variants(assume(self.kernel, bounds), schedule_call)
        if bounds in self._classes:
            with suppress(CacheMissError):
                self._classes[bounds].code(signature, device)
                return self._classes[bounds]
        return self

    def _has_few_rows(self, tiling: Step, sizes: Mapping[str, int], target: Target) -> bool:
        """Whether it makes little use of a right operand that is too large for the cache."""
        nest, loops = self.kernel.nest, tiling.args[0].split(",")
        if tiling.kwargs["right"] != ACROSS_DEPTH or not set(loops) <= set(self.kernel.inames):
            return False
        rows, columns, depth = (evaluate(nest.bound(x, upper=True), sizes) + 1 for x in loops)
        block = few_rows_block(np.float32)
        is_wide = columns > (target.cores - 0.5) * block["block_columns"]
        return rows <= block["block_rows"] and is_wide and columns * depth >= _LEAST_STREAMED


def _leaves_cores_idle(launch: Launch, sizes: Mapping[str, int], target: Target) -> bool:
    groups = math.prod(evaluate_shape(launch.groups, sizes))
    return 0 < groups < target.cores and evaluate(launch.work, sizes) >= groups * _LONG_WORK


def typed_for_call(kernel: Kernel, signature: Signature) -> Kernel:
    kernel = with_loopy_arithmetic(kernel, signature.dtypes)
    # A Python scalar stays untyped, so that it takes the precision of what it meets. So does an
    # integer scalar: declaring it would make it a size, which calls don't know to check.
    known = {
        name: dtype
        for name, dtype in signature.dtypes.items()
        if isinstance(dtype, np.dtype) and (name in kernel.nest.arrays or dtype.kind not in "iu")
    }
    types = infer_types(kernel.nest, signature.dtypes, kernel.unit.callables_table)
    require_assumptions(kernel.nest, types)
    known |= {name: types.storage(name) for name in kernel.nest.outputs}
    args = [a.copy(dtype=known[a.name]) if a.name in known else a for a in kernel.entry.args]
    rest = {name: dtype for name, dtype in signature.dtypes.items() if name not in known}
    entry = with_call_types(kernel.entry.copy(args=args), rest)
    return with_marks_resolved(kernel.with_entry(entry))
