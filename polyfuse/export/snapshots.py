"""The plan of one call of a program or a jitted function, for a device that need not exist."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from polyfuse.errors import ArgumentError, DeviceError, ProgramError, TraceError
from polyfuse.program.execution import Plan
from polyfuse.program.program import Program, plan_on
from polyfuse.program.steps import LaunchStep
from polyfuse.runtime.backend import Device
from polyfuse.target import Target
from polyfuse.tracing.function import TracedFunction, trace_on
from polyfuse.tracing.program import TracedProgram
from polyfuse.tracing.trace import NeedsPython


class FrozenCall(NamedTuple):
    name: str
    plan: Plan
    values: Mapping[str, Any]
    """The call's arrays and numbers, by the plan's names."""
    inputs: Mapping[str, tuple[str | None, Any]]
    """The parameters that stay: each one's name in the plan, if it is used, and its example."""
    outputs: Mapping[str, str]
    """The name in the plan of each new array."""


class _Offline(Device):
    """It plans and generates code for a target, and runs nothing."""

    errors, works_in_host_memory, max_allocation = (), True, 1 << 62

    def __init__(self, target: Target) -> None:
        self.name, self.target, self.identity = "the export's target", target, ("export",)
        self.context = self.site = target

    def require_usable(self) -> None:
        pass

    def build(self, generated: Any) -> Any:
        return SimpleNamespace(functions=defaultdict(str))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise DeviceError("Nothing can run while it is exported.")

    load = allocate = mirror = receiver = update_host = view = zero = copy = _refuse
    copy_rows = start = wait = flush = finish = _refuse


def snapshot(
    function: Program | TracedFunction, parameters: Mapping[str, Any], target: Target
) -> FrozenCall:
    examples = {name: _example(name, value) for name, value in parameters.items()}
    if isinstance(function, TracedFunction):
        return _of_function(function, examples, _Offline(target))
    if isinstance(function, TracedProgram):
        raise ProgramError("Export the jitted function itself, and not its program.")
    if any(call.device is not None for call in function.calls):
        raise ProgramError("An export runs on one device, so its calls can't name devices.")
    plan, values = plan_on(_Offline(target), function, examples)
    steps = [step for step in plan.steps if isinstance(step, LaunchStep)]
    # A number that no launch takes as it runs is a size.
    scalars = {name for step in steps for _, name in step.scalars}
    inputs = {
        name: (name, np.asarray(value)[()] if name in scalars else value)
        for name, value in examples.items()
        if isinstance(value, np.ndarray) or name in scalars
    }
    outputs = {name: name for name in function.outputs if name not in examples}
    return FrozenCall("program", plan, values, inputs, outputs)


def _example(name: str, value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.zeros(value.shape, value.dtype.newbyteorder("="))
    items = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(item, int | float | complex | str | np.generic | None) for item in items):
        raise ArgumentError(
            f"{name!r} is a {type(value).__name__}. An export takes NumPy arrays and numbers."
        )
    return value


def _of_function(function: TracedFunction, examples: dict[str, Any], device: Device) -> FrozenCall:
    name = getattr(function, "__name__", "").strip("<>") or "function"
    try:
        call, values = trace_on(device, function, _with_new_results, examples)
    except NeedsPython as needs:
        raise TraceError(f"{name} can't be exported, as it needs Python: {needs}") from None
    plan, known = call.program.traced_plan, {id(value): own for own, value in values.items()}
    arrays = {own: value for own, value in examples.items() if isinstance(value, np.ndarray)}
    inputs = {own: (known.get(id(array)), array) for own, array in arrays.items()}
    written = {each.name for each in plan.host_arrays if each.is_written}
    if call.varies or call.effects or written - {own for own, _ in inputs.values()}:
        reason = call.varies or "it changes objects that are not its array arguments"
        raise TraceError(f"{name} can't be exported, as it needs Python: {reason}")
    results = [call.program.result_names[each.buffer] for each in call.arrays]
    outputs = {f"result{n if len(results) > 1 else ''}": own for n, own in enumerate(results)}
    return FrozenCall(name, plan, values, inputs, outputs)


def _with_new_results(function: Callable[..., Any]) -> Callable[..., Any]:
    """The copies make each result an array of its own, in C order. Fusion removes them."""

    def exported(**arguments: Any) -> list[Any]:
        results = function(**arguments)
        if isinstance(results, dict):
            results = list(results.values())
        elif not isinstance(results, tuple | list):
            results = [] if results is None else [results]
        return [result.copy() for result in results]

    exported.__name__ = getattr(function, "__name__", "function")
    return exported
