"""A persistent launch: each started group loops over chunks of the logical groups."""

from __future__ import annotations

from collections.abc import Sequence

import cgen

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.declarations import constant_declaration
from polyfuse.codegen.interface import DeviceParameter
from polyfuse.codegen.library.work_stealing import CHUNKS_PER_GROUP, stealing_functions
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text
from polyfuse.codegen.values import INT, Value


def persistent_loop(
    module: Module, ids: Sequence[Value], body: Code
) -> tuple[Code, list[tuple[DeviceParameter, str]]]:
    """The loop around the body, and the parameters that it needs with their declarations.

    Given queues, a group takes small chunks until none is left. Otherwise it has one chunk.
    """
    renderer, own, long = module.renderer, module.names.own, module.renderer.long
    counts = [own(f"groups{axis}") for axis in range(len(ids))]
    queues, mine, emptied = map(own, ("queues", "own_queue", "emptied"))
    total, chunks, chunk, count = map(own, ("groups", "chunks", "chunk", "chunk_count"))
    first, stop = own("first_group"), own("stop_group")
    started, me = (f"({long}){x}" for x in (renderer.started_groups, renderer.hardware_id("g.0")))
    module.helpers.require(stealing_functions(renderer))
    one_chunk = [
        cgen.Assign(f"const {long} {first}", f"{total} * {chunk} / {chunks}"),
        cgen.Assign(f"const {long} {stop}", f"{total} * ({chunk} + {count}) / {chunks}"),
        _over_groups(module, ids, counts, (first, stop), body),
    ]
    most = f"{CHUNKS_PER_GROUP} * {started}"
    taken = f"{queues} ? pf_take_chunks({queues}, {mine}, &{emptied}, &{count})"
    head = (f"{long} {chunk} = {taken} : {me}", f"{chunk} < {chunks}")
    code: Code = [
        cgen.Assign(f"const int {mine}", f"{queues} ? pf_own_queue({queues}) : 0"),
        cgen.Assign(f"int {emptied}", "0"),
        cgen.Assign(f"int {count}", "1"),
        cgen.Assign(f"const {long} {total}", f"({long}){' * '.join(counts)}"),
        cgen.Assign(f"const {long} {chunks}", f"{queues} ? {most} : {started}"),
        cgen.For(*head, f"{chunk} = {taken} : {chunks}", cgen.Block(one_chunk)),
    ]
    parameters = [
        (
            DeviceParameter("groups", "", x.dtype, axis),
            f"const {renderer.type_name(x.dtype)} {name}",
        )
        for axis, (name, x) in enumerate(zip(counts, ids))
    ]
    parameters.append((DeviceParameter("work_queues"), renderer.pointer("global", INT) + queues))
    return code, parameters


def _over_groups(
    module: Module, ids: Sequence[Value], counts: Sequence[str], ends: tuple[str, str], body: Code
) -> cgen.Generable:
    """A loop over a chunk's logical groups, with axis 0 changing fastest."""
    renderer, (first, stop) = module.renderer, ends
    group, counter = module.names.own("group"), renderer.long
    if len(ids) == 1:
        group, counter = text(ids[0].code), renderer.type_name(ids[0].dtype)
    else:
        numbers = [" / ".join([group, *counts[:axis]]) for axis in range(len(ids))]
        numbers[:-1] = [f"{number} % {n}" for number, n in zip(numbers[:-1], counts)]
        body = [*(constant_declaration(renderer, *pair) for pair in zip(ids, numbers)), *body]
    head = (f"{counter} {group} = {first}", f"{group} < ({counter}){stop}", f"++{group}")
    return cgen.For(*head, cgen.Block(body))
