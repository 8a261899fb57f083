"""A way out of a refused transform. A remedy that claims to work has been tried."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import combinations

from polyfuse.analysis.checker.races import carried_conflicts
from polyfuse.analysis.violations import Violation
from polyfuse.errors import PolyfuseError
from polyfuse.ir.expressions import free_names, indices
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.nest import loops_in

_MAX_SKEW = 3


def remedy(
    violation: Violation,
    kernel: Kernel,
    retry: Callable[[Kernel], Kernel],
    transforms: Mapping[str, Callable[..., Kernel]],
) -> str | None:
    if not violation.proven:
        return "If you know that it is safe, apply it inside `with pf.unchecked():`."
    if violation.example is None or len(violation.example.iterations) != 2:
        return None
    one, other = violation.example.iterations

    def works(name: str, *args: object) -> bool:
        try:
            retry(transforms[name](kernel, *args))
        except (Violation, PolyfuseError):
            return False
        return True

    shared = [iname for iname in one if iname in other and iname in kernel.loop_order]
    if violation.kind == "race":
        advice = (_free_loop(kernel, violation.example.array), _in_lockstep(violation))
        return "\n  ".join(filter(None, advice))
    for outer, inner in combinations(shared, 2):
        if (one[outer] - other[outer]) * (one[inner] - other[inner]) < 0:
            for factor in range(1, _MAX_SKEW + 1):
                if works("skew", inner, outer, factor):
                    return _skewing(inner, outer, factor)
    # Tiling is refused in terms of the loops that it would make.
    tiled = [i for i in kernel.loop_order if i not in one and f"{i}_outer" in one.keys() & other]
    for outer, inner in combinations(tiled, 2):
        for factor in range(1, _MAX_SKEW + 1):
            if works("skew", inner, outer, factor):
                return _skewing(inner, outer, factor)
    for iname in [name for name in one if name not in other]:
        for amount in range(1, _MAX_SKEW + 1):
            if iname in kernel.loop_order and works("shift", iname, amount):
                return f"Shifting {iname} by {amount} first makes this legal."
    array = violation.example.array
    if array in kernel.entry.temporary_variables:
        for iname in shared:
            if works("privatize_temporaries_with_inames", iname, array):
                return f"Privatizing {array} over {iname} first makes this legal."
    return None


def _skewing(inner: str, outer: str, factor: int) -> str:
    by = outer if factor == 1 else f"{factor}*{outer}"
    return f"Skewing {inner} by {by} first makes this order legal."


def _in_lockstep(violation: Violation) -> str | None:
    """In loopy a tag, with or without a barrier, may give a loop this other meaning."""
    if len(violation.statements) != 2:
        return None
    first, second = (show(statement.target) for statement in violation.statements)
    return (
        f"If all iterations should assign {first} before any assigns {second}, write a `for` block "
        "for each, and tag both loops. A barrier doesn't end a loop."
    )


def _free_loop(kernel: Kernel, array: str | None) -> str | None:
    nest = kernel.nest
    for loop in loops_in(nest.body):
        writes_it = any(
            s.writes == array and loop.iname in free_names(indices(s.target))
            for s in loop.statements
        )
        if writes_it and not nest.tags[loop.iname] and not any(carried_conflicts(nest, loop)):
            return f"The iterations of {loop.iname} are independent, so it can be tagged instead."
    return "Leave this loop sequential; `unr` keeps its order."
