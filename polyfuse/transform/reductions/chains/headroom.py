"""Keeping a weighted sum in range while its weights are not final.

Until the last block a weight lacks its division, and may rest on too small a maximum. So a partial
sum can reach the number of terms times the largest value, though the result is far smaller.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import TypeCast, type_cast
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.contractions import depth_loops
from polyfuse.analysis.types.assumptions import assume
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.dtypes import is_bfloat16
from polyfuse.ir.expressions import Expr, add, call, is_integer, multiply, name_of, subtract
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import NOT_FLOAT16
from polyfuse.transform.hardware.matching import exact_dtype, without_widening


def with_headroom(
    nest: Nest, update: Statement, term: Expr, scale: Expr, has_weight: Callable[[Expr], bool]
) -> Expr | None:
    """The term times the scale, or None if its values are too small to need that."""
    types, name = Model.of(nest).known_types, name_of(update.target)
    dtype = types.storage(name) if name in types.variables else None
    if dtype == np.float16:
        raise TransformError(f"{name!r} is float16, whose range is too small for a partial sum.")
    assume(name, NOT_FLOAT16)
    factors = list(term.children) if isinstance(term, p.Product) else [term]
    values = [n for n, factor in enumerate(factors) if not has_weight(factor)]
    exact = [exact_dtype(without_widening(factors[n], types), types) for n in values]
    if len(factors) == 2 and exact == [np.float16]:
        return None
    # A value is scaled as it is packed, at no cost. One of another type would change the sum's.
    alike = (n for n, own in zip(values, exact) if own is not None and own == dtype)
    chosen = next(alike, min(set(range(len(factors))).difference(values)))
    rounded = _in_bfloat16(factors[chosen], scale)
    factors[chosen] = p.Product((factors[chosen], scale)) if rounded is None else rounded
    return p.Product(tuple(factors)) if len(factors) > 1 else factors[0]


def scale_of(nest: Nest, update: Statement) -> Expr:
    """One over the least power of two that is no less than the number of terms."""
    lengths = []
    for iname in depth_loops(nest, update):
        values = regions.only(update.region, nest.sizes | {iname})
        first, last = (regions.outer_bound(values, iname, upper=end) for end in (False, True))
        if first is None or last is None:
            raise TransformError(f"No size bounds the loop {iname}.")
        lengths.append(add(subtract(last, first), 1))
    if is_integer(count := multiply(*lengths)):
        return 0.5 ** int(count - 1).bit_length()
    return call("exp2", p.Product((-1, call("ceil", call("log2", p.Max((count, 1)))))))


def _in_bfloat16(factor: Expr, scale: Expr) -> Expr | None:
    """A factor that is rounded to bfloat16, scaled first, so that tensor cores can take it."""
    if not isinstance(factor, TypeCast):
        return None
    dtype = factor.type.numpy_dtype
    if is_bfloat16(dtype):
        return type_cast(dtype, p.Product((factor.child, scale)))
    inner = _in_bfloat16(factor.child, scale)
    return None if inner is None else type_cast(dtype, inner)
