"""`Program`: several kernel calls, called like one kernel."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError, ProgramError, unknown_name
from polyfuse.ir.tags import has_work_items
from polyfuse.program.calling import CalledByName, NeedsCopies
from polyfuse.program.calls import Call
from polyfuse.program.constants import constant, is_constant
from polyfuse.program.copy_insertion import Situation
from polyfuse.program.encodings import ROLES, is_slender
from polyfuse.program.execution import Plan
from polyfuse.program.flow import Flow
from polyfuse.program.library import Library
from polyfuse.program.planning import make_plan
from polyfuse.program.specialization import Specialization, specialize
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.binding import needs_copy, require_arguments, require_writable
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.devices import device_for, get_device
from polyfuse.runtime.host.device import NeedsOpenCL


class Program(CalledByName):
    """Calls that run in order over named arrays. It is called like a kernel, from any thread.

    Each of `calls` is a `Call` or a kernel, and is scheduled as by `jit`. An array that is read
    before it is written is an input. `outputs` are by default the arrays that no later call reads,
    and the inputs that are written. `constants` gives inputs a fixed value, which is copied, and
    packed once. `roles` has "left", "right" or "result" for arrays that must take that layout.

    >>> import polyfuse as pf
    >>> square = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]**2", name="square")
    >>> fourth = Program([Call(square, y="t"), Call(square, x="t")])
    >>> fourth(x=np.arange(3.0))
    array([ 0.,  1., 16.])
    """

    _packs = True
    """Whether constants get the layouts that suit the kernels."""

    def __init__(
        self,
        calls: Iterable[Any],
        *,
        outputs: str | Iterable[str] | None = None,
        constants: Mapping[str, Any] | None = None,
        roles: Mapping[str, str] | None = None,
        device: Any = None,
        check_bounds: bool = True,
    ) -> None:
        if not isinstance(calls, Iterable) or not (calls := list(calls)):
            raise ProgramError("A program takes a list of one or more kernels or pf.Calls.")
        if isinstance(outputs, str):
            outputs = outputs.replace(",", " ").split()
        if not isinstance(outputs, Iterable | None):
            raise ProgramError(f"outputs= takes the names of arrays, not {outputs!r}.")
        if not isinstance(constants, Mapping | None) or not isinstance(roles, Mapping | None):
            raise ProgramError("constants= and roles= each take a dict, keyed by an array's name.")
        flow = Flow(
            [call if isinstance(call, Call) else Call(call) for call in calls],
            None if outputs is None else list(outputs),
            Library(),
        )
        self._flow = flow
        self._adopt("program", flow.interface, device, check_bounds)
        self._roles = {name: self._role(name, role) for name, role in (roles or {}).items()}
        self._constants = {name: self._constant(name, x) for name, x in (constants or {}).items()}

    def _adopt(self, name: str, parameters: Parameters, device: Any, check_bounds: bool) -> None:
        super().__init__(name, parameters)
        self._device_spec, self._check_bounds = device, bool(check_bounds)
        self._chosen_device = None if device is None else get_device(device)
        self._roles = {}
        self._specializations: dict[Any, Specialization] = {}
        self._lock = threading.Lock()

    def _role(self, name: str, role: str) -> str:
        if name not in self._flow.uses:
            raise ProgramError(unknown_name("array", name, self._flow.uses))
        if role not in ROLES:
            raise ProgramError(unknown_name("role", role, ROLES))
        if self._flow.uses[name][0].rank < 2:
            raise ProgramError(f"{name!r} has fewer than two axes, so it can't be a matrix.")
        return role

    def _constant(self, name: str, value: Any) -> Any:
        if name in self._flow.written:
            raise ProgramError(f"{name!r} can't be constant, because the program writes it.")
        if name not in self._parameters.arrays:
            raise ProgramError(unknown_name("input array", name, self._flow.inputs))
        return np.asarray(constant(self._parameters.accept(name, value)))

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(site.call for site in self._flow.sites)

    @property
    def inputs(self) -> tuple[str, ...]:
        """The arrays and scalars that a call must pass."""
        return tuple(name for name in self._flow.required if name not in self._constants)

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._flow.outputs

    def plan(self, /, **arguments: Any) -> Plan:
        """What a call would do, without running it. Print it, or see its `steps` and `variants`."""
        return self._final_plan(self._with_constants(arguments))

    def _make_plan(self, values: Mapping[str, Any]) -> Plan | NeedsCopies:
        interface, flow = self._parameters, self._flow
        for name in sorted(values.keys() - interface.by_name.keys()):
            raise ArgumentError(unknown_name("argument", name, interface.by_name))
        inputs = set(flow.required) - flow.written
        require_arguments(filter(inputs.__contains__, interface.by_name), values)
        for name in (name for name in flow.required if name not in values):
            raise ArgumentError(
                f"The argument {name!r} is missing. The kernel reads it before writing it."
            )
        arrays = {name: values[name] for name in interface.arrays if name in values}
        dtypes = {name: interface.type_of(name, value) for name, value in values.items()}
        for name in filter(arrays.__contains__, interface.outputs):
            require_writable(name, arrays[name])
        resident = {name: x for name, x in arrays.items() if isinstance(x, DeviceArray)}
        # With affinities, the arrays may be on several devices.
        default = self._default_device(
            dict(list(resident.items())[: 1 if flow.affinities else None])
        )
        try:
            return self._plan_on(default, values, arrays, dtypes)
        except NeedsOpenCL:
            if default.fallback is None:
                raise
        return self._plan_on(default.fallback(), values, arrays, dtypes)

    def _default_device(self, resident: Mapping[str, Any]) -> Device:
        """For the calls that name no device."""
        chosen = self._chosen_device
        device = chosen if chosen and not chosen.fallback else device_for(chosen, resident)
        kernels = (site.call.kernel.entry for site in self._flow.sites if site.device is None)
        return (
            device.fallback() if device.fallback and any(map(has_work_items, kernels)) else device
        )

    def _plan_on(
        self, default: Device, values: Mapping[str, Any], arrays: Mapping[str, Any], dtypes: Any
    ) -> Plan | NeedsCopies:
        devices, owners = self._devices(default, arrays)
        for device in devices.values():
            device.require_usable()
        device = devices[None]
        if unusable := tuple(name for name, x in arrays.items() if needs_copy(device, name, x)):
            return NeedsCopies(device, unusable)
        constants = frozenset(n for n, x in arrays.items() if self._packs and is_constant(x))
        slender = frozenset(name for name in constants if is_slender(arrays[name], device.target))
        situation = Situation(devices, dtypes, constants, owners, slender)
        with self._lock:
            if (key := situation.key()) not in self._specializations:
                self._specializations[key] = specialize(self._flow, self._roles, situation)
            return make_plan(self._flow, self._specializations[key], values, self._check_bounds)

    def _devices(
        self, default: Device, arrays: Mapping[str, Any]
    ) -> tuple[dict[Any, Device], dict[str, Device]]:
        """The device for each affinity, None included, and the one that has each device array."""
        resident = {name: x for name, x in arrays.items() if isinstance(x, DeviceArray)}
        devices = {}
        for affinity in (*self._flow.affinities, None):
            device = affinity or default
            own = {name: x for name, x in resident.items() if x.context == device.context}
            devices[affinity] = device_for(device, own)
        by_context = {device.context: device for device in devices.values()}
        # For an array in none of the contexts, device_for has the error.
        return devices, {
            name: by_context.get(array.context) or device_for(default, {name: array})
            for name, array in resident.items()
        }

    def _options(self) -> dict[str, Any]:
        return {
            "outputs": self.outputs,
            "constants": self._constants,
            "roles": self._roles,
            "device": self._device_spec,
            "check_bounds": self._check_bounds,
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return _program, (self.calls, self._options())

    def __str__(self) -> str:
        heading = f"program({', '.join(self.inputs)}) -> {', '.join(self.outputs)}"
        return "\n  ".join([heading, *map(repr, self.calls)])

    def __repr__(self) -> str:
        return f"<polyfuse.Program({', '.join(self.inputs)}), {len(self.calls)} calls>"


def plan_on(
    device: Device, program: Program, arguments: Mapping[str, Any]
) -> tuple[Plan, dict[str, Any]]:
    """The plan of such a call on another device, and all its values, the constants included."""
    moved = _program(program.calls, program._options() | {"device": device})
    return moved.plan(**arguments), moved._with_constants(dict(arguments))


def _program(calls: Any, options: dict[str, Any]) -> Program:
    return Program(calls, **options)
