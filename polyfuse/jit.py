"""`jit`: a kernel that is scheduled for each call's device, dtypes and layouts."""

from __future__ import annotations

from typing import Any

import loopy as lp
import numpy as np

from polyfuse.codegen.interface import Signature, Target
from polyfuse.errors import KernelError
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.compiled import CompiledKernel
from polyfuse.schedule import autoschedule


def jit(kernel: Any, device: Any = None, check_bounds: bool = True) -> CompiledKernel:
    """Like `compile`, but each variant of the kernel is first scheduled automatically.

    >>> import polyfuse as pf
    >>> row_sums = pf.jit(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, a[i,j])"))
    >>> row_sums(a=np.ones((2, 3)))
    array([3., 3.])

    `row_sums.variant(a=a)` has the scheduled `kernel` and the `source` of such a call.
    """
    if callable(kernel) and not isinstance(kernel, Kernel | lp.TranslationUnit | lp.LoopKernel):
        raise KernelError(
            "jit can't trace Python functions yet. Write the loops with pf.make_kernel, and pass "
            "that kernel."
        )
    return CompiledKernel(kernel, device, check_bounds, _schedule)


def _schedule(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
    # A Python scalar stays untyped, so that it takes the precision of what it meets. So does an
    # integer scalar: declaring it would make it a size, which calls don't know to check.
    known = {
        name: dtype
        for name, dtype in signature.dtypes.items()
        if isinstance(dtype, np.dtype) and (name in kernel.nest.arrays or dtype.kind not in "iu")
    }
    args = [a.copy(dtype=known[a.name]) if a.name in known else a for a in kernel.entry.args]
    typed = kernel.with_entry(kernel.entry.copy(args=args)) if known else kernel
    return autoschedule(typed, target, layouts=signature.layouts)
