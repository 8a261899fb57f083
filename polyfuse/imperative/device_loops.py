"""A function with loops as one kernel, so that its arrays stay on a GPU from start to end."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import CacheMissError, PolyfuseError
from polyfuse.imperative.driver import Driver
from polyfuse.imperative.from_python import write_function_kernel
from polyfuse.imperative.ir.expressions import dtype_of, example_of
from polyfuse.imperative.python.recording import SegmentRecording
from polyfuse.imperative.values.builder import Unsupported
from polyfuse.imperative.values.symbolic import Number, is_number
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.variants import AutomaticVariants
from polyfuse.runtime.backend import Device
from polyfuse.runtime.layouts import spans_meet
from polyfuse.runtime.variants import Scheduler, Variant
from polyfuse.tracing.calls import CallArguments

_MOST_KEPT = 64


class _FunctionKernel(NamedTuple):
    """The kernel for the calls that pass `check` and have the same `_integers`."""

    check: Callable[..., Any]
    integers: list[Any]
    compiled: CompiledKernel | None = None
    """None if the function is better traced, or has what no kernel can."""
    leaves: dict[str, int] = {}  # noqa: RUF012
    """The position of each argument that the call supplies."""
    sizes: dict[str, Any] = {}  # noqa: RUF012
    results: Callable[..., Any] | None = None


class DeviceLoops:
    def __init__(self, schedule: Scheduler) -> None:
        self._variants_of = partial(AutomaticVariants, schedule=schedule)
        self._compiled: dict[tuple[Any, Device], CompiledKernel] = {}
        self._known: list[tuple[Device, _FunctionKernel]] = []
        self.variants: set[Variant] = set()

    def run(
        self,
        driver: Driver,
        call: CallArguments,
        device: Device,
        function: Any,
        args: Any,
        kwargs: Any,
    ) -> tuple[CompiledKernel, Any] | None:
        """The kernel and the function's result. None if nothing was run."""
        arrays = dict(zip(map(id, call.given), call.arrays))
        given: dict[int, Any] = {}

        def stand_in(value: Any) -> Any:
            if id(value) not in arrays:
                return value
            # Its pages are never touched.
            example = np.empty(arrays[id(value)].shape, arrays[id(value)].dtype)
            given[id(example)] = value
            return example

        args, kwargs = tuple(map(stand_in, args)), {k: stand_in(x) for k, x in kwargs.items()}
        whole, (leaves, registers) = self._find(driver, device, function, args, kwargs)
        if whole.compiled is None or whole.results is None:
            return None
        arguments = {x: given.get(id(leaves[n]), leaves[n]) for x, n in whole.leaves.items()}
        if _outputs_overlap(
            whole.compiled, {k: arrays.get(id(x), x) for k, x in arguments.items()}
        ):
            return None
        arguments |= whole.sizes
        try:
            self.variants.add(whole.compiled.variant(**arguments))
        except CacheMissError:
            raise
        except PolyfuseError:
            return None
        outputs, names = whole.compiled(**arguments), whole.compiled.kernel.nest.outputs
        named = dict(zip(names, outputs if isinstance(outputs, tuple) else [outputs]))
        return whole.compiled, whole.results(named, [given.get(id(x), x) for x in registers])

    def _find(
        self, driver: Driver, device: Device, function: Any, args: Any, kwargs: Any
    ) -> tuple[_FunctionKernel, Any]:
        cells = driver.statements.cells(function, args, kwargs)
        for own, whole in self._known:
            found = own == device and whole.check(function, cells, None)
            if found and (whole.compiled is None or _integers(found[0]) == whole.integers):
                return whole, found
        recording = driver.record(function, args, kwargs, is_for_kernel=True)
        whole = self._whole(function, recording, device)
        self._known = [(device, whole), *self._known][:_MOST_KEPT]
        found = whole.check(function, cells, None)
        return (whole, found) if found else (whole._replace(compiled=None), ([], []))

    def _whole(self, function: Any, recording: SegmentRecording, device: Device) -> _FunctionKernel:
        leaves = recording.inputs.leaves
        none = _FunctionKernel(recording.inputs.check(), _integers([x.example for x in leaves]))
        is_dense = all(x.example.flags.c_contiguous for x in leaves if x.buffer)
        if recording.failure or not recording.has_long_loops or not is_dense:
            return none
        try:
            kernel, writer, outputs = write_function_kernel(function, recording)
        except (Unsupported, PolyfuseError):
            return none
        positions: dict[Any, int] = {x.variable or x.buffer: n for n, x in enumerate(leaves)}
        values = {**writer.scalars, **writer.arrays}
        passed = {name: positions[x] for name, x in values.items() if x in positions}
        rest = {name: x for name, x in writer.scalars.items() if name not in passed}
        sizes = {name: example_of(x) for name, x in rest.items()}
        names = {buffer: name for name, buffer in writer.arrays.items()}
        if None in sizes.values() or names.keys() - positions.keys() != set(outputs):
            return none
        key = (kernel.fingerprint, device)
        if key not in self._compiled:
            self._compiled[key] = CompiledKernel(kernel, device, True, self._variants_of)
        return none._replace(
            compiled=self._compiled[key],
            leaves=passed,
            sizes={name: dtype_of(rest[name]).type(n) for name, n in sizes.items()},
            results=_results(recording, [names[buffer] for buffer in outputs]),
        )


def _integers(leaves: list[Any]) -> list[Any]:
    """All that a recording may have assumed something of."""
    numbers = (x for x in leaves if isinstance(x, np.ndarray | int | np.integer))
    return [x.shape if isinstance(x, np.ndarray) else x for x in numbers]


def _outputs_overlap(compiled: CompiledKernel, arguments: dict[str, Any]) -> bool:
    """A kernel reads its inputs as they were, but Python's loops see each store."""
    nest = compiled.kernel.nest
    arrays = {
        name: x for name, x in arguments.items() if hasattr(x, "shape") and name in nest.arrays
    }
    pairs = ((a, b) for a in arrays.keys() & set(nest.outputs) for b in arrays.keys() - {a})
    return any(spans_meet(arrays[a], arrays[b]) for a, b in pairs)


def _kind(value: Any) -> Any:
    """The type of a number. None for an array."""
    if isinstance(value, Number):
        return value.kind if len(value.kinds) == 1 else dtype_of(value.expr).type
    return type(value) if is_number(value) else None


def _results(recording: SegmentRecording, names: list[str]) -> Callable[..., Any]:
    """From the kernel's outputs and the call's registers to what the function returns."""
    returned, originals, fresh = recording.returned, recording.inputs.originals, iter(names)
    sequence = type(returned) if isinstance(returned, tuple | list) else None
    parts: list[tuple[Any, Any]] = []
    for value in returned if sequence else [returned]:
        if value is None or id(value) in originals:
            parts.append((None if value is None else originals[id(value)].number, None))
        else:
            parts.append((next(fresh), _kind(value)))

    def results(outputs: dict[str, Any], registers: list[Any]) -> Any:
        def result(place: Any, kind: Any) -> Any:
            if not isinstance(place, str):
                return None if place is None else registers[place]
            # A number on the GPU stays there, as a 0-d array.
            is_number = kind and isinstance(outputs[place], np.ndarray | np.generic)
            return kind(outputs[place][()]) if is_number else outputs[place]

        values = [result(*part) for part in parts]
        return values[0] if sequence is None else sequence(values)

    return results
