"""The data-flow analysis of a program: which call reads and writes which array."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from polyfuse.errors import ArgumentError, KernelError, ProgramError, unknown_name
from polyfuse.program.calls import Call, Window
from polyfuse.program.library import Callee, Library
from polyfuse.runtime.arguments import Argument, Parameters
from polyfuse.runtime.backend import Device
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.symbols import Size


class Declaration(NamedTuple):
    """What the windows on an array presume."""

    dtype: np.dtype[Any]
    placement: Placement
    is_input: bool


@dataclass(frozen=True, eq=False)
class ArrayUse:
    """An array argument of a call."""

    site: CallSite
    argument: str
    array: str
    window: Placement | None
    writes: bool
    reads: bool
    """The array must have a value before the call."""
    keeps: bool
    """A value from before the call matters, if there is one."""

    @property
    def rank(self) -> int:
        return len(self.site.callee.parameters.arrays[self.argument].shape)


class CallSite:
    """A call, with every argument bound."""

    def __init__(self, number: int, call: Call, callee: Callee, is_alone: bool) -> None:
        self.number, self.call, self.callee = number, call, callee
        self._has_callers_names = is_alone and not call.arguments
        self.device: Device | None = None if call.device is None else get_device(call.device)
        self.uses: list[ArrayUse] = []
        self.numbers: dict[str, Any] = {}
        self.scalars: dict[str, str] = {}
        """The program's name for each scalar that is no fixed number."""
        for name, argument in callee.parameters.by_name.items():
            value = call.arguments.get(name, name)
            if argument.is_array:
                self.uses.append(self._use(argument, value))
            else:
                (self.scalars if isinstance(value, str) else self.numbers)[name] = value
        self.is_traced = any(use.window for use in self.uses)
        """Then its windows are known to fit, and its sizes are among `numbers`."""
        self.sizes = callee.parameters.sizes
        if self.is_traced:
            self.sizes = frozenset(n for n, x in self.numbers.items() if type(x) in (int, Size))

    def _use(self, argument: Argument, value: str | Window) -> ArrayUse:
        name, writes = argument.name, argument.is_output
        if isinstance(value, Window):
            return ArrayUse(self, name, value.array, value.placement, writes, not writes, True)
        reads = not writes or name in self.callee.requirements.updated
        keeps = not writes or name in self.callee.requirements.zeroed
        return ArrayUse(self, name, value, None, writes, reads, keeps)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error that speaks of the kernel's own names says which call it means."""
        try:
            yield
        except (ArgumentError, KernelError) as error:
            if self._has_callers_names:
                raise
            raise type(error)(f"In {self}: {error}") from None

    def __str__(self) -> str:
        return f"call {self.number}, {self.call!r}"


class Interface(Parameters):
    """A program's arguments, described as a kernel's are."""

    def __init__(self, arguments: Sequence[Argument], sizes: Collection[str]) -> None:
        self.by_name = {argument.name: argument for argument in arguments}
        self.arrays = {name: arg for name, arg in self.by_name.items() if arg.is_array}
        self.outputs = tuple(name for name, arg in self.arrays.items() if arg.is_output)
        self.sizes = frozenset(sizes)


class Flow:
    """It depends on no dtype, size or layout, so a program needs only one."""

    def __init__(
        self,
        calls: Sequence[Call],
        outputs: Sequence[str] | None,
        library: Library,
        declared: Mapping[str, Declaration] | None = None,
    ) -> None:
        self.library, self.declared = library, declared or {}
        self.sites: list[CallSite] = []
        self.uses: dict[str, list[ArrayUse]] = {name: [] for name in self.declared}
        """Of each array, in order. Within a call, those that only read come first."""
        for number, call in enumerate(calls):
            site = CallSite(number, call, self._callee(call), len(calls) == 1)
            self.sites.append(site)
            _require_distinct_outputs(site)
            for use in sorted(site.uses, key=lambda use: use.writes):
                self._add(use)
        self.affinities = tuple(dict.fromkeys(site.device for site in self.sites if site.device))
        self.written = {name for name, uses in self.uses.items() if any(u.writes for u in uses)}
        self.inputs = tuple(filter(self._is_input, self.uses))
        self.outputs = self._outputs(outputs)
        self.interface = self._interface()
        numbers = (
            n for site in self.sites for own, n in site.scalars.items() if own not in site.sizes
        )
        self.required = tuple(dict.fromkeys([*self.inputs, *numbers]))
        """All that a call must pass. Other outputs are allocated, and other numbers solved."""

    def _callee(self, call: Call) -> Callee:
        """A scalar that an earlier call computes stays in the device's memory."""
        callee = self.library.callee(call.kernel)
        parameters = callee.parameters
        computed = tuple(
            name
            for name in parameters.by_name
            if name not in parameters.arrays
            and isinstance(array := call.arguments.get(name, name), str)
            and array in self.uses
            and name not in parameters.sizes
        )
        return self.library.with_scalars_in_memory(callee, computed) if computed else callee

    def _add(self, use: ArrayUse) -> None:
        earlier = self.uses.setdefault(use.array, [])
        if earlier and use.window is None and earlier[0].rank != use.rank:
            raise ProgramError(
                f"{use.array!r} has rank {earlier[0].rank} in {earlier[0].site}, but rank "
                f"{use.rank} in {use.site}."
            )
        earlier.append(use)

    def _is_input(self, name: str) -> bool:
        return self.declared[name].is_input if name in self.declared else self.uses[name][0].reads

    def _outputs(self, asked: Sequence[str] | None) -> tuple[str, ...]:
        updated = [name for name in self.inputs if name in self.written]
        if asked is None:
            kept = {*updated, *(name for name, uses in self.uses.items() if uses[-1].writes)}
            written = (use.array for site in self.sites for use in site.uses if use.writes)
            return tuple(name for name in dict.fromkeys(written) if name in kept)
        for name in asked:
            if name not in self.written and name not in self.declared:
                raise ProgramError(unknown_name("written array", name, self.written))
        if lost := set(updated).difference(asked):
            raise ProgramError(
                f"The program overwrites its input {min(lost)!r}. Add that to outputs=, or let "
                "the call write another array."
            )
        return tuple(dict.fromkeys(asked))

    def _interface(self) -> Interface:
        outputs = set(self.outputs)
        names = [*(name for name in self.inputs if name not in outputs), *self.outputs]
        arguments = [
            Argument(name, self._declared_dtype(name), True, is_output=name in outputs)
            for name in names
        ]
        scalars: dict[str, None] = {}
        sizes: set[str] = set()
        for site in self.sites:
            for argument, name in site.scalars.items():
                is_size = argument in site.sizes
                if name in self.uses:
                    remedy = "Sizes can't be computed." if is_size else "Rename one with pf.Call."
                    raise ProgramError(f"{name!r} is an array, but a number in {site}. {remedy}")
                scalars[name] = None
                sizes.update([name] * is_size)
        return Interface([*arguments, *(Argument(name, None) for name in scalars)], sizes)

    def _declared_dtype(self, name: str) -> np.dtype[Any] | None:
        if name in self.declared:
            return self.declared[name].dtype
        first = self.uses[name][0]
        return first.site.callee.parameters.arrays[first.argument].dtype


def _require_distinct_outputs(site: CallSite) -> None:
    written = [use.array for use in site.uses if use.writes and use.window is None]
    for name in (name for name in written if written.count(name) > 1):
        raise ProgramError(f"Two outputs of {site} are both {name!r}. Give each an array.")
