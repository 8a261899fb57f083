"""A program's host function, for the shapes of one call."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import Any

import cgen
import numpy as np

from polyfuse.codegen.generate import generate_together
from polyfuse.codegen.names import Identifiers
from polyfuse.errors import LimitError
from polyfuse.export import spelling
from polyfuse.export.launch_code import Binding, Code, LaunchCode, Passed, attempt, host_inames
from polyfuse.export.snapshots import FrozenCall
from polyfuse.program.steps import ClearStep, ConstantStep, LaunchStep, ProgramStep
from polyfuse.runtime.launches import Launcher
from polyfuse.runtime.layouts import Placement, spanned_memory
from polyfuse.target import Target

MOST_EMBEDDED_BYTES = 16 << 20


class PlanCode(LaunchCode):
    def __init__(self, call: FrozenCall, target: Target) -> None:
        self._call, plan = call, call.plan
        generated = generate_together(((v.kernel, v.signature) for v in plan.variants), target)
        self._generated = dict(zip(plan.variants, generated))
        self._names = Identifiers(call.inputs, ())
        source = generated[0].source if generated else ""
        super().__init__(self._names.own(call.name), source, target.language)
        self._places: dict[Any, str] = {}
        """The C for each of the plan's buffers by its number, and for its values by their names."""
        self._sizes: dict[str, int] = {}
        self._embedded_bytes = 0
        self._add_parameters()
        self.statements += self._refusals()
        self.statements += self._buffers()
        self.statements += (cgen.Block(list(self._step(step))) for step in plan.steps)

    def _add_parameters(self) -> None:
        plan = self._call.plan
        written = {each.name for each in plan.host_arrays if each.is_written}
        for name, (own, example) in self._call.inputs.items():
            self._places[own], dtype = self._names[name], np.result_type(example)
            if isinstance(example, np.ndarray):
                access = "read and written" if own in written else "read"
                self._add_array(self._names[name], dtype, Placement.of(example), access)
            else:
                self.passed.append(Passed(self._names[name], dtype, str(dtype)))
        new = {output.name: (number, output) for number, _, output in plan.new_outputs}
        for name, own in self._call.outputs.items():
            number, output = new[own]
            self._places[number] = self._names.own(name)
            self._add_array(self._places[number], output.dtype, output.placement, "written")

    def _add_array(self, name: str, dtype: np.dtype[Any], place: Placement, access: str) -> None:
        text = f"{dtype}{list(place.shape)}"
        text += f" with strides {tuple(place.strides)}" * (len(place.shape) > 1)
        self.passed.append(Passed(name, dtype, text, access))
        self._sizes[name] = place.span * dtype.itemsize

    def _refusals(self) -> Code:
        arrays = [each for each in self.passed if each.access]
        for array in arrays:
            yield self._require_array(array.name, array.name, str(self._sizes[array.name]))
        for a, b in combinations(arrays, 2):
            if {a.access, b.access} != {"read"}:
                sizes = f"{self._sizes[a.name]}, {self._sizes[b.name]}"
                test = (
                    f"{a.name} && {b.name} && pf_meet(pf_distance({a.name}, {b.name}), {sizes}, 0)"
                )
                yield self._refuse(test, f"{a.name!r} and {b.name!r} must not share memory.")
        for step in self._call.plan.steps:
            if isinstance(step, LaunchStep):
                scalars: dict[str, str] = {}
                yield from self._scalars(step, scalars)
                yield from self._narrowing(self._generated[step.launcher.variant], scalars)

    def _buffers(self) -> Code:
        plan = self._call.plan
        for array in plan.host_arrays:
            yield from self._embed(array.name)
            self._places[array.buffer] = self._places[array.name]
        for step in (step for step in plan.steps if isinstance(step, ConstantStep)):
            yield from self._embed(step.array)
            yield self._allocate(str(max(step.size, 1)), self._places, step.buffer)
        for number in (number for number in plan.scratch if self._is_intermediate(number)):
            yield self._allocate(str(max(plan.scratch[number][1], 1)), self._places, number)

    def _is_intermediate(self, number: int) -> bool:
        """Kernels' own temporaries depend on the number of cores, and are allocated apart."""
        return any(
            buffer == number and name not in dict(step.launcher.scratch)
            for step in self._call.plan.steps
            if isinstance(step, LaunchStep)
            for name, buffer in step.buffers
        )

    def _embed(self, name: str) -> Code:
        """A buffer with the present contents of an array that is no parameter."""
        if name in self._places:
            return
        array = np.atleast_1d(self._call.values[name])
        size = Placement.of(array).span * array.itemsize
        self._embedded_bytes += size
        if self._embedded_bytes > MOST_EMBEDDED_BYTES:
            raise LimitError(
                f"An export holds at most {MOST_EMBEDDED_BYTES >> 20} MiB of constant arrays, "
                f"and {name!r} takes it past that. Make it an argument."
            )
        label = f"pf_data{self.buffer_count}"
        yield self._allocate(str(max(size, 1)), self._places, name)
        if size:
            data = spanned_memory(array, size // array.itemsize).tobytes()
            rows = (",".join(map(str, data[at : at + 24])) for at in range(0, size, 24))
            listed = textwrap.indent(",\n".join(rows), "    ")
            yield cgen.Assign(f"static const unsigned char {label}[]", f"{{\n{listed}}}")
            yield attempt(f"pf_write(pf_on, {self._places[name]}, {label}, {size})")

    def _step(self, step: ProgramStep) -> Code:
        places = self._places
        if isinstance(step, ClearStep):
            if step.size:
                yield attempt(f"pf_clear(pf_on, {places[step.buffer]}, {step.size})")
        elif isinstance(step, ConstantStep):
            assert step.launcher is not None
            arrays = {"source": places[step.array], "target": places[step.buffer]}
            yield from self._kernel(step.launcher, {}, arrays)
        else:
            assert isinstance(step, LaunchStep)
            scalars: dict[str, str] = {}
            yield from self._scalars(step, scalars)
            arrays = {name: places[number] for name, number in step.buffers if number in places}
            yield from self._kernel(step.launcher, scalars, arrays)

    def _scalars(self, step: LaunchStep, into: dict[str, str]) -> Code:
        """Finds the C for each of the step's scalars. Those that are fixed get a variable, once."""
        into |= _sizes(step.launcher)
        given = dict(step.scalars)
        for name, value in step.arguments(self._call.values).items():
            key = given.get(name, (step, name))
            if key not in self._places:
                self._places[key] = own = f"pf_number{len(self._places)}"
                declared = spelling.declaration(own, np.result_type(value), None, const=True)
                yield cgen.Assign(declared, spelling.number(value))
                yield cgen.Statement(f"(void){own}")
            into[name] = self._places[key]

    def _kernel(
        self, launcher: Launcher, scalars: Mapping[str, str], arrays: Mapping[str, str]
    ) -> Code:
        generated = self._generated[launcher.variant]
        # The check of an index array speaks for the kernel that uses it.
        messages = dict(zip(launcher.variant.generated.checks, launcher.checks))
        generated = replace(generated, checks=tuple(messages.get(x, x) for x in generated.checks))
        sizes = _sizes(launcher)
        inames = {name: f"pf_loop{n}" for n, name in enumerate(host_inames(generated.schedule))}
        binding = Binding({**sizes, **scalars, **inames}, arrays, launcher.placements)
        return self._work(generated, binding)


def _sizes(launcher: Launcher) -> dict[str, str]:
    return {name: spelling.number(size) for name, size in launcher.sizes.items()}
