"""The C statements of an export's host function: refusals, temporaries and launches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from string import Template
from typing import Any, NamedTuple

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.codegen.interface import DeviceParameter, Generated, HostLoop, Launch
from polyfuse.export import spelling
from polyfuse.export.apis import APIS
from polyfuse.ir.expressions import multiply
from polyfuse.runtime.backend import WORK_PER_GROUP
from polyfuse.runtime.layouts import Placement

FIRST_REFUSAL = 100_000
"""The status that stands for `messages[0]`. It is beyond the drivers' own error codes."""

Code = Iterator[cgen.Generable]


class Passed(NamedTuple):
    """A parameter of the host function."""

    name: str
    dtype: np.dtype[Any]
    description: str
    access: str | None = None
    """Of an array: "read", "written", or "read and written"."""


class Binding(NamedTuple):
    """What a kernel's names stand for in C."""

    scalars: Mapping[str, str]
    """Its sizes and its host loops' inames too."""
    arrays: Mapping[str, str]
    placements: Mapping[str, Placement]
    """Of the arrays that don't have their declared layouts."""


class LaunchCode:
    """Its statements use the `passed` parameters, `pf_on` (a `pf_call`) and `pf_buffers`."""

    def __init__(self, name: str, source: str, language: str) -> None:
        self.name, self.source, self.language, self.api = name, source, language, APIS[language]
        self.passed: list[Passed] = []
        self.launches: dict[str, Launch] = {}
        self.messages: list[str] = []
        self.buffer_count, self.waits = 0, language == "c"
        self.statements: list[cgen.Generable] = []
        if language == "opencl":
            message = "The queue must run its work in order."
            self.statements.append(self._refuse("!pf_is_in_order(pf_on)", message))

    def _refuse(self, condition: str, message: str) -> cgen.Generable:
        self.messages.append(message)
        return cgen.If(condition, cgen.Statement(f"return PF_REFUSAL + {len(self.messages) - 1}"))

    def _require_array(self, name: str, own: str, size: str) -> cgen.Generable:
        message = f"{name!r} is missing, or is too small for the sizes."
        return self._refuse(f"!pf_holds({own}, {size})", message)

    def _narrowing(self, generated: Generated, scalars: Mapping[str, str]) -> Code:
        for name, dtype in generated.narrowed.items():
            own = scalars[name]
            test = f"(int64_t)({spelling.element_type(dtype)}){own} != {own}"
            test += f" || {own} < 0" * (dtype == np.uint64)
            yield self._refuse(test, f"{name!r} does not fit in {dtype}, the type it is used as.")

    def _allocate(self, size: str, into: dict[Any, str], key: Any) -> cgen.Generable:
        into[key] = f"pf_buffers[{self.buffer_count}]"
        self.buffer_count += 1
        return attempt(f"pf_allocate(pf_on, &{into[key]}, {size})")

    def _work(self, generated: Generated, binding: Binding) -> Code:
        """All of a kernel's launches, with its temporaries and its index checks."""
        own: dict[str, str] = {}
        for scratch in generated.scratch:
            size = multiply(scratch.dtype.itemsize, p.Max((scratch.elements, 1)))
            copies = f" * {self.api.most_started}" * scratch.per_started_group
            yield self._allocate(spelling.size(size, binding.scalars) + copies, own, scratch.name)
        # The status of the index checks has no name.
        if generated.checks:
            yield self._allocate("sizeof(int32_t)", own, "")
            yield attempt(f"pf_clear(pf_on, {own['']}, sizeof(int32_t))")
        binding = binding._replace(arrays={**binding.arrays, **own})
        yield from self._schedule(generated.schedule, binding)
        if generated.checks:
            yield cgen.Assign("int32_t pf_failed", "0")
            yield attempt(f"pf_read(pf_on, {own['']}, &pf_failed)")
            result = f"return PF_REFUSAL + {len(self.messages)} + pf_failed - 1"
            yield cgen.If("pf_failed", cgen.Statement(result))
            self.messages += generated.checks
            self.waits = True
        for buffer in own.values():
            yield cgen.Statement(f"pf_free(pf_on, {buffer}), {buffer} = NULL")

    def _schedule(self, parts: Sequence[Launch | HostLoop], binding: Binding) -> Code:
        for part in parts:
            if isinstance(part, Launch):
                yield cgen.Block(list(self._launch(part, binding)))
                continue
            name, body = binding.scalars[part.iname], list(self._schedule(part.body, binding))
            first, last = (spelling.size(end, binding.scalars) for end in (part.first, part.last))
            head = (f"int64_t {name} = {first}", f"{name} <= ({last})", f"++{name}")
            yield cgen.For(*head, cgen.Block(body))

    def _launch(self, launch: Launch, binding: Binding) -> Code:
        groups = [spelling.size(extent, binding.scalars) for extent in launch.groups]
        items = [spelling.size(extent, binding.scalars) for extent in launch.group_size]
        if launch.persistent:
            logical = multiply(*(p.Max((extent, 0)) for extent in launch.groups))
            wanted = p.Max((p.FloorDiv(launch.work, WORK_PER_GROUP), 1))
            started = spelling.size(p.Min((wanted, logical)), binding.scalars)
            groups, items = [f"pf_min({started}, {self.api.most_started})"], ["1"]
        for name, extents in (("pf_groups", groups), ("pf_items", items)):
            yield cgen.Assign(f"const int64_t {name}[]", _listed([*extents, "1", "1"][:3]))
        places = []
        for number, parameter in enumerate(launch.parameters):
            if parameter.kind == "work_queues":
                place = "pf_no_queues"
                yield cgen.Assign(f"const pf_buffer {place}", "NULL")
            elif parameter.dtype is None:
                place = binding.arrays[parameter.name]
            else:
                place = f"pf_value{number}"
                yield _typed(place, parameter.dtype, _value(parameter, launch, binding))
            places.append(f"\n      {{&{place}, sizeof {place}}}")
        yield cgen.Assign(
            "const pf_argument pf_arguments[]", _listed([*places, "\n      {NULL, 0}"])
        )
        self.launches.setdefault(launch.function, launch)
        number = list(self.launches).index(launch.function)
        kernel = Template(self.api.kernel).substitute(function=launch.function, number=number)
        yield attempt(f"pf_launch(pf_on, {kernel}, pf_groups, pf_items, pf_arguments)")


def _value(parameter: DeviceParameter, launch: Launch, binding: Binding) -> str:
    if parameter.kind == "scalar":
        return binding.scalars[parameter.name]
    if parameter.kind == "groups":
        return f"({spelling.size(launch.groups[parameter.axis], binding.scalars)})"
    place = binding.placements[parameter.name]
    return str(place.offset if parameter.kind == "offset" else place.strides[parameter.axis])


def _typed(place: str, dtype: np.dtype[Any], value: str) -> cgen.Generable:
    """A variable of exactly the type that the device function takes."""
    type_ = spelling.element_type(dtype)
    if dtype.kind == "c":
        parts = [f"({type_}){value}[{part}]" for part in range(2)]
        return cgen.Assign(f"const {type_} {place}[]", _listed(parts))
    return cgen.Assign(f"const {type_} {place}", f"({type_}){value}")


def host_inames(schedule: Sequence[Launch | HostLoop]) -> Iterator[str]:
    for part in schedule:
        if isinstance(part, HostLoop):
            yield part.iname
            yield from host_inames(part.body)


def attempt(code: str) -> cgen.Generable:
    return cgen.Statement(f"PF_TRY({code})")


def _listed(items: Sequence[str]) -> str:
    return "{" + ", ".join(items).replace(", \n", ",\n") + "}"
