"""Scheduling a kernel for one call."""

from __future__ import annotations

import numpy as np

from polyfuse.analysis.types import infer_types
from polyfuse.codegen.interface import Signature, Target
from polyfuse.kernel.kernel import Kernel
from polyfuse.schedule.driver import autoschedule


def schedule_call(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    """`autoschedule`, with the dtypes and layouts of the call."""
    return autoschedule(typed_for_call(kernel, signature), target, layouts=signature.layouts)


def typed_for_call(kernel: Kernel, signature: Signature) -> Kernel:
    # A Python scalar stays untyped, so that it takes the precision of what it meets. So does an
    # integer scalar: declaring it would make it a size, which calls don't know to check.
    known = {
        name: dtype
        for name, dtype in signature.dtypes.items()
        if isinstance(dtype, np.dtype) and (name in kernel.nest.arrays or dtype.kind not in "iu")
    }
    types = infer_types(kernel.nest, signature.dtypes, kernel.unit.callables_table)
    known |= {name: types.storage(name) for name in kernel.nest.outputs}
    args = [a.copy(dtype=known[a.name]) if a.name in known else a for a in kernel.entry.args]
    return kernel.with_entry(kernel.entry.copy(args=args)) if known else kernel
