"""A kernel as OpenCL C, CUDA C++ or C, with what the runtime needs to launch it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from polyfuse.analysis.types.inference import infer_types
from polyfuse.codegen.declarations import temporary_declaration
from polyfuse.codegen.device_function import DeviceFunction, scratch_elements
from polyfuse.codegen.interface import Generated, HostLoop, Launch, Scratch, Signature
from polyfuse.codegen.module import Module
from polyfuse.codegen.preambles import user_preambles
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.targets.c import CRenderer
from polyfuse.codegen.targets.cuda import CUDARenderer
from polyfuse.codegen.targets.opencl import OPENCL
from polyfuse.ir import limits
from polyfuse.ir.expressions import add
from polyfuse.ir.kernel import Kernel
from polyfuse.lowering.lowered import Grid, Repeat
from polyfuse.lowering.passes import lower
from polyfuse.target import Target

RENDERERS = {"opencl": OPENCL, "cuda": CUDARenderer(), "c": CRenderer()}


def generate(kernel: Kernel, signature: Signature, target: Target) -> Generated:
    return generate_together([(kernel, signature)], target)[0]


def generate_together(
    kernels: Iterable[tuple[Kernel, Signature]], target: Target
) -> list[Generated]:
    """The results share one source, which has the functions of them all."""
    renderer = RENDERERS[target.language]
    modules, functions, results = list[Module](), list[str](), []
    for kernel, signature in kernels:
        renderer.require_support(kernel.nest)
        with limits.analysis_budget("Generating code"):
            given = infer_types(kernel.nest, signature.dtypes)
            lowered = lower(kernel.nest, target, given)
            # Lowering may split a reduction, whose parts keep the types of the whole.
            types = infer_types(lowered.nest, signature.dtypes, settled=given)
            modules.append(Module(lowered, types, signature, target, renderer, len(modules)))
            results.append(_without_source(kernel, modules[-1], functions))
    source, options = _source(modules, functions, target)
    return [replace(each, source=source, build_options=options) for each in results]


def _without_source(kernel: Kernel, module: Module, functions: list[str]) -> Generated:
    schedule, types = _schedule(module, module.lowered.schedule, (), functions), module.types
    names = (argument.name for argument in kernel.entry.args)
    return Generated(
        "",
        schedule,
        {name: types.storage(name) for name in names if name in types.variables},
        tuple(
            Scratch(name, module.array(name).dtype, scratch_elements(s), s.per_started_group)
            for name, s in module.lowered.storage.items()
            if s.space == "global"
        ),
        tuple(module.checks),
        module.allows_dry_run(),
        module.ops.narrowed,
        notes=tuple(module.notes),
    )


def _schedule(
    module: Module, parts: Iterable[Grid | Repeat], host: Sequence[Range], functions: list[str]
) -> tuple[Launch | HostLoop, ...]:
    schedule: list[Launch | HostLoop] = []
    for part in parts:
        if isinstance(part, Repeat):
            inside = [*host, Range(part.iname, part.first, add(part.last, 1))]
            body = _schedule(module, part.body, inside, functions)
            last = part.last
            if part.has_work is not True:
                last = p.If(part.has_work, last, add(part.first, -1))
            schedule.append(HostLoop(part.iname, part.first, last, body))
        elif part.body:
            name = module.names.function(module.nest.kernel.name, len(functions))
            source, launch = DeviceFunction(module, part, host, name).write()
            functions.append(source)
            schedule.append(launch)
    return tuple(schedule)


def _source(
    modules: Sequence[Module], functions: Sequence[str], target: Target
) -> tuple[str, tuple[str, ...]]:
    """The whole text, and its build options."""
    tables = [
        str(temporary_declaration(module, name))
        for module in modules
        for name, storage in module.lowered.storage.items()
        if storage.space == "constant"
    ]
    helpers = dict(item for module in modules for item in module.helpers.definitions.items())
    parts = [*helpers.values(), *tables, *functions]
    preambles = list(dict.fromkeys(text for each in modules for text in user_preambles(each)))
    return RENDERERS[target.language].source(preambles, parts, target)
