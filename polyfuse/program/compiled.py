"""A kernel as a Python function: a program of one call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

from polyfuse.analysis.types.powers import ExponentArguments
from polyfuse.ir.fp_contract import with_fp_contract
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.program.calling import NeedsCopies
from polyfuse.program.calls import Call
from polyfuse.program.execution import Plan
from polyfuse.program.flow import Flow
from polyfuse.program.library import Library
from polyfuse.program.program import Program
from polyfuse.program.variants import AutomaticVariants
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.variants import Variant, Variants


class CompiledKernel(Program):
    """A kernel that is called with arrays and scalars by name, from any thread.

    It solves the sizes from the shapes, allocates the outputs that it was not given, and returns
    one output as an array and several as a named tuple.
    """

    _packs = False

    def __init__(
        self,
        kernel: Any,
        device: Any = None,
        check_bounds: bool = True,
        variants_of: Callable[[Kernel], Variants] = Variants,
    ) -> None:
        self.kernel, self._variants_of = as_kernel(kernel), variants_of
        self._adopt(self.kernel.name, Parameters(self.kernel), device, check_bounds)

    @cached_property
    def _flow(self) -> Flow:  # type: ignore[override]
        return Flow([Call(self.kernel)], self._parameters.outputs, Library(self._variants_of))

    @property
    def device(self) -> Device:
        """Where calls run, unless they bring device arrays and no device was chosen."""
        return self._default_device({})

    @property
    def is_jitted(self) -> bool:
        """Whether it is scheduled for each call, by a stored winner or by the rules."""
        return self._variants_of is AutomaticVariants

    def variant(self, /, **arguments: Any) -> Variant:
        """The code for a call, without running it: see its `kernel` and its `source`."""
        return self.plan(**arguments).variants[-1]

    @cached_property
    def _exponents(self) -> ExponentArguments:
        return ExponentArguments(self.kernel.nest)

    def _has_weak_integers(self, values: Mapping[str, Any]) -> bool:
        sizes = self._parameters.sizes
        return any(type(value) is int and name not in sizes for name, value in values.items())

    def _decisive_scalars(self, values: Mapping[str, Any]) -> Collection[str]:
        exponents = self._exponents.names if self._has_weak_integers(values) else ()
        return self._parameters.sizes.union(exponents)

    def _plan(self, values: dict[str, Any]) -> Plan | NeedsCopies:
        if self._has_weak_integers(values):
            floats = self._exponents.as_floats(values)
            values |= {n: x for n, x in floats.items() if self._parameters.by_name[n].dtype is None}
        return super()._plan(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kernel, self._device_spec, self._check_bounds, self._variants_of)

    def __repr__(self) -> str:
        arguments = ", ".join(self._parameters.by_name)
        return f"<compiled polyfuse kernel {self.kernel.name}({arguments})>"

    __str__ = __repr__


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
