"""The members: the statements that move into the blocks with a contraction."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.analysis.checker.races import carried_conflicts
from polyfuse.analysis.contractions import definition, depth_loops, is_separable
from polyfuse.errors import TransformError
from polyfuse.ir.draft import Draft
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.statements import Statement
from polyfuse.transform.core import proved
from polyfuse.transform.memory.privatization import expand_temporary
from polyfuse.transform.memory.substitution import assignment_to_subst
from polyfuse.transform.reductions.realization import realized
from polyfuse.transform.reductions.splitting import flattened
from polyfuse.transform.selection import matching


def prepared(
    kernel: Kernel, inames: Sequence[str], outer: Collection[str], within: Any
) -> tuple[Kernel, set[str]]:
    """The kernel with the members ready to move, and the ids of the other instructions.

    `inames` are the loops of the rows and the columns.
    """
    matched = matching(kernel, within)
    others = kernel.entry.id_to_insn.keys() - matched
    matched &= _inside(kernel, *inames)
    kernel = realized(flattened(kernel, matched), matched)
    others |= kernel.entry.id_to_insn.keys() - _inside(kernel, *inames)
    if any(member.barrier for member in members_of(kernel, others)):
        raise TransformError(f"There is a barrier inside the loops {' and '.join(inames)}.")
    kernel = _with_scalars_inlined(kernel, others)
    return _with_shared_temporaries_expanded(kernel, others, outer), others


def _inside(kernel: Kernel, *inames: str) -> set[str]:
    return {s.instruction for s in kernel.nest.statements if set(inames) <= set(s.loops)}


def members_of(kernel: Kernel, others: Collection[str]) -> list[Statement]:
    return [s for s in kernel.nest.statements if s.instruction not in others]


def _with_scalars_inlined(kernel: Kernel, others: Collection[str]) -> Kernel:
    """The kernel without the scalars that pass into the members, or that are parts of a term."""
    for name in reversed(list(kernel.entry.temporary_variables)):
        nest = kernel.nest
        readers = [user for user in nest.users[name] if user.writes != name]
        writers = {definition(nest, name, reader) for reader in readers}
        writer = writers.pop() if len(writers) == 1 else None
        if writer is None or any(reader.instruction in others for reader in readers):
            continue
        if any(s.part for s in nest.statements if s.instruction == writer.instruction):
            continue
        is_in_a_term = any(r.accumulation and depth_loops(nest, r) for r in readers)
        if writer.instruction in others or is_in_a_term:
            kernel = assignment_to_subst(kernel, name)
    return kernel


def _with_shared_temporaries_expanded(
    kernel: Kernel, others: Collection[str], outer: Collection[str]
) -> Kernel:
    """The kernel with a copy for each iteration of what the members share with the others."""
    draft, nest = Draft(kernel), kernel.nest
    for name in kernel.entry.temporary_variables:
        if len({user.instruction in others for user in nest.users[name]}) == 2:
            moving = [iname for iname in nest.loops_around(name) if iname not in outer]
            expand_temporary(draft, name, moving, only_if_unindexed=True)
    if draft.temporaries == kernel.entry.temporary_variables:
        return kernel
    return proved(kernel, draft.build())


def tiled_updates(
    nest: Nest, members: Sequence[Statement], loops: Sequence[Sequence[str]], outer: list[str]
) -> dict[str, Sequence[str]]:
    """The accumulations that get tiles, each with the loops that it is over."""
    rows, columns, steps = loops
    found: dict[str, Sequence[str]] = {}
    for update in members:
        summed = [i for i in depth_loops(nest, update) if i not in outer]
        kept = set(update.loops).difference(summed)
        if (
            update.accumulation
            and summed
            and {*rows, *columns} <= kept
            and all(kept <= set(member.loops) for member in members)
            and is_separable(nest, update, rows, columns)
        ):
            found[update.id] = summed
    if not any(set(steps) <= set(summed) for summed in found.values()):
        row, column, depth = map("*".join, loops)
        raise TransformError(
            f"No matching statement accumulates over {depth} a term whose operands each lack {row} "
            f"or {column}, as `c[i,j] = c[i,j] + a[i,k]*b[k,j]` does, without a condition on data."
        )
    return found


def independent_loops(
    nest: Nest, members: Sequence[Statement], inames: Sequence[str]
) -> dict[str, bool]:
    """The loops that carry at most an accumulation among the members, and whether not even that."""
    nest = replace(nest, tags={**nest.tags, **dict.fromkeys(inames, "vec")})
    found = {}
    for iname in inames:
        parts = {loop for s in members for loop in nest.paths[s] if loop.iname == iname}
        races = (race for loop in parts for race in carried_conflicts(nest, loop))
        if not any({r.earlier.statement, r.later.statement} <= set(members) for r in races):
            found[iname] = not any(
                s.accumulation and iname in depth_loops(nest, s) for s in members
            )
    return found
