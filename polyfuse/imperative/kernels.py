"""Statements as an ordinary kernel, where the kernel language can say what they do."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.adapter import ValueArg
from polyfuse.adapter.domains import with_sets
from polyfuse.frontend.builder import InsertionPoint, KernelBuilder
from polyfuse.imperative.ir.blocks import allocated_in, walk, written_in
from polyfuse.imperative.ir.buffers import Buffer
from polyfuse.imperative.ir.expressions import (
    BOOL,
    INDEX,
    Apply,
    Axis,
    Const,
    Expr,
    Load,
    Polynomial,
    Reduce,
    TypedExpr,
    Var,
    dtype_of,
    loads_of,
    neutral,
    split,
    substitute,
    terms,
    totals_in,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Allocate,
    Append,
    ArrayStore,
    Block,
    Check,
    Draw,
    EndlessLoop,
    Exit,
    For,
    If,
    Jump,
    KernelCall,
    Label,
    Let,
    Move,
    StructuredStatement,
)
from polyfuse.imperative.passes.accumulators import as_update
from polyfuse.imperative.passes.dependences import DependenceTest, reads, write
from polyfuse.imperative.values.builder import Unsupported
from polyfuse.ir import expressions, regions
from polyfuse.ir.kernel import Kernel
from polyfuse.tracing.operations import EXPRESSIONS, expression

_LOGICAL: dict[str, Callable[..., Any]] = {
    "bitwise_and": lambda *both: p.LogicalAnd(both),
    "bitwise_or": lambda *both: p.LogicalOr(both),
    "invert": p.LogicalNot,
}


class KernelWriter:
    """`scalars` and `arrays` are the kernel's arguments by name, once `kernel` has been called."""

    def __init__(
        self,
        name: str,
        block: Block,
        dependences: DependenceTest,
        *,
        names: Mapping[Any, str],
        equal: Mapping[Var, Expr],
        outputs: Iterable[Buffer] = (),
        takes_expressions: bool = False,
    ) -> None:
        """`equal` replaces sizes. With `takes_expressions`, the caller computes the invariants."""
        self._block, self._equal, self._takes_expressions = block, equal, takes_expressions
        self._dependences = dependences
        self._draft, self._names = KernelBuilder(name), dict(names)
        self._fresh = UniqueNameGenerator(set(names.values()))
        inside = list(walk(block))
        self._own = {
            x for each in inside if not isinstance(each, Accumulate) for x in each.assigned
        }
        self._temporary = allocated_in(inside) - set(outputs)
        self._counters: dict[Var, For] = {x.counter: x for x in inside if isinstance(x, For)}
        self._integers: set[str] = set()
        """The names that a region may use."""
        self._values: dict[Expr, Any] = {}
        self.scalars: dict[str, Expr] = {}
        self.arrays: dict[str, Buffer] = {}
        self._place = InsertionPoint()

    def kernel(self, arguments: Iterable[Any] = (), assumptions: Iterable[Expr] = ()) -> Kernel:
        """It takes `arguments` even if it doesn't use them. `assumptions` are not negative."""
        for each in arguments:
            self._array(each) if isinstance(each, Buffer) else self._variable(each)
        # A loop of the user's has the first claim on its name.
        for counter in self._counters:
            self._name(counter, counter.stem)
        self._write(self._block, InsertionPoint())
        draft, inside = self._draft, list(walk(self._block))
        read = {load.buffer for each in inside for load in each.loads}
        written, made = written_in(self._block), allocated_in(inside)
        shapes = {name: self._shape(buffer) for name, buffer in self.arrays.items()}
        assumed = regions.intersect(map(self._assumption, assumptions))
        for name, buffer in self.arrays.items():
            roles = {"is_input": buffer in read - made, "is_output": buffer in written}
            draft.add_array(name, buffer.dtype, shapes[name], **roles)
        draft.args += [ValueArg(name, dtype_of(value)) for name, value in self.scalars.items()]
        kernel = draft.build()
        if assumed.is_equal(regions.EVERYWHERE):
            return kernel
        return kernel.with_entry(with_sets(kernel.entry, assumptions=assumed.get_basic_sets()[0]))

    def _assumption(self, claim: Expr) -> Any:
        value = self._expression(substitute(claim, self._equal))
        if (
            region := regions.to_region(p.Comparison(value, ">=", 0), self._integers)
        ) is None or region.n_basic_set() != 1:
            raise Unsupported(f"it holds only where {value} >= 0, which a kernel can't assume")
        return region

    def _name(self, item: Any, stem: str) -> str:
        if item not in self._names:
            self._names[item] = self._fresh(stem)
        return self._names[item]

    def _shape(self, buffer: Buffer) -> tuple[Any, ...]:
        """A temporary in a loop is as large as any iteration needs."""
        extents = []
        for extent in buffer.shape:
            while counters := variables_of(extent) & self._counters.keys():
                counter = max(counters, key=lambda variable: variable.number)
                loop, parts = self._counters[counter], split(extent, counter)
                if (
                    parts is None
                    or not isinstance(parts[0], int)
                    or counter in variables_of(parts[1])
                ):
                    break
                extent = parts[0] * (loop.stop - 1 if parts[0] > 0 else loop.start) + parts[1]
            if not self._own.isdisjoint(variables_of(extent)):
                raise Unsupported("the size of an array depends on the data")
            extents.append(self._expression(extent))
        return tuple(extents)

    def _write(self, block: Sequence[StructuredStatement], place: InsertionPoint) -> None:
        for statement in block:
            self._place = place
            try:
                self._statement(statement, place)
            except Unsupported as failure:
                failure.line = failure.line or statement.line
                raise

    def _statement(self, statement: StructuredStatement, place: InsertionPoint) -> None:
        if isinstance(statement, For):
            self._write(
                statement.body,
                self._enter(statement.counter, statement.start, statement.stop, place),
            )
        elif isinstance(statement, If):
            for block, inner in zip(statement.blocks, self._branches(statement.condition, place)):
                self._write(block, inner)
        elif isinstance(statement, ArrayStore):
            self._store(statement)
        elif isinstance(statement, Let) and self._is_invariant(statement.value):
            self._values[statement.variable] = self._expression(statement.value)
        elif isinstance(statement, Let):
            self._assign(self._expression(statement.variable), self._expression(statement.value))
        elif isinstance(statement, Accumulate) and statement.total in self._own:
            self._update(self._expression(statement.total), statement.name, statement.term)
        elif isinstance(statement, Move) and not statement.pointers:
            self._move(statement.values)
        elif not isinstance(statement, Allocate | Label):
            raise Unsupported(_OBSTACLES.get(type(statement), "it has a total outside it"))

    def _enter(
        self, counter: Var, start: Expr, stop: Expr, place: InsertionPoint
    ) -> InsertionPoint:
        self._place = place
        low, high = self._bound(start), self._bound(stop)
        stem = counter.stem if counter in self._counters else f"i{len(place.loops)}"
        if counter not in self._counters:
            self._names.pop(counter, None)
        iname = self._name(counter, stem)
        self._own.add(counter)
        self._values[counter] = p.Variable(iname)
        self._integers.add(iname)
        region = regions.between(low, p.Variable(iname), high)
        self._place = self._draft.add_loop(iname, region, place)
        return self._place

    def _bound(self, bound: Expr) -> Any:
        value = self._expression(bound)
        if regions.to_affine(value, self._integers) is not None:
            return value
        return self._temporary_for(value, INDEX, "bound")

    def _enter_axes(self, axes: Sequence[Axis], *users: Expr) -> list[Expr]:
        """Returns `users`, with each counter shifted to be the index that most of them take."""
        for counter, extent in axes:
            start = natural_start(
                counter, axes, users, self._temporary, self._own - self._counters.keys()
            )
            self._enter(counter, start, start + extent, self._place)
            users = tuple(substitute(each, {counter: counter - start}) for each in users)
        return list(users)

    def _branches(self, condition: Expr, place: InsertionPoint) -> list[InsertionPoint]:
        test = self._expression(condition)
        if (region := regions.to_region(test, self._integers)) is not None:
            parts = (place.region.intersect(region), place.region.subtract(region))
            return [place._replace(region=part) for part in parts]
        flag = self._temporary_for(test, BOOL, "condition")
        return [
            place._replace(conditions=(*place.conditions, x)) for x in (flag, p.LogicalNot(flag))
        ]

    def _assign(self, target: Any, value: Any) -> None:
        if not self._place.region.is_empty():
            self._draft.add_assignment(target, value, self._place)

    def _declare(self, stem: str, dtype: Any) -> Any:
        return self._draft.add_temporary(self._fresh(stem), dtype)

    def _temporary_for(self, value: Any, dtype: Any, stem: str) -> Any:
        self._assign(variable := self._declare(stem, dtype), value)
        return variable

    def _move(self, values: Mapping[Var, Expr]) -> None:
        new = {target: self._expression(value) for target, value in values.items()}
        for n, (target, value) in enumerate(values.items()):
            if not variables_of(value).isdisjoint(list(values)[:n]):
                new[target] = self._temporary_for(new[target], target.dtype, target.stem)
        for target, value in new.items():
            self._assign(self._expression(target), value)

    def _store(self, store: ArrayStore) -> None:
        value, target = self._enter_axes(store.axes, store.value, store.element)
        element, update = self._expression(target), as_update(value, target)
        if update and target not in loads_of(update[1]):
            name, term = update
            is_negated = isinstance(term, Apply) and term.name == "negative" and name == "add"
            total = term.operands[0] if is_negated else term  # type: ignore[union-attr]
            if isinstance(total, Reduce) and total.name == name and self._is_apart(store):
                return self._update(element, "subtract" if is_negated else name, total)
        return self._assign(element, self._expression(value))

    def _is_apart(self, store: ArrayStore) -> bool:
        """Whether the element that a total is added to can hold its partial values."""
        own, others = write(store), (x for x in reads(store) if x.element != store.element)
        return not any(self._dependences.may_meet(own, each) for each in others)

    def _update(self, target: Any, name: str, term: Expr) -> None:
        place = self._place
        if isinstance(term, Reduce) and term.name == name.replace("subtract", "add"):
            (term,) = self._enter_axes(term.axes, term.term)
        self._assign(target, EXPRESSIONS[name](target, self._expression(term)))
        self._place = place

    def _expression(self, expr: Expr) -> Any:
        if isinstance(expr, int):
            return expr
        if expr in self._values:
            return self._values[expr]
        if isinstance(expr, Var):
            return self._variable(expr)
        if isinstance(expr, Const):
            return expr.dtype.type(expr.value)
        if isinstance(expr, Load):
            return expressions.element(
                self._array(expr.buffer), list(map(self._expression, expr.operands))
            )
        if isinstance(expr, Reduce):
            total = self._temporary_for(
                self._expression(neutral(expr.name, expr.dtype)), expr.dtype, "total"
            )
            self._update(total, expr.name, expr)
            return total
        if (
            self._is_invariant(expr)
            and expr.dtype != BOOL
            and not (isinstance(expr, Polynomial) and all(len(x) < 2 for x in expr.terms))
        ):
            return self._argument(expr, "value")
        if isinstance(expr, Polynomial):
            products = ((n, *map(self._expression, each)) for each, n in expr.terms.items())
            return expressions.add(*(reduce(expressions.multiply, each) for each in products))
        assert isinstance(expr, Apply)
        return self._apply(expr, list(map(self._expression, expr.operands)))

    def _is_invariant(self, expr: Expr) -> bool:
        is_fixed = not loads_of(expr) and self._own.isdisjoint(variables_of(expr))
        return self._takes_expressions and is_fixed

    def _apply(self, node: Apply, operands: list[Any]) -> Any:
        name = node.name.removeprefix("math.")
        if node.dtype == BOOL and name in _LOGICAL:
            return _LOGICAL[name](*operands)
        if name == "complex":
            return p.Sum((operands[0], p.Product((1j, operands[1]))))
        if name != "cast" and name not in EXPRESSIONS:
            raise Unsupported(f"a kernel has no {name}")
        return expression(name, node.dtype, operands)

    def _variable(self, variable: Var) -> Any:
        if variable in self._equal:
            return self._expression(self._equal[variable])
        if variable not in self._own:
            return self._argument(variable, variable.stem)
        self._values[variable] = self._declare(variable.stem, variable.dtype)
        return self._values[variable]

    def _argument(self, value: TypedExpr, stem: str) -> Any:
        self.scalars[name := self._name(value, stem)] = value
        self._integers.update([name] * (value.dtype.kind == "i"))
        self._values[value] = p.Variable(name)
        return self._values[value]

    def _array(self, buffer: Buffer) -> str:
        name = self._name(buffer, buffer.title or buffer.stem)
        if buffer not in self._temporary:
            if buffer.root in self._temporary:
                raise Unsupported("it reshapes an array that it has made")
            self.arrays[name] = buffer
        elif name not in self._draft.temporaries:
            self._draft.add_temporary(name, buffer.dtype, self._shape(buffer))
        return name


_OBSTACLES: dict[type, str] = {
    EndlessLoop: "it has a `while` loop",
    Jump: "it leaves a loop early",
    Exit: "it returns early",
    Append: "it appends to a list",
    Draw: "it draws random numbers",
    KernelCall: "it calls a compiled kernel",
    Check: "it may raise an exception",
    Move: "a name is bound to different arrays on different paths",
}


def natural_start(
    counter: Var, axes: Sequence[Axis], users: Sequence[Expr], skipped: Any, data: Any
) -> Expr:
    """Where to start an axis so that its counter is the index in most accesses, as in `a[i:n]`.

    The `skipped` buffers don't count, and the start doesn't depend on the variables in `data`.
    """
    loads = (each for each in sorted(loads_of(*users), key=repr) if each.buffer not in skipped)
    indices = [index for load in loads for index in load.operands]
    offsets = Counter(index - counter for index in indices if counter in variables_of(index))
    summed = (axis for total in totals_in(*users) for axis in total.axes)
    inner = {*data, *(axis.counter for axis in (*summed, *axes))}
    for offset, _ in sorted(offsets.items(), key=lambda each: (-each[1], each[0] != 0)):
        is_affine = all(len(m) < 2 and all(isinstance(x, Var) for x in m) for m in terms(offset))
        if is_affine and inner.isdisjoint(variables_of(offset)):
            return offset
    return 0


def equal_sizes(guards: Iterable[Expr], *, are_related: bool = False) -> dict[Var, Expr]:
    """Each size that the guards make equal to an earlier one.

    With `are_related`, it is enough that a guard compares two which are equal in the example.
    """
    guards, equal = list(guards), dict[Var, Expr]()
    for guard in guards:
        pair = sorted(
            variables_of(substitute(guard, equal)), key=lambda x: ("_shape" in x.stem, x.number)
        )
        if len(pair) == 2 and pair[0].example == pair[1].example:
            is_tight = guard in (pair[0] - pair[1], pair[1] - pair[0]) or are_related
            if (are_related and "_shape" in pair[1].stem) or (is_tight and -guard in guards):
                equal = {a: substitute(b, {pair[1]: pair[0]}) for a, b in equal.items()}
                equal[pair[1]] = pair[0]
    return equal
