"""The C statements that do what the runtime does for a call: check it, and launch its functions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from string import Template
from typing import Any

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.dataflow import reads_initial_value
from polyfuse.codegen.interface import (
    NARROW_LIMIT,
    Generated,
    HostLoop,
    Launch,
    Parameter,
    Signature,
)
from polyfuse.codegen.names import Names
from polyfuse.codegen.unit import c_strides
from polyfuse.export import spelling
from polyfuse.export.apis import APIS
from polyfuse.ir.expressions import Expr, add, call, multiply
from polyfuse.ir.kernel import Kernel
from polyfuse.runtime.arguments import Argument, Parameters
from polyfuse.runtime.backend import GROUPS_PER_CORE, WORK_PER_GROUP
from polyfuse.runtime.requirements import Requirements, spell_condition
from polyfuse.target import Target

FIRST_REFUSAL = 100_000
"""The status that stands for `messages[0]`. It is beyond the drivers' own error codes."""
# Only OpenCL on a CPU has persistent launches.
_MOST_STARTED = f"(int64_t)({GROUPS_PER_CORE} * pf_on.program->cores)"

Code = Iterator[cgen.Generable]


class LaunchCode:
    """Its statements use the kernel's arguments, `pf_on` (a `pf_call`) and `pf_buffers`."""

    def __init__(
        self, kernel: Kernel, generated: Generated, signature: Signature, target: Target
    ) -> None:
        self._generated, self._language = generated, target.language
        self.offsets = {name: array.offset for name, array in kernel.nest.arrays.items()}
        self._nest = kernel.nest
        self._is_narrow = not signature.wide_indices
        self.parameters = Parameters(kernel)
        self._requirements = Requirements.of(kernel.nest, self.parameters)
        parts = list(_parts(generated.schedule))
        inames = {part.iname for part in parts if isinstance(part, HostLoop)}
        self.names = Names({*self.parameters.by_name, *inames}, ())
        self.functions = [part.function for part in parts if isinstance(part, Launch)]
        self.messages = list(generated.checks)
        self.buffers = [scratch.name for scratch in generated.scratch] + [""] * bool(self.messages)
        """The temporaries in `pf_buffers`. The status of the index checks comes last, unnamed."""
        self.statements = [*self._refusals(), *self._work()]

    def is_updated(self, array: Argument) -> bool:
        return reads_initial_value(self._nest, array.name)

    def _span(self, array: Argument) -> Expr:
        """How many elements the array's memory must have."""
        if None in array.shape:
            return 0
        if _is_dense(array):
            return multiply(*(p.Max((extent, 0)) for extent in array.shape))
        return _unless_empty(array, add(self._end(array, p.Max), 1))

    def _end(self, array: Argument, extremum: Any) -> Expr:
        """The place of the array's first element in memory for `p.Min`, or its last for `p.Max`."""
        axes = zip(array.shape, strides_of(array))
        reaches = (multiply(add(extent, -1), extremum((stride, 0))) for extent, stride in axes)
        return add(self.offsets[array.name], *reaches)

    def _size(self, expr: Expr) -> str:
        return spelling.size(expr, self.names)

    def _refuse(self, condition: str, message: str) -> cgen.Generable:
        self.messages.append(message)
        return cgen.If(condition, cgen.Statement(f"return PF_REFUSAL + {len(self.messages) - 1}"))

    def _refusals(self) -> Code:
        if self._language == "opencl":
            yield self._refuse("!pf_is_in_order(pf_on)", "The queue must run its work in order.")
        for assumption in self._requirements.assumptions:
            if assumption is not True:
                message = f"The kernel assumes {spell_condition(assumption)}."
                yield self._refuse(f"!({self._size(assumption)})", message)
        for message, condition in self._requirements.out_of_bounds:
            yield self._refuse(self._size(condition), message)
        for read in self._requirements.unset:
            yield self._refuse(self._size(read.condition), read.message())
        for name, dtype in self._generated.narrowed.items():
            own = self.names[name]
            test = f"(int64_t)({spelling.element_type(dtype)}){own} != {own}"
            test += f" || {own} < 0" * (dtype == np.uint64)
            yield self._refuse(test, f"{name!r} does not fit in {dtype}, the type it is used as.")
        if self._is_narrow:
            yield from self._too_wide()
        yield from self._unfit_arrays()

    def _too_wide(self) -> Code:
        sizes = [p.Variable(name) for name in sorted(self.parameters.sizes)]
        spans = [self._span(array) for array in self.parameters.arrays.values()]
        counts = [*sizes, *(multiply(-1, size) for size in sizes), *spans]
        counts += [scratch.elements for scratch in self._generated.scratch]
        yield self._refuse(
            "\n    || ".join(f"{self._size(count)} >= {NARROW_LIMIT}" for count in counts),
            "The sizes are too large for 32-bit indices. Export the kernel with 64-bit ones.",
        )

    def _unfit_arrays(self) -> Code:
        arrays, names = self.parameters.arrays, self.names
        for name, array in arrays.items():
            if name in self._generated.dtypes:
                size = self._size(
                    multiply(self._generated.dtypes[name].itemsize, self._span(array))
                )
                message = f"{name!r} is missing, or is too small for the sizes."
                yield self._refuse(f"!pf_holds({names[name]}, {size})", message)
            # A CUDA pointer may lie within its allocation, but a buffer has nothing before it.
            if self._language == "opencl" and not _is_dense(array) and None not in array.shape:
                first = self._size(_unless_empty(array, self._end(array, p.Min)))
                yield self._refuse(f"({first}) < 0", f"{name!r} would start before its buffer.")
        used = [array for name, array in arrays.items() if name in self._generated.dtypes]
        for a, b in combinations(used, 2):
            if a.is_output or b.is_output:
                message = f"{a.name!r} and {b.name!r} must not share memory."
                yield self._refuse(self._overlap(a, b), message)

    def _overlap(self, a: Argument, b: Argument) -> str:
        """Arrays overlap if their spans meet, unless they interleave, as blocks of columns do."""
        own_a, own_b = self.names[a.name], self.names[b.name]
        pitches = [0]
        if not (_is_dense(a) or _is_dense(b) or None in (*a.shape, *b.shape)):
            pitches += [call("abs", step) for step in self._steps(a)]
        tests = [own_a, own_b]
        for pitch in pitches:
            (first_a, bytes_a), (first_b, bytes_b) = self._run(a, pitch), self._run(b, pitch)
            gap = f"pf_distance({own_a}, {own_b}) + ({first_b}) - ({first_a})"
            tests.append(f"pf_meet({gap}, {bytes_a}, {bytes_b}, {self._size(pitch)})")
        return "\n    && ".join(tests)

    def _steps(self, array: Argument) -> list[Expr]:
        size = self._generated.dtypes[array.name].itemsize
        return [multiply(size, stride) for stride in strides_of(array)]

    def _run(self, array: Argument, pitch: Expr) -> tuple[str, str]:
        """The first byte and the length of what the array covers, up to multiples of `pitch`."""
        if None in array.shape:
            return "0", f"pf_bytes({self.names[array.name]})"
        size, reaches = self._generated.dtypes[array.name].itemsize, []
        for extent, step in zip(array.shape, self._steps(array)):
            reach = multiply(add(extent, -1), step)
            repeats = p.Comparison(p.Remainder(step, pitch), "==", 0)
            reaches.append(reach if pitch == 0 else p.If(repeats, 0, reach))
        first = add(multiply(size, self.offsets[array.name]), *(p.Min((r, 0)) for r in reaches))
        length = add(size, *(call("abs", reach) for reach in reaches))
        return self._size(first), self._size(_unless_empty(array, length))

    def _work(self) -> Code:
        for scratch in self._generated.scratch:
            size = self._size(multiply(scratch.dtype.itemsize, p.Max((scratch.elements, 1))))
            size += f" * {_MOST_STARTED}" * scratch.per_started_group
            yield _try(f"pf_allocate(pf_on, &{self._buffer(scratch.name)}, {size})")
        if self._generated.checks:
            yield _try(f"pf_allocate(pf_on, &{self._buffer('')}, sizeof(int32_t))")
            yield _try(f"pf_clear(pf_on, {self._buffer('')})")
        yield from self._schedule(self._generated.schedule)
        if self._generated.checks:
            yield cgen.Assign("int32_t pf_failed_check", "0")
            yield _try(f"pf_read(pf_on, {self._buffer('')}, &pf_failed_check)")
            yield cgen.Statement("return pf_failed_check ? PF_REFUSAL + pf_failed_check - 1 : 0")
        else:
            yield cgen.Statement("return 0")

    def _buffer(self, name: str) -> str:
        return f"pf_buffers[{self.buffers.index(name)}]"

    def _schedule(self, parts: Sequence[Launch | HostLoop]) -> Code:
        for part in parts:
            if isinstance(part, Launch):
                yield cgen.Block(list(self._launch(part)))
                continue
            name, body = self.names[part.iname], cgen.Block(list(self._schedule(part.body)))
            first, last = self._size(part.first), self._size(part.last)
            yield cgen.For(f"int64_t {name} = {first}", f"{name} <= ({last})", f"++{name}", body)

    def _launch(self, launch: Launch) -> Code:
        groups = [self._size(extent) for extent in launch.groups]
        items = [self._size(extent) for extent in launch.group_size]
        if launch.persistent:
            logical = self._size(multiply(*(p.Max((extent, 0)) for extent in launch.groups)))
            wanted = self._size(p.Max((p.FloorDiv(launch.work, WORK_PER_GROUP), 1)))
            groups, items = [f"pf_min(pf_min({wanted}, {logical}), {_MOST_STARTED})"], ["1"]
        for name, extents in (("pf_groups", groups), ("pf_items", items)):
            yield cgen.Assign(f"const int64_t {name}[]", _listed([*extents, "1", "1"][:3]))
        places = []
        for number, parameter in enumerate(launch.parameters):
            if parameter.kind == "tickets":
                place = "pf_no_tickets"
                yield cgen.Assign(f"const cl_mem {place}", "NULL")
            elif parameter.dtype is None:
                is_argument = parameter.kind == "array"
                place = self.names[parameter.name] if is_argument else self._buffer(parameter.name)
            else:
                place = f"pf_value{number}"
                yield self._value(place, parameter, parameter.dtype, launch)
            places.append(f"\n      {{&{place}, sizeof {place}}}")
        yield cgen.Assign(
            "const pf_argument pf_arguments[]", _listed([*places, "\n      {NULL, 0}"])
        )
        number = self.functions.index(launch.function)
        kernel = Template(APIS[self._language].kernel).substitute(
            function=launch.function, number=number
        )
        yield _try(f"pf_launch(pf_on, {kernel}, pf_groups, pf_items, pf_arguments)")

    def _value(
        self, place: str, parameter: Parameter, dtype: np.dtype[Any], launch: Launch
    ) -> cgen.Generable:
        """A variable of exactly the type that the device function takes."""
        type_ = spelling.element_type(dtype)
        if parameter.kind == "groups":
            value = self._size(launch.groups[parameter.axis])
            return cgen.Assign(f"const {type_} {place}", f"({type_})({value})")
        assert parameter.kind == "scalar"
        own = self.names[parameter.name]
        if dtype.kind == "c":
            return cgen.Assign(f"const {type_} {place}[]", _listed([f"{own}[0]", f"{own}[1]"]))
        return cgen.Assign(f"const {type_} {place}", f"({type_}){own}")


def strides_of(array: Argument) -> tuple[Expr, ...]:
    return c_strides(array.shape) if array.strides is None else tuple(map(multiply, array.strides))


def _is_dense(array: Argument) -> bool:
    return strides_of(array) == c_strides(array.shape) and not array.has_offset


def _unless_empty(array: Argument, place: Expr) -> Expr:
    return p.If(p.Comparison(p.Min((*array.shape, 1)), ">", 0), place, 0)


def _parts(schedule: Sequence[Launch | HostLoop]) -> Iterator[Launch | HostLoop]:
    for part in schedule:
        yield part
        if isinstance(part, HostLoop):
            yield from _parts(part.body)


def _try(code: str) -> cgen.Generable:
    return cgen.Statement(f"PF_TRY({code})")


def _listed(items: Sequence[str]) -> str:
    return "{" + ", ".join(items).replace(", \n", ",\n") + "}"
