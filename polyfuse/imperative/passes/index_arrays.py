"""One pass over an array of indices picks a copy of a whole nest that doesn't check them.

If any element is out of range or counts from the end, used or not, the nest runs as it was. The
pass is made before the outermost loop that leaves the array alone.
"""

from __future__ import annotations

from typing import NamedTuple, TypeGuard

from polyfuse.imperative.ir.blocks import (
    allocated_in,
    contains,
    expressions_in,
    splice,
    walk,
    with_values,
    written_in,
)
from polyfuse.imperative.ir.buffers import Buffer, Input, Numbering, may_alias
from polyfuse.imperative.ir.expressions import (
    BOOL,
    FALSE,
    INDEX,
    REAL,
    TRUE,
    Expr,
    Load,
    all_of,
    as_wrapped,
    cast,
    compare,
    constant,
    example_of,
    fits,
    is_an_index,
    is_inside,
    limits,
    loads_of,
    product,
    variables_of,
)
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Block,
    EndlessLoop,
    For,
    Handover,
    If,
    Label,
    Let,
)
from polyfuse.imperative.passes.dependences import private_to
from polyfuse.imperative.passes.work import work_of

_WORK_PER_INDEX = 20
"""With less, as in one sparse product, to read the indices twice costs more than the checks."""


class _Place(NamedTuple):
    block: Block
    loop: EndlessLoop


class _Probe(NamedTuple):
    is_counted_from_start: Expr
    """It is false too where finding out would not pay."""
    largest: Expr


def check_index_arrays(body: Block, numbers: Numbering) -> None:
    _Checker(numbers).visit(body, ())


class _Checker:
    def __init__(self, numbers: Numbering) -> None:
        self._numbers = numbers
        self._probes: dict[tuple[EndlessLoop, Buffer], _Probe] = {}

    def visit(self, block: Block, around: tuple[_Place, ...]) -> None:
        for each in list(block):
            places = (*around, _Place(block, each)) if isinstance(each, EndlessLoop) else around
            if isinstance(each, For) and not contains(each.body, Label | Handover):
                self._version(each, places)
            else:
                for inner in each.blocks:
                    self.visit(inner, places)

    def _version(self, loop: For, places: tuple[_Place, ...]) -> None:
        values, limits_needed = _unchecked(loop)
        tests: list[Expr] = []
        for array, extent in limits_needed:
            place = next(each for each in places if _is_fixed(array, each.loop))
            if (place.loop, array) not in self._probes:
                self._probes[place.loop, array] = self._probe(array, place)
            is_plain, largest = self._probes[place.loop, array]
            tests += is_plain, compare("less", cast(largest, INDEX), extent)
        if all_of(*tests) not in (TRUE, FALSE):
            versions = If(all_of(*tests), with_values([loop], values), [loop], line=loop.line)
            splice(places[-1].block, loop, [versions])

    def _probe(self, array: Buffer, place: _Place) -> _Probe:
        # They are found on entry, and a later call's array may be a constant's changing copy.
        if isinstance(array, Input) and array.extremes and not array.overlapping:
            least, most = array.extremes()
            return _Probe(compare("greater_equal", least, 0), most)
        numbers, dtype, size, loop = self._numbers, array.dtype, product(array.shape), place.loop
        pays = compare("less_equal", cast(_WORK_PER_INDEX * size, REAL), work_of(loop))
        # Only a loop over steps is likely to use each index more often in another call.
        if isinstance(loop, For) and loop.is_independent and example_of(pays) is False:
            return _Probe(FALSE, 0)
        low, high = (numbers.variable(stem, dtype) for stem in ("low", "high"))
        at, is_plain = numbers.counter("at"), numbers.variable("is_plain", BOOL)
        element = Load(numbers.flattened(array), [at])
        updates: Block = [Accumulate(low, "minimum", element), Accumulate(high, "maximum", element)]
        probe: Block = [Let(each, constant(0, dtype)) for each in (low, high)]
        probe.append(If(pays, [For(updates, at, 0, size, True, line=loop.line)]))
        probe.append(Let(is_plain, all_of(pays, compare("greater_equal", cast(low, INDEX), 0))))
        splice(place.block, loop, [*probe, loop])
        return _Probe(is_plain, high)


def _unchecked(loop: For) -> tuple[dict[Expr, Expr], dict[tuple[Buffer, Expr], None]]:
    """What simplifies if each of some arrays has only indices from 0 to below an extent."""
    lets, own = [x for x in walk(loop.body) if isinstance(x, Let)], private_to(loop)
    nodes = list(walk_expression(*expressions_in(loop.body)))
    named: dict[Expr, Expr] = {x: x for x in nodes}
    named.update((each.variable, each.value) for each in lets)
    loads = {cast(name, INDEX): x for name, x in named.items() if _is_an_index(x)}
    arrays = {x for x in {each.buffer for each in loads.values()} if _is_fixed(x, loop)}
    sources = {index: load.buffer for index, load in loads.items() if load.buffer in arrays}
    values: dict[Expr, Expr] = {}
    needed: dict[tuple[Buffer, Expr], None] = {}
    for node in nodes:
        index, extent = as_wrapped(node) or (0, 0)
        if index in sources and own.isdisjoint(variables_of(extent)) and not loads_of(extent):
            values[node], needed[sources[index], extent] = index, None
    for let in (each for each in lets if each.value in values):
        values[is_inside(let.variable, as_wrapped(let.value)[1])] = TRUE  # type: ignore[index]
    for index, source in sources.items():
        for extent in (extent for array, extent in needed if array is source):
            values[is_an_index(index, extent)] = TRUE
    return values, needed


def _is_an_index(value: Expr) -> TypeGuard[Load]:
    return isinstance(value, Load) and value.dtype.kind in "iu" and fits(limits(value.dtype), INDEX)


def _is_fixed(array: Buffer, loop: EndlessLoop) -> bool:
    """And all of it can be read. That of a constant size may be on the stack, and unset."""
    is_whole = type(array) is Input or (type(array) is Buffer and variables_of(*array.shape))
    is_written = any(may_alias(array, each) for each in written_in(loop.body))
    is_new = array in allocated_in(walk(loop.body))
    return bool(is_whole) and array.is_dense and not is_written and not is_new
