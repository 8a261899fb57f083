"""`jit`: a kernel that is scheduled for each call's device, dtypes and layouts."""

from __future__ import annotations

from functools import partial
from typing import Any

import loopy as lp
import numpy as np

from polyfuse.analysis.types import infer_types
from polyfuse.codegen.interface import Signature, Target
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.compiled import CompiledKernel
from polyfuse.schedule import autoschedule
from polyfuse.tracing.function import TracedFunction


def jit(kernel: Any = None, device: Any = None, check_bounds: bool = True) -> Any:
    """Like `compile`, but each variant of the kernel is first scheduled automatically.

    >>> import polyfuse as pf
    >>> row_sums = pf.jit(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, a[i,j])"))
    >>> row_sums(a=np.ones((2, 3)))
    array([3., 3.])

    `row_sums.variant(a=a)` has the scheduled `kernel` and the `source` of such a call.

    A NumPy function is traced into fused kernels. Write `@jit` or `@jit(device=...)`.

    >>> @pf.jit
    ... def centred(x):
    ...     return x - x.mean(-1, keepdims=True)
    >>> centred(np.arange(6.0).reshape(2, 3))[0], len(centred.kernels)
    (array([-1.,  0.,  1.]), 1)
    """
    if kernel is None:
        return partial(jit, device=device, check_bounds=check_bounds)
    if callable(kernel) and not isinstance(kernel, Kernel | lp.TranslationUnit | lp.LoopKernel):
        return TracedFunction(kernel, device, _schedule)
    return CompiledKernel(kernel, device, check_bounds, _schedule)


def _schedule(kernel: Kernel, signature: Signature, target: Target) -> Kernel:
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
    typed = kernel.with_entry(kernel.entry.copy(args=args)) if known else kernel
    return autoschedule(typed, target, layouts=signature.layouts)
