"""A Python function under `jit`."""

from __future__ import annotations

import functools
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import ArgumentError, CacheMissError
from polyfuse.kernel.kernel import Kernel
from polyfuse.program.constants import constant
from polyfuse.program.library import Library
from polyfuse.runtime.backend import Device
from polyfuse.runtime.calling import device_for, require_unforked
from polyfuse.runtime.device_arrays import DeviceArray, for_caller
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.layouts import Placement, is_addressable, overlap, spans_meet
from polyfuse.runtime.transfers import copy_back, private_copy
from polyfuse.runtime.variants import Scheduler, Variant
from polyfuse.tracing.calls import Call, map_leaves
from polyfuse.tracing.compiler import Compiler
from polyfuse.tracing.program import TracedProgram, view_into
from polyfuse.tracing.recording import ArrayResult, Recording, ScalarResult, identifier
from polyfuse.tracing.surroundings import Surroundings
from polyfuse.tracing.trace import Tape

_MAX_KEPT = 256
_MAX_KEPT_PER_KEY = 16


class CacheInfo(NamedTuple):
    hits: int
    """Calls that ran kernels which the function already had."""
    misses: int
    """Calls that had to compile a kernel, or to read it from the disk cache."""


class _Plan(NamedTuple):
    """How to run the calls that are like a traced one."""

    tape: Tape
    program: TracedProgram
    captured: list[Any]
    result: Any
    may_overlap: list[tuple[int, int]]
    """Pairs of array arguments, of which the first is written."""
    read_after_write: set[tuple[int, int]]
    written: Sequence[int]


class TracedFunction:
    """A NumPy function that runs as fused kernels. It may be called from any thread."""

    def __init__(self, function: Callable[..., Any], device: Any, schedule: Scheduler) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._options = function, (device, schedule)
        self._device = None if device is None else get_device(device)
        self._compiler = Compiler(identifier(getattr(function, "__name__", ""), "fused"))
        self._library = Library(schedule)
        self._variants: set[Variant] = set()
        self._surroundings: Surroundings | None = None
        self._plans: dict[tuple[Any, ...], list[_Plan]] = {}
        self._programs: dict[tuple[Any, ...], TracedProgram] = {}
        self._lock = threading.RLock()
        self._latest: TracedProgram | None = None
        self._calls = self._misses = 0

    @property
    def program(self) -> TracedProgram | None:
        """The `Program` of the latest call."""
        return self._latest

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels of the latest call, in the order in which they ran, before scheduling."""
        return tuple(call.kernel for call in self._latest.calls) if self._latest else ()

    @property
    def variants(self) -> tuple[Variant, ...]:
        """For each of `kernels`, the scheduled `kernel` and its `source`."""
        steps = self._latest.traced_plan.steps if self._latest else ()
        return tuple(s.launcher.variant for s in steps if s.launcher and s.kind == "call")

    def cache_info(self) -> CacheInfo:
        return CacheInfo(self._calls - self._misses, self._misses)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs)
        if call.is_nested:
            return self._function(*args, **kwargs)
        require_unforked()
        return self._run(call, args, kwargs, ())

    def _run(self, call: Call, args: Any, kwargs: Any, same_as: tuple[int, ...]) -> Any:
        key, surroundings = (*call.key, same_as), self._surroundings
        plan, values = None, None
        if surroundings is not None and not call.is_opaque and surroundings.is_current():
            for plan in self._plans.get(key, ()):
                if (values := plan.tape.replay(call.scalars)) is not None:
                    break
        if plan is None or values is None:
            if awkward := self._awkward(call):
                return self._run_on_copies(awkward, call, args, kwargs, same_as)
            with self._lock:
                plan, values = self._trace(key, call, args, kwargs, same_as)
        arrays = call.arrays
        if plan.may_overlap and (
            pairs := [(a, b) for a, b in plan.may_overlap if spans_meet(arrays[a], arrays[b])]
        ):
            if not same_as and (found := _identical(arrays)) != tuple(range(len(arrays))):
                return self._run(call, args, kwargs, found)
            if to_copy := self._to_copy(plan, pairs, arrays):
                return self._run_on_copies(to_copy, call, args, kwargs, same_as)
        results = plan.program.run(arrays + plan.captured, values)
        self._latest = plan.program
        self._calls += 1
        if call.copied:
            for position in call.copied.keys() & plan.written:
                copy_back(self._device_for(call), call.copied[position], arrays[position])
        result = plan.result
        if type(result) is ArrayResult:
            return _resolved(call, plan.program, results, values, result)
        return map_leaves(functools.partial(_resolved, call, plan.program, results, values), result)

    def _trace(
        self, key: Any, call: Call, args: Any, kwargs: Any, same_as: Sequence[int]
    ) -> tuple[_Plan, list[Any]]:
        if self._surroundings is None or not self._surroundings.is_current():
            self._plans.clear()
            self._surroundings = Surroundings(self._function)
        device, count = self._device_for(call), len(call.arrays)
        same_as = same_as or range(count)
        recording = Recording(self._function, args, kwargs, call, same_as)
        trace = recording.trace
        is_kept = self._surroundings.is_complete and recording.is_repeatable and not call.is_opaque
        # A function that changes what it reaches, as by appending to a list, must run every time.
        is_kept = is_kept and self._surroundings.is_current()
        if is_kept:
            # Later calls use these very arrays, so they are worth packing.
            trace.arrays[count:] = map(constant, trace.arrays[count:])
        program_key = (recording.key(), tuple(call.key), device)
        program = self._programs.get(program_key)
        if program is None:
            program = self._program(recording, device)
            self._misses += not self._variants.issuperset(program.traced_plan.variants)
            self._variants.update(program.traced_plan.variants)
            _make_room(self._programs)
            self._programs[program_key] = program
        pairs = [(a, b) for a in trace.written for b in range(count) if b != a and same_as[b] == b]
        plan = _Plan(
            trace.tape,
            program,
            trace.arrays[count:],
            recording.result,
            pairs,
            trace.read_after_write,
            list(trace.written),
        )
        if is_kept:
            _make_room(self._plans)
            self._plans[key] = [plan, *self._plans.get(key, ())][:_MAX_KEPT_PER_KEY]
        return plan, trace.values

    def _program(self, recording: Recording, device: Device) -> TracedProgram:
        launches = self._compiler.launches(recording, device.target)
        try:
            return TracedProgram(recording, launches, self._library, device)
        except CacheMissError:
            # A cache that was filled by calls on small arrays has the general kernels.
            if not self._compiler.avoid_narrow_kernels():
                raise
        return self._program(recording, device)

    def _device_for(self, call: Call) -> Device:
        return device_for(self._device, {f"array {n}": x for n, x in enumerate(call.arrays)})

    def _awkward(self, call: Call) -> list[int]:
        """The arrays that the device can't use where they are."""
        limit, found = self._device_for(call).max_allocation, []
        for position, array in enumerate(call.arrays):
            if isinstance(array, DeviceArray):
                if not is_addressable(array):
                    raise ArgumentError("A device array is byte-swapped or misaligned.")
            elif array.dtype.kind in "biufc" and position not in call.copied:
                is_sparse = Placement.of(array).span * array.itemsize > limit >= array.nbytes
                found += [position] * (is_sparse or not is_addressable(array))
        return found

    def _to_copy(self, plan: _Plan, pairs: Any, arrays: Sequence[Any]) -> list[int]:
        """The arguments to copy first, because their memory meets that of a written one."""
        found = []
        for written, other in pairs:
            if overlap(arrays[written], arrays[other]):
                if other in plan.written or (written, other) in plan.read_after_write:
                    raise ArgumentError(
                        "The function writes to an argument and then uses another that shares its "
                        "memory. Pass the whole array once, and slice it inside the function."
                    )
                found.append(other)
            elif not plan.program.traced_plan.device.works_in_host_memory:
                # A device with memory of its own would hold the shared span twice.
                found += [other] * (not isinstance(arrays[other], DeviceArray))
        return found

    def _run_on_copies(
        self, positions: Sequence[int], call: Call, args: Any, kwargs: Any, same_as: Any
    ) -> Any:
        device, arrays = self._device_for(call), call.arrays
        copies = {id(arrays[n]): private_copy(device, arrays[n]) for n in positions}
        replaced = [copies.get(id(array), array) for array in arrays]
        replace = call.stand_ins(iter(replaced), iter(call.scalars))
        args, kwargs = map_leaves(replace, (args, kwargs))
        inner = Call(args, kwargs)
        inner.copied = {n: x for n, x in enumerate(arrays) if id(x) in copies} | call.copied
        inner.given = inner.copied | call.given
        return self._run(inner, args, kwargs, same_as)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator it took the function's name, under which pickle now finds it.
        name = getattr(self._function, "__qualname__", "")
        is_decorator = getattr(self._function, "__globals__", {}).get(name) is self
        return name if is_decorator else (TracedFunction, (self._function, *self._options))

    def __repr__(self) -> str:
        return f"<polyfuse jit of {getattr(self._function, '__qualname__', self._function)}>"


def _make_room(table: dict[Any, Any]) -> None:
    if len(table) >= _MAX_KEPT:
        del table[next(iter(table))]


def _identical(arrays: Sequence[Any]) -> tuple[int, ...]:
    """For each array, the first that has the same elements in the same places."""
    first: dict[Any, int] = {}

    def place(array: Any) -> Any:
        if isinstance(array, DeviceArray):
            return id(array)
        return array.ctypes.data, array.dtype, array.shape, array.strides, array.flags.writeable

    return tuple(first.setdefault(place(array), n) for n, array in enumerate(arrays))


def _resolved(
    call: Call, program: TracedProgram, results: dict[str, Any], values: Sequence[Any], leaf: Any
) -> Any:
    if type(leaf) is not ArrayResult:
        return values[leaf.slot] if type(leaf) is ScalarResult else leaf
    if leaf.argument is None:
        array = results[program.result_names[leaf.buffer]]
    elif leaf.view is None:
        return call.given.get(leaf.argument, call.arrays[leaf.argument])
    else:
        array = call.arrays[leaf.argument]
    if leaf.view is not None:
        array = view_into(array, leaf.view)
    if type(array) is not np.ndarray:
        return for_caller(array)
    return array[()] if leaf.is_scalar else array
