"""How to run the calls that are like a traced one: in steps, or as one native function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from polyfuse.program.calling import Shortcut, expect_array, no_shortcut
from polyfuse.program.constants import Constant
from polyfuse.runtime.device_arrays import for_caller
from polyfuse.runtime.host.commands import ARGUMENT, CommandBuffer
from polyfuse.runtime.tensors import as_tensor, is_tensor, refusing_gradient
from polyfuse.tracing.aliasing import Pair
from polyfuse.tracing.calls import is_scalar
from polyfuse.tracing.program import TracedProgram, view_into
from polyfuse.tracing.recording import ArrayResult
from polyfuse.tracing.state.effects import Effect, Outcome, Template, replay
from polyfuse.tracing.trace import LOCK, Tape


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
    rewinders: Sequence[Callable[[], None]]
    """They take back the random numbers that such a trace drew."""
    shortcut: Shortcut = no_shortcut
    has_run: bool = False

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
        commands, arrays, scalars = CommandBuffer(), [], []
        found = commands.fetch(ARGUMENT, 0)
        for position, leaf in enumerate(leaves):
            slot = commands.fetch(found, position)
            if is_scalar(leaf):
                scalars.append(slot)
            else:
                arrays.append(slot)
                expect_array(commands, slot, leaf)
        for pair in self.may_overlap:
            commands.expect_apart(*((arrays[n], examples[n]) for n in pair))
        if apart:
            commands.expect_true(commands.call(_are_distinct, *arrays))
        has_values = scalars or self.tape.has_steps
        values = commands.call(self.tape.replay_on, *scalars) if has_values else commands.hold([])
        commands.expect_true(values)
        inputs = [*arrays, *map(commands.hold, self.captured)]
        made = self.program.record(commands, inputs, partial(commands.fetch, values))
        results = []
        for each in self.arrays:
            slot = made[each.buffer] if each.argument is None else arrays[each.argument]
            is_final = each.view is None and not each.is_scalar
            results.append(slot if is_final else commands.call(partial(delivered, each), slot))
        if self.result is not None:
            results = [commands.call(self.finish, commands.fetch(ARGUMENT, 1), values, *results)]
        self.shortcut = commands.function(results[0])


def _are_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


def delivered(result: ArrayResult, array: Any, given: Any = None) -> Any:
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
