"""The kinds of nest that several rules are for. Each function declines a nest of another kind."""

from __future__ import annotations

from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import Declined


def require_elementwise(nest: LoopNest) -> None:
    for iname in nest.inames:
        if iname not in nest.common:
            raise Declined(f"loop {iname} encloses only some of the statements")
        if iname not in nest.independent:
            raise Declined(f"the iterations of {iname} depend on each other")


def require_independent_loop(nest: LoopNest) -> None:
    if not nest.independent:
        raise Declined("no loop around all the statements has independent iterations")


def require_inner_reduction(nest: LoopNest) -> None:
    require_independent_loop(nest)
    if not any(nest.carries(iname) == "reduction" for iname in nest.inner):
        raise Declined("it has no reduction")
