"""`autoschedule` for a device. The rules themselves need only its `Target`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.devices import get_device
from polyfuse.schedule import driver
from polyfuse.target import NAMED_TARGETS, Strided, Target


def autoschedule(
    kernel: Any,
    target: Any = None,
    rules: Iterable[Any] | None = None,
    *,
    layouts: Mapping[str, Strided] | None = None,
) -> Kernel:
    """Schedule each loop nest that has no tags yet by the first rule that applies to it.

    `target` is a `Target`, "cpu", "gpu", "cuda", or a device as for `compile`. `layouts` names the
    arrays whose unit-stride axis is not the declared one.

    >>> import polyfuse as pf
    >>> rows = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "y[i] = y[i] + x[i,j]")
    >>> print(autoschedule(rows, "cpu"))
    for i in range(n):  # g.0
        for j in range(m):  # vec
            y[i] = y[i] + x[i, j]
    """
    return driver.autoschedule(kernel, as_target(target), rules, layouts=layouts)


def as_target(target: Any) -> Target:
    if isinstance(target, Target):
        return target
    if isinstance(target, str) and target in NAMED_TARGETS:
        return NAMED_TARGETS[target]
    return get_device(target).target
