"""From an operator to one checked kernel."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from polyfuse.analysis.sizes import evaluate_shape, solve_sizes
from polyfuse.analysis.types.inference import infer_types
from polyfuse.errors import CompileError, KernelError, TransformError
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.pipeline.editing import with_default_extents
from polyfuse.pipeline.operators import INPUT, OUTPUT, STATUS, Operator
from polyfuse.transform import add_dtypes, fuse_kernels
from polyfuse.transform.core import always_checked

memoized = lru_cache(maxsize=128)
"""For the steps from operators to builds, so that a pipeline for each request costs little."""


def is_status(name: str) -> bool:
    """Whether an array is `status`, or that of a part of a fused operator."""
    return name == STATUS or name.startswith(f"{STATUS}_of_")


def lowered(op: Operator, variant: Sequence[Hashable] = ()) -> Kernel:
    """The operator's kernels as one, whose only outputs are `y` and the statuses."""
    given, dtype = op.lower(*variant), getattr(op.output_type, "dtype", None)
    try:
        parts = tuple(map(as_kernel, given if isinstance(given, list | tuple) else [given]))
        return _as_one(parts, op.name, frozenset(op.arguments), dtype)
    except (KernelError, TransformError) as error:
        raise CompileError(f"{op.name} can't be lowered: {error}") from error


@memoized
@always_checked()
def _as_one(
    parts: tuple[Kernel, ...], owner: str, parameters: frozenset[str], dtype: Any
) -> Kernel:
    written = {name for part in parts for name in part.nest.outputs}
    for name in sorted(written & {INPUT, *parameters}):
        raise CompileError(f"{owner}'s kernel must not write {name!r}, which is the caller's.")
    if OUTPUT not in written or not any(INPUT in part.nest.arrays for part in parts):
        raise CompileError(
            f"{owner}'s kernel must read the array {INPUT!r} and write the array {OUTPUT!r}."
        )
    internal = sorted(name for name in written if name != OUTPUT and not is_status(name))
    kernel = fuse_kernels(parts, temporaries=internal) if internal or parts[1:] else parts[0]
    known = {INPUT, *kernel.nest.outputs, *kernel.nest.sizes, *parameters}
    for name in sorted(kernel.entry.arg_dict.keys() - known):
        raise CompileError(f"{owner}'s kernel reads {name!r}. List that in its `parameters`.")
    # Sizes are taken from the first array that has them, so a misfit is blamed on a parameter.
    args = sorted(kernel.entry.args, key=lambda arg: arg.name != INPUT)
    kernel = with_default_extents(kernel.with_entry(kernel.entry.copy(args=args)))
    if dtype is not None and kernel.entry.arg_dict[OUTPUT].dtype is None:
        return add_dtypes(kernel, {OUTPUT: dtype})
    return kernel


class Typed(NamedTuple):
    kernel: Kernel
    """With the dtypes of a call."""
    outputs: dict[str, tuple[tuple[int, ...], Any]]
    """The shape and the dtype of each."""
    sizes: Mapping[str, int]


def typed_for(
    kernel: Kernel, shape: tuple[int, ...], dtype: Any, arguments: Mapping[str, Any]
) -> Typed:
    declared, arrays = kernel.entry.arg_dict, kernel.nest.arrays
    given = {name: value for name, value in arguments.items() if name in declared}
    shapes = {INPUT: shape} | {n: tuple(value.shape) for n, value in given.items() if n in arrays}
    sizes = solve_sizes(kernel.nest, shapes, given)
    dtypes = {
        name: value.dtype if name in arrays else _scalar_dtype(value, dtype)
        for name, value in given.items()
        if declared[name].dtype is None and name not in kernel.nest.sizes
    }
    kernel = add_dtypes(kernel, {INPUT: dtype, **dtypes})
    types = infer_types(kernel.nest, {})
    outputs = {
        name: (evaluate_shape(arrays[name].shape, sizes), types.storage(name))
        for name in kernel.nest.outputs
    }
    return Typed(kernel, outputs, sizes)


def _scalar_dtype(value: Any, like: Any) -> Any:
    """A Python float takes the precision in which the input is computed."""
    return np.result_type(like, np.float32) if type(value) is float else np.asarray(value).dtype
