"""Prefetching the next strip of rows, for a loop that walks along several rows at once."""

from __future__ import annotations

import cgen
import pymbolic.primitives as p

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.library import macros
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.unit import Program
from polyfuse.codegen.vector.cache_hints import CacheHints
from polyfuse.ir import regions
from polyfuse.ir.expressions import add, free_names, indices, name_of, substitute, walk
from polyfuse.ir.nest import Loop


def next_strip(program: Program, loop: Loop, scope: Scope) -> Code:
    """For the top of `for j: for i (unr or vec): a[i, j] = ...`, in which `scope` holds.

    The processor's own prefetcher loses track of that many rows, most of all inside a tile. Each
    step fetches for one row of the next strip, in turn, which is enough to reach every line.
    """
    nest, (strip, *others) = program.nest, loop.body
    if program.target.kind != "cpu" or others or scope.lanes or not isinstance(strip, Loop):
        return []
    if nest.tags[strip.iname] not in ("unr", "vec") or nest.tags[loop.iname]:
        return []
    targets = [indices(statement.target) for statement in strip.statements]
    rows = regions.constant_range(nest.values_of(strip.iname), strip.iname)
    if not rows or not any(loop.iname in free_names(index[-1:]) for index in targets):
        return []
    hints, pointers = CacheHints(program, loop, scope), {}
    turn = add(rows.stop, p.Remainder(p.Variable(loop.iname), len(rows)))
    for node in walk([(statement.value, statement.target) for statement in strip.statements]):
        if strip.iname not in free_names(indices(node)[:-1]) or name_of(node) in nest.temporaries:
            continue
        first = substitute(node, {strip.iname: rows.start})
        if not hints.runs_along_memory(first, either_way=True):
            continue
        ahead = (*substitute(indices(node)[:-1], {strip.iname: turn}), indices(first)[-1])
        pointers[name_of(node)] = hints.pointer(p.Subscript(node.aggregate, ahead), scope)
    if pointers:
        program.helpers.require(macros.CACHE_HINTS)
    return [cgen.Statement(f"pf_prefetch({pointer})") for pointer in pointers.values()]
