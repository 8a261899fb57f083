"""One kernel's time on random inputs, with its counts at the same sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.analysis.counts import Counts, count, count_instances
from polyfuse.analysis.inputs import shape_of
from polyfuse.analysis.types import infer_types
from polyfuse.errors import ArgumentError
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.compiled import CompiledKernel, compile
from polyfuse.runtime.devices import Device, get_device
from polyfuse.testing.resident import time_resident
from polyfuse.testing.runners import own_arguments
from polyfuse.testing.timing import Timing
from polyfuse.testing.trials import Trials
from polyfuse.tracing.function import TracedFunction

# Either takes milliseconds, so that the launch's own time hardly counts.
_ENOUGH_STATEMENTS, _ENOUGH_ELEMENTS = 1 << 26, 1 << 23


@dataclass(frozen=True)
class Measurement:
    name: str
    device: Device
    sizes: Mapping[str, int]
    timing: Timing
    counts: Counts

    @property
    def intensity(self) -> float | None:
        """Operations per byte."""
        flops, moved = self.counts.flops, self.counts.bytes
        return None if flops is None or not moved else flops / moved


def measure(
    subject: Any,
    parameters: Mapping[str, Any] | None,
    device: Any,
    preferred: Mapping[str, int] | None = None,
) -> Measurement:
    """A size that `parameters` leaves open is as `preferred`, or else large enough to time."""
    compiled = _compiled(subject, device)
    kernel = compiled.kernel
    if not isinstance(parameters, Mapping | None):
        raise ArgumentError(f'parameters takes a dict such as {{"n": 1000}}, not {parameters!r}.')
    trials = Trials([kernel], parameters or {}, seed=0)
    sizes = _large_sizes(kernel, trials, preferred or {})
    # Positive inputs keep roots and logarithms off their paths for NaN.
    arguments = own_arguments(kernel, trials.arguments(sizes, signed=False))
    updated = [name for name in kernel.nest.outputs if name in trials.inputs]
    timing = time_resident(compiled, arguments, updated)
    dtypes = {name: getattr(value, "dtype", type(value)) for name, value in arguments.items()}
    types = infer_types(kernel.nest, dtypes, kernel.unit.callables_table)
    counts = count(kernel.nest, sizes, types)
    return Measurement(kernel.name, compiled.device, sizes, timing, counts)


def _compiled(subject: Any, device: Any) -> CompiledKernel:
    if isinstance(subject, TracedFunction):
        raise ArgumentError(
            "A NumPy function has no counts until it is called. Call it, and profile each of its "
            "kernels: pf.profile(pf.jit(function.kernels[0]), parameters={...})."
        )
    if not isinstance(subject, CompiledKernel):
        return compile(subject, device)
    if device is not None and get_device(device) is not subject.device:
        raise ArgumentError("The kernel was compiled for another device. Leave device= out.")
    return subject


def _large_sizes(kernel: Kernel, trials: Trials, preferred: Mapping[str, int]) -> dict[str, int]:
    nest = kernel.nest
    arrays = [nest.arrays[arg.name] for arg in nest.kernel.args if arg.name in nest.arrays]
    sizes: dict[str, int] = {}
    for exponent in range(2, 25):
        sizes, last = trials.main_sizes(preferred, otherwise=1 << exponent), sizes
        if sizes == last:
            continue
        runs = [count_instances(nest, statement, sizes) for statement in nest.statements]
        elements = sum(int(np.prod(shape_of(array, sizes))) for array in arrays)
        if sum(filter(None, runs)) >= _ENOUGH_STATEMENTS or elements >= _ENOUGH_ELEMENTS:
            break
    return sizes
