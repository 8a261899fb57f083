"""A specialised program at the shapes and strides of a call: its launches and its buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping
from copy import copy as shallow_copy
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.index_arrays import IndexArray
from polyfuse.analysis.sizes import evaluate, evaluate_shape
from polyfuse.program import rewriting
from polyfuse.program.buffers import Buffers
from polyfuse.program.constants import is_constant
from polyfuse.program.copy_insertion import (
    ArrayCopy,
    Clear,
    Convert,
    Form,
    Invoke,
    Operation,
    Transfer,
)
from polyfuse.program.execution import HostArray, Plan
from polyfuse.program.flow import Flow
from polyfuse.program.library import Callee
from polyfuse.program.shapes import Shapes
from polyfuse.program.specialization import Specialization, argument_types
from polyfuse.program.steps import (
    ClearStep,
    ConstantCheckStep,
    ConstantStep,
    LaunchStep,
    ProgramStep,
    TransferStep,
)
from polyfuse.runtime.backend import Device
from polyfuse.runtime.binding import Placed, awkward_span
from polyfuse.runtime.host.commands import byte_bounds
from polyfuse.runtime.host.device import HostDevice
from polyfuse.runtime.launches import Launcher, require_allocation
from polyfuse.runtime.layouts import Placement, dense_strides
from polyfuse.runtime.transfers import NewOutput
from polyfuse.runtime.variants import overlapped_builds

_COPIED_SHARE = 8


def make_plan(
    flow: Flow, specialized: Specialization, values: Mapping[str, Any], check_bounds: bool
) -> Plan:
    with overlapped_builds():
        return _Planner(flow, specialized, values, check_bounds).plan()


def _copies_in(operation: Operation) -> list[ArrayCopy]:
    copies = operation.copies.values() if isinstance(operation, Invoke) else operation
    return list(dict.fromkeys(copies))


class _Planner:
    def __init__(
        self, flow: Flow, specialized: Specialization, values: Mapping[str, Any], check_bounds: bool
    ) -> None:
        self._flow, self._specialized, self._values = flow, specialized, values
        self._dtypes, self._check_bounds = specialized.dtypes, check_bounds
        self._shapes, self._buffers = Shapes(flow, values), Buffers()
        self._numbers: dict[ArrayCopy, int] = {}
        self._launchers: dict[Any, Launcher] = {}
        self._packed: dict[Any, Placement] = {}
        self._steps: list[ProgramStep] = []

    def plan(self) -> Plan:
        operations, homes = self._specialized.operations, self._specialized.homes
        last_use = {copy: operation for operation in operations for copy in _copies_in(operation)}
        for copy in (*homes.values(), *last_use):
            require_allocation(copy.form.device, copy.array, self._bytes(copy))
        for copy in homes.values():
            self._allot(copy)
        for operation in operations:
            copies = _copies_in(operation)
            for copy in copies:
                self._allot(copy)
            if isinstance(operation, Invoke):
                self._add_call(operation)
            else:
                self._steps.append(self._step(operation))
            for copy in copies:
                if last_use[copy] is operation:
                    self._buffers.give_back(self._numbers[copy])
        return self._finished()

    def _finished(self) -> Plan:
        flow, values, steps = self._flow, self._values, self._steps
        situation, homes = self._specialized.situation, self._specialized.homes
        host_arrays, device_arrays, new_outputs = [], [], []
        for copy, number in self._numbers.items():
            name, device = copy.array, copy.form.device
            if copy.kind != "argument":
                continue
            if name in situation.owners:
                device_arrays.append((number, device, name))
            elif name in values:
                host_arrays.append(self._host_array(copy))
            else:
                output = NewOutput(name, self._dtypes[name], self._placement(copy))
                new_outputs.append((number, device, output))
        given = [name for name in flow.interface.arrays if name in values]
        supplied = [name for name in flow.outputs if name in values]
        launches = [step for step in steps if isinstance(step, LaunchStep)]
        devices = dict.fromkeys(
            [*(s.device for s in steps), *(c.form.device for c in self._numbers)]
        )
        may_fail = any(step.launcher.checks for step in launches if step.kind != "check")
        return Plan(
            tuple(values),
            tuple(steps),
            tuple(devices) or (situation.devices[None],),
            self._buffers.count,
            host_arrays,
            device_arrays,
            new_outputs,
            self._buffers.scratch,
            [(self._numbers[homes[name]], homes[name].form.device, name) for name in flow.outputs],
            bool(situation.owners),
            [(name, other) for name in supplied for other in given if other != name],
            supplied if may_fail else (),
            [step for step in launches[1:] if supplied and (step.scalars or step.numbers)],
        )

    def _host_array(self, copy: ArrayCopy) -> HostArray:
        name, array = copy.array, self._values[copy.array]
        span, is_written = awkward_span(array), name in self._specialized.homes
        is_merged = is_written and (bool(span) or any(use.keeps for use in self._flow.uses[name]))
        place = self._numbers[copy], copy.form.device, name
        return HostArray(*place, is_written, is_merged, span, byte_bounds(array)[0])

    def _add_call(self, operation: Invoke) -> None:
        """Indices that are checked beforehand need no checks in the loops, and no saved outputs."""
        checks = self._check_bounds
        arrays = operation.callee.index_arrays if checks else []
        if arrays and all(self._can_check_first(operation, each.name) for each in arrays):
            self._steps[:0] = (self._index_check(operation, each) for each in arrays)
            checks = False
        elif arrays != [] and self._is_dry_run_worthwhile():
            step = self._invoke(operation, checks=True, dry_run=True)
            if step.launcher.checks and step.launcher.variant.generated.allows_dry_run:
                self._steps.append(step)
                checks = False
        self._steps.append(self._invoke(operation, checks=checks))

    def _can_check_first(self, operation: Invoke, argument: str) -> bool:
        """Whether it is a whole, dense array of the caller's, which no call changes."""
        site, copy = operation.site, operation.copies[argument]
        placement = self._placement(copy)
        return (
            copy.kind == "argument"
            and copy.array not in self._flow.written
            and copy.form.device.target.kind == "cpu"
            and self._dtypes[copy.array].kind in "iu"
            and not site.is_traced
            and operation.callee.parameters.arrays[argument].offset == 0
            and placement.has_strides(dense_strides(placement.shape))
            and min([placement.span, *self._shapes.sizes[site].values()]) > 0
        )

    def _index_check(self, operation: Invoke, array: IndexArray) -> ProgramStep:
        copy = operation.copies[array.name]
        name, device = copy.array, copy.form.device
        extent = evaluate(array.extent, self._shapes.sizes[operation.site])
        is_whole = copy.form.window is None and type(extent) is int
        if is_whole and isinstance(device, HostDevice) and is_constant(self._values[name]):
            return ConstantCheckStep("check", device, name, None, name, extent, array.message)
        callee = self._flow.library.index_check(self._dtypes[name])
        count = math.prod(self._placement(copy).shape)
        placements = dict.fromkeys(("indices", "found"), Placement((count,), (1,)))
        placements["table"] = Placement((extent,), (0,))
        sizes = {"n": count, "extent": extent}
        launcher = shallow_copy(self._launcher(callee, device, {}, sizes, placements, True, True))
        launcher.checks = (array.message,) * len(launcher.checks)
        buffers = [(each, self._numbers[copy]) for each in placements]
        return LaunchStep("check", device, name, launcher, buffers, {}, ())

    def _is_dry_run_worthwhile(self) -> bool:
        """Checking the indices first spares a copy of the outputs, but reads the indices twice."""
        given = {name: x for name, x in self._values.items() if name in self._flow.uses}
        sizes = {
            name: self._shapes.placements[name].span * x.dtype.itemsize for name, x in given.items()
        }
        written = [size for name, size in sizes.items() if name in self._flow.written]
        is_large = bool(written) and _COPIED_SHARE * sum(written) >= sum(sizes.values())
        return is_large and len(self._flow.sites) == 1

    def _allot(self, copy: ArrayCopy) -> None:
        if copy in self._numbers:
            return
        if copy.kind == "scratch":
            self._numbers[copy] = self._buffers.take(copy.form.device, self._bytes(copy))
        else:
            self._numbers[copy] = self._buffers.foreign()
        if copy.kind == "constant":
            self._steps.append(self._constant(copy))

    def _plain(self, copy: ArrayCopy) -> Placement:
        return copy.form.window or self._shapes.placements[copy.array]

    def _placement(self, copy: ArrayCopy) -> Placement:
        plain, layout = self._plain(copy), copy.form.layout
        if layout is None:
            return plain
        if (layout, plain.shape) not in self._packed:
            sizes = dict(zip(rewriting.size_names(len(plain.shape)), plain.shape))
            shape = evaluate_shape(layout.shape(tuple(map(p.Variable, sizes))), sizes)
            self._packed[layout, plain.shape] = Placement.tight(shape, dense_strides(shape))
        return self._packed[layout, plain.shape]

    def _bytes(self, copy: ArrayCopy) -> int:
        return self._placement(copy).span * self._dtypes[copy.array].itemsize

    def _step(self, operation: Operation) -> ProgramStep:
        assert not isinstance(operation, Invoke)
        target = operation.target
        device, size, number = target.form.device, self._bytes(target), self._numbers[target]
        if isinstance(operation, Clear):
            return ClearStep("clear", device, target.array, None, number, size)
        source, buffers = operation.source, (self._numbers[operation.source], number)
        if isinstance(operation, Transfer):
            origin = source.form.device
            return TransferStep("transfer", device, target.array, None, origin, buffers, size)
        kind = rewriting.conversion_name(source.form.layout, target.form.layout)
        launcher = self._converter(operation)
        names = [*zip(("source", "target"), buffers), *self._temporaries(launcher)]
        return LaunchStep(kind, device, _describe(target), launcher, names, {}, ())

    def _temporaries(self, launcher: Launcher) -> list[tuple[str, int]]:
        """Buffers for one step. As the plan owns them, no step has to be waited for."""
        taken = [(name, self._buffers.take(launcher.device, n)) for name, n in launcher.scratch]
        for _, number in taken:
            self._buffers.give_back(number)
        return taken

    def _invoke(self, operation: Invoke, *, checks: bool, dry_run: bool = False) -> LaunchStep:
        site, callee, copies = operation
        placements = {}
        for use in site.uses:
            copy = copies[use.argument]
            is_window = use.window is not None and copy.form.layout is None
            placements[use.argument] = use.window if is_window else self._placement(copy)
        device, sizes = self._specialized.situation.device_of(site), self._shapes.sizes[site]
        with site.blamed():
            dtypes = argument_types(site, self._dtypes)
            launcher = self._launcher(callee, device, dtypes, sizes, placements, checks, dry_run)
        return LaunchStep(
            "check" if dry_run else "call",
            device,
            f"{site.call.kernel.name}({', '.join(map(_describe, copies.values()))})",
            launcher,
            [
                *((name, self._numbers[c]) for name, c in copies.items()),
                *self._temporaries(launcher),
            ],
            {name: value for name, value in site.numbers.items() if name not in sizes},
            [(own, name) for own, name in site.scalars.items() if own not in sizes],
            callee.variants,
        )

    def _constant(self, copy: ArrayCopy) -> ProgramStep:
        (device, layout, window), name = copy.form, copy.array
        plain = ArrayCopy(name, Form(device, None, window), "argument")
        # The copy is made once, so it serves only the calls that see the same part.
        window = window and window.with_numbers(int)
        return ConstantStep(
            "constant",
            device,
            _describe(copy),
            None if layout is None else self._converter(Convert(plain, copy)),
            name,
            awkward_span(self._values[name]),
            self._numbers[copy],
            int(self._bytes(copy)),
            repr((self._dtypes[name], self._shapes.placements[name], window, str(layout))),
        )

    def _converter(self, operation: Convert) -> Launcher:
        source, target = operation
        shape, dtype = self._plain(target).shape, self._dtypes[target.array]
        layouts = source.form.layout, target.form.layout
        callee = self._flow.library.conversion(len(shape), dtype, *layouts)
        sizes = dict(zip(rewriting.size_names(len(shape)), shape))
        placements = {"source": self._placement(source), "target": self._placement(target)}
        return self._launcher(callee, target.form.device, {}, sizes, placements)

    def _launcher(
        self,
        callee: Callee,
        device: Device,
        dtypes: Mapping[str, Any],
        sizes: Mapping[str, int],
        placements: Mapping[str, Any],
        checks: bool = False,
        dry_run: bool = False,
    ) -> Launcher:
        types = ((name, kind, type(kind)) for name, kind in dtypes.items())
        key = (callee, device, checks, dry_run, *types, *sizes.items(), *placements.values())
        if key not in self._launchers:
            placed = Placed(callee.parameters, dtypes, sizes, placements)
            if shifts := placed.shifts():
                callee = self._flow.library.with_shifts(callee, shifts)
                callee.requirements.check(sizes)
            variant = placed.variant(callee.tuned, device, checks, dry_run=dry_run)
            self._launchers[key] = Launcher(variant, device, sizes, placements)
        return self._launchers[key]


def _describe(copy: ArrayCopy) -> str:
    return f"{copy.array}{copy.form.layout or ''}"
