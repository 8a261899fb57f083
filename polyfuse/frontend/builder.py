"""Writing a new kernel statement by statement, for the kernels that polyfuse makes itself."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pymbolic.primitives as p

from polyfuse.adapter import GlobalArg, TemporaryVariable
from polyfuse.frontend.creation import make_kernel
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, assignment
from polyfuse.ir.expressions import Expr, conjunction
from polyfuse.ir.regions import Region


class InsertionPoint(NamedTuple):
    """The loops around a new statement, and the iterations in which it runs."""

    loops: tuple[str, ...] = ()
    region: Region = regions.EVERYWHERE
    conditions: tuple[Expr, ...] = ()
    """Those that no region can express."""


class KernelBuilder(Draft):
    """A draft that starts empty."""

    def __init__(self, name: str) -> None:
        super().__init__(make_kernel("{:}", [], name=name))

    def add_loop(self, iname: str, region: Region, at: InsertionPoint) -> InsertionPoint:
        """Returns the point inside it."""
        self.loop_order.append(iname)
        return at._replace(loops=(*at.loops, iname), region=at.region.intersect(region))

    def add_assignment(self, target: Expr, value: Expr, at: InsertionPoint) -> None:
        item = assignment(f"s{len(self.items)}", target, value, at.loops, at.region)
        if at.conditions:
            item = item.copy(predicates=frozenset([conjunction(at.conditions)]))
        self.items.append(item)

    def add_temporary(self, name: str, dtype: Any, shape: Sequence[Expr] = ()) -> p.Variable:
        self.temporaries[name] = TemporaryVariable(name, dtype, shape=tuple(shape))
        return p.Variable(name)

    def add_array(
        self, name: str, dtype: Any, shape: Sequence[Expr], *, is_input: bool, is_output: bool
    ) -> None:
        roles = {"is_input": is_input, "is_output": is_output}
        self.args.append(GlobalArg(name, dtype, tuple(shape), order="C", **roles))
