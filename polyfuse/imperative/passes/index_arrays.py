"""One pass over an array of indices picks a copy of a whole nest that doesn't check them.

If any element is out of range or counts from the end, used or not, the nest runs as it was.
"""

from __future__ import annotations

from polyfuse.imperative.ir.buffers import Buffer, Input, Numbering, may_alias
from polyfuse.imperative.ir.expressions import (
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
    fits,
    is_inside,
    limits,
    loads_of,
    product,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Block,
    EndlessLoop,
    For,
    Handover,
    If,
    Label,
    Let,
    contains,
    splice,
    walk,
    with_values,
    written_in,
)
from polyfuse.imperative.passes.dependences import private_to
from polyfuse.imperative.passes.work import work_of

_WORK_PER_INDEX = 20
"""With less, as in one sparse product, to read the indices twice costs more than the checks."""


def check_index_arrays(block: Block, numbers: Numbering) -> None:
    for statement in list(block):
        if isinstance(statement, For):
            splice(block, statement, _versions(statement, numbers))
        for inner in () if isinstance(statement, EndlessLoop) else statement.blocks:
            check_index_arrays(inner, numbers)


def _versions(loop: For, numbers: Numbering) -> Block:
    if contains(loop.body, Label | Handover):
        return [loop]
    lets = [each for each in walk(loop.body) if isinstance(each, Let)]
    written, own = written_in(loop.body), private_to(loop)
    sources: dict[Expr, Buffer] = {}
    named: dict[Expr, Expr] = {load: load for each in lets for load in each.loads}
    for name, load in (named | {each.variable: each.value for each in lets}).items():
        if isinstance(load, Load) and _is_fixed_index_array(load.buffer, written):
            sources[cast(name, INDEX)] = load.buffer
    values: dict[Expr, Expr] = {}
    extents: dict[Buffer, dict[Expr, None]] = {}
    for let in lets:
        index, extent = as_wrapped(let.value) or (0, 0)
        if index in sources and own.isdisjoint(variables_of(extent)) and not loads_of(extent):
            values |= {let.value: index, is_inside(let.variable, extent): TRUE}
            extents.setdefault(sources[index], {})[extent] = None
    if not extents:
        return [loop]
    result: Block = []
    tests = [_probe(array, [*extents[array]], loop, result, numbers) for array in extents]
    return [*result, If(all_of(*tests), with_values([loop], values), [loop], line=loop.line)]


def _is_fixed_index_array(buffer: Buffer, written: list[Buffer]) -> bool:
    is_index = buffer.dtype.kind in "iu" and fits(limits(buffer.dtype), INDEX)
    is_plain = type(buffer) is Input and buffer.is_dense
    return is_index and is_plain and not any(may_alias(buffer, each) for each in written)


def _probe(
    array: Buffer, extents: list[Expr], loop: For, result: Block, numbers: Numbering
) -> Expr:
    """Whether all is in range. It is false too where finding out would not pay."""
    dtype, size = array.dtype, product(array.shape)
    low, high = (numbers.variable(stem, dtype) for stem in ("low", "high"))
    at = numbers.counter("at")
    element = Load(numbers.flattened(array), [at])
    updates: Block = [Accumulate(low, "minimum", element), Accumulate(high, "maximum", element)]
    pays = compare("less_equal", cast(_WORK_PER_INDEX * size, REAL), work_of(loop))
    result += (Let(each, constant(0, dtype)) for each in (low, high))
    result.append(If(pays, [For(updates, at, 0, size, True, line=loop.line)]))
    below = (compare("less", cast(high, INDEX), extent) for extent in extents)
    return all_of(pays, compare("greater_equal", cast(low, INDEX), 0), *below)
