"""Calling with arguments by name: kept plans, the native shortcut, and arrays that overlap."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.frontend.array_layouts import unpack
from polyfuse.ir.dtypes import NUMPY_NUMBERS
from polyfuse.program.constants import Constant, Snapshot, is_constant
from polyfuse.program.execution import Plan, execute
from polyfuse.program.observing import WATCHING, register
from polyfuse.runtime.arguments import PYTHON_SCALARS, Parameters, named_outputs
from polyfuse.runtime.backend import Device
from polyfuse.runtime.device_arrays import DeviceArray, for_caller
from polyfuse.runtime.devices import device_for
from polyfuse.runtime.host.commands import ARGUMENT, CommandBuffer
from polyfuse.runtime.tensors import is_tensor, mark_written, refusing_gradient, tracks_gradient
from polyfuse.runtime.transfers import copy_back, overlapping_arguments, private_copy

_MAX_PLANS = 256
Shortcut = Callable[[Any], Any]
"""It makes a whole call natively, or returns NotImplemented for one that is unlike its own."""


class NeedsCopies(NamedTuple):
    """In place of a plan: the device can't use these arrays where they are."""

    device: Device
    names: tuple[str, ...]


def no_shortcut(arguments: Any) -> Any:
    return NotImplemented


def array_key(array: Any) -> tuple[Any, ...]:
    """All that a plan can depend on, of a plain NumPy array or a device array."""
    dtype = array.dtype
    if type(array) is not np.ndarray:
        return dtype, array.shape, array.strides, array.offset, array.context, array.queue
    is_fixed = array.base is not None and is_constant(array)
    misalignment = dtype.kind == "c" and array.ctypes.data % dtype.itemsize
    return dtype, array.shape, array.strides, array.flags.num, is_fixed, misalignment


def expect_array(commands: CommandBuffer, slot: int, example: Any) -> None:
    """Only a read-only array can be a constant, and a constant may have a plan of its own."""
    commands.expect_like(slot, example)
    if not example.flags.writeable:
        commands.expect_owner(slot, Snapshot, is_constant(example))


class CalledByName(ABC):
    """Calls that agree in types, shapes and strides share a plan."""

    def __init__(self, name: str, parameters: Parameters) -> None:
        self._name, self._parameters = name, parameters
        self._constants: dict[str, Any] = {}
        self.latest_plan: Plan | None = None
        self.forget_plans()
        register(self)

    def forget_plans(self) -> None:
        self._plans: dict[tuple[Any, ...], Plan | NeedsCopies] = {}
        self._shortcuts: dict[Plan, Shortcut | None] = {}
        self.forget_shortcuts()

    def forget_shortcuts(self) -> None:
        self._shortcut: Shortcut = no_shortcut
        """That of the latest call."""

    @abstractmethod
    def _make_plan(self, values: Mapping[str, Any]) -> Plan | NeedsCopies: ...

    def _decisive_scalars(self, values: Mapping[str, Any]) -> Collection[str]:
        """Those whose values, and not only their types, decide a call's plan."""
        return self._parameters.sizes

    def __call__(self, /, *positional: Any, **arguments: Any) -> Any:
        if positional:
            names = ", ".join(f"{name}=..." for name in self._parameters.arrays)
            raise ArgumentError(f"Pass the arguments by name: {self._name}({names}).")
        if (result := self._shortcut(arguments)) is not NotImplemented:
            return result
        values, outputs = self._with_constants(arguments), self._parameters.outputs
        is_tracked = any(map(tracks_gradient, arguments.values()))
        for name in (name for name in outputs if is_tracked and is_tensor(arguments.get(name))):
            raise ArgumentError(
                f"Writing the tensor {name!r} would lose a gradient, as a kernel computes none. "
                "Use torch.no_grad(), or detach the arguments."
            )
        if (plan := self._run(values)) and not WATCHING:
            self._note_plain_call(plan, arguments, values)
        for name in outputs:
            mark_written(arguments.get(name))
        # A supplied output comes back as the caller's own object, which may be a tensor.
        results = [
            for_caller(values[n]) if arguments.get(n) is None else arguments[n] for n in outputs
        ]
        if is_tracked:
            results = [refusing_gradient(each) if is_tensor(each) else each for each in results]
        return results[0] if len(results) == 1 else named_outputs(outputs, results)

    def _with_constants(self, arguments: dict[str, Any]) -> dict[str, Any]:
        for name in filter(self._constants.__contains__, arguments):
            raise ArgumentError(
                f"{name!r} is a constant of the program. To change it between calls, leave it out "
                f"of constants=, and pass {name}=pf.constant(...)."
            )
        return arguments | self._constants

    def _note_plain_call(self, plan: Plan, given: Mapping[str, Any], used: Any) -> None:
        """A plan gets its shortcut when it is used again, by a call that needed no conversion."""
        if plan not in self._shortcuts or not plan.is_native:
            self._shortcuts[plan] = None
        elif all(x is used.get(name, self) or type(x) is Constant for name, x in given.items()):
            self._shortcut = self._shortcuts[plan] or self._record(plan, given)
            self._shortcuts[plan] = self._shortcut

    def _record(self, plan: Plan, given: Mapping[str, Any]) -> Shortcut:
        commands, outputs = CommandBuffer(), self._parameters.outputs
        decisive = self._decisive_scalars(given)
        commands.expect_length(ARGUMENT, len(given))
        slots = {name: commands.fetch(ARGUMENT, name) for name in given}
        for name, value in given.items():
            if isinstance(value, np.ndarray):
                expect_array(commands, slots[name], value)
            else:
                commands.expect_like(slots[name], value, equal=name in decisive)
        for pair in filter(set(given).issuperset, plan.may_overlap):
            commands.expect_apart(*((slots[name], given[name]) for name in pair))
        slots |= {name: commands.hold(array) for name, array in self._constants.items()}
        slots |= plan.record(commands, slots)
        results = [slots[name] for name in outputs]
        if len(results) == 1:
            return commands.function(results[0])
        return commands.function(commands.call(lambda *xs: named_outputs(outputs, xs), *results))

    def _final_plan(self, values: dict[str, Any]) -> Plan:
        """The plan for a call, once the arrays that need it are copied."""
        plan = self._plan(values)
        if not isinstance(plan, NeedsCopies):
            return plan
        return self._final_plan(values | _copies(plan.device, {n: values[n] for n in plan.names}))

    def _run(self, values: dict[str, Any], *, expendable: Collection[str] = ()) -> Plan | None:
        """Returns the plan, unless it needed copies. Only this call sees the `expendable` ones."""
        plan = self._plan(values)
        if isinstance(plan, NeedsCopies):
            names = self._parameters.arrays.keys() & values.keys()
            pairs = [(a, b) for a in self._parameters.outputs if a in names for b in names - {a}]
            to_copy = {*plan.names, *self._overlapping(plan.device, pairs, values)}
        else:
            to_copy = self._overlapping(plan.device, plan.may_overlap, values)
            at_risk = [name for name in plan.at_risk if name not in expendable]
            to_copy.update(name for name in at_risk if not isinstance(values[name], np.ndarray))
            if not to_copy:
                if plan is not self.latest_plan:
                    self.latest_plan, self._shortcut = plan, no_shortcut
                if not at_risk:
                    execute(plan, values)
                    return plan
                with _restored_on_failure([values[name] for name in at_risk]):
                    execute(plan, values)
                return None
        originals = {name: values[name] for name in to_copy}
        values.update(_copies(plan.device, originals))
        self._run(values, expendable={*expendable, *to_copy})
        for name in to_copy.intersection(self._parameters.outputs):
            copy_back(_owner(plan.device, values[name]), originals[name], values[name])
        return None

    def _overlapping(self, device: Device, pairs: Any, values: Mapping[str, Any]) -> set[str]:
        """The arrays that must be copied because they lie among an output's elements."""

        def require_input(output: str, other: str) -> None:
            if other in self._parameters.outputs:
                raise ArgumentError(
                    f"The kernel writes both {output!r} and {other!r}, but they share memory."
                )

        return set(overlapping_arguments(device, values, pairs, require_input))

    def _plan(self, values: dict[str, Any]) -> Plan | NeedsCopies:
        """The plan for a call. Values of other types are replaced by arrays and scalars."""
        key = self._key(values)
        if key is None:
            unpack(self._parameters.parts, values)
            for name, value in list(values.items()):
                if value is None and name in self._parameters.by_name:
                    del values[name]
                else:
                    values[name] = self._parameters.accept(name, value)
            key = self._key(values)
            assert key is not None
        plan = self._plans.get(key)
        if plan is None:
            plan = self._make_plan(values)
            if len(self._plans) >= _MAX_PLANS:
                self.forget_plans()
            self._plans[key] = plan
        return plan

    def _key(self, values: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """Everything that a plan depends on, or None if a value needs converting first."""
        arrays, sizes = self._parameters.arrays, self._parameters.sizes
        key: list[Any] = []
        for name, value in values.items():
            kind = type(value)
            if name not in arrays:
                if kind not in PYTHON_SCALARS and not isinstance(value, NUMPY_NUMBERS):
                    return None
                key += (name, kind, value if name in sizes else None)
            elif kind is np.ndarray or isinstance(value, DeviceArray):
                key += (name, *array_key(value))
            else:
                return None
        return tuple(key)


@contextmanager
def _restored_on_failure(arrays: Sequence[Any]) -> Iterator[None]:
    saved = [array.copy("K") for array in arrays]
    try:
        yield
    except BaseException:
        for array, copy in zip(arrays, saved):
            array[...] = copy
        raise


def _copies(device: Device, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: private_copy(_owner(device, array), array) for name, array in arrays.items()}


def _owner(device: Device, array: Any) -> Device:
    """A program's arrays may be on several devices."""
    is_elsewhere = isinstance(array, DeviceArray) and array.context != device.context
    return device_for(None, {"": array}) if is_elsewhere else device
