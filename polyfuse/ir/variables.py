"""The declarations of arguments and temporaries."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from pytools.tag import Tag

from polyfuse.adapter import TemporaryVariable, auto
from polyfuse.ir.expressions import Expr, add, multiply
from polyfuse.ir.type_tags import DefaultsTo, TypedLike


def with_shape(array: Any, shape: tuple[Expr, ...], order: str | None = None) -> Any:
    """A copy of a loopy array with another shape, and the strides that go with it."""
    order = order or array.order or "C"
    changes: dict[str, Any] = {"shape": shape, "dim_tags": None, "order": order}
    if array.dim_names is not None and len(array.dim_names) != len(shape):
        changes["dim_names"] = None
    if isinstance(array, TemporaryVariable):
        changes.update(base_indices=(0,) * len(shape), storage_shape=None)
    return array.copy(**changes)


def has_shape(array: Any) -> bool:
    return isinstance(array.shape, tuple) and not any(extent is None for extent in array.shape)


def declared_dtype(variable: Any) -> np.dtype[Any] | None:
    return None if variable.dtype in (None, auto) else variable.dtype.numpy_dtype


def flat_index(array: Any, index: Sequence[Expr]) -> Expr:
    """How many elements lie before that one in memory."""
    return add(0, *(multiply(tag.stride, at) for tag, at in zip(array.dim_tags or (), index)))


def map_layout(variable: Any, function: Callable[[Expr], Expr]) -> Any:
    """With `function` applied to all that names sizes: shape, strides, offset and default."""
    for tag in variable.tags_of_type(DefaultsTo):
        variable = variable.copy(tags=variable.tags - {tag} | {DefaultsTo(function(tag.value))})
    if not isinstance(getattr(variable, "shape", None), tuple):
        return variable
    strides = tuple(tag.copy(stride=function(tag.stride)) for tag in variable.dim_tags or ())
    shape, offset = tuple(map(function, variable.shape)), function(variable.offset)
    return variable.copy(shape=shape, dim_tags=strides, offset=offset)


def temporary_like(
    variable: Any, name: str, shape: Sequence[Expr] = (), *, is_wide: bool = False
) -> Any:
    """It has the variable's type, whenever that becomes known.

    With `is_wide`, a float's type is left to inference, which keeps a float16 total in float32.
    """
    dtype = declared_dtype(variable)
    is_declared = dtype is not None and (not is_wide or dtype.kind in "iu")
    like = frozenset([TypedLike(variable.name)])
    return TemporaryVariable(name, variable.dtype if is_declared else None, tuple(shape), tags=like)


def map_variables(entry: Any, function: Callable[[Any], Any]) -> Any:
    """The loopy kernel with `function` applied to its arguments and its temporaries."""
    temporaries = {name: function(each) for name, each in entry.temporary_variables.items()}
    return entry.copy(args=list(map(function, entry.args)), temporary_variables=temporaries)


def tagged(variable: Any, *tags: Tag) -> Any:
    """Loopy's method of this name fails on a `ValueArg`."""
    return variable.copy(tags=variable.tags.union(tags)) if tags else variable


def with_variable_tags(entry: Any, added: Mapping[str, Iterable[Tag]]) -> Any:
    """The loopy kernel with more tags on some arguments and temporaries."""

    return map_variables(entry, lambda variable: tagged(variable, *added.get(variable.name, ())))
