"""Sizes and random arguments on which a kernel can be tested."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import cycle, islice
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.bounds import out_of_bounds
from polyfuse.analysis.dataflow import reads_initial_value
from polyfuse.analysis.enumeration import run_order
from polyfuse.analysis.index_inputs import bound_inputs, index_ranges, integer_inputs
from polyfuse.analysis.sizes import evaluate_shape
from polyfuse.errors import ArgumentError
from polyfuse.ir import regions
from polyfuse.ir.expressions import free_names
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import references
from polyfuse.ir.regions import Region
from polyfuse.ir.variables import declared_dtype, has_shape
from polyfuse.loopy_io.from_loopy import as_kernel

MAX_INTERPRETED_INSTANCES = 20_000
_SMALL = ((1,), (2, 3, 1), (5, 3, 4), (7, 9, 6), (19, 11, 17), (35, 5, 3), (3, 35, 5), (5, 3, 35))
_LARGEST_INTEGER = 50


def size_names(nest: Nest) -> list[str]:
    """The integer arguments that decide which iterations run and which elements they touch."""
    used = set(regions.names_in(nest.assumptions))
    for array in nest.arrays.values():
        used |= free_names(array.shape if isinstance(array.shape, tuple) else ())
    for statement in nest.statements:
        used.update(regions.names_in(statement.region))
        used |= free_names([use.index for use in references(nest, statement)])
    return sorted(used & nest.sizes)


def valid_sizes(nest: Nest) -> Region:
    """Where the assumptions hold and no affine access is out of bounds."""
    faults = regions.unite(region for _, region in out_of_bounds(nest))
    return nest.assumptions.subtract(faults)


def nearest_sizes(valid: Region, wanted: Mapping[str, int]) -> dict[str, int] | None:
    """A point of `valid`: each size in turn is the least from its wanted value up, or else down."""
    chosen = {}
    for name, value in wanted.items():
        size = p.Variable(name)
        above, below = (
            regions.over(valid.intersect(regions.compare(size, side, value)), [name])
            for side in (">=", "<")
        )
        if above.is_empty() and below.is_empty():
            return None
        best = below.dim_max_val(0) if above.is_empty() else above.dim_min_val(0)
        chosen[name] = best.to_python()
        valid = valid.intersect(regions.compare(size, "==", chosen[name]))
    return chosen


def is_small(nest: Nest, sizes: Mapping[str, int]) -> bool:
    """Whether the interpreter would finish at once."""
    if any(map(nest.bound_variables, nest.statements)):
        # The count depends on data, which the arrays' extents limit.
        shapes = (shape_of(array, sizes) for array in nest.kernel.args if array.name in nest.arrays)
        return sum(int(np.prod(shape)) for shape in shapes) <= MAX_INTERPRETED_INSTANCES // 20
    beyond = islice(run_order(nest, dict(sizes)), MAX_INTERPRETED_INSTANCES, None)
    return next(beyond, None) is None


def small_sizes(kernel: Any, *others: Any) -> list[dict[str, int]]:
    """Tiny, ragged and empty sizes that suit all these kernels, and that interpret quickly.

    There is always one choice, if the kernels have any valid sizes in common, however large it is.
    """
    nests = [as_kernel(each).nest for each in (kernel, *others)]
    names = sorted(set().union(*map(size_names, nests)))
    valid = regions.intersect(map(valid_sizes, nests))
    wishes = [dict(zip(names, cycle(values))) for values in _SMALL]
    if not index_ranges(nests[0], wishes[0]):  # No index into an empty array is valid.
        wishes += [{name: 0 if name == empty else 3 for name in names} for empty in names]
    choices: list[dict[str, int]] = []
    for wanted in wishes:
        sizes = nearest_sizes(valid, wanted)
        if (
            sizes is not None
            and sizes not in choices
            and (not choices or is_small(nests[0], sizes))
        ):
            choices.append(sizes)
    return choices


def shape_of(array: Any, sizes: Mapping[str, int]) -> tuple[int, ...]:
    if not has_shape(array):
        raise ArgumentError(f"{array.name!r} has no declared shape, so pass an array for it.")
    for name in sorted(free_names(array.shape) - sizes.keys()):
        raise ArgumentError(f"The shape of {array.name!r} needs the size {name!r}.")
    return evaluate_shape(array.shape, sizes)


def declared_dtypes(nest: Nest) -> dict[str, np.dtype[Any]]:
    return {a.name: dtype for a in nest.kernel.args if (dtype := declared_dtype(a)) is not None}


def input_names(nest: Nest) -> list[str]:
    """Every argument but the arrays that are only written."""
    return [a.name for a in nest.kernel.args if a.name in nest.read or a.name not in nest.written]


def assumed_dtypes(nest: Nest, default: Any) -> dict[str, np.dtype[Any]]:
    """For each input without a type: int32 where an integer is needed, and else `default`."""
    typed, integers = declared_dtypes(nest).keys() | nest.sizes, integer_inputs(nest)
    return {
        name: np.dtype(np.int32 if name in integers else default)
        for name in input_names(nest)
        if name not in typed and (name not in nest.written or reads_initial_value(nest, name))
    }


def random_arguments(
    kernel: Any,
    sizes: Mapping[str, Any],
    seed: int = 0,
    *,
    dtypes: Mapping[str, Any] | None = None,
    placeholder: Any = np.float64,
    signed: bool = True,
    names: Iterable[str] | None = None,
) -> dict[str, Any]:
    """`sizes`, with a random value for each other scalar and each array that the kernel reads.

    An argument has its declared type, or else that in `dtypes`, or else int32 where an integer is
    needed, or else `placeholder`. Indices are valid, and arrays of loop bounds are sorted.
    """
    nest = as_kernel(kernel).nest
    declarations = nest.kernel.arg_dict
    for name in sorted(set(size_names(nest)) - sizes.keys()):
        raise ArgumentError(f"Random arguments need a value for the size {name!r}.")
    integers = dict.fromkeys(integer_inputs(nest), np.int32)
    types = {**integers, **(dtypes or {}), **declared_dtypes(nest)}
    ranges, ascending = index_ranges(nest, sizes), bound_inputs(nest)
    arguments = {name: value for name, value in sizes.items() if name in declarations}
    for name in input_names(nest) if names is None else names:
        if name in arguments:
            continue
        # Seeding by name gives an argument the same values in every kernel that has it.
        generator = np.random.default_rng([seed, *name.encode()])
        shape = shape_of(declarations[name], sizes) if name in nest.arrays else ()
        dtype = np.dtype(types.get(name, placeholder))
        values = _random(generator, shape, dtype, ranges.get(name), signed)
        if name in ascending and shape:
            values.sort()
        arguments[name] = values if name in nest.arrays else values[()]
    return arguments


def _random(
    generator: np.random.Generator,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    valid: range | None,
    signed: bool,
) -> np.ndarray[Any, Any]:
    values: Any
    if dtype.kind == "b":
        values = generator.integers(0, 2, shape)
    elif valid is not None:
        stop = min(valid.stop, np.iinfo(dtype).max + 1) if dtype.kind in "iu" else valid.stop
        values = generator.integers(valid.start, stop, shape)
    elif dtype.kind in "iu":
        low = 1 if not signed else -_LARGEST_INTEGER if dtype.kind == "i" else 0
        values = generator.integers(low, _LARGEST_INTEGER + 1, shape)
    else:
        values = generator.uniform(-2, 2, shape) if signed else generator.uniform(0.1, 0.9, shape)
        if dtype.kind == "c":
            values = values + 1j * generator.uniform(-2, 2, shape)
    return np.asarray(values).astype(dtype)
