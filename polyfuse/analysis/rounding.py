"""A value that passes through a variable of a declared type may be rounded there."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.inputs import declared_dtypes
from polyfuse.analysis.types import declared_dtype, infer_types
from polyfuse.analysis.violations import Violation, abbreviated
from polyfuse.errors import PolyfuseError
from polyfuse.kernel.expressions import Expr, free_names, is_reference, name_of, operands, walk
from polyfuse.kernel.nest import Nest
from polyfuse.kernel.statements import Statement

_WRAPPING = (p.Sum, p.Product, p.Power, p.LeftShift, p.BitwiseNot)
_REDUCING = (p.Remainder, p.FloorDiv, p.RightShift)


class RoundingCheck:
    """Makes sure that a transform neither adds nor drops a conversion."""

    def __init__(self, before: Nest, after: Nest) -> None:
        self._before, self._after = before, after

    def _storage(self, nest: Nest, name: str) -> Any:
        declared = declared_dtype(nest.arrays[name])
        types = Model.of(nest).types if declared is None else None
        return declared if types is None else types.storage(name)

    def require_same_storage(self, new: Statement, old: Statement) -> None:
        """Counterparts must store their values in the same type."""
        sides = ((self._after, name_of(new.target)), (self._before, name_of(old.target)))
        declared, was_declared = (declared_dtype(nest.arrays[name]) for nest, name in sides)
        if str(declared) == str(was_declared):
            return
        now, then = (self._storage(nest, name) for nest, name in sides)
        if now is not None and then is not None and now != then:
            detail = f"`{abbreviated(old)}` stored {then}, and would store {now}."
            raise Violation(detail, proven=False, kind="expression")

    def require_lossless(self, nest: Nest, statement: Statement, *, is_final: bool) -> None:
        """A variable that holds a value in only one of the kernels must hold it as it is."""
        name, value = name_of(statement.target), statement.value
        declared = declared_dtype(nest.arrays[name])
        is_copy = is_reference(value) and name_of(value) in nest.arrays
        # A call sets the type of an output that has none. Storing a buffer back converts as before.
        if name in nest.temporaries:
            if declared is None:
                return
        elif is_final or (is_copy and name_of(value) in nest.temporaries):
            return
        if is_copy:
            actual = self._storage(nest, name_of(value))
        else:
            kind = types.of(value) if (types := Model.of(nest).types) else None
            actual = kind and kind.dtype
        if declared is None or str(actual) != str(declared):
            detail = f"`{abbreviated(statement)}` converts its value in only one of the kernels."
            raise Violation(detail, proven=False, kind="expression")


def has_hash(nest: Nest, index: Expr) -> bool:
    """Whether it divides or shifts arithmetic on data, where wrapping around is often meant."""
    return any(_data_arithmetic(nest, node) for node in walk(index) if isinstance(node, _REDUCING))


def require_no_wrapping(nest: Nest, statement: Statement) -> None:
    """For a value that moves into or out of a subscript, where small integers don't wrap around.

    A test on small inputs would not see the difference.
    """
    if not (nodes := _data_arithmetic(nest, statement.value)):
        return
    declared = declared_dtypes(nest)
    untyped = _untyped_inputs(nest, declared)
    # A neighbour's index, as in `ix[i] + 1`, is no hash. It has room in 32 bits.
    is_offset = all(_is_offset(nest, node) for node in nodes)
    least, enough = (np.int32, 4) if is_offset else (np.int8, 8)
    assumed = {name: least if name in nest.arrays else np.int64 for name in untyped}
    try:
        types = infer_types(nest, assumed | declared)
    except PolyfuseError:
        return
    kinds = filter(None, map(types.of, nodes))
    if any(kind.is_integer and kind.dtype.itemsize < enough for kind in kinds):
        detail = (
            f"`{abbreviated(statement)}` may wrap around, which it would not inside a subscript. "
            "Give its operands 64 bits, as with int64(...)."
        )
        raise Violation(detail, proven=False)


def _is_offset(nest: Nest, node: Expr) -> bool:
    data = [term for term in operands(node) if not free_names(term).isdisjoint(nest.arrays)]
    return isinstance(node, p.Sum) and len(data) == 1 and is_reference(data[0])


def _data_arithmetic(nest: Nest, expr: Expr) -> list[Expr]:
    nodes = (node for node in _outside_subscripts(expr) if isinstance(node, _WRAPPING))
    return [node for node in nodes if not free_names(node).isdisjoint(nest.arrays)]


def _outside_subscripts(expr: Expr) -> Iterator[Expr]:
    if not is_reference(expr):
        yield expr
        for operand in operands(expr):
            yield from _outside_subscripts(operand)


def _untyped_inputs(nest: Nest, declared: Mapping[str, Any]) -> list[str]:
    read = frozenset().union(*(statement.reads for statement in nest.statements))
    return sorted(read & nest.kernel.arg_dict.keys() - declared.keys() - nest.sizes)


def retyping(before: Nest, after: Nest) -> Violation | None:
    """Even a write that nothing reads widens a variable, so adding or dropping one may matter.

    A type is the widest of those that flow in. So each untyped input is widened in turn.
    """
    inferred = [
        name
        for name in sorted(before.written & after.written - before.accumulators.keys())
        if all(declared_dtype(nest.arrays[name]) is None for nest in (before, after))
    ]
    declared = declared_dtypes(after)
    untyped = _untyped_inputs(before, declared)
    narrow = dict.fromkeys(untyped, np.int8) | declared
    for wide in [{}, *({name: np.float64} for name in untyped)] if inferred else ():
        try:
            old, new = (infer_types(nest, narrow | wide) for nest in (before, after))
        except PolyfuseError:
            continue
        for name in (name for name in inferred if old.storage(name) != new.storage(name)):
            detail = f"{name!r} may be {new.storage(name)} where it was {old.storage(name)}."
            return Violation(detail, proven=False, kind="expression")
    return None
