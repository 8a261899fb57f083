"""Kernels as Python functions."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from polyfuse.codegen.interface import Signature, Target
from polyfuse.errors import ArgumentError, DeviceError, KernelError, unknown_name, warn
from polyfuse.kernel.from_loopy import as_kernel
from polyfuse.runtime.arguments import PYTHON_SCALARS, Parameters, named_outputs
from polyfuse.runtime.backend import Device
from polyfuse.runtime.binding import Binding, NeedsCopies, Plan
from polyfuse.runtime.device_arrays import DeviceArray, for_caller
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.execution import execute
from polyfuse.runtime.layouts import overlap, spans_meet
from polyfuse.runtime.transfers import copy_back, private_copy
from polyfuse.runtime.variants import Scheduler, Variant, Variants, schedule_and_generate

_MAX_PLANS = 256


class CompiledKernel:
    """A kernel that is called with arrays and scalars by name, from any thread.

    It solves the sizes from the shapes, allocates the outputs that it was not given, and returns
    one output as an array and several as a named tuple.
    """

    def __init__(
        self,
        kernel: Any,
        device: Any = None,
        check_bounds: bool = True,
        schedule: Scheduler | None = None,
    ) -> None:
        self.kernel = as_kernel(kernel)
        self._options = (device, check_bounds, schedule)
        self._chosen_device = None if device is None else get_device(device)
        self._check_bounds = bool(check_bounds)
        self._parameters = Parameters(self.kernel)
        self._variants = Variants(self.kernel, self._parameters, schedule)
        self._plans: dict[tuple[Any, ...], Plan | NeedsCopies] = {}

    @property
    def device(self) -> Device:
        """Where calls run, unless they bring device arrays and no device was chosen."""
        return self._chosen_device or get_device()

    def __call__(self, /, *positional: Any, **arguments: Any) -> Any:
        if positional:
            names = ", ".join(f"{name}=..." for name in self._parameters.arrays)
            raise ArgumentError(f"Pass the arguments by name: {self.kernel.name}({names}).")
        values = arguments.copy()
        self._run(values)
        outputs = self._parameters.outputs
        # A supplied output comes back as the caller's own object, which may be a tensor.
        results = [
            for_caller(values[n]) if arguments.get(n) is None else arguments[n] for n in outputs
        ]
        return results[0] if len(results) == 1 else named_outputs(outputs, results)

    def variant(self, /, **arguments: Any) -> Variant:
        """The code for a call, without running it: see its `kernel` and its `source`."""
        plan = self._plan(arguments)
        if isinstance(plan, Plan):
            return plan.variant
        copies = {name: private_copy(plan.device, arguments[name]) for name in plan.names}
        return self.variant(**arguments | copies)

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
                return execute(plan, values)
        originals = {name: values[name] for name in to_copy}
        values.update({name: private_copy(plan.device, values[name]) for name in to_copy})
        self._run(values, expendable={*expendable, *to_copy})
        for name in to_copy.intersection(self._parameters.outputs):
            copy_back(plan.device, originals[name], values[name])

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

    def _plan(self, values: dict[str, Any]) -> Plan | NeedsCopies:
        """The plan for a call. Values of other types are replaced by arrays and scalars."""
        require_unforked()
        key = self._key(values)
        if key is None:
            for name, value in list(values.items()):
                if value is None and name in self._parameters.by_name:
                    del values[name]
                else:
                    values[name] = self._parameters.accept(name, value)
            key = self._key(values)
            assert key is not None
        plan = self._plans.get(key)
        if plan is None:
            binding = Binding(self._parameters, values, device_for(self._chosen_device, values))
            plan = binding.plan(self._variants, self._check_bounds)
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

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledKernel, (self.kernel, *self._options)

    def __repr__(self) -> str:
        arguments = ", ".join(self._parameters.by_name)
        return f"<compiled polyfuse kernel {self.kernel.name}({arguments})>"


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


def compile(kernel: Any, device: Any = None, check_bounds: bool = True) -> CompiledKernel:
    """A function that runs the kernel exactly as it is scheduled.

    Code is built when a call first needs it, once for each combination of dtypes and layouts.
    With `check_bounds=False`, indices that come from data are trusted.

    >>> import polyfuse as pf
    >>> double = pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"))
    >>> double(x=np.arange(4.0))
    array([0., 2., 4., 6.])
    """
    return CompiledKernel(kernel, device, check_bounds)


def generate_code(kernel: Any, target: str = "opencl", device: Any = None) -> str:
    """The source of a kernel whose inputs have dtypes.

    With a `device`, the code is for that device. Without one it is for a typical CPU, and no
    OpenCL needs to be installed.
    """
    if target == "cuda":
        raise KernelError('CUDA source is not supported yet. Use target="opencl".')
    if target != "opencl":
        raise KernelError(unknown_name("target", target, ["opencl"]))
    if not isinstance(device, Target):
        device = Target() if device is None else get_device(device).target
    _, generated = schedule_and_generate(as_kernel(kernel), Signature(), device)
    for note in generated.notes:
        warn(note)
    return generated.source
