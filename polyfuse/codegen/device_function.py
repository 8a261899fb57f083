"""One grid as a device function: its parameters, its ids, its temporaries and its body."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import cgen
import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import ValueArg
from polyfuse.analysis.types.promotion import COUNT
from polyfuse.codegen.assignments import Code
from polyfuse.codegen.body import BodyWriter
from polyfuse.codegen.bounds_checks import STATUS
from polyfuse.codegen.declarations import constant_declaration, temporary_declaration
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.interface import NARROW_LIMIT, DeviceParameter, Launch
from polyfuse.codegen.library import macros
from polyfuse.codegen.loop_heads import loop_values
from polyfuse.codegen.module import Module, stride_name
from polyfuse.codegen.persistent import persistent_loop
from polyfuse.codegen.printer import infix, text, word
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.targets import cuda
from polyfuse.codegen.targets.renderer import DType
from polyfuse.codegen.values import ANY_LONG, INT, LONG, Value, count
from polyfuse.codegen.vector.alignment import Alignment
from polyfuse.ir import regions, tags
from polyfuse.ir.expressions import Expr, add, is_integer, multiply, subtract
from polyfuse.ir.nest import Loop, statements_in
from polyfuse.lowering.lowered import Grid, Storage, is_persistent
from polyfuse.target import MAX_SIDE_GROUPS

_SLICE_ELEMENTS = 64
_UNKNOWN_TRIPS = 16


def scratch_elements(storage: Storage) -> Expr:
    elements = multiply(*storage.shape)
    if not storage.per_started_group:
        return elements
    # Slices that shared a cache line would slow each other down.
    return multiply(
        p.FloorDiv(add(elements, _SLICE_ELEMENTS - 1), _SLICE_ELEMENTS), _SLICE_ELEMENTS
    )


class DeviceFunction:
    def __init__(self, module: Module, grid: Grid, host: Sequence[Range], name: str) -> None:
        self._module, self._grid, self._host, self._name = module, grid, host, name
        self._renderer = module.renderer
        self._is_persistent = is_persistent([axis.tag for axis in grid.axes], module.target)
        self._scalars: dict[str, tuple[DeviceParameter, str]] = {}
        """Each value that the host can pass, with its C declaration."""
        self._parameters: list[tuple[DeviceParameter, str]] = []

    def write(self) -> tuple[str, Launch]:
        module, axes = self._module, self._grid.axes
        module.used = set()
        outside = self._host_scope()
        module.alignment = Alignment(outside.values)
        scope, ids = outside, []
        for axis in axes:
            span = Range(axis.name, 0, axis.extent)
            ids.append(loop_values(module, span, outside)[0])
            scope = scope.with_value(axis.name, ids[-1]).given(span.region)
        body = BodyWriter(module).write(self._grid.body, scope)
        groups = [axis.extent for axis in axes if tags.is_group(axis.tag)]
        sources = [self._renderer.hardware_id(axis.tag) for axis in axes]
        if module.target.kind == "gpu" and not all(map(_fits_a_side_axis, groups[1:])):
            sources[: len(groups)] = _ids_on_one_axis(groups, ExpressionWriter(module, outside))
            groups = [multiply(*(p.Max((extent, 0)) for extent in groups))]
        offsets, tests = list(self._buffers(outside)), self._alignment_tests(outside)
        self._parameters += [item for name, item in self._scalars.items() if name in module.used]
        if STATUS in module.used:
            pointer = self._renderer.pointer("global", INT) + self._renderer.restrict
            declared = f"{pointer} {module.names.own('status')}"
            self._parameters.append((DeviceParameter("status"), declared))
        if self._is_persistent:
            body, more = persistent_loop(module, ids, body)
            self._parameters += more
        else:
            body = [*map(self._id_declaration, ids, (axis.tag for axis in axes), sources), *body]
        body[:0] = self._renderer.id_ranges(axes)
        if macros.STREAM in module.used:
            body.append(cgen.Statement(macros.END_STREAMS))

        items = [axis.extent for axis in axes if tags.is_local(axis.tag)]
        rank = max(len(groups), len(items), 1)
        groups, items = ([*extents, *[1] * (rank - len(extents))] for extents in (groups, items))
        fixed = (*items, 1, 1)[:3] if all(map(is_integer, items)) else None
        # Indices of 64 bits need more registers than the schedule has allowed for.
        grid = replace(self._grid, groups_per_core=0) if module.index_dtype == LONG else self._grid
        head = self._renderer.kernel(self._name, [c for _, c in self._parameters], fixed, grid)
        parameters = tuple(parameter for parameter, _ in self._parameters)
        launch = Launch(
            self._name, parameters, tuple(groups), tuple(items), self._is_persistent, self._work()
        )
        return self._text(head, offsets, tests, body), launch

    def _text(self, head: str, offsets: Code, tests: Sequence[str], body: Code) -> str:
        module, shared = self._module, self._temporaries("local")
        prologue = [*(temporary_declaration(module, name) for name in shared), *offsets]
        body = [*(temporary_declaration(module, n) for n in self._temporaries("private")), *body]
        if not tests:
            return f"{head}\n{cgen.Block([*prologue, *body])}"
        name = module.names.own(f"{self._name}_body")
        parameters = [declared for _, declared in self._parameters]
        parameters += [
            self._renderer.pointer("local", a.stored) + a.c_name for a in map(module.array, shared)
        ]
        template, choice = cuda.versioned_by_alignment(
            name, parameters, str(cgen.Block(body)), tests
        )
        return f"{template}\n\n{head}\n{cgen.Block([*prologue, choice])}"

    def _alignment_tests(self, scope: Scope) -> list[str]:
        writer, needs = ExpressionWriter(self._module, scope), self._module.alignment
        counts = (infix(writer.index(expr).code, "%", word(str(n))) for expr, n in needs.multiples)
        return [
            *(f"(ulong){pointer} % {size} == 0" for pointer, size in needs.pointers.items()),
            *(f"{text(remainder)} == 0" for remainder in counts),
        ]

    def _temporaries(self, space: str) -> list[str]:
        module = self._module
        arrays = {name: module.array(name) for name in module.nest.arrays if name in module.used}
        return [name for name, a in arrays.items() if a.space == space and a.lane_loop is None]

    def _id_declaration(self, value: Value, tag: str, source: str) -> cgen.Generable:
        loops = (node for node in self._grid.body if isinstance(node, Loop))
        loops_wait = any(statement.barrier for statement in statements_in(loops))
        if not (loops_wait and tags.is_local(tag) and self._module.target.kind == "cpu"):
            return constant_declaration(self._renderer, value, source)
        # PoCL 3.0 miscompiles some loops with barriers if it can relate the tests on an id.
        declared = f"volatile {self._renderer.type_name(value.dtype)} {text(value.code)}"
        return cgen.Statement(f"{declared} = {source}")

    def _host_scope(self) -> Scope:
        module, values = self._module, {}
        for argument in module.nest.kernel.args:
            name = argument.name
            if isinstance(argument, ValueArg) and name in module.types.variables:
                values[name] = self._scalar_argument(name)
            elif name in module.signature.layouts and isinstance(argument.shape, tuple):
                for axis in range(len(argument.shape)):
                    parameter = DeviceParameter("stride", name, module.index_dtype, axis)
                    key, c_name = stride_name(name, axis), module.names.own(f"{name}_stride{axis}")
                    values[key] = self._index_parameter(key, parameter, c_name)
        scope = Scope(values, module.nest.assumptions, module.nest.assumptions)
        for span in self._host:
            value = loop_values(module, span, scope)[0]
            self._offer(
                span.iname, DeviceParameter("scalar", span.iname, value.dtype), text(value.code)
            )
            scope = scope.with_value(span.iname, value).given(span.region)
        module.used = set()
        return scope

    def _offer(self, key: str, parameter: DeviceParameter, c_name: str) -> None:
        assert parameter.dtype is not None
        dtype, width = parameter.dtype, 1
        if dtype.kind == "c":
            # Some devices mishandle a struct that is passed by value.
            dtype, width = np.finfo(dtype).dtype, 2
        self._scalars[key] = parameter, f"const {self._renderer.type_name(dtype, width)} {c_name}"

    def _index_parameter(self, key: str, parameter: DeviceParameter, c_name: str) -> Value:
        self._offer(key, parameter, c_name)
        dtype = self._module.index_dtype
        return count(c_name, dtype, ANY_LONG if dtype == LONG else (-NARROW_LIMIT, NARROW_LIMIT))

    def _scalar_argument(self, name: str) -> Value:
        module = self._module
        type_, c_name = module.types.variables[name], module.names[name]
        if type_ == COUNT:
            size = self._index_parameter(
                name, DeviceParameter("scalar", name, module.index_dtype), c_name
            )
            return Value(size.code, COUNT, size.dtype, span=size.span, argument=name)
        dtype: DType = module.ops.computed_in(type_)
        passed = np.dtype(np.uint8) if dtype.kind == "b" else dtype
        self._offer(name, DeviceParameter("scalar", name, passed), c_name)
        code = word(c_name)
        if dtype.kind == "c":
            parts = (word(self._renderer.lane(c_name, number)) for number in range(2))
            code = self._renderer.complex_function("new", dtype, *parts)
        return Value(code, type_, dtype, argument=name if type_.weak else None)

    def _buffers(self, scope: Scope) -> Iterator[cgen.Generable]:
        """Adds the buffers to the parameters, and yields the statements that add their offsets."""
        module, writer = self._module, ExpressionWriter(self._module, scope)
        written = {statement.writes for statement in statements_in(self._grid.body)}
        # A GPU compiler may keep what a restricted pointer holds in a register, across a barrier.
        has_barrier = any(statement.barrier for statement in statements_in(self._grid.body))
        exchanged = written if has_barrier and module.target.kind == "gpu" else set()
        for name in [name for name in module.nest.arrays if name in module.used]:
            array = module.array(name)
            if array.space != "global":
                continue
            pointer = self._renderer.pointer("global", array.stored, const=name not in written)
            parameter = DeviceParameter("array" if array.is_argument else "scratch", name)
            pointer += f"{self._renderer.restrict} " * (name not in exchanged)
            self._parameters.append((parameter, pointer + array.c_name))
            offset = None
            if name in module.signature.layouts:
                offset = word(module.names.own(f"{name}_offset"))
                self._parameters.append(
                    (
                        DeviceParameter("offset", name, LONG),
                        f"const {self._renderer.long} {text(offset)}",
                    )
                )
            elif array.is_argument and module.nest.arrays[name].offset:
                offset = writer.index(module.nest.arrays[name].offset).code
            elif not array.is_argument and module.lowered.storage[name].per_started_group:
                elements = writer.index(scratch_elements(module.lowered.storage[name]))
                offset = infix(word(self._renderer.hardware_id("g.0")), "*", elements.code)
            if offset is not None:
                yield cgen.Statement(f"{array.c_name} += {text(offset)}")

    def _work(self) -> Expr:
        """The number of statement instances, as if each loop always ran its longest."""
        nest, axes = self._module.nest, self._grid.axes
        host = [span.iname for span in self._host]
        statements = [s for s in statements_in(self._grid.body) if not s.barrier]
        weights = Counter(statement.loops for statement in statements)
        terms = []
        for loops, region in {s.loops: s.region for s in statements}.items():
            factors = [weights[loops]]
            for iname in (iname for iname in loops if iname not in host):
                values = regions.only(region, nest.sizes.union(host, [iname]))
                first, last = (regions.outer_bound(values, iname, upper=up) for up in (False, True))
                is_known = first is not None and last is not None
                factors.append(
                    p.Max((subtract(add(last, 1), first), 0)) if is_known else _UNKNOWN_TRIPS
                )
            terms.append(multiply(*factors))
        return multiply(add(*terms), *(axis.extent for axis in axes))


def _fits_a_side_axis(extent: Expr) -> bool:
    return is_integer(extent) and extent <= MAX_SIDE_GROUPS


def _ids_on_one_axis(extents: Sequence[Expr], writer: ExpressionWriter) -> list[str]:
    """The id along each group axis, in a launch that numbers all its groups along axis 0."""
    # That axis has fewer than 2**31 groups, and a GPU divides 32-bit numbers far faster.
    renderer, unsigned = writer.module.renderer, np.dtype(np.uint32)
    rest, ids = renderer.cast(word(renderer.hardware_id("g.0")), unsigned), []
    for extent in extents[:-1]:
        length = renderer.cast(writer.index(extent).code, unsigned)
        ids.append(text(infix(rest, "%", length)))
        rest = infix(rest, "/", length)
    return [*ids, text(rest)]
