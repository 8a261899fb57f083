"""Whether a value keeps its meaning at another `Place`, at the types that are known."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast, type_cast
from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.promotion import Type
from polyfuse.ir.conversions import as_value, is_negative_product
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr, is_constant, operands
from polyfuse.ir.places import MODULAR, Place, bits_needed, may_wrap, operations


def keeping_meaning(
    written: Expr, value: Expr, dtype: np.dtype[Any] | None, types: Types, place: Place
) -> Expr:
    """`written`, which expands to `value`, with the meaning of a variable that was set to it.

    `dtype` is the variable's, unless that follows from the value.
    """
    if dtype is None or is_held_exactly(value, dtype, types, place):
        # A value that wraps around into an array might leave it if it were widened.
        if can_stand(value, types, replace(place, bits=place.bits and 64)):
            return written
        type_ = types.if_known(value)
        if type_ is None or type_.weak or not type_.is_integer or place.is_cast:
            return as_value(written)
        # Unlike a mark, a cast says the same to loopy.
        dtype = type_.dtype
    if dtype.kind == "b":
        # Loopy has no cast to it.
        return p.Comparison(as_value(written), "!=", 0)
    is_plain = can_stand(value, types, place.inside_cast(dtype))
    return type_cast(dtype, written if is_plain else as_value(written))


def is_held_exactly(value: Expr, dtype: np.dtype[Any], types: Types, place: Place) -> bool:
    """Whether a reader at `place` can't tell `value` from its copy in a `dtype` variable."""
    type_ = types.if_known(value)
    if type_ is None:
        return False
    if place.bits and type_.is_integer and dtype.kind in "iu":
        holds_index = type_.weak and 8 * dtype.itemsize >= place.bits
        if dtype != np.uint64 and (holds_index or np.can_cast(type_.dtype, dtype)):
            return True
    # A float16 is computed in float32, and rounded only when it is stored.
    return type_ == Type(dtype) and (not is_half(dtype) or types.is_in_memory(value))


def can_stand(value: Expr, types: Types, place: Place) -> bool:
    """Whether `value` is known to mean at `place` what it means as a statement's whole value."""
    if place.is_exponent and is_constant(value) and not isinstance(value, complex) and value < 0:
        return False
    if place.is_added and is_negative_product(value):
        type_ = types.if_known(value)
        if type_ is None or not negates_exactly(type_):
            return False
    bits = bits_needed(value, place)
    return not bits or all(_ignores_widening(node, types, bits) for node in operations(value))


def negates_exactly(type_: Type) -> bool:
    return not type_.is_integer or type_.dtype == np.int64


def _ignores_widening(node: Expr, types: Types, bits: int) -> bool:
    own = types.if_known(node)
    if own is None:
        return False
    widened = [x for x in map(types.of, operands(node)) if x and x.is_integer and not x.weak]
    if not widened or (isinstance(node, TypeCast) and own.is_integer):
        return True
    if own.kind in "fc" or any(x.dtype == np.uint64 for x in widened):
        return isinstance(node, MODULAR) and own.is_integer and bits <= 32
    return not may_wrap(node) or 8 * own.dtype.itemsize >= bits
