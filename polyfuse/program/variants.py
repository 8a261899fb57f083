"""Scheduling a kernel for one call."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from polyfuse.analysis.sizes import evaluate, evaluate_shape
from polyfuse.analysis.types.assumptions import require_assumptions
from polyfuse.analysis.types.inference import infer_types, with_call_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.analysis.types.marks import with_marks_resolved
from polyfuse.codegen.interface import Launch, Signature
from polyfuse.errors import CacheMissError
from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.backend import Device
from polyfuse.runtime.variants import Scheduler, Variants
from polyfuse.schedule.cpu.contraction import DeepContraction
from polyfuse.schedule.driver import DEFAULT_RULES, autoschedule
from polyfuse.target import Target
from polyfuse.transform import tile_contraction

_LONG_WORK = 1 << 27
"""Statement instances that take a core about a millisecond in a register tile."""


def schedule_call(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    """`autoschedule`, with the dtypes and layouts of the call."""
    return autoschedule(typed_for_call(kernel, signature), target, layouts=signature.layouts)


def _schedule_deep_call(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    rules = (DeepContraction(), *DEFAULT_RULES)
    return autoschedule(typed_for_call(kernel, signature), target, rules, layouts=signature.layouts)


class AutomaticVariants(Variants):
    """One schedule serves all sizes, but for those at which a product would leave cores idle."""

    def __init__(self, kernel: Kernel, schedule: Scheduler = schedule_call) -> None:
        super().__init__(kernel, schedule)
        self._deep = Variants(kernel, _schedule_deep_call)

    def for_call(self, signature: Signature, sizes: Mapping[str, int], device: Device) -> Variants:
        if device.target.kind != "cpu":
            return self
        entry = self._entry(signature, device)
        launches = (item for item in entry.generated.schedule if isinstance(item, Launch))
        if not any(_leaves_cores_idle(launch, sizes, device.target) for launch in launches):
            return self
        is_tiled = any(step.transform == tile_contraction.__name__ for step in entry.kernel.steps)
        if is_tiled:
            # Where building is forbidden, the usual schedule will do.
            with suppress(CacheMissError):
                self._deep.code(signature, device)
                return self._deep
        return self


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
