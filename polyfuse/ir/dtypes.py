"""What NumPy's dtypes don't say of bfloat16, which `ml_dtypes` adds as a type of kind "V"."""

from __future__ import annotations

from abc import ABCMeta
from typing import Any, TypeAlias

import numpy as np

from polyfuse.extras import require

DType: TypeAlias = np.dtype[Any]

_SINGLE = np.dtype(np.float32)


class _Bfloat16(metaclass=ABCMeta):  # noqa: B024
    """Stands for `ml_dtypes.bfloat16` in `isinstance`, with no import."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return other.__name__ == "bfloat16" and issubclass(other, np.generic)


Bfloat16: Any = _Bfloat16
NUMPY_NUMBERS: tuple[Any, ...] = (np.number, np.bool_, Bfloat16)


def _ml_dtypes() -> Any:
    return require("ml_dtypes", extra="bfloat16", purpose="bfloat16")


def as_dtype(spelling: Any) -> DType:
    """`np.dtype`, which knows the name "bfloat16" only once `ml_dtypes` is imported."""
    is_named = isinstance(spelling, str) and spelling == "bfloat16"
    return np.dtype(_ml_dtypes().bfloat16 if is_named else spelling)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and issubclass(dtype.type, Bfloat16)


def is_half(dtype: DType) -> bool:
    """Whether it is float16 or bfloat16, which are stored in 16 bits and computed in float32."""
    return dtype.type is np.float16 or is_bfloat16(dtype)


def widened(dtype: DType) -> DType:
    """The type in which its values are computed."""
    return _SINGLE if is_half(dtype) else dtype


def kind_of(dtype: DType) -> str:
    return "f" if is_bfloat16(dtype) else dtype.kind


def is_inexact(dtype: DType) -> bool:
    return kind_of(dtype) in "fc"


def is_supported(dtype: DType) -> bool:
    """Whether it is a number that devices have, in either byte order."""
    return kind_of(dtype) in "biufc" and dtype.itemsize <= (16 if dtype.kind == "c" else 8)


def finfo(dtype: DType) -> Any:
    return _ml_dtypes().finfo(dtype) if is_bfloat16(dtype) else np.finfo(dtype)
