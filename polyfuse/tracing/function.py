"""A Python function under `jit`."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polyfuse.errors import IndexCheckError, PolyfuseError, TraceError
from polyfuse.ir.kernel import Kernel
from polyfuse.program.library import Library
from polyfuse.program.observing import WATCHING, register
from polyfuse.program.variants import AutomaticVariants
from polyfuse.runtime.backend import Device
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.devices import device_for, get_device
from polyfuse.runtime.host.device import HostDevice
from polyfuse.runtime.layouts import spans_meet
from polyfuse.runtime.transfers import private_copy
from polyfuse.runtime.variants import Scheduler, Variant
from polyfuse.tracing import aliasing
from polyfuse.tracing.calls import CallArguments
from polyfuse.tracing.dynamic import SizeHistory
from polyfuse.tracing.plans import CallPlan, GuardedPlans, LeftToPython
from polyfuse.tracing.program import ProgramCache, TracedProgram
from polyfuse.tracing.recording import Recording
from polyfuse.tracing.state.changes import Recompilations, StateSnapshot, snapshot
from polyfuse.tracing.state.effects import LogWasRead
from polyfuse.tracing.state.guards import Guards, History
from polyfuse.tracing.state.purity import note_jitted
from polyfuse.tracing.state.walk import make_guards
from polyfuse.tracing.trace import ACTIVE, LOCK, NeedsPython

_MAX_ENTRIES = 16
NO_REPEAT: tuple[Any, Any, Any] = (lambda *call: None, None, None)


class _Counts(NamedTuple):
    hits: int
    """Calls that ran kernels which the function already had."""
    misses: int
    """Calls that had to compile a kernel, or to read it from the disk cache."""


class CacheInfo(_Counts):
    python_calls = 0
    """Calls that ran as plain Python, which are neither."""

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, python_calls={self.python_calls})"


class _Untraced(BaseException):
    """No call that passes these guards is to be traced, for this reason."""


class TracedFunction:
    """A NumPy function that runs as fused kernels. It may be called from any thread."""

    _is_jitted = True
    uses_symbols = True
    """Whether lengths that change are traced as symbols."""

    def __init__(self, function: Callable[..., Any], device: Any, schedule: Scheduler) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._options: tuple[Any, ...] = (device, schedule)
        self._device = None if device is None else get_device(device)
        self._programs = ProgramCache(getattr(function, "__name__", ""), schedule)
        note_jitted(function)
        self._history, self._sizes = History(), SizeHistory()
        self._entries: list[GuardedPlans] = []
        self._latest: Any = None
        """What the latest call ran, or why it ran as Python."""
        self._repeat = NO_REPEAT
        """The guards' check, the shortcut and the plan of the latest call that took a shortcut."""
        self._calls = self._misses = self._python_calls = 0
        self._recompilations = Recompilations()
        self._last_traced: StateSnapshot | None = None
        self._was_reset = False
        register(self)

    def forget_plans(self) -> None:
        """The next call is traced again, and so looks for new winners."""
        with LOCK:
            self._entries, self._was_reset = [], True
            self._programs.clear()
        self.forget_shortcuts()

    def forget_shortcuts(self) -> None:
        # Plans with symbols go too, and tracing those again must not count against them.
        self._repeat, self._sizes = NO_REPEAT, SizeHistory()
        for entry in self._entries:
            entry.recent.clear()

    @property
    def program(self) -> TracedProgram | None:
        """The `Program` of the latest call."""
        return self._latest.program if isinstance(self._latest, CallPlan) else None

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """The kernels of the latest call, in the order in which they ran, before scheduling."""
        return tuple(call.kernel for call in self.program.calls) if self.program else ()

    @property
    def variants(self) -> tuple[Variant, ...]:
        """For each of `kernels`, the scheduled `kernel` and its `source`."""
        steps = self.program.traced_plan.steps if self.program else ()
        return tuple(s.launcher.variant for s in steps if s.launcher and s.kind == "call")

    def cache_info(self) -> CacheInfo:
        info = CacheInfo(self._calls - self._misses, self._misses)
        info.python_calls = self._python_calls
        return info

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A trace that starts meanwhile puts stand-ins in the state, and those fail the guards.
        check, shortcut, plan = self._repeat
        if (
            not ACTIVE
            and (found := check(self._function, args, kwargs))
            and (result := shortcut(found)) is not NotImplemented
        ):
            self._latest = plan
            self._calls += 1
            return result
        return self._call_otherwise(args, kwargs)

    def _call_otherwise(self, args: Any, kwargs: Any) -> Any:
        for entry in () if ACTIVE else self._entries:
            is_known = entry.recent or entry.untraced
            if is_known and (found := entry.guards.check(self._function, args, kwargs)):
                if entry.untraced:
                    return self._run_untraced(entry.untraced[0], args, kwargs)
                for plan in entry.recent:
                    if (result := plan.shortcut(found)) is not NotImplemented:
                        self._repeat, self._latest = (entry.guards.check, plan.shortcut, plan), plan
                        self._calls += 1
                        return result
                break
        with LOCK:
            if ACTIVE:
                return self._function(*args, **kwargs)
            entry, leaves, registers = self._match(args, kwargs)
        try:
            return self._run(
                entry, CallArguments(leaves, registers, entry.guards.compares_identity), ()
            )
        except LogWasRead as read:
            with LOCK:
                self._history.read_lists.add(read.args[0])
                self._entries = [each for each in self._entries if each is not entry]
                self._repeat = NO_REPEAT
            reason = None
        except (NeedsPython, _Untraced) as signal:
            reason = str(signal)
            entry.untraced.extend([reason] * isinstance(signal, _Untraced))
        return self(*args, **kwargs) if reason is None else self._run_untraced(reason, args, kwargs)

    def _run_untraced(self, reason: str, args: Any, kwargs: Any) -> Any:
        self._latest = reason
        self._python_calls += 1
        return self._function(*args, **kwargs)

    def _can_leave_tracing(self, call: CallArguments) -> bool:
        """Whether `_run_untraced` can take a call that has an operation which can't be traced."""
        return False

    def _has_long_loops(self, guards: Guards, call: CallArguments) -> bool:
        """Whether `_run_untraced` should take a call, since a trace would unroll them."""
        return False

    def _match(self, args: Any, kwargs: Any) -> tuple[GuardedPlans, list[Any], list[Any]]:
        for entry in self._entries:
            if found := entry.guards.check(self._function, args, kwargs):
                return entry, found[0], found[1]
        guards, leaves, registers = make_guards(self._function, args, kwargs, self._history)
        self._entries = [GuardedPlans(guards, {}, [], []), *self._entries][:_MAX_ENTRIES]
        return self._entries[0], leaves, registers

    def _run(self, entry: GuardedPlans, call: CallArguments, same_as: tuple[int, ...]) -> Any:
        key = (*call.key, call.twins, same_as)
        for plan in entry.plans.get(key, ()):
            if (values := plan.tape.replay(call.scalars)) is not None:
                break
        else:
            if not (entry.plans or entry.recent) and self._has_long_loops(entry.guards, call):
                raise _Untraced("it has loops")
            if unusable := aliasing.unusable_in_place(call, self._device_for(call)):
                return self._run_on_copies(unusable, entry, call, same_as)
            general = None if same_as or call.copied else self._trace_with_symbols(entry, call)
            same = same_as or range(len(call.arrays))
            plan, values = general or self._trace(entry, key, call, same)
        if isinstance(plan, LeftToPython):
            raise NeedsPython(plan.reason)
        arrays = call.arrays
        if plan.may_overlap and (
            pairs := [(a, b) for a, b in plan.may_overlap if spans_meet(arrays[a], arrays[b])]
        ):
            drawn = entry.guards.checkpoint(call.registers) if plan.rewinders else []
            _rewind(plan.rewinders)
            if not same_as and (found := aliasing.identical(arrays)) != tuple(range(len(arrays))):
                return self._run(entry, call, found)
            if to_copy := aliasing.to_copy(arrays, pairs, plan.hazards, self._device_for(call)):
                return self._run_on_copies(to_copy, entry, call, same_as)
            _rewind(drawn)
        if call.copied and any(x.view and x.argument in call.copied for x in plan.arrays):
            _rewind(plan.rewinders)
            raise NeedsPython("it returns or stores a view of an array that had to be copied")
        is_plain = not (same_as or call.copied or (plan.may_overlap and pairs))
        if plan.has_run and is_plain and not WATCHING:
            entry.promote(plan, call)
        plan.has_run = True
        try:
            results = plan.program.run(call.arrays + plan.captured, values)
        except IndexCheckError as error:
            _rewind(plan.rewinders)
            if plan.program.has_bands:
                # A masked score may have had weight, so from now on none is left out.
                self._programs.compiler.skips_hidden_scores = False
                self.forget_plans()
                return self._run(GuardedPlans(entry.guards, {}, [], []), call, same_as)
            if plan.program.gathers and self._can_leave_tracing(call):
                raise NeedsPython("an index is out of bounds") from error
            raise
        self._latest = plan
        self._calls += 1
        self._misses += call.is_miss
        return plan.deliver(call, values, results)

    def _run_on_copies(
        self,
        positions: Sequence[int],
        entry: GuardedPlans,
        call: CallArguments,
        same_as: tuple[int, ...],
    ) -> Any:
        device, arrays = self._device_for(call), call.arrays
        call.use_copies({id(arrays[n]): private_copy(device, arrays[n]) for n in positions})
        return self._run(entry, call, same_as)

    def _trace(
        self, entry: GuardedPlans, key: Any, call: CallArguments, same_as: Sequence[int]
    ) -> tuple[CallPlan, list[Any]]:
        recording = Recording(entry.guards, call, same_as)
        trace = recording.trace
        with LOCK:
            rewinders = entry.guards.checkpoint(call.registers)
            try:
                _record(recording, call, self._can_leave_tracing(call))
            except BaseException as signal:
                _rewind(rewinders)
                if isinstance(signal, NeedsPython) and not (signal.__cause__ or trace.varies):
                    entry.keep(key, LeftToPython(trace.tape, str(signal)))
                raise
        program = self._programs.get(recording, call, self._device_for(call))
        plan = CallPlan.of(recording, program, same_as)
        if trace.varies:
            plan.rewinders = rewinders
        else:
            entry.keep(key, plan)
            self._sizes.note(entry.guards, call, len(plan.program.calls))
        if not trace.varies or call.is_miss:
            self._note_trace(entry.guards, call)
        return plan, trace.values

    def _trace_with_symbols(
        self, entry: GuardedPlans, call: CallArguments
    ) -> tuple[CallPlan, list[Any]] | None:
        """A plan for other integers and lengths too, if some have changed. It needs the host."""
        device, positions = self._device_for(call), range(len(call.arrays))
        if WATCHING or not (self.uses_symbols and isinstance(device, HostDevice)):
            return None
        if (dynamic := self._sizes.varying(entry.guards, call)) is None:
            return None
        recording = Recording(entry.guards, call, positions, dynamic)
        with LOCK:
            rewinders = entry.guards.checkpoint(call.registers)
            try:
                recording.run()
            except (Exception, NeedsPython):
                # Some code takes only real integers and arrays. The usual trace gives it those.
                recording.trace.differs("it failed")
            _rewind(rewinders)
        if recording.trace.varies:
            self._sizes.discourage()
            return None
        plan = CallPlan.of(recording, self._programs.make(recording, call, device), positions)
        plan.dynamic, plan.has_run = dynamic, True
        if dynamic.symbols.is_fixed:
            self._sizes.discourage()
        self._note_trace(entry.guards, call)
        return plan, recording.trace.values

    def _note_trace(self, guards: Guards, call: CallArguments) -> None:
        before, now = self._last_traced, snapshot(guards.registers, call.registers, guards.leaves)
        if before is not None and not self._was_reset:
            what = "Compiled again" if call.is_miss else "Traced again, for the same kernels"
            self._recompilations.note(what, before, now)
        self._last_traced, self._was_reset = now, False

    def _device_for(self, call: CallArguments) -> Device:
        return device_for(self._device, {f"array {n}": x for n, x in enumerate(call.arrays)})

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator it took the function's name, under which pickle now finds it.
        name = getattr(self._function, "__qualname__", "")
        is_decorator = getattr(self._function, "__globals__", {}).get(name) is self
        return name if is_decorator else (type(self), (self._function, *self._options))

    def __repr__(self) -> str:
        return f"<polyfuse jit of {getattr(self._function, '__qualname__', self._function)}>"


class CallHistory(NamedTuple):
    function: Callable[..., Any]
    latest: Any
    """What the latest call ran, or why it ran as Python. None before the first."""
    recompilations: Recompilations


def history_of(jitted: TracedFunction) -> CallHistory:
    """For the views. It is no method, since users see those."""
    return CallHistory(jitted._function, jitted._latest, jitted._recompilations)


def trace_on(
    device: Device, jitted: TracedFunction, wrap: Callable[[Any], Any], kwargs: dict[str, Any]
) -> tuple[CallPlan, dict[str, Any]]:
    """The plan of a call of what `wrap` makes of the function, and its values. Nothing is run."""
    other = TracedFunction(wrap(jitted._function), device, jitted._options[1])
    other._programs.compiler.skips_hidden_scores = False
    # Exported kernels keep the function's name.
    other._programs.library = Library(
        functools.partial(AutomaticVariants, schedule=jitted._options[1])
    )
    with LOCK:
        entry, leaves, registers = other._match((), kwargs)
    call = CallArguments(leaves, registers, entry.guards.compares_identity)
    plan, scalars = other._trace(entry, (), call, range(len(call.arrays)))
    _rewind(plan.rewinders)
    return plan, plan.program.named(call.arrays + plan.captured, scalars)


def _rewind(rewinders: Sequence[Callable[[], None]]) -> None:
    for rewind in rewinders:
        rewind()


def _record(recording: Recording, call: CallArguments, can_leave: bool) -> None:
    """Run the function on tracers. Where that fails and Python can do better, ask for Python."""
    try:
        recording.run()
    except Exception as error:
        if any(isinstance(array, DeviceArray) for array in call.arrays):
            raise
        if not isinstance(error, PolyfuseError):
            # Python has the effects that come before the error, and then raises its own.
            raise NeedsPython(f"tracing it raised {error!r}") from error
        if isinstance(error, TraceError) and can_leave:
            raise _Untraced(str(error)) from None
        if isinstance(error, TraceError) and not all(leaf.is_passed for leaf in recording.arrays):
            # The cause may be a table or a mask that the function was never meant to trace.
            raise NeedsPython(str(error)) from None
        raise
