"""Kernels as Python functions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from polyfuse.analysis.powers import ExponentArguments
from polyfuse.codegen.interface import LANGUAGES, NAMED_TARGETS, Generated, Signature, Target
from polyfuse.errors import KernelError, unknown_name, warn
from polyfuse.kernel.fp_contract import with_fp_contract
from polyfuse.kernel.from_loopy import as_kernel
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.binding import Binding, NeedsCopies, Plan
from polyfuse.runtime.calling import CalledByName, device_for
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.execution import execute
from polyfuse.runtime.variants import Scheduler, Variant, Variants, schedule_and_generate


class CompiledKernel(CalledByName[Plan]):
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
        super().__init__(self.kernel.name, Parameters(self.kernel))
        self._variants = Variants(self.kernel, self._parameters, schedule)
        self._untyped_scalars = [
            name
            for name, arg in self._parameters.by_name.items()
            if not arg.is_array and arg.dtype is None and name not in self._parameters.sizes
        ]

    @property
    def device(self) -> Device:
        """Where calls run, unless they bring device arrays and no device was chosen."""
        return self._chosen_device or get_device()

    def variant(self, /, **arguments: Any) -> Variant:
        """The code for a call, without running it: see its `kernel` and its `source`."""
        return self._final_plan(arguments).variant

    @cached_property
    def _exponents(self) -> ExponentArguments:
        return ExponentArguments(self.kernel.nest)

    def _plan(self, values: dict[str, Any]) -> Plan | NeedsCopies:
        for name in self._untyped_scalars:
            if type(values.get(name)) is int:
                values.update(self._exponents.as_floats(values))
                break
        return super()._plan(values)

    def _make_plan(self, values: Mapping[str, Any]) -> Plan | NeedsCopies:
        binding = Binding(self._parameters, values, device_for(self._chosen_device, values))
        return binding.plan(self._variants, self._check_bounds)

    _execute = staticmethod(execute)

    def __reduce__(self) -> tuple[Any, ...]:
        return CompiledKernel, (self.kernel, *self._options)

    def __repr__(self) -> str:
        arguments = ", ".join(self._parameters.by_name)
        return f"<compiled polyfuse kernel {self.kernel.name}({arguments})>"


def compile(
    kernel: Any, device: Any = None, check_bounds: bool = True, *, contract: bool = False
) -> CompiledKernel:
    """A function that runs the kernel exactly as it is scheduled.

    Code is built when a call first needs it, once for each combination of dtypes and layouts.
    With `check_bounds=False`, indices that come from data are trusted. With `contract=True`, any
    product and sum may become one multiply-add, not only the terms of a sum over a loop.

    >>> import numpy as np, polyfuse as pf
    >>> double = pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"))
    >>> double(x=np.arange(4.0))
    array([0., 2., 4., 6.])
    """
    kernel = as_kernel(kernel)
    return CompiledKernel(with_fp_contract(kernel) if contract else kernel, device, check_bounds)


def generate_code(kernel: Any, target: str = "opencl", device: Any = None) -> str:
    """The source of a kernel whose inputs have dtypes, in the language "opencl" or "cuda".

    With a `device`, the code is for that device. Without one it is for a typical CPU or CUDA GPU,
    and no driver needs to be installed.
    """
    return generate_standalone(as_kernel(kernel), Signature(), target_for(target, device)).source


def generate_standalone(kernel: Kernel, signature: Signature, target: Target) -> Generated:
    """Code that someone else will build and launch."""
    _, generated = schedule_and_generate(kernel, signature, target)
    for note in generated.notes:
        warn(note)
    return generated


def target_for(language: str, device: Any) -> Target:
    """What to write source for. `device` is a `Target`, a device, or None for a typical one."""
    if language not in LANGUAGES:
        raise KernelError(unknown_name("target", language, LANGUAGES))
    if device is None:
        return NAMED_TARGETS["cuda" if language == "cuda" else "cpu"]
    target = device if isinstance(device, Target) else get_device(device).target
    return replace(target, language=language)
