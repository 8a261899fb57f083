"""Replacing scalar arguments by values."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import ValueArg
from polyfuse.adapter.domains import with_sets
from polyfuse.errors import KernelError, unknown_name
from polyfuse.ir import regions
from polyfuse.ir.conversions import as_value, is_mark, is_negative_product
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import (
    Expr,
    Index,
    indices,
    is_constant,
    is_integer,
    is_reference,
    literal,
    rewrite,
    simplify_index,
    substitute,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import index_names
from polyfuse.ir.variables import map_layout


def _literal(kernel: Kernel, name: str, value: Any) -> Any:
    """The value in the type that the argument has in arithmetic."""
    scalars = {arg.name: arg for arg in kernel.entry.args if isinstance(arg, ValueArg)}
    if name not in scalars:
        raise KernelError(unknown_name("scalar argument", name, scalars))
    is_size = name in kernel.nest.sizes
    if not (is_integer(value) if is_size else is_constant(value)):
        wanted = "an integer" if is_size else "a number"
        raise KernelError(f"The value of {name!r} must be {wanted}, not {value!r}.")
    if name in index_names(kernel.nest):
        return Index(value)
    if scalars[name].dtype is None:
        return literal(value)
    dtype = scalars[name].dtype.numpy_dtype
    is_too_large = is_size and not np.iinfo(dtype).min <= int(value) <= np.iinfo(dtype).max
    if is_too_large or (np.iscomplexobj(value) and dtype.kind != "c"):
        raise KernelError(f"{name!r} is {dtype}, which can't hold {value!r}.")
    return literal(dtype.type(value))


def fix_values(kernel: Kernel, values: Mapping[str, Any]) -> Kernel:
    values = {name: _literal(kernel, name, value) for name, value in values.items()}
    sizes = {name: int(value) for name, value in values.items() if name in kernel.nest.sizes}
    assumptions = regions.substitute(kernel.nest.assumptions, sizes).coalesce()
    if assumptions.is_empty():
        raise KernelError(
            f"{', '.join(f'{name}={value}' for name, value in sizes.items())} breaks the "
            f"assumption {regions.to_condition(kernel.nest.assumptions)}."
        )

    def fixed(expr: Expr) -> Expr:
        return simplify_index(substitute(expr, sizes))

    def with_literals(expr: Expr, hidden: Collection[str] = ()) -> Expr:
        typed = {name: value for name, value in values.items() if name not in hidden}
        # In a subscript every integer is wide.
        plain = {name: sizes.get(name, value) for name, value in typed.items()}

        def rule(node: Expr) -> Expr | None:
            if isinstance(node, p.Sum):
                first, *terms = node.children
                return p.Sum((rewrite(first, rule), *map(term_with_literals, terms)))
            if not is_reference(node):
                return None
            return rewrite(node, index_rule) if indices(node) else substitute(node, typed)

        def index_rule(node: Expr) -> Expr | None:
            if is_mark(node):
                return rewrite(node, rule)
            return plain.get(node.name) if isinstance(node, p.Variable) else None

        def term_with_literals(term: Expr) -> Expr:
            # `a + c*b` must not become a subtraction, which would widen `b` before it negates.
            new = rewrite(term, rule)
            return as_value(new) if is_negative_product(new) > is_negative_product(term) else new

        return rewrite(expr, rule)

    draft = Draft(kernel)
    draft.update(lambda item: item.with_regions(lambda own: regions.substitute(own, sizes)))
    draft.update(lambda item: item.mapped(with_literals))
    for name, rule in draft.rules.items():
        draft.rules[name] = replace(rule, expression=with_literals(rule.expression, rule.arguments))
    draft.args = [map_layout(arg, fixed) for arg in draft.args if arg.name not in values]
    draft.temporaries = {name: map_layout(tv, fixed) for name, tv in draft.temporaries.items()}
    result = draft.build()
    return result.with_entry(with_sets(result.entry, assumptions=assumptions.get_basic_sets()[0]))
