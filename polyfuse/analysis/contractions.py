"""Recognising contractions, by which operands of an accumulation use which loops."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import pymbolic.primitives as p

from polyfuse.ir import regions
from polyfuse.ir.conversions import is_negative_product
from polyfuse.ir.expressions import (
    Expr,
    contains,
    free_names,
    identical,
    indices,
    is_reference,
    name_of,
    operands,
    rewrite,
)
from polyfuse.ir.nest import Nest
from polyfuse.ir.reductions import Operation
from polyfuse.ir.references import references
from polyfuse.ir.statements import Statement


@dataclass(frozen=True, eq=False)
class Contraction:
    """An accumulation in which no operand uses both a row loop and a column loop.

    So each value of `left` meets many of `right`, and the other way round. A matrix product is
    one, and so are pairwise distances and min-plus products. With no `columns` it is a
    matrix-vector product, whose `right` operands are the vectors.
    """

    update: Statement
    operation: Operation
    term: Expr
    """What each iteration adds, with scalar temporaries replaced by their values."""
    batch: tuple[str, ...]
    """The other loops around it. They need not be independent."""
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    depth: tuple[str, ...]
    """The loops that it accumulates over."""
    left: tuple[Expr, ...]
    """The largest parts of the term that use a row loop and no column loop, as in `2*a[i,k]`."""
    right: tuple[Expr, ...]
    result: Expr | None
    """The array element that takes the total, perhaps after an elementwise epilogue."""

    def transposed(self) -> Contraction:
        return replace(self, rows=self.columns, columns=self.rows, left=self.right, right=self.left)


def find_contractions(
    nest: Nest, statements: Iterable[Statement] | None = None, outer: Collection[str] = ()
) -> list[Contraction]:
    """The contractions among the statements. The loops in `outer` can only be batch loops.

    >>> import polyfuse as pf
    >>> (found,) = find_contractions(pf.make_einsum("bik,kj->bij", "x,w").nest)
    >>> found.rows, found.columns, found.depth, str(found.right[0]), str(found.result)
    (('b', 'i'), ('j',), ('k',), 'w[k, j]', 'out[b, i, j]')
    """
    candidates = nest.statements if statements is None else statements
    found = (_contraction(nest, statement, outer) for statement in candidates)
    return [contraction for contraction in found if contraction is not None]


def _contraction(nest: Nest, update: Statement, outer: Collection[str]) -> Contraction | None:
    if update.accumulation is None or update.guards or update.atomic:
        return None
    depth = tuple(iname for iname in depth_loops(nest, update) if iname not in outer)
    if not depth or nest.bound_variables(update):
        return None
    term, result = inlined(nest, update, update.accumulation.contribution), _result(nest, update)
    kept = [iname for iname in update.loops if iname not in depth]
    leaves = list(_leaves(term))
    reads = [loops_used(nest, leaf) for leaf in leaves]
    free = [i for i in kept if i not in outer and any(i in read for read in reads)]
    # Vectors go along the last column loop, so that should be the result's last axis.
    axes = [free_names(index) for index in indices(result)]
    free.sort(key=lambda iname: max((n for n, a in enumerate(axes) if iname in a), default=-1))
    swept = [read for read in reads if not read.isdisjoint(depth)]

    def apart_from(inames: Collection[str]) -> tuple[str, ...]:
        together = set(inames).union(*(read for read in reads if not read.isdisjoint(inames)))
        return tuple(i for i in free if i not in together and any(i in read for read in swept))

    rows = next(filter(None, (apart_from([i]) for i in reversed(free))), ())
    columns = apart_from(rows) if rows else ()
    if not columns:
        # A part such as `4*(k%2)` is the vector only if no array is.
        elements = [read for leaf, read in zip(leaves, reads) if indices(leaf) and read in swept]
        rows = _in_some(free, elements) or _in_some(free, swept)
    if not rows:
        return None
    left, right = split_operands(nest, term, rows, columns or depth)
    if not columns:
        left = tuple(leaf for leaf in _leaves(term) if loops_used(nest, leaf).intersection(rows))
    batch = tuple(iname for iname in kept if iname not in (*rows, *columns))
    operation = update.accumulation.operation
    return Contraction(update, operation, term, batch, rows, columns, depth, left, right, result)


def _in_some(inames: Iterable[str], reads: Collection[set[str]]) -> tuple[str, ...]:
    return tuple(i for i in inames if 0 < sum(i in read for read in reads) < len(reads))


def depth_loops(nest: Nest, update: Statement) -> tuple[str, ...]:
    """The loops over which an accumulation collects terms that nothing else sees."""
    name = name_of(update.target)
    picks = free_names((indices(update.target), nest.private_index(name, update)))
    others = [user for user in nest.users[name] if user is not update]
    return tuple(
        loop.iname
        for loop in nest.paths[update]
        if loop.iname not in picks and not any(loop in nest.paths[other] for other in others)
    )


def definition(nest: Nest, name: str, reader: Statement) -> Statement | None:
    """The one statement that sets a scalar temporary, if its value may stand in `reader`."""
    writer = nest.sole_definition(name)
    if writer is None or name in writer.reads:
        return None
    path, depth = nest.paths[reader], len(writer.loops)
    if not depth or nest.paths[writer] != path[:depth]:
        return None
    start, stop = nest.positions[writer], nest.positions[reader]
    if len(path) > depth:
        stop = nest.positions[path[depth].statements[-1]] + 1
    changed = {statement.writes for statement in nest.statements[start:stop]}
    is_set = start < nest.positions[reader] and reader.region.is_subset(writer.region)
    return writer if is_set and changed.isdisjoint(writer.reads) else None


def inlined(nest: Nest, reader: Statement, expr: Expr) -> Expr:
    """An expression of `reader`, with the values of the scalar temporaries that it reads."""

    def rule(node: Expr) -> Expr | None:
        writer = definition(nest, node.name, reader) if isinstance(node, p.Variable) else None
        return None if writer is None else rewrite(writer.value, rule)

    return rewrite(expr, rule)


def loops_used(nest: Nest, expr: Expr) -> set[str]:
    """The loops along which an expression may change. A scalar does so in those that set it."""
    names = free_names(expr)
    scalars = [n for n in names if n in nest.temporaries and not nest.temporaries[n].shape]
    names.update(*map(nest.loops_around, scalars))
    return names & nest.tags.keys()


def split_operands(
    nest: Nest, term: Expr, rows: Collection[str], columns: Collection[str]
) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
    """The largest parts of a term that use only rows, and those that use only columns."""
    sides: tuple[list[Expr], list[Expr]] = ([], [])

    def visit(node: Expr, is_added: bool = False) -> None:
        used = loops_used(nest, node)
        in_rows, in_columns = not used.isdisjoint(rows), not used.isdisjoint(columns)
        # The sign of a subtraction stays behind: on its own, `-b` might wrap around.
        if (in_rows and in_columns) or (is_added and is_negative_product(node)):
            for position, operand in enumerate(() if is_reference(node) else operands(node)):
                visit(operand, position > 0 and isinstance(node, p.Sum))
        elif (in_rows or in_columns) and not any(identical(node, x) for x in sides[in_columns]):
            sides[in_columns].append(node)

    visit(term)
    return tuple(sides[0]), tuple(sides[1])


def is_separable(
    nest: Nest, update: Statement, rows: Collection[str], columns: Collection[str]
) -> bool:
    """Whether an accumulation's operands can be computed ahead, each without one of the sides."""
    if update.accumulation is None or update.guards or nest.bound_variables(update):
        return False
    used = (loops_used(nest, leaf) for leaf in _leaves(update.accumulation.contribution))
    if any(loops.intersection(rows) and loops.intersection(columns) for loops in used):
        return False
    # A condition may be all that keeps an index that comes from data inside its array.
    uses = references(nest, update)
    return all(
        regions.to_affine(index, nest.integers) is not None
        for use in uses
        if not use.certain or use.region is not uses[-1].region
        for index in use.index
    )


def _leaves(expr: Expr) -> Iterator[Expr]:
    """The array elements, and the largest parts that have none, such as `cos(i*k)`."""
    if is_reference(expr) or not contains(expr, p.Subscript):
        yield expr
    else:
        for operand in operands(expr):
            yield from _leaves(operand)


def _result(nest: Nest, update: Statement) -> Expr | None:
    carriers = {update.writes}
    for statement in nest.statements[nest.positions[update] :]:
        if statement is update or not carriers.isdisjoint(statement.reads):
            if indices(statement.target):
                return statement.target
            carriers.add(statement.writes)
    return None


def is_rectangular(contraction: Contraction, inames: Collection[str] = ()) -> bool:
    """Whether the bounds of its row, column and depth loops, or of some, are independent."""
    own = {*contraction.rows, *contraction.columns, *contraction.depth}
    asked = set(inames or own)
    return regions.is_box(regions.without(contraction.update.region, own - asked), asked)
