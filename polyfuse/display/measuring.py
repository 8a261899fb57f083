"""The time of a kernel, a program or a NumPy function, with its counts at the same sizes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyfuse.analysis.counts import Counts, count, count_instances, total
from polyfuse.analysis.inputs import shape_of
from polyfuse.analysis.sizes import describe
from polyfuse.analysis.types.inference import declared_dtype, infer_types
from polyfuse.errors import ArgumentError, unknown_name
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import CompiledKernel, compile
from polyfuse.program.program import Program
from polyfuse.runtime.devices import Device, get_device
from polyfuse.runtime.launches import require_allocation
from polyfuse.testing.resident import time_resident
from polyfuse.testing.runners import own_arguments
from polyfuse.testing.timing import Timing, time_calls
from polyfuse.testing.trials import Trials
from polyfuse.tracing.function import TracedFunction

# Either takes milliseconds, so that the launch's own time hardly counts.
_ENOUGH_STATEMENTS, _ENOUGH_ELEMENTS = 1 << 26, 1 << 23


@dataclass(frozen=True)
class Measurement:
    name: str
    device: Device
    sizes: Mapping[str, int]
    setting: str
    """The sizes or the shapes, in words."""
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
    if not isinstance(parameters, Mapping | None):
        raise ArgumentError(f'parameters takes a dict such as {{"n": 1000}}, not {parameters!r}.')
    if isinstance(subject, Program | TracedFunction) and not isinstance(subject, CompiledKernel):
        return _measure_call(subject, parameters, device)
    compiled = _compiled(subject, device)
    kernel = compiled.kernel
    trials = Trials([kernel], parameters or {}, seed=0)
    # A size that was ignored would leave the time of another size.
    known = [*kernel.entry.arg_dict, *trials.parts]
    for name in (name for name in parameters or () if name not in known):
        raise ArgumentError(unknown_name("argument", name, known))
    sizes = _large_sizes(kernel, trials, preferred or {})
    for name, length in _lengths(kernel, sizes).items():
        dtype = declared_dtype(kernel.nest.arrays[name]) or np.dtype(np.float32)
        require_allocation(compiled.device, name, length * dtype.itemsize)
    # Positive inputs keep roots and logarithms off their paths for NaN.
    arguments = own_arguments(kernel, trials.arguments(sizes, signed=False))
    updated = [name for name in kernel.nest.outputs if name in trials.inputs]
    timing = time_resident(compiled, arguments, updated)
    dtypes = {name: getattr(value, "dtype", type(value)) for name, value in arguments.items()}
    counts = _count(kernel, sizes, dtypes)
    return Measurement(kernel.name, compiled.device, sizes, describe(sizes), timing, counts)


def _measure_call(subject: Any, given: Mapping[str, Any] | None, device: Any) -> Measurement:
    """Whole calls of a program or a NumPy function, on copies of the given arguments."""
    if not given or device is not None:
        raise ArgumentError(
            "Profile a NumPy function or a program on its arguments, and on its own device: "
            'pf.profile(function, {"x": x}).'
        )
    originals = {n: x for n, x in given.items() if isinstance(x, np.ndarray) and x.flags.writeable}
    own = {**given, **{name: array.copy("K") for name, array in originals.items()}}
    if isinstance(subject, TracedFunction):
        try:
            inspect.signature(subject).bind(**own)
        except TypeError as error:
            raise ArgumentError(
                f"parameters must hold the function's arguments: {error}."
            ) from None
    subject(**own)
    program: Any = subject if isinstance(subject, Program) else subject.program
    plan = program.plan(**own) if program is subject else program and program.traced_plan
    written = [n for n, array in originals.items() if array.tobytes() != own[n].tobytes()]

    def restore() -> None:
        for name in written:
            own[name][...] = originals[name]

    devices = plan.devices if plan else ()

    def call() -> None:
        subject(**own)
        for each in devices[1:]:
            each.finish()

    shapes = (f"{n}{list(x.shape)}" for n, x in given.items() if getattr(x, "shape", ()))
    name = getattr(subject, "__name__", "program")
    timing = time_calls(call, prepare=restore, stopwatch=devices[0].seconds_of if devices else None)
    if plan is None:
        # Its loops may depend on the data, so only its arguments can be counted.
        moved = sum(getattr(x, "nbytes", 0) * (1 + (n in written)) for n, x in given.items())
        counts = Counts(None, moved, None, False)
        return Measurement(name, get_device(), {}, ", ".join(shapes), timing, counts)
    launchers = [step.launcher for step in plan.steps if step.kind == "call"]
    parts = [
        _count(each.kernel, launcher.sizes, launcher.variant.generated.dtypes)
        for each, launcher in zip(program.calls, launchers, strict=True)
    ]
    return Measurement(name, plan.device, {}, ", ".join(shapes), timing, total(parts))


def _count(kernel: Kernel, sizes: Mapping[str, int], dtypes: Mapping[str, Any]) -> Counts:
    return count(kernel.nest, sizes, infer_types(kernel.nest, dtypes, kernel.unit.callables_table))


def _compiled(subject: Any, device: Any) -> CompiledKernel:
    if not isinstance(subject, CompiledKernel):
        return compile(subject, device)
    if device is not None and get_device(device) is not subject.device:
        raise ArgumentError("The kernel was compiled for another device. Leave device= out.")
    return subject


def _large_sizes(kernel: Kernel, trials: Trials, preferred: Mapping[str, int]) -> dict[str, int]:
    nest = kernel.nest
    sizes: dict[str, int] = {}
    for exponent in range(2, 25):
        sizes, last = trials.main_sizes(preferred, otherwise=1 << exponent), sizes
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
