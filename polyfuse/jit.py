"""`jit`: a kernel that is scheduled for each call's device, dtypes and layouts."""

from __future__ import annotations

from functools import partial
from typing import Any

from polyfuse.imperative.function import JittedFunction
from polyfuse.ir.fp_contract import with_fp_contract
from polyfuse.loopy_io.from_loopy import as_kernel, is_kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import AutomaticVariants, schedule_call, schedule_contracted


def jit(
    kernel: Any = None,
    device: Any = None,
    check_bounds: bool = True,
    *,
    contract: bool = False,
    strict: bool = False,
) -> Any:
    """Like `compile`, but each variant of the kernel is first scheduled automatically.

    >>> import numpy as np, polyfuse as pf
    >>> row_sums = pf.jit(pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = sum(j, a[i,j])"))
    >>> row_sums(a=np.ones((2, 3)))
    array([3., 3.])

    `explain(row_sums)` says how its latest call was scheduled, and `row_sums.variant(a=a)` has the
    `kernel` and the `source`. A winner that `tune` has stored for the call comes before the rules.

    A NumPy function is traced into fused kernels. Write `@jit` or `@jit(device=...)`.

    >>> @pf.jit
    ... def centred(x):
    ...     return x - x.mean(-1, keepdims=True)
    >>> centred(np.arange(6.0).reshape(2, 3))[0], len(centred.kernels)
    (array([-1.,  0.,  1.]), 1)

    Its loops and branches are compiled too, and Python runs what can't be. With `strict=True`,
    that is a `TraceError` instead.
    """
    if kernel is None:
        return partial(
            jit, device=device, check_bounds=check_bounds, contract=contract, strict=strict
        )
    if callable(kernel) and not is_kernel(kernel):
        schedule = schedule_contracted if contract else schedule_call
        return JittedFunction(kernel, device, schedule, strict)
    kernel = with_fp_contract(as_kernel(kernel)) if contract else kernel
    return CompiledKernel(kernel, device, check_bounds, AutomaticVariants)
