"""How to run the calls that are like a traced one: in steps, or as one native function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import IndexCheckError
from polyfuse.program.calling import Shortcut, expect_array, no_shortcut
from polyfuse.program.constants import Constant
from polyfuse.runtime.device_arrays import for_caller
from polyfuse.runtime.host.commands import ARGUMENT, CommandBuffer
from polyfuse.runtime.symbols import has_symbols
from polyfuse.runtime.tensors import as_tensor, is_tensor, mark_written, refusing_gradient
from polyfuse.runtime.transfers import copy_back
from polyfuse.tracing.aliasing import Pair
from polyfuse.tracing.calls import CallArguments, is_scalar
from polyfuse.tracing.dynamic import DynamicSizes
from polyfuse.tracing.program import TracedProgram, make_room
from polyfuse.tracing.recording import ArrayResult, Recording
from polyfuse.tracing.state.effects import Effect, Outcome, Template, replay
from polyfuse.tracing.state.guards import Guards
from polyfuse.tracing.trace import LOCK, Tape
from polyfuse.tracing.views import View, view_into

_MAX_KEPT_PER_KEY = 16
_MAX_SHORTCUTS = 8


@dataclass(eq=False)
class CallPlan:
    tape: Tape
    program: TracedProgram
    captured: list[Any]
    arrays: list[ArrayResult]
    effects: list[Effect]
    result: Template | None
    """None if it is the one of `arrays`, and there are no effects."""
    written: Sequence[int]
    may_overlap: list[Pair]
    hazards: set[Pair]
    varies: str | None
    """Why it holds for one call only."""
    rewinders: Sequence[Callable[[], None]] = ()
    """They take back the random numbers that such a trace drew."""
    shortcut: Shortcut = no_shortcut
    has_run: bool = False
    dynamic: DynamicSizes | None = None
    """With these, its shortcut also takes calls of other sizes."""

    @staticmethod
    def of(recording: Recording, program: TracedProgram, same_as: Sequence[int]) -> CallPlan:
        trace, count = recording.trace, len(recording.inputs)
        pairs = [(a, b) for a in trace.written for b in range(count) if b != a and same_as[b] == b]
        return CallPlan(
            trace.tape,
            program,
            trace.arrays[count:],
            recording.results,
            recording.effects,
            None if recording.is_one_array else recording.result,
            list(trace.written),
            pairs,
            trace.read_after_write | {pair for pair in pairs if pair[1] in trace.written},
            trace.varies,
        )

    def deliver(self, call: CallArguments, scalars: list[Any], results: Mapping[str, Any]) -> Any:
        """What the function returns, once the program has run."""
        for position in self.written:
            if position in call.copied:
                copy_back(self.program.device, call.copied[position], call.arrays[position])
            if type(call.given[position]) is not np.ndarray:
                mark_written(call.given[position])
        arrays = (
            _delivered(each, results[self.program.result_names[each.buffer]])
            if each.argument is None
            else _delivered(each, call.arrays[each.argument], call.given[each.argument])
            for each in self.arrays
        )
        return self.finish(call.registers, scalars, *arrays)

    def finish(self, registers: list[Any], scalars: list[Any], *arrays: Any) -> Any:
        """Repeat the function's effects, and return its result."""
        if self.result is None:
            return arrays[0]
        outcome = Outcome(registers, scalars, arrays, {})
        if self.effects:
            with LOCK:
                replay(self.effects, outcome)
        return self.result(outcome)

    def record(self, leaves: Sequence[Any], *, apart: bool) -> None:
        """Make the shortcut, if the host can run such a call alone. It takes what the guards give.

        With `apart`, it holds only where no two arrays are one object.
        """
        examples = [leaf for leaf in leaves if not is_scalar(leaf)]
        is_plain = all(type(array) in (np.ndarray, Constant) for array in examples)
        if not is_plain or not self.program.traced_plan.is_native:
            return
        commands, arrays, scalars = CommandBuffer(), list[int](), list[int]()
        found, varying = commands.fetch(ARGUMENT, 0), self.dynamic.views if self.dynamic else {}
        for position, leaf in enumerate(leaves):
            slot = commands.fetch(found, position)
            if is_scalar(leaf):
                scalars.append(slot)
            else:
                if len(arrays) not in varying:
                    expect_array(commands, slot, leaf)
                arrays.append(slot)
        values = self._record_values(commands, [*scalars, *(arrays[n] for n in varying)], examples)
        for pair in self.may_overlap:
            if varying.keys().isdisjoint(pair):
                commands.expect_apart(*((arrays[n], examples[n]) for n in pair))
            else:
                commands.expect_true(commands.call(_are_apart, *(arrays[n] for n in pair)))
        if apart:
            commands.expect_true(commands.call(_are_distinct, *arrays))
        inputs = [*arrays, *map(commands.hold, self.captured)]
        made = self.program.record(commands, inputs, partial(commands.fetch, values))
        results = []
        for each in self.arrays:
            slot = made[each.buffer] if each.argument is None else arrays[each.argument]
            is_final = each.view is None and not each.is_scalar
            if has_symbols(each.view):
                slot = commands.call(
                    partial(_delivered_view, each), slot, commands.sized(each.view)
                )
            elif not is_final:
                slot = commands.call(partial(_delivered, each), slot)
            results.append(slot)
        if self.result is not None:
            results = [commands.call(self.finish, commands.fetch(ARGUMENT, 1), values, *results)]
        self.shortcut = commands.function(results[0])
        if self.dynamic:
            self.dynamic.symbols.freeze()
        if self.program.gathers:
            self.shortcut = partial(_unless_a_check_fails, self.shortcut)

    def _record_values(self, commands: CommandBuffer, leaves: list[int], examples: Any) -> int:
        """The slot of the tape's values."""
        if self.dynamic:
            values = commands.call(self.dynamic.reader(self.tape.replay, examples), *leaves)
        elif leaves or self.tape.has_steps:
            values = commands.call(self.tape.replay_on, *leaves)
        else:
            return commands.hold([])
        commands.expect_true(values)
        if self.dynamic:
            commands.take_sizes(self.dynamic.symbols, commands.fetch(values, -1))
        return values


class LeftToPython(NamedTuple):
    tape: Tape
    reason: str


class GuardedPlans(NamedTuple):
    guards: Guards
    plans: dict[tuple[Any, ...], list[CallPlan | LeftToPython]]
    """For the calls that pass the guards, by the layouts of their arrays."""
    recent: list[CallPlan]
    """Those with a shortcut that were used last."""
    untraced: list[str]
    """The reason, if none of its calls is traced."""

    def keep(self, key: tuple[Any, ...], plan: CallPlan | LeftToPython) -> None:
        with LOCK:
            make_room(self.plans)
            self.plans[key] = [plan, *self.plans.get(key, ())][:_MAX_KEPT_PER_KEY]

    def promote(self, plan: CallPlan, call: CallArguments) -> None:
        """Let the calls that are like this one take a shortcut."""
        if plan.shortcut is no_shortcut and len(set(call.twins)) == len(call.twins):
            plan.record(call.leaves, apart=self.guards.compares_identity)
        if plan.shortcut is not no_shortcut and plan not in self.recent:
            self.recent[:] = [plan, *self.recent][:_MAX_SHORTCUTS]


def _unless_a_check_fails(shortcut: Shortcut, found: Any) -> Any:
    """Checks come before any write that can't be repeated, so the usual path may start afresh."""
    try:
        return shortcut(found)
    except IndexCheckError:
        return NotImplemented


def _are_apart(a: Any, b: Any) -> bool:
    return not np.may_share_memory(a, b)


def _delivered_view(result: ArrayResult, array: Any, view: Any) -> Any:
    return _delivered(result._replace(view=View(*view)), array)


def _are_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


def _delivered(result: ArrayResult, array: Any, given: Any = None) -> Any:
    """A result in the form that the function returned. `given` is the caller's own object."""
    view = result.view
    if given is not None and view is None:
        return given
    if view is not None and result.is_tensor and is_tensor(given):
        # PyTorch's own view shares the tensor's version.
        return given.as_strided(view.shape, view.strides, given.storage_offset() + view.offset)
    if view is not None:
        array = view_into(array, view)
    if type(array) is not np.ndarray:
        array = for_caller(array)
    if result.is_tensor:
        return refusing_gradient(as_tensor(array)) if result.lacks_gradient else as_tensor(array)
    return array[()] if result.is_scalar and type(array) is np.ndarray else array
