"""The sizes and the arguments on which kernels are compared."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.dataflow import reads_initial_value
from polyfuse.analysis.inputs import (
    declared_dtypes,
    input_names,
    nearest_sizes,
    random_arguments,
    shape_of,
    size_names,
    small_sizes,
    valid_sizes,
)
from polyfuse.analysis.sizes import describe, solve
from polyfuse.analysis.types.inference import infer_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.errors import ArgumentError, unknown_name
from polyfuse.frontend.array_layouts import separate_parts, unpack
from polyfuse.ir import regions
from polyfuse.ir.expressions import free_names
from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.memory import Array
from polyfuse.testing.index_data import least_sizes

# Primes, so that no tile or vector divides them.
_RAGGED = (67, 37, 53, 29)


class InputGenerator:
    """Makes arguments that suit all of some kernels. The first says which arrays are inputs."""

    def __init__(self, kernels: Sequence[Kernel], parameters: Mapping[str, Any], seed: int) -> None:
        if not isinstance(parameters, Mapping):
            raise ArgumentError(f'parameters takes a dict like {{"n": 1000}}, not {parameters!r}.')
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise ArgumentError(f"seed must be an integer of 0 or more, not {seed!r}.")
        self._kernels, self.seed = kernels, seed
        nests = [kernel.nest for kernel in kernels]
        self._owners = {arg.name: k for k in reversed(kernels) for arg in k.entry.args}
        self.parts = {n: part for k in kernels for n, part in separate_parts(k.entry).items()}
        unpack(self.parts, parameters := dict(parameters))
        for name in sorted(parameters.keys() - self._owners.keys()):
            raise ArgumentError(unknown_name("argument", name, self._owners))
        self._size_names = sorted(set().union(*map(size_names, nests)))
        self._dtypes: dict[str, Any] = {}
        for nest in nests:
            for name, dtype in declared_dtypes(nest).items():
                if self._dtypes.setdefault(name, dtype) != dtype and name not in nest.sizes:
                    raise ArgumentError(
                        f"{name!r} is {self._dtypes[name]} in one kernel and {dtype} in another."
                    )
        self._given = {
            name: self._as_array(name, value)
            if name in self._owners[name].nest.arrays
            else _scalar(value)
            for name, value in parameters.items()
            if name not in self._size_names
        }
        shapes = {n: v.shape for n, v in self._given.items() if n in self._owners[n].nest.arrays}
        extents = {name: self._declaration(name).shape for name in shapes}
        self._pinned = free_names(tuple(extents.values()))
        stated = self._pinned.union(parameters).intersection(self._size_names)
        self._stated = solve(stated, extents, shapes, parameters)
        self._valid = regions.intersect([*map(valid_sizes, nests), *self._room_for_indices()])
        self.inputs = [
            name
            for name, owner in self._owners.items()
            if name not in owner.nest.written
            or (name in input_names(owner.nest) and reads_initial_value(owner.nest, name))
        ]

    def _as_array(self, name: str, value: Any) -> Array:
        """In the declared type, if that is of the same kind."""
        array = np.asarray(value)
        dtype = self._dtypes.get(name, array.dtype)
        return array.astype(dtype) if np.can_cast(array.dtype, dtype, "same_kind") else array

    def _room_for_indices(self) -> Iterator[regions.Region]:
        fixed = {name: self._stated[name] for name in self._pinned & self._stated.keys()}
        for nest in (kernel.nest for kernel in self._kernels):
            free = [name for name in size_names(nest) if name not in fixed]
            for name, least in least_sizes(nest, self._given, fixed, free):
                # The bounds are cautious, so a size that the caller states may do as well.
                least = min(least, self._stated.get(name, least))
                yield regions.compare(p.Variable(name), ">=", least)

    def _declaration(self, name: str) -> Any:
        return self._owners[name].nest.arrays[name]

    def _nearest(
        self, wanted: Mapping[str, int], fixed: Mapping[str, int]
    ) -> dict[str, int] | None:
        free = {name: value for name, value in wanted.items() if name not in fixed}
        valid = regions.substitute(self._valid, fixed)
        sizes = None if valid.is_empty() else nearest_sizes(valid, free)
        return None if sizes is None else {**fixed, **sizes}

    def main_sizes(
        self, preferred: Mapping[str, int] | None = None, otherwise: int | None = None
    ) -> dict[str, int]:
        """The caller's sizes. One that was left out is as preferred, or `otherwise`, or ragged."""
        fill = zip(self._size_names, cycle(_RAGGED if otherwise is None else [otherwise]))
        wanted = {name: (preferred or {}).get(name, size) for name, size in fill}
        # Running at invalid sizes gives the error that says what is wrong with them.
        return self._nearest(wanted, self._stated) or {**wanted, **self._stated}

    def other_sizes(self) -> list[dict[str, int]]:
        """Small sizes first, since their mismatches are the easiest to read."""
        main = self.main_sizes()
        ragged = {n: min(main[n] + 1, prime) for n, prime in zip(self._size_names, cycle(_RAGGED))}
        fixed = {name: main[name] for name in self._pinned}
        choices = []
        for wanted in (*small_sizes(*self._kernels), ragged):
            sizes = self._nearest(wanted, fixed)
            if sizes is not None and sizes != main and sizes not in choices:
                choices.append(sizes)
        return choices

    def arguments(self, sizes: Mapping[str, int], *, signed: bool = True) -> dict[str, Any]:
        """Random inputs, and poison in each output."""
        try:
            return self._arguments(sizes, signed)
        except MemoryError as error:
            raise ArgumentError(
                f"The arrays for {describe(sizes)} don't fit in memory. Use smaller sizes."
            ) from error

    def _arguments(self, sizes: Mapping[str, int], signed: bool) -> dict[str, Any]:
        arguments = {**self._given, **sizes}
        for kernel in self._kernels:
            arguments |= random_arguments(
                kernel,
                arguments,
                self.seed,
                dtypes=self._dtypes,
                placeholder=np.float32,
                signed=signed,
                names=[name for name in self.inputs if self._owners[name] is kernel],
            )
        for kernel in self._kernels:
            missing = [name for name in kernel.nest.outputs if name not in arguments]
            given = {name: getattr(v, "dtype", type(v)) for name, v in arguments.items()}
            nest = with_loopy_arithmetic(kernel, given | self._dtypes).nest
            types = infer_types(nest, given | self._dtypes)
            for name in missing:
                shape = shape_of(kernel.nest.arrays[name], sizes)
                arguments[name] = poison(shape, types.storage(name), self.seed)
        return arguments


def _scalar(value: Any) -> Any:
    return value[()] if isinstance(value, np.ndarray) else value


def poison(shape: tuple[int, ...], dtype: np.dtype[Any], seed: int) -> Array:
    """Large values of both signs. Unlike NaN, they also show when something is added to them."""
    generator = np.random.default_rng([seed, *shape])
    values = generator.integers(10_000, 30_000, shape) * generator.choice([-1, 1], shape)
    return np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)
