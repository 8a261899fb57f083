"""Literals with explicit types, for loopy, which takes a bare float for single precision."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.ir.dtypes import is_inexact, is_supported, widened
from polyfuse.ir.expressions import Expr, name_of, rewrite
from polyfuse.ir.nest import Nest
from polyfuse.ir.ordering import hoisted
from polyfuse.ir.reductions import HIGHEST, LOWEST
from polyfuse.ir.type_tags import TypedLike
from polyfuse.ir.variables import declared_dtype


def data_type(nest: Nest, names: Iterable[str]) -> np.dtype[Any] | None:
    """The common type of the data that `names` come from, if all of it has declared types.

    For names that come from no data, it is that of all the kernel's inputs.
    """
    data = {**nest.kernel.arg_dict, **nest.temporaries}
    data = {name: variable for name, variable in data.items() if name not in nest.sizes}

    def sources(name: str) -> set[str]:
        if declared_dtype(data[name]) is not None:
            return set()
        models = {tag.name for tag in data[name].tags_of_type(TypedLike)}
        return models.union(*(writer.reads for writer in nest.writers(name))) & data.keys()

    seen = set(hoisted(data.keys() & names, sources))
    if any(declared_dtype(data[name]) is None for name in seen - nest.written):
        return None
    found = [dtype for name in sorted(seen) if (dtype := declared_dtype(data[name])) is not None]
    numbers = [dtype for dtype in found if is_supported(dtype)]
    floating = [dtype for dtype in numbers if is_inexact(dtype)]
    if numbers:
        return np.result_type(*(floating or numbers))
    inputs = nest.kernel.arg_dict.keys() - nest.written - nest.sizes
    return None if inputs <= seen else data_type(nest, inputs | seen)


def with_typed_literals(expr: Expr, dtype: np.dtype[Any] | None) -> Expr:
    """`expr` with literals that are precise enough for arithmetic on `dtype`."""
    is_double = dtype is not None and widened(dtype) not in (np.float32, np.complex64)

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, p.Call) and name_of(node) in (LOWEST, HIGHEST):
            if dtype is not None and dtype.kind in "iu":
                ends = np.iinfo(dtype)
                return dtype.type(ends.min if name_of(node) == LOWEST else ends.max)
            return rule(-np.inf if name_of(node) == LOWEST else np.inf)
        if type(node) is float and not np.isfinite(node):
            # Loopy prints these as Python does, which is not C.
            return p.Quotient(np.float32(0 if np.isnan(node) else np.sign(node)), np.float32(0))
        if is_double and type(node) in (float, complex):
            return np.float64(node) if type(node) is float else np.complex128(node)
        return None

    return rewrite(expr, rule)
