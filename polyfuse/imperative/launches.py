"""Handing affine nests to the scheduler's rules, where they are large enough to gain from that.

A kernel is scheduled and built when a run first reaches that size, so small calls never wait.
"""

from __future__ import annotations

import os
from functools import partial
from itertools import combinations
from typing import Any

from polyfuse.errors import CacheMissError, PolyfuseError, first_line
from polyfuse.imperative.ir.buffers import may_alias
from polyfuse.imperative.ir.expressions import (
    REAL,
    Reduce,
    compare,
    constant,
    dtype_of,
    loads_of,
    value_of,
)
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.statements import Block, For, Launch, Statement, Store, Window, walk
from polyfuse.imperative.kernels import KernelWriter, equal_sizes
from polyfuse.imperative.passes.dependences import Dependences, private_to, used_outside
from polyfuse.imperative.passes.parallel import work_of
from polyfuse.imperative.values.builder import Builder, Unsupported
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import AutomaticVariants
from polyfuse.runtime.variants import Scheduler, Variant

_LEAST_PRODUCT_WORK = 1 << 20
_LEAST_NEST_WORK = int(os.environ.get("NEST", 1 << 27))


class LaunchedKernel:
    def __init__(
        self, statement: Statement, writer: KernelWriter, kernel: Kernel, schedule: Scheduler
    ) -> None:
        self.line, self.kernel = statement.line, kernel
        self.variant: Variant | None = None
        self._refusal: str | None = None
        self._names = [*writer.scalars, *writer.arrays]
        self._kinds = [dtype_of(value).type for value in writer.scalars.values()]
        self._compiled = CompiledKernel(
            kernel, "host", True, partial(AutomaticVariants, schedule=schedule)
        )

    @property
    def summary(self) -> str:
        if self._refusal:
            return f"the rules could not take it: {self._refusal}"
        return "ran as a kernel" if self.variant else "will run as a kernel, at larger sizes"

    def __call__(self, values: list[Any]) -> bool:
        values[: len(self._kinds)] = (kind(value) for kind, value in zip(self._kinds, values))
        arguments = dict(zip(self._names, values))
        if self.variant is None and not self._refusal:
            try:
                self.variant = self._compiled.variant(**arguments)
            except CacheMissError:
                raise
            except PolyfuseError as error:
                self._refusal = first_line(error)
        if self.variant is not None:
            self._compiled(**arguments)
        return self.variant is not None


def add_launches(body: Block, build: Builder, schedule: Scheduler) -> None:
    equal, dependences = equal_sizes(build.prover.guards), Dependences(build.prover, build.numbers)

    def visit(block: Block) -> None:
        for position, statement in enumerate(block):
            for inner in statement.blocks:
                visit(inner)
            least = _least_work(body, statement)
            if least and (launch := _launch(statement, least, equal, dependences, schedule)):
                block[position] = launch

    visit(body)


def _is_product(store: Store) -> bool:
    """Whether it uses each element of its factors many times, as a product of matrices does."""
    for total in (x for x in walk_expression(store.value) if isinstance(x, Reduce)):
        factors = [x for x in total.loads if not x.variables.isdisjoint(i for i, _ in total.axes)]
        free = [axis.counter for axis in store.axes if axis.counter in total.variables]
        pairs = combinations(free, 2)
        if total.name == "add" and any(
            not any({*pair} <= x.variables for x in factors) for pair in pairs
        ):
            return total.dtype.kind != "c"
    return False


def _least_work(body: Block, statement: Statement) -> int | None:
    if isinstance(statement, Store):
        return _LEAST_PRODUCT_WORK if _is_product(statement) else None
    if not isinstance(statement, For) or not any(statement is each for each in body):
        return None
    return (
        _LEAST_NEST_WORK
        if private_to(statement).isdisjoint(used_outside(body, statement))
        else None
    )


def _launch(
    statement: Statement, least: int, equal: Any, dependences: Dependences, schedule: Scheduler
) -> Launch | None:
    inside, work = list(walk([statement])), work_of(statement)
    elements = [x for each in inside for x in (*each.loads, each.target) if x is not None]
    buffers = {each.buffer for each in elements}
    written = {each.target.buffer for each in inside if each.target}
    if (value_of(work) or least) < least or any(loads_of(*each.operands) for each in elements):
        return None
    if any(may_alias(a, b) for a in written for b in buffers - {a}):
        return None
    writer = KernelWriter(
        "loops", [statement], dependences, names={}, equal=equal, takes_expressions=True
    )
    try:
        kernel = writer.kernel()
    except (Unsupported, PolyfuseError):
        return None
    receiver = LaunchedKernel(statement, writer, kernel, schedule)
    is_large = compare("greater_equal", work, constant(least, REAL))
    arrays = list(map(Window.of, writer.arrays.values()))
    return Launch(
        receiver, list(writer.scalars.values()), arrays, is_large, [statement], line=statement.line
    )
