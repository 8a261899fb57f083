"""A kernel as OpenCL C or CUDA C++, with what the runtime needs to launch it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from importlib.util import find_spec

import pymbolic.primitives as p

from polyfuse.analysis.types.inference import infer_types
from polyfuse.codegen.declarations import temporary_declaration
from polyfuse.codegen.device_function import DeviceFunction, scratch_elements
from polyfuse.codegen.interface import Generated, HostLoop, Launch, Scratch, Signature
from polyfuse.codegen.preambles import user_preambles
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.targets import cuda, opencl
from polyfuse.codegen.unit import Program
from polyfuse.ir import limits
from polyfuse.ir.expressions import add
from polyfuse.ir.kernel import Kernel
from polyfuse.lowering.passes import lower
from polyfuse.lowering.plan import Grid, Repeat
from polyfuse.target import Target


def generate(kernel: Kernel, signature: Signature, target: Target) -> Generated:
    with limits.analysis_budget("Generating code"):
        callables = kernel.unit.callables_table
        given = infer_types(kernel.nest, signature.dtypes, callables)
        planned = lower(kernel.nest, target, given)
        # Planning may split a reduction, whose parts keep the types of the whole.
        types = infer_types(planned.nest, signature.dtypes, callables, settled=given)
        program, functions = Program(planned, types, signature, target), list[str]()
        schedule = _schedule(program, planned.schedule, (), functions)
        can_rehearse = program.can_rehearse()
    source, options = _source(program, functions)
    names = (argument.name for argument in kernel.entry.args)
    return Generated(
        source,
        schedule,
        {name: types.storage(name) for name in names if name in types.variables},
        tuple(
            Scratch(name, program.array(name).dtype, scratch_elements(s), s.per_started_group)
            for name, s in planned.storage.items()
            if s.space == "global"
        ),
        tuple(program.checks),
        can_rehearse,
        program.ops.narrowed,
        options,
        tuple(program.notes),
    )


def _schedule(
    program: Program, parts: Iterable[Grid | Repeat], host: Sequence[Range], functions: list[str]
) -> tuple[Launch | HostLoop, ...]:
    schedule: list[Launch | HostLoop] = []
    for part in parts:
        if isinstance(part, Repeat):
            inside = [*host, Range(part.iname, part.first, add(part.last, 1))]
            body = _schedule(program, part.body, inside, functions)
            last = part.last
            if part.has_work is not True:
                last = p.If(part.has_work, last, add(part.first, -1))
            schedule.append(HostLoop(part.iname, part.first, last, body))
        elif part.body:
            name = program.names.function(program.nest.kernel.name, len(functions))
            source, launch = DeviceFunction(program, part, host, name).write()
            functions.append(source)
            schedule.append(launch)
    return tuple(schedule)


def _source(program: Program, functions: Sequence[str]) -> tuple[str, tuple[str, ...]]:
    """The whole program's text, and its build options."""
    tables = [name for name, storage in program.plan.storage.items() if storage.space == "constant"]
    parts = [
        *program.helpers.definitions.values(),
        *(str(temporary_declaration(program, name)) for name in tables),
        *functions,
    ]
    preambles = user_preambles(program)
    if program.target.language == "cuda":
        return cuda.source(preambles, parts), ()
    parts[:0] = preambles
    words = set(re.findall(r"\b(cdouble|cfloat|double)(?:_|\d*\b)", "\n".join(parts)))
    has_float64 = program.target.has_float64 and bool(words - {"cfloat"})
    options: tuple[str, ...] = ()
    if words - {"double"}:
        parts.insert(0, opencl.complex_header(has_float64))
        path = pyopencl_headers()
        options = ("-I", f'"{path}"' if " " in path else path)
    if has_float64:
        parts.insert(0, opencl.ENABLE_FLOAT64)
    return "\n\n".join(parts) + "\n", options


def pyopencl_headers() -> str:
    spec = find_spec("pyopencl")
    assert spec is not None and spec.origin is not None
    return os.path.join(os.path.dirname(spec.origin), "cl")
