"""Replacing scalar arguments by values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import loopy as lp
import numpy as np

from polyfuse.errors import KernelError, unknown_name
from polyfuse.kernel import regions
from polyfuse.kernel.draft import Draft, Item
from polyfuse.kernel.expressions import Expr, is_constant, is_integer, simplify_index, substitute
from polyfuse.kernel.kernel import Kernel


def checked_values(kernel: Kernel, values: Mapping[str, Any]) -> dict[str, Any]:
    """The values as literals of the arguments' types."""
    scalars = {arg.name: arg for arg in kernel.entry.args if isinstance(arg, lp.ValueArg)}
    result = {}
    for name, value in values.items():
        if name not in scalars:
            raise KernelError(unknown_name("scalar argument", name, scalars))
        is_size = name in kernel.nest.sizes
        if not (is_integer(value) if is_size else is_constant(value)):
            wanted = "an integer" if is_size else "a number"
            raise KernelError(f"The value of {name!r} must be {wanted}, not {value!r}.")
        dtype = scalars[name].dtype
        if is_size:
            value = int(value)
        elif dtype is not None:
            value = np.dtype(dtype.numpy_dtype).type(value)
        result[name] = value
    return result


def fix_values(kernel: Kernel, values: Mapping[str, Any]) -> Kernel:
    values = checked_values(kernel, values)
    sizes = {name: value for name, value in values.items() if name in kernel.nest.sizes}
    assumptions = regions.substitute(kernel.nest.assumptions, sizes).coalesce()
    if assumptions.is_empty():
        raise KernelError(
            f"{', '.join(f'{name}={value}' for name, value in sizes.items())} breaks the "
            f"assumption {regions.to_condition(kernel.nest.assumptions)}."
        )

    def fixed(expr: Expr) -> Expr:
        return simplify_index(substitute(expr, sizes))

    def resized(array: Any) -> Any:
        if not isinstance(getattr(array, "shape", None), tuple):
            return array
        strides = [tag.copy(stride=fixed(tag.stride)) for tag in array.dim_tags or ()]
        return array.copy(shape=tuple(map(fixed, array.shape)), dim_tags=tuple(strides))

    draft = Draft(kernel)
    draft.items = [
        Item(item.insn, {s: regions.substitute(r, sizes) for s, r in item.regions.items()}).mapped(
            lambda expr: substitute(expr, values)
        )
        for item in draft.items
    ]
    for name, rule in draft.rules.items():
        free = {key: value for key, value in values.items() if key not in rule.arguments}
        draft.rules[name] = replace(rule, expression=substitute(rule.expression, free))
    draft.args = [resized(arg) for arg in draft.args if arg.name not in values]
    draft.temporaries = {name: resized(tv) for name, tv in draft.temporaries.items()}
    result = draft.build()
    return result.with_entry(result.entry.copy(assumptions=assumptions.get_basic_sets()[0]))
