"""A value that passes through a variable may be converted there, or escape a conversion."""

from __future__ import annotations

from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.inputs import declared_dtypes
from polyfuse.analysis.types.assumptions import assume
from polyfuse.analysis.types.inference import converts, infer_types, models_of
from polyfuse.analysis.types.places import can_stand, is_held_exactly
from polyfuse.analysis.violations import Violation, abbreviated
from polyfuse.errors import PolyfuseError
from polyfuse.ir.conversions import is_index_mark, is_mark, label_of
from polyfuse.ir.expressions import Expr, identical, is_reference, name_of
from polyfuse.ir.nest import Nest, index_names
from polyfuse.ir.places import WHOLE_VALUE, Place, conditions_to_stand
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import EXACT_STORES, OutputOf, TypeLabel
from polyfuse.ir.variables import declared_dtype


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

    def unwrapped(
        self, nest: Nest, statement: Statement, other: Expr, place: Place, *, is_final: bool
    ) -> tuple[Expr, Place]:
        """One kernel reads what `statement` stored, where the other has `other` at `place`.

        This returns the part of `other` that must equal the stored expression, and its place.
        """
        name, is_converted = name_of(statement.target), False
        if _is_truth_mark(other) and not _is_truth_mark(statement.value):
            is_converted = self._storage(nest, name) == np.bool_
            other, place = (other.left.child, WHOLE_VALUE) if is_converted else (other, place)
        for _ in range(_wrappings(other) - _wrappings(statement.value)):
            if self._converts_like(other, nest, name):
                is_converted = True
            elif isinstance(other, TypeCast) or label_of(other) is not None:
                break
            place = WHOLE_VALUE if is_mark(other) else place.inside_cast(other.type.numpy_dtype)
            other = other.child
        if not is_converted:
            _require_lossless(nest, statement, place, is_final=is_final)
        return other, place

    def _converts_like(self, wrapping: Expr, nest: Nest, name: str) -> bool:
        if isinstance(wrapping, TypeCast):
            types = Model.of(nest).known_types
            is_strong = name in types.variables and not types.variables[name].weak
            return is_strong and types.storage(name) == wrapping.type.numpy_dtype
        label, model = label_of(wrapping), models_of(nest, name)[-1]
        if label == "":
            return len(nest.writers(name)) == 1 and bool(nest.arrays[name].tags_of_type(OutputOf))
        variable = self._after.arrays.get(model)
        return label is not None and variable is not None and TypeLabel(label) in variable.tags


def _is_truth_mark(expr: Expr) -> bool:
    """Whether it is how `keeping_meaning` converts to bool."""
    if not isinstance(expr, p.Comparison) or expr.operator != "!=" or not identical(expr.right, 0):
        return False
    return is_mark(expr.left) and not expr.left.prefix


def _wrappings(expr: Expr) -> int:
    is_wrapping = isinstance(expr, TypeCast) or (is_mark(expr) and not is_index_mark(expr))
    return 1 + _wrappings(expr.child) if is_wrapping else 0


def holds_exactly(nest: Nest, name: str, value: Expr, place: Place = WHOLE_VALUE) -> bool:
    """Whether a variable is known to hold `value` as it is, for a reader at `place`."""
    if not converts(nest, name):
        return True
    is_copy = is_reference(value) and name_of(value) in nest.arrays
    if is_copy and models_of(nest, name_of(value))[-1] == models_of(nest, name)[-1]:
        return True
    types = Model.of(nest).known_types
    if name not in types.variables:
        return False
    if types.variables[name].weak:
        return types.if_known(value) == types.variables[name]
    return is_held_exactly(value, types.storage(name), types, place)


def _require_lossless(nest: Nest, statement: Statement, place: Place, *, is_final: bool) -> None:
    """A variable that holds a value in only one of the kernels must hold it as it is."""
    name, value = name_of(statement.target), statement.value
    if name not in nest.temporaries:
        # Storing a buffer back converts as before.
        if is_final or (is_reference(value) and name_of(value) in nest.temporaries):
            return
        if declared_dtype(nest.arrays[name]) is None:
            assume(name, EXACT_STORES)
    if holds_exactly(nest, name, value, place):
        return
    detail = f"`{abbreviated(statement)}` converts its value in only one of the kernels."
    dtype, own = declared_dtype(nest.arrays[name]), Model.of(nest).known_types.if_known(value)
    # A test on small numbers would not see an integer wrap around.
    may_wrap_around = (
        dtype is not None
        and dtype.kind in "iu"
        and (own is None or own.is_integer)
        and not np.can_cast(np.int64 if own is None else own.dtype, dtype)
    )
    raise Violation(detail, proven=False, kind="order" if may_wrap_around else "expression")


def require_same_meaning(nest: Nest, statement: Statement, place: Place) -> None:
    """For a value that is stored in one kernel, and stands at `place` in the other."""
    types, value = Model.of(nest).known_types, statement.value
    if can_stand(value, types, place):
        return
    if types.if_known(value) is not None:
        where = "inside a subscript" if place.bits else "as a part of its reader"
        raise Violation(
            f"`{abbreviated(statement)}` may wrap around, which it would not {where}. "
            "Give its operands 64 bits, as with int64(...).",
            proven=False,
        )
    for name, condition in conditions_to_stand(value, place):
        if name not in index_names(nest):
            assume(name, condition)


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
    untyped = sorted(before.read & before.kernel.arg_dict.keys() - declared.keys() - before.sizes)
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
