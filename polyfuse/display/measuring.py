"""The time of a kernel, with its counts at the same sizes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from polyfuse.analysis.counts import Counts, count, count_instances
from polyfuse.analysis.inputs import shape_of
from polyfuse.analysis.sizes import describe
from polyfuse.analysis.types.inference import infer_types
from polyfuse.display.profiles import Profile
from polyfuse.errors import ArgumentError
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.variables import declared_dtype
from polyfuse.program.compiled import CompiledKernel, compile
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.launches import require_allocation
from polyfuse.testing.inputs import InputGenerator
from polyfuse.testing.resident import time_resident
from polyfuse.testing.runners import own_arguments

# Either takes milliseconds, so that the launch's own time hardly counts.
_ENOUGH_STATEMENTS, _ENOUGH_ELEMENTS = 1 << 26, 1 << 23


def measure(
    subject: Any,
    parameters: Mapping[str, Any] | None,
    device: Any,
    preferred: Mapping[str, int] | None = None,
) -> Profile:
    """A size that `parameters` leaves open is as `preferred`, or else large enough to time."""
    compiled = _compiled(subject, device)
    kernel = compiled.kernel
    generator = InputGenerator([kernel], {} if parameters is None else parameters, seed=0)
    sizes = _large_sizes(kernel, generator, preferred or {})
    for name, length in _lengths(kernel, sizes).items():
        dtype = declared_dtype(kernel.nest.arrays[name]) or np.dtype(np.float32)
        require_allocation(compiled.device, name, length * dtype.itemsize)
    # Positive inputs keep roots and logarithms off their paths for NaN.
    arguments = own_arguments(kernel, generator.arguments(sizes, signed=False))
    updated = [name for name in kernel.nest.outputs if name in generator.inputs]
    timing = time_resident(compiled, arguments, updated)
    dtypes = {name: getattr(value, "dtype", type(value)) for name, value in arguments.items()}
    counts = count_at(kernel, sizes, dtypes)
    return Profile(kernel.name, compiled.device, sizes, describe(sizes), timing, counts)


def count_at(kernel: Kernel, sizes: Mapping[str, int], dtypes: Mapping[str, Any]) -> Counts:
    return count(kernel.nest, sizes, infer_types(kernel.nest, dtypes))


def _compiled(subject: Any, device: Any) -> CompiledKernel:
    if not isinstance(subject, CompiledKernel):
        return compile(subject, device)
    if device is not None and get_device(device) is not subject.device:
        raise ArgumentError("The kernel was compiled for another device. Leave device= out.")
    return subject


def _large_sizes(
    kernel: Kernel, generator: InputGenerator, preferred: Mapping[str, int]
) -> dict[str, int]:
    nest = kernel.nest
    sizes: dict[str, int] = {}
    for exponent in range(2, 25):
        sizes, last = generator.main_sizes(preferred, otherwise=1 << exponent), sizes
        if sizes == last:
            continue
        runs = [count_instances(nest, statement, sizes) for statement in nest.statements]
        elements = sum(_lengths(kernel, sizes).values())
        if sum(filter(None, runs)) >= _ENOUGH_STATEMENTS or elements >= _ENOUGH_ELEMENTS:
            break
    return sizes


def _lengths(kernel: Kernel, sizes: Mapping[str, int]) -> dict[str, int]:
    """The number of elements of each array argument."""
    arrays = (arg for arg in kernel.entry.args if arg.name in kernel.nest.arrays)
    return {array.name: math.prod(shape_of(array, sizes)) for array in arrays}
