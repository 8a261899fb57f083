"""A Python function under `jit`. Straight-line array code is traced. All else runs in segments."""

from __future__ import annotations

import types
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from polyfuse.errors import CacheMissError, TraceError, warn
from polyfuse.imperative.device_loops import DeviceLoops
from polyfuse.imperative.driver import Driver, Drivers, Remark
from polyfuse.imperative.launches import Launching
from polyfuse.imperative.python.recording import LongLoop
from polyfuse.imperative.segments import Segment
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.observing import WATCHING
from polyfuse.runtime import cache
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.host import device as host
from polyfuse.runtime.tensors import is_tensor
from polyfuse.runtime.variants import Scheduler, Variant
from polyfuse.tracing.calls import CallArguments
from polyfuse.tracing.function import NO_REPEAT, TracedFunction
from polyfuse.tracing.state import bytecode
from polyfuse.tracing.state.guards import Guards
from polyfuse.tracing.trace import NeedsPython

_MOST_TRACED_SHAPES = 8
_MANY_SHAPES = "it has met many shapes"
_FEW_ELEMENTS = 1 << 18


class JittedFunction(TracedFunction):
    """It may be called from any thread."""

    def __init__(
        self, function: Callable[..., Any], device: Any, schedule: Scheduler, strict: bool = False
    ) -> None:
        super().__init__(function, device, schedule)
        self._options = (device, schedule, strict)
        self._drivers = Drivers(Launching(schedule, self._device), strict, self._recompilations)
        self._device_loops = DeviceLoops(schedule)
        self._has_warned = False
        self._compiles_whole: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()

    def _parts(self, args: Any, kwargs: Any) -> tuple[Driver | str, Any, Any, Any]:
        """The driver, with the plain function and all its arguments."""
        function: Any = self._function
        while isinstance(function, types.MethodType | partial | TracedFunction):
            if isinstance(function, partial):
                args, kwargs = (*function.args, *args), function.keywords | kwargs
                function = function.func
            elif isinstance(function, types.MethodType):
                function, args = function.__func__, (function.__self__, *args)
            else:
                function = function._function
        if not host.is_available():
            return "this machine has no host launcher", function, args, kwargs
        return self._drivers.of(function), function, args, kwargs

    def _can_leave_tracing(self, call: CallArguments) -> bool:
        return not any(isinstance(array, DeviceArray) for array in call.arrays)

    def _suits_segments(self, call: CallArguments) -> bool:
        """Otherwise a trace is tried first, even if it unrolls loops."""
        is_for_cpu = self._device is None or self._device.target.kind == "cpu"
        return is_for_cpu and self._can_leave_tracing(call) and not any(map(is_tensor, call.given))

    def _has_long_loops(self, guards: Guards, call: CallArguments) -> bool:
        if not self._suits_segments(call) or not any(map(bytecode.has_loop, guards.codes)):
            return False
        driver, *arguments = self._parts(*call.registers[1:3])
        if isinstance(driver, str):
            return False
        try:
            failure = driver.record(*arguments, looks_for_loops=True).failure
        except LongLoop:
            return True
        return bool(failure) and any(map(bytecode.has_open_loop, guards.codes))

    def _run(self, entry: Any, call: CallArguments, same_as: tuple[int, ...]) -> Any:
        may_be_kernel = not entry.plans and any(map(bytecode.has_loop, entry.guards.codes))
        if may_be_kernel and (device := self._device_for(call)).target.kind == "gpu":
            driver, *arguments = self._parts(*call.registers[1:3])
            if not isinstance(driver, str) and not any(map(is_tensor, call.given)):
                count = len(self._device_loops.variants)
                if ran := self._device_loops.run(driver, call, device, *arguments):
                    self._latest, result = ran
                    self._calls += 1
                    self._misses += len(self._device_loops.variants) > count
                    return result
        return super()._run(entry, call, same_as)

    def _trace(self, entry: Any, key: Any, call: CallArguments, same_as: Any) -> Any:
        if len(entry.plans) >= _MOST_TRACED_SHAPES and self._is_quicker_in_a_segment(entry, call):
            raise NeedsPython(_MANY_SHAPES)
        return super()._trace(entry, key, call, same_as)

    def _is_quicker_in_a_segment(self, entry: Any, call: CallArguments) -> bool:
        """A new shape takes a trace a millisecond, and a segment nothing."""
        is_on_host = isinstance(self._device_for(call), host.HostDevice)
        if not is_on_host or not self._suits_segments(call) or _is_building_forbidden():
            return False
        # Arrays that keep their shapes, such as weights, may be of any size.
        first = next(iter(entry.plans))
        if max((x.size for x in call.arrays if x.shape not in first), default=0) >= _FEW_ELEMENTS:
            return False
        if entry.guards.check not in self._compiles_whole:
            driver, *arguments = self._parts(*call.registers[1:3])
            is_whole = not isinstance(driver, str) and not driver.record(*arguments).failure
            self._compiles_whole[entry.guards.check] = is_whole
        return self._compiles_whole[entry.guards.check]

    def _run_untraced(self, reason: str, args: Any, kwargs: Any) -> Any:
        driver, function, all_args, all_kwargs = self._parts(args, kwargs)
        drivers = self._drivers
        if isinstance(driver, str):
            if drivers.is_strict:
                raise TraceError(f"{reason} It can't be compiled otherwise, because {driver}.")
            self._warn(reason)
            return super()._run_untraced(reason, args, kwargs)
        drivers.notes.clear()
        self._repeat = NO_REPEAT
        compilations, self._latest = drivers.compilations, drivers
        try:
            result = driver.call(function, *all_args, **all_kwargs)
        finally:
            is_compiled = drivers.compilations > compilations or bool(self._segments)
            self._calls += is_compiled
            self._misses += drivers.compilations > compilations
            self._python_calls += not is_compiled
        may_repeat = reason != _MANY_SHAPES and function is self._function and not WATCHING
        if may_repeat and (repeat := driver.repeater()):
            self._repeat = (*repeat, drivers)
        if not is_compiled and not self._has_warned:
            self._warn(next(map(_reason_of, list(drivers.notes)), reason))
        return result

    def _warn(self, reason: str) -> None:
        if not self._has_warned and not self._calls:
            self._has_warned = True
            name = getattr(self._function, "__qualname__", self._function)
            warn(f"Nothing of {name} is compiled, so it runs as plain Python. {reason}")

    @property
    def _segments(self) -> list[Segment]:
        notes = list(self._drivers.notes) if self._latest is self._drivers else []
        return [note.outcome for note in notes if type(note.outcome) is Segment]

    @property
    def variants(self) -> tuple[Variant, ...]:
        if isinstance(self._latest, CompiledKernel) and (plan := self._latest.latest_plan):
            return tuple(plan.variants)
        launched = (each for segment in self._segments for each in segment.kernels)
        return super().variants + tuple(each.variant for each in launched if each.variant)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        if isinstance(self._latest, CompiledKernel):
            return (self._latest.kernel,)
        launched = (each for segment in self._segments for each in segment.kernels)
        return super().kernels + tuple(each.kernel for each in launched if each.variant)


def _is_building_forbidden() -> bool:
    try:
        cache.allow_miss("A segment")
    except CacheMissError:
        return True
    return False


def _reason_of(note: Remark) -> str:
    return f"{note.first}: left to Python, because {note.outcome}."
