"""Vector and struct types. A variable `x` of such a type is one variable for each field."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyopencl.array as cl_array
from pyopencl import cltypes
from pytools.tag import UniqueTag, tag_dataclass

from polyfuse.errors import ArgumentError
from polyfuse.ir.dtypes import DType


@tag_dataclass
class FieldOf(UniqueTag):
    """The variable is `whole[field]`."""

    whole: str
    field: str
    record: DType


def is_record(dtype: Any) -> bool:
    return bool(getattr(getattr(dtype, "numpy_dtype", dtype), "names", None))


def is_vector(dtype: DType) -> bool:
    return dtype in cltypes.vec_type_to_scalar_and_count


def fields_of(dtype: DType) -> list[str]:
    """A vector of three has a fourth field, which only pads it."""
    length = cltypes.vec_type_to_scalar_and_count[dtype][1] if is_vector(dtype) else None
    return list(dtype.names or ())[:length]


def field_named(dtype: DType, name: str) -> str | None:
    """A vector's `s0` is its `x`."""
    fields: Any = dtype.fields
    return next((f for f in fields_of(dtype) if name in fields and fields[f] == fields[name]), None)


def field_of(name: str, tag: FieldOf, whole: Any) -> Any:
    """A view of one field of an array, or one field of a scalar."""
    if getattr(whole, "dtype", None) != tag.record:
        found = getattr(whole, "dtype", type(whole).__name__)
        raise ArgumentError(
            f"{tag.whole!r} must have the fields {', '.join(fields_of(tag.record))} of its "
            f"declared dtype, but it is {found}. Or pass each field, as in {name}=..."
        )
    if not isinstance(whole, cl_array.Array):
        return whole[tag.field]
    dtype, offset = whole.dtype.fields[tag.field][:2]
    place = {"strides": whole.strides, "data": whole.base_data, "offset": whole.offset + offset}
    return cl_array.Array(whole.queue, whole.shape, dtype, events=whole.events, **place)


def packed(parts: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """`values`, with a new array of records in the place of the arrays of its fields."""
    result: dict[str, Any] = {}
    queues = {}
    for name, value in values.items():
        if not isinstance(tag := parts.get(name), FieldOf):
            result[name] = value
            continue
        if isinstance(value, cl_array.Array):
            queues[tag.whole], value = value.queue, fetched(value)
        if tag.whole not in result:
            result[tag.whole] = np.zeros(value.shape, tag.record)
        result[tag.whole][tag.field] = value
    return result | {name: cl_array.to_device(q, result[name]) for name, q in queues.items()}


def fetched(array: Any) -> Any:
    """A PyOpenCL array on the host. Its own `get` takes only contiguous ones."""
    if array.flags.forc:
        return array.get()
    place = {"data": array.base_data, "events": array.events}
    memory = cl_array.Array(array.queue, array.base_data.size, np.uint8, **place).get()
    return np.ndarray(array.shape, array.dtype, memory, array.offset, array.strides)
