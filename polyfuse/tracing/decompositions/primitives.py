"""What a decomposition may ask of the tracer or of a segment, and the table of decompositions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np

from polyfuse.ir.dtypes import DType

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
"""By NumPy's function, or by `np.ufunc` and the name of a method."""
OUTSIDE = "Do it outside the function, and pass the result in."
Labels: TypeAlias = Sequence[Any]
"""A name for each axis, as in `einsum`."""


def decomposes(*functions: Any) -> Callable[[Any], Any]:
    def register(decomposition: Any) -> Any:
        DECOMPOSITIONS.update(dict.fromkeys(functions, decomposition))
        return decomposition

    return register


class Primitives(Protocol):
    """Ask these about lengths. To the tracer, reading `shape` means that a number is a size."""

    def array(self, value: Any) -> Any: ...

    def supported(self, dtype: Any) -> DType: ...

    def result_type(self, *values: Any) -> DType: ...

    def refusal(self, call: str, remedy: str) -> Exception: ...

    def apply(self, name: str, operands: Sequence[Any], types: Sequence[DType]) -> Any:
        """`types` has the type that each operand is converted to, and then that of the result."""

    def clip_bounds(self, low: Any, high: Any, own: DType, result: DType) -> tuple[Any, Any]:
        """For integers of the type `own`. A Python integer past its end has no effect."""

    def average(
        self,
        a: Any,
        axes: Sequence[int],
        summed: DType,
        dtype: DType,
        keepdims: Any,
        ddof: Any = None,
    ) -> Any:
        """A sum in the type `summed`, over the number of its terms less `ddof`."""

    def squared_magnitude(self, z: Any, /) -> Any:
        """Of complex numbers, for a norm."""

    def aligned(self, a: Any, b: Any, axes: Iterable[tuple[int, int]], message: str) -> Any:
        """`b`, if each pair of axes has one length. The message has a {} for each shape."""

    def with_axes(self, array: Any, own: Labels, labels: Labels) -> Any:
        """A view with an axis for each of `labels`. One that `own` has twice is a diagonal."""

    def lower_triangle(self, m: Any, k: Any, *, strictly: bool) -> Any:
        """A mask for the last two axes: whether an element lies below diagonal `k`, or on it."""

    def contract(
        self, arrays: Sequence[Any], labels: Sequence[Labels], output: Labels, dtype: DType
    ) -> Any:
        """The sum of products over the labels that `output` lacks. Axes of length 1 broadcast."""

    def einsum_path(self, subscripts: str, arrays: Sequence[Any], optimize: Any) -> list[Any]:
        """The positions of each step's operands. Their product goes last, as in NumPy's paths."""


def refuse_options(ops: Primitives, name: str, options: Mapping[str, Any]) -> None:
    for option in options:
        raise ops.refusal(f"{name} with {option}=", OUTSIDE)


def deliver(result: Any, out: Any, casting: Any = "same_kind", where: Any = True) -> Any:
    """The result of a function that takes `out=`."""
    if out is None:
        return result
    if (rank := np.ndim(result)) > np.ndim(out):
        raise ValueError(f"the output has {np.ndim(out)} axes, but the result has {rank}")
    np.copyto(out, result, casting, where)
    return out


def deliver_unbroadcast(ops: Primitives, result: Any, out: Any, casting: str = "unsafe") -> Any:
    """Unlike that of a ufunc, the `out` of a reduction must have the result's very shape."""
    if out is not None:
        target, source = ops.array(out), ops.array(result)
        if target.ndim != source.ndim:
            raise ValueError(f"the output has {target.ndim} axes, but the result has {source.ndim}")
        axes = [(axis, axis) for axis in range(target.ndim)]
        ops.aligned(target, source, axes, "the output has shape {}, but the result has {}")
    return deliver(result, out, casting)
