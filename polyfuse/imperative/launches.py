"""Handing affine nests to the scheduler's rules, where they are large enough to gain from that.

A kernel is scheduled and built when a run first reaches that size, so small calls never wait.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import partial, reduce
from itertools import combinations
from typing import Any, NamedTuple

from polyfuse.errors import CacheMissError, PolyfuseError, first_line
from polyfuse.imperative.ir.blocks import elements_in, walk, written_in
from polyfuse.imperative.ir.buffers import may_alias
from polyfuse.imperative.ir.expressions import (
    INDEX,
    REAL,
    Axis,
    Expr,
    Load,
    Reduce,
    Var,
    all_of,
    apply,
    cast,
    compare,
    constant,
    dtype_of,
    loads_of,
    product,
    rewrite,
    substitute,
    terms,
    totals_in,
    value_of,
    variables_of,
)
from polyfuse.imperative.ir.facts import Guarding
from polyfuse.imperative.ir.statements import (
    Allocate,
    ArrayDescriptor,
    ArrayStore,
    Block,
    For,
    If,
    KernelLaunch,
    StructuredStatement,
)
from polyfuse.imperative.kernels import KernelWriter, equal_sizes, natural_start
from polyfuse.imperative.passes.dependences import DependenceTest, names_crossing, private_to
from polyfuse.imperative.passes.work import work_of
from polyfuse.imperative.values.builder import Builder, Unsupported
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import AutomaticVariants
from polyfuse.runtime.backend import Device
from polyfuse.runtime.host.device import HostDevice
from polyfuse.runtime.memory import MAX_KEPT_BYTES
from polyfuse.runtime.variants import Scheduler, Variant
from polyfuse.schedule.cpu.contraction import PaddedWindow
from polyfuse.schedule.cpu.stencils import Convolution
from polyfuse.transform import reschedule, tile_contraction, use_instruction

_LEAST_PRODUCT_WORK = 1 << 20
_LEAST_PRODUCT_NEST_WORK = 1 << 25
_LEAST_NEST_WORK = 1 << 27
_LONGEST_STRIDE = 4
_CACHED_BYTES = 8 << 20
"""Loops over less memory than this gain nothing from tiles in time."""


class Launching(NamedTuple):
    schedule: Scheduler
    device: Device | None = None

    @property
    def is_elsewhere(self) -> bool:
        """The user has asked for a device, which then gets every affine nest of any size."""
        return self.device is not None and not isinstance(self.device, HostDevice)


class LaunchedKernel:
    """It declines unless the rules tile or skew it, since the segment's own loops are as good."""

    def __init__(
        self,
        statement: StructuredStatement,
        writer: KernelWriter,
        kernel: Kernel,
        launching: Launching,
    ) -> None:
        self.line, self.kernel = statement.line, kernel
        self.variant: Variant | None = None
        self.refusal: str | None = None
        self._names = [*writer.scalars, *writer.arrays]
        self._kinds = [dtype_of(value).type for value in writer.scalars.values()]
        variants = partial(AutomaticVariants, schedule=launching.schedule)
        self.compiled = CompiledKernel(kernel, launching.device or "host", True, variants)
        self._is_wanted = launching.is_elsewhere
        self._skips = isinstance(statement, For) and _skips_a_border(statement)

    def __call__(self, values: list[Any]) -> bool:
        values[: len(self._kinds)] = (kind(value) for kind, value in zip(self._kinds, values))
        arguments = dict(zip(self._names, values))
        if self.variant is None and not self.refusal:
            self._schedule(arguments)
        if self.variant is None:
            return False
        # The loops need no temporary for all pairs of points, so the kernel mustn't either.
        allowed = 2 * sum(array.nbytes for array in values[len(self._kinds) :]) + MAX_KEPT_BYTES
        plan = self.compiled.plan(**arguments)
        if fits := plan.scratch_bytes <= allowed:
            self.variant = plan.variants[-1]
            self.compiled(**arguments)
        return fits

    def _schedule(self, arguments: dict[str, Any]) -> None:
        try:
            variant = self.compiled.variant(**arguments)
        except CacheMissError:
            raise
        except PolyfuseError as error:
            self.refusal = first_line(error)
            return
        steps = {step.transform for step in variant.kernel.steps}
        is_tuned = any(note.startswith("Tuned:") for note in variant.kernel.notes)
        tilings = (each.__name__ for each in (tile_contraction, reschedule, use_instruction))
        rules = (f"{rule!r} applied" for rule in (PaddedWindow(), Convolution()) if self._skips)
        has_vectors = any(rule in note for rule in rules for note in variant.kernel.notes)
        if not (self._is_wanted or is_tuned or has_vectors) and steps.isdisjoint(tilings):
            self.refusal = "no rule tiles it"
        else:
            self.variant = variant


def add_launches(body: Block, build: Builder, launching: Launching) -> None:
    _Launcher(body, build, launching).visit(body, is_outermost=True)


def _products(store: ArrayStore, loops: Sequence[For] = ()) -> Iterator[Reduce]:
    """The totals that use each element of their factors many times, as matrix products do."""
    counters = [*(loop.counter for loop in loops), *(axis.counter for axis in store.axes)]
    for total in totals_in(store.value):
        shifts = {i: i - natural_start(i, store.axes, [total], (), ()) for i, _ in store.axes}
        loads = loads_of(substitute(total, shifts))
        factors = [x for x in loads if not x.variables.isdisjoint(i for i, _ in total.axes)]
        pairs = combinations([each for each in counters if each in total.variables], 2)
        is_reused = any(not any({*pair} <= x.variables for x in factors) for pair in pairs)
        if is_reused and total.name == "add" and total.dtype.kind != "c":
            yield total


def _windows(block: Block, around: Collection[Var] = ()) -> Iterator[Expr]:
    """The indices along which a window slides, in statements that also read its weights."""
    statements, written = list(walk(block)), written_in(block)
    counters = {*around, *(x.counter for x in statements if isinstance(x, For))}
    for statement in statements:
        factors = [load for load in statement.loads if load.buffer not in written]
        own = counters.union(axis.counter for axis in statement.all_axes)
        indices = (index for factor in factors for index in factor.operands if len(factors) > 1)
        yield from (index for index in indices if len(variables_of(index) & own) > 1)


def _skips_a_border(loop: For) -> bool:
    """Whether it has a window under an `if`, which keeps the segment's loops from vectors."""
    counters = [each.counter for each in walk([loop]) if isinstance(each, For)]
    branches = (each for each in walk([loop]) if isinstance(each, If))
    return any(list(_windows([branch], counters)) for branch in branches)


def _stores_with_loops(block: Block, loops: tuple[For, ...]) -> Iterator[tuple[ArrayStore, Any]]:
    for statement in block:
        if isinstance(statement, ArrayStore):
            yield statement, loops
        inner = (*loops, statement) if isinstance(statement, For) else loops
        for each in statement.blocks:
            yield from _stores_with_loops(each, inner)


def _has_a_barrier(loop: For) -> bool:
    """Whether each step sums over the same whole axis of what the loop writes, as training does.

    No tile can span two such steps, so its products are best launched one by one.
    """
    written = written_in(loop.body)
    stores = (each for each in loop.body if isinstance(each, ArrayStore) and each.axes)
    return not loop.is_independent and any(
        loop.counter not in total.variables and any(x.buffer in written for x in total.loads)
        for each in stores
        for total in totals_in(each.value)
    )


class _Launcher:
    def __init__(self, body: Block, build: Builder, launching: Launching) -> None:
        self._crossing, self._build, self._launching = names_crossing(body), build, launching
        self._dependences = DependenceTest(build.prover, build.numbers)

    def visit(self, block: Block, *, is_outermost: bool) -> None:
        for position, statement in enumerate(block):
            launch = None
            if isinstance(statement, ArrayStore) and any(_products(statement)):
                launch = self._launch(statement, [statement], _LEAST_PRODUCT_WORK, 0)
            elif isinstance(statement, For):
                launch = self._of_nest(statement) if is_outermost else None
            # What is inside an affine nest is too, so only a loop that isn't hides nests.
            is_affine = isinstance(statement, For) and launch is not None
            for inner in statement.blocks:
                self.visit(inner, is_outermost=is_outermost and not is_affine)
            block[position] = launch or statement

    def _of_nest(self, loop: For) -> KernelLaunch | None:
        if not private_to(loop).isdisjoint(self._crossing[loop]):
            return None
        if not self._launching.is_elsewhere and _has_a_barrier(loop):
            return None
        found = [any(_products(*pair)) for pair in _stores_with_loops([loop], ())]
        is_product = any(found) or _skips_a_border(loop)
        hoisted: Block = []
        statements = [self._without_products(loop, (), hoisted)]
        least = (_LEAST_PRODUCT_NEST_WORK, 0) if is_product else (_LEAST_NEST_WORK, _CACHED_BYTES)
        return self._launch(loop, hoisted + statements, *least)

    def _without_products(
        self, statement: StructuredStatement, loops: tuple[For, ...], hoisted: Block
    ) -> StructuredStatement:
        """A copy. Its products of what the nest never writes are computed at once, before it."""
        result = copy(statement)
        if isinstance(result, For):
            result.body = [
                self._without_products(x, (*loops, result), hoisted) for x in result.body
            ]
        elif isinstance(result, ArrayStore) and loops and result.element not in result.loads:
            own = private_to(loops[0]) - {loop.counter for loop in loops} - set(result.assigned)
            written = written_in([statement, *loops[0].body])
            for total in list(_products(result, loops)):
                is_fixed = not any(
                    may_alias(x.buffer, each) for x in total.loads for each in written
                )
                is_spread = all(loop.counter in total.variables for loop in loops)
                if is_fixed and is_spread and own.isdisjoint(total.variables):
                    stored = self._hoisted(total, result, loops, hoisted)
                    result.value = rewrite(result.value, {total: stored}.get)  # type: ignore[arg-type]
        return result

    def _hoisted(
        self, total: Reduce, store: ArrayStore, loops: Sequence[For], hoisted: Block
    ) -> Expr:
        starts = [natural_start(x.counter, store.axes, [total], (), ()) for x in store.axes]
        indices = [
            *(loop.counter for loop in loops),
            *(x.counter + n for x, n in zip(store.axes, starts)),
        ]
        if not self._build.prover.proves(store.facts, Guarding.NONE, *indices):
            return total
        shape = (
            *(loop.stop for loop in loops),
            *(x.extent + n for x, n in zip(store.axes, starts)),
        )
        numbers = self._build.numbers
        buffer = numbers.buffer("products", total.dtype, *shape)
        old = [*(loop.counter for loop in loops), *(axis.counter for axis in store.axes)]
        new: dict[Var, Any] = {x: numbers.variable(x.stem, INDEX, x.interval) for x in old}
        nest: StructuredStatement = ArrayStore(
            Load(buffer, indices), total, [Axis(new[i], n) for i, n in store.axes]
        )
        nest.change(partial(substitute, values=new))
        for loop in reversed(loops):
            start, stop = (substitute(each, new) for each in (loop.start, loop.stop))
            nest = For([nest], new[loop.counter], start, stop)
        hoisted += Allocate(buffer), nest
        return Load(buffer, indices)

    def _strides(self, block: Block) -> dict[Var, Expr]:
        """In `x[i*stride + r]` the stride is compiled in, since only then is the index affine."""
        products = (each for index in _windows(block) for each in terms(index) if len(each) == 2)
        found = {
            x: x.example for pair in products for x in pair if isinstance(x, Var) and x.example
        }
        return {
            stride: n
            for stride, n in found.items()
            if 0 < n <= _LONGEST_STRIDE
            and self._build.prover.proves((), Guarding.ANY, stride - n, n - stride)
        }

    def _launch(
        self, original: StructuredStatement, block: Block, least_work: int, least_bytes: int
    ) -> KernelLaunch | None:
        work = work_of(original)
        if self._launching.is_elsewhere and isinstance(original, For):
            least_work = least_bytes = 0
        elements, written = elements_in(block), written_in(block)
        buffers = {each.buffer for each in elements}
        is_small = (value_of(work) or least_work) < least_work
        if is_small or any(loads_of(*each.operands) for each in elements):
            return None
        if any(may_alias(a, b) for a in written for b in buffers - {a}):
            return None
        equal = equal_sizes(self._build.prover.guards) | self._strides(block)
        writer = KernelWriter(
            "loops", block, self._dependences, names={}, equal=equal, takes_expressions=True
        )
        try:
            receiver = LaunchedKernel(original, writer, writer.kernel(), self._launching)
        except (Unsupported, PolyfuseError):
            return None
        sizes = (cast(product(x.shape) * x.dtype.itemsize, REAL) for x in writer.arrays.values())
        memory = reduce(partial(apply, "add", REAL), sizes, constant(0, REAL))
        limits = ((work, least_work), (memory, least_bytes))
        is_large = all_of(*(compare("greater_equal", x, constant(n, REAL)) for x, n in limits if n))
        scalars, arrays = (
            [*writer.scalars.values()],
            map(ArrayDescriptor.of, writer.arrays.values()),
        )
        return KernelLaunch(receiver, scalars, [*arrays], is_large, [original], line=original.line)
