"""Calling with arguments by name, as kernels and programs are: kept plans, and overlap."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from polyfuse.errors import ArgumentError, DeviceError
from polyfuse.kernel.array_layouts import unpack
from polyfuse.runtime.arguments import PYTHON_SCALARS, Parameters, named_outputs
from polyfuse.runtime.backend import Device
from polyfuse.runtime.binding import NeedsCopies
from polyfuse.runtime.cuda_arrays import CudaArray
from polyfuse.runtime.cuda_device import gpu_for
from polyfuse.runtime.device_arrays import DeviceArray, for_caller
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.layouts import overlap, spans_meet
from polyfuse.runtime.tensors import mark_written
from polyfuse.runtime.transfers import copy_back, private_copy

_MAX_PLANS = 256


class _Plan(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def may_overlap(self) -> Sequence[tuple[str, str]]: ...

    @property
    def at_risk(self) -> Sequence[str]: ...


AnyPlan = TypeVar("AnyPlan", bound=_Plan)


class CalledByName(ABC, Generic[AnyPlan]):
    """Calls that agree in types, shapes and strides share a plan."""

    def __init__(self, name: str, parameters: Parameters) -> None:
        self._name, self._parameters = name, parameters
        self._plans: dict[tuple[Any, ...], AnyPlan | NeedsCopies] = {}

    @abstractmethod
    def _make_plan(self, values: Mapping[str, Any]) -> AnyPlan | NeedsCopies: ...

    @staticmethod
    @abstractmethod
    def _execute(plan: AnyPlan, arguments: dict[str, Any]) -> None:
        """Run it, and add the outputs that it allocates to `arguments`."""

    def __call__(self, /, *positional: Any, **arguments: Any) -> Any:
        if positional:
            names = ", ".join(f"{name}=..." for name in self._parameters.arrays)
            raise ArgumentError(f"Pass the arguments by name: {self._name}({names}).")
        values = arguments.copy()
        self._run(values)
        outputs = self._parameters.outputs
        for name in outputs:
            mark_written(arguments.get(name))
        # A supplied output comes back as the caller's own object, which may be a tensor.
        results = [
            for_caller(values[n]) if arguments.get(n) is None else arguments[n] for n in outputs
        ]
        return results[0] if len(results) == 1 else named_outputs(outputs, results)

    def _final_plan(self, values: dict[str, Any]) -> AnyPlan:
        """The plan for a call, once the arrays that need it are copied."""
        plan = self._plan(values)
        if not isinstance(plan, NeedsCopies):
            return plan
        return self._final_plan(values | _copies(plan.device, {n: values[n] for n in plan.names}))

    def _run(self, values: dict[str, Any], *, expendable: Collection[str] = ()) -> None:
        """Run the kernel. The arrays named in `expendable` are copies that only this call sees."""
        plan = self._plan(values)
        if isinstance(plan, NeedsCopies):
            names = self._parameters.arrays.keys() & values.keys()
            pairs = [(a, b) for a in self._parameters.outputs if a in names for b in names - {a}]
            to_copy = {*plan.names, *self._overlapping(plan.device, pairs, values)}
        else:
            to_copy = self._overlapping(plan.device, plan.may_overlap, values)
            if plan.at_risk:
                to_copy.update(name for name in plan.at_risk if name not in expendable)
            if not to_copy:
                return self._execute(plan, values)
        originals = {name: values[name] for name in to_copy}
        values.update(_copies(plan.device, originals))
        self._run(values, expendable={*expendable, *to_copy})
        for name in to_copy.intersection(self._parameters.outputs):
            copy_back(_owner(plan.device, values[name]), originals[name], values[name])

    def _overlapping(self, device: Device, pairs: Any, values: Mapping[str, Any]) -> set[str]:
        """The arrays that must be copied because they lie among an output's elements."""
        found = set()
        for output, other in pairs:
            if not spans_meet(values[output], values[other]):
                continue
            if not overlap(values[output], values[other]):
                # A device with memory of its own would hold the shared span twice.
                if isinstance(values[other], np.ndarray) and not device.works_in_host_memory:
                    found.add(other)
            elif other in self._parameters.outputs:
                raise ArgumentError(
                    f"The kernel writes both {output!r} and {other!r}, but they share memory."
                )
            else:
                found.add(other)
        return found

    def _plan(self, values: dict[str, Any]) -> AnyPlan | NeedsCopies:
        """The plan for a call. Values of other types are replaced by arrays and scalars."""
        require_unforked()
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
                self._plans.clear()
            self._plans[key] = plan
        return plan

    def _key(self, values: Mapping[str, Any]) -> tuple[Any, ...] | None:
        """Everything that a plan depends on, or None if a value needs converting first."""
        arrays, sizes = self._parameters.arrays, self._parameters.sizes
        key: list[Any] = []
        for name, value in values.items():
            kind = type(value)
            if name not in arrays:
                if kind not in PYTHON_SCALARS and not isinstance(value, np.number | np.bool_):
                    return None
                key += (name, kind, value if name in sizes else None)
            elif kind is np.ndarray:
                dtype = value.dtype
                key += (name, dtype, value.shape, value.strides, value.flags.num)
                if dtype.kind == "c":
                    key.append(value.ctypes.data % dtype.itemsize)
            elif isinstance(value, DeviceArray):
                key += (name, value.dtype, value.shape, value.strides, value.offset)
                key += (value.context, value.queue)
            else:
                return None
        return tuple(key)


def _copies(device: Device, arrays: Mapping[str, Any]) -> dict[str, Any]:
    return {name: private_copy(_owner(device, array), array) for name, array in arrays.items()}


def _owner(device: Device, array: Any) -> Device:
    """A program's arrays may be on several devices."""
    is_elsewhere = isinstance(array, DeviceArray) and array.context != device.context
    return device_for(None, {"": array}) if is_elsewhere else device


def require_unforked() -> None:
    if Device.forked:
        raise DeviceError(
            "OpenCL can't be used in a forked process once its parent has used it. Start "
            "processes with multiprocessing.get_context('spawn')."
        )


def device_for(chosen: Device | None, values: Mapping[str, Any]) -> Device:
    arrays = {name: v for name, v in values.items() if isinstance(v, DeviceArray)}
    if not arrays:
        return chosen or get_device()
    if any(isinstance(array, CudaArray) for array in arrays.values()):
        return gpu_for(chosen, arrays)
    owners = [array.queue for array in arrays.values() if array.queue is not None]
    owners += [array.context for array in arrays.values()]
    device = chosen or get_device(owners[0])
    for name, array in arrays.items():
        if array.context != device.context:
            raise DeviceError(
                f"{name!r} is in another OpenCL context than the kernel. Keep the device "
                "arrays in one context, and leave device= out or pass their queue."
            )
    return device
