"""The program of a traced call."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from pytools import UniqueNameGenerator

from polyfuse.errors import ArgumentError, CacheMissError, ProgramError
from polyfuse.program.calls import Call, Window
from polyfuse.program.execution import execute
from polyfuse.program.flow import Declaration, Flow
from polyfuse.program.library import Library
from polyfuse.program.program import Program
from polyfuse.runtime.backend import Device
from polyfuse.runtime.device_arrays import DeviceArray
from polyfuse.runtime.host.commands import CommandBuffer
from polyfuse.runtime.layouts import Placement, overlaps_itself
from polyfuse.runtime.variants import Scheduler, Variant
from polyfuse.tracing.calls import CallArguments
from polyfuse.tracing.fusion.compiler import TraceCompiler, TracedLaunch, placement_of
from polyfuse.tracing.gathers import is_gather
from polyfuse.tracing.graph import InputNode, Node
from polyfuse.tracing.origins import identifier
from polyfuse.tracing.recording import Recording

_MAX_KEPT = 256


class TracedProgram(Program):
    """It takes arrays of the shapes and strides that were traced, and sees them through windows."""

    def __init__(
        self,
        recording: Recording,
        launches: Sequence[TracedLaunch],
        library: Library,
        device: Device,
    ) -> None:
        trace, fresh = recording.trace, UniqueNameGenerator()
        if any(overlaps_itself(trace.arrays[position]) for position in trace.written):
            raise ArgumentError(
                "The function writes to an array whose elements share memory. Pass a copy."
            )
        used = [node for each in launches for node, _ in each.arrays.values()]
        # A device array keeps the results on the device, even if only its shape is used.
        used += [
            n for n in recording.inputs if n and isinstance(trace.arrays[n.position], DeviceArray)
        ]
        nodes = sorted({*used, *recording.outputs}, key=lambda node: node.number)
        slots = sorted({slot for each in launches for slot in each.slots.values()})
        names: dict[Any, str] = {node: fresh(recording.name_of(node)) for node in nodes}
        names |= {slot: fresh(recording.names.get(slot, "scalar")) for slot in slots}
        inputs = [node for node in nodes if isinstance(node, InputNode)]
        outputs = [*recording.outputs, *(node for node in inputs if node.position in trace.written)]
        declared = {names[node]: _declaration(node, recording) for node in nodes}
        calls = [_call(each, names) for each in launches]
        self.device = device
        self._flow = Flow(calls, [names[node] for node in outputs], library, declared)
        # Only a kernel that was given can have indices that come from data.
        self._adopt("program", self._flow.interface, device, any(x.is_given for x in launches))
        self._arrays = [(names[node], node.position) for node in inputs]
        self._scalars = [(names[slot], slot) for slot in slots]
        self.gathers = any(is_gather(each.kernel) for each in launches)
        """Whether it has launches of its own that check an index."""
        self.has_bands = any(each.has_band for each in launches)
        """Whether it leaves out masked scores, which a check may forbid."""
        self.provenances = [each.provenance for each in launches]
        """Of each of `calls`."""
        self.result_names = {node.number: names[node] for node in recording.outputs}
        self.traced_plan = self.plan(**self.named(trace.arrays, trace.values))

    def run(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> dict[str, Any]:
        """For a call that is known to be like the traced one. `scalars` are those on the tape."""
        values = self.named(arrays, scalars)
        execute(self.traced_plan, values)
        return values

    def record(
        self, commands: CommandBuffer, arrays: Sequence[int], scalar: Callable[[int], int]
    ) -> dict[int, int]:
        """Like `run`, with slots for values. Returns those of the results, by their nodes."""
        slots = {name: arrays[position] for name, position in self._arrays}
        slots |= {name: scalar(slot) for name, slot in self._scalars}
        made = self.traced_plan.record(commands, slots)
        return {number: made[name] for number, name in self.result_names.items()}

    def named(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> dict[str, Any]:
        values = {}
        for name, position in self._arrays:
            values[name] = arrays[position]
        for name, slot in self._scalars:
            values[name] = scalars[slot]
        return values

    def __reduce__(self) -> NoReturn:
        raise ProgramError("A traced program can't be pickled. Pickle the jitted function.")


class ProgramCache:
    """The programs of one function. They share their kernels, and what is built from those."""

    def __init__(self, name: str, schedule: Scheduler) -> None:
        self.compiler = TraceCompiler(identifier(name, "fused"))
        self.library = Library(partial(self.compiler.variants_of, schedule=schedule))
        self._variants: set[Variant] = set()
        self._programs: dict[tuple[Any, ...], TracedProgram] = {}
        self._lock = threading.RLock()

    def clear(self) -> None:
        with self._lock:
            self._programs = {}

    def get(self, recording: Recording, call: CallArguments, device: Device) -> TracedProgram:
        key = (recording.key(), tuple(call.key), device)
        with self._lock:
            if key not in self._programs:
                program = self.make(recording, call, device)
                make_room(self._programs)
                self._programs[key] = program
            return self._programs[key]

    def make(self, recording: Recording, call: CallArguments, device: Device) -> TracedProgram:
        """A program that is not kept."""
        with self._lock:
            program = self._compiled(recording, device)
            call.is_miss |= not self._variants.issuperset(program.traced_plan.variants)
            self._variants.update(program.traced_plan.variants)
        return program

    def _compiled(self, recording: Recording, device: Device) -> TracedProgram:
        launches = self.compiler.launches(recording, device.target)
        try:
            return TracedProgram(recording, launches, self.library, device)
        except CacheMissError:
            # A cache that was filled by calls on small arrays has the general kernels.
            if not self.compiler.avoid_narrow_kernels():
                raise
        return self._compiled(recording, device)


def make_room(table: dict[Any, Any]) -> None:
    if len(table) >= _MAX_KEPT:
        del table[next(iter(table))]


def _declaration(node: Node, recording: Recording) -> Declaration:
    if isinstance(node, InputNode):
        view, array = recording.views.get(node.position), recording.trace.arrays[node.position]
        return Declaration(node.dtype, Placement(*view) if view else Placement.of(array), True)
    return Declaration(node.dtype, placement_of(recording.outputs.get(node, node.layout)), False)


def _call(launch: TracedLaunch, names: dict[Any, str]) -> Call:
    arguments: dict[str, Any] = {
        name: Window(names[node], place) for name, (node, place) in launch.arrays.items()
    }
    arguments |= {name: names[slot] for name, slot in launch.slots.items()}
    return Call(launch.kernel, {**arguments, **launch.numbers})
