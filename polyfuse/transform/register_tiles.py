"""`tile_contraction`: cache blocks, packed panels and a register tile, proved as one step."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from polyfuse.analysis.contractions import definition, depth_loops, is_separable
from polyfuse.analysis.origins import Origin
from polyfuse.analysis.races import carried_conflicts
from polyfuse.errors import TransformError, unknown_name
from polyfuse.kernel import regions
from polyfuse.kernel.draft import Draft, Item
from polyfuse.kernel.expressions import Expr, element, name_of, substitute
from polyfuse.kernel.hardware import GROUP_AXES, reach
from polyfuse.kernel.kernel import Kernel
from polyfuse.kernel.nest import Nest
from polyfuse.kernel.statements import Statement
from polyfuse.transform.core import proved, transform
from polyfuse.transform.panels import (
    ACROSS_DEPTH,
    ALONG_DEPTH,
    SOURCES,
    Frame,
    LoopMaker,
    Side,
    TiledTotal,
)
from polyfuse.transform.partial_totals import with_partial_totals
from polyfuse.transform.privatization import expand_temporary
from polyfuse.transform.reductions import flattened, realized
from polyfuse.transform.remapping import Remapping
from polyfuse.transform.selection import Names, inames_of, matching, positive
from polyfuse.transform.substitution import assignment_to_subst


@transform
def tile_contraction(
    kernel: Kernel,
    inames: Names,
    tile: Sequence[int] = (6, 16),
    block: Sequence[int] = (258, 256, 256),
    *,
    left: str = ALONG_DEPTH,
    right: str = ACROSS_DEPTH,
    outer: Names = (),
    within: Any = None,
) -> Kernel:
    """Schedule a contraction for a CPU. `inames` are a row, a column and a depth loop: "i,j,k".

    Each group takes `block[0]` rows and `block[1]` columns. For `block[2]` steps of the depth at a
    time it packs the operands into panels, and adds up `tile[0]` by `tile[1]` totals in registers.
    Then it runs the other statements of the row and column loops.

    `left` and `right` say which way an operand's elements are neighbours, "along depth" or "across
    depth", or that it is read "in place". The loops in `outer` stay as they are. The other loops
    around the contraction are distributed, and must have independent iterations.
    """
    named, fixed = inames_of(kernel, inames), inames_of(kernel, outer)
    if len(named) != 3 or not set(named).isdisjoint(fixed):
        raise TransformError('Name a row, a column and a depth loop, as in "i,j,k".')
    tile, block = _sizes("tile", tile, 2), _sizes("block", block, 3)
    for source in (left, right):
        if source not in SOURCES:
            raise TransformError(unknown_name("source of an operand", source, SOURCES))
    row, column, depth = named
    matched = matching(kernel, within)
    others = kernel.entry.id_to_insn.keys() - matched
    matched &= _inside(kernel, row, column)
    kernel = realized(flattened(kernel, matched), matched)
    others |= kernel.entry.id_to_insn.keys() - _inside(kernel, row, column)
    if any(member.barrier for member in _members(kernel, others)):
        raise TransformError(f"There is a barrier inside the loops {row} and {column}.")
    kernel = _self_contained(kernel, others, fixed)

    summed = _tiled_updates(kernel.nest, _members(kernel, others), row, column, depth, fixed)
    kernel = with_partial_totals(kernel, summed)
    tiling = _Tiling(kernel, _members(kernel, others), fixed)
    frame = tiling.frame((row, column), tile, block, (left, right))
    for update, loops in summed.items():
        tiling.add_total(frame, update, depth if depth in loops else loops[-1], block[2])
    return tiling.result(frame)


def _sizes(what: str, sizes: Any, count: int) -> list[int]:
    if not isinstance(sizes, Sequence) or len(sizes) != count:
        raise TransformError(f"The {what} needs {count} sizes, not {sizes!r}.")
    return [positive(f"A size of the {what}", size) for size in sizes]


def _inside(kernel: Kernel, *inames: str) -> set[str]:
    return {s.instruction for s in kernel.nest.statements if set(inames) <= set(s.loops)}


def _members(kernel: Kernel, others: Collection[str]) -> list[Statement]:
    return [s for s in kernel.nest.statements if s.instruction not in others]


def _self_contained(kernel: Kernel, others: Collection[str], outer: Collection[str]) -> Kernel:
    """The kernel with no scalar passing into the members, nor from one term's part to another."""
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
    draft, nest = Draft(kernel), kernel.nest
    for name in kernel.entry.temporary_variables:
        users = nest.users[name]
        if len({user.instruction in others for user in users}) == 2:
            shared = [i for i in users[0].loops if all(i in u.loops for u in users)]
            moving = [iname for iname in shared if iname not in outer]
            expand_temporary(draft, name, moving, only_if_unindexed=True)
    if draft.temporaries == kernel.entry.temporary_variables:
        return kernel
    return proved(kernel, draft.build())


def _tiled_updates(
    nest: Nest, members: Sequence[Statement], row: str, column: str, depth: str, outer: list[str]
) -> dict[str, Sequence[str]]:
    """The accumulations that get tiles, each with the loops that it is over."""
    found: dict[str, Sequence[str]] = {}
    for update in members:
        summed = [i for i in depth_loops(nest, update) if i not in outer]
        kept = set(update.loops).difference(summed)
        if (
            update.accumulation
            and summed
            and {row, column} <= kept
            and all(kept <= set(member.loops) for member in members)
            and is_separable(nest, update, [row], [column])
        ):
            found[update.id] = summed
    if not any(depth in summed for summed in found.values()):
        raise TransformError(
            f"No matching statement accumulates over {depth} a term whose operands each lack {row} "
            f"or {column}, as `c[i,j] = c[i,j] + a[i,k]*b[k,j]` does, without a condition on data."
        )
    return found


def _independent(
    nest: Nest, members: Sequence[Statement], inames: Sequence[str]
) -> dict[str, bool]:
    """The loops that carry at most an accumulation among the members, and whether not even that."""
    nest = replace(nest, tags={**nest.tags, **dict.fromkeys(inames, "vec")})
    found = {}
    for iname in inames:
        pieces = {loop for s in members for loop in nest.paths[s] if loop.iname == iname}
        races = (race for loop in pieces for race in carried_conflicts(nest, loop))
        if not any({r.earlier.statement, r.later.statement} <= set(members) for r in races):
            found[iname] = not any(
                s.accumulation and iname in depth_loops(nest, s) for s in members
            )
    return found


class _Tiling:
    """Moves the members into blocks: first the tiled totals, and then all the rest."""

    def __init__(self, kernel: Kernel, members: Sequence[Statement], outer: Sequence[str]) -> None:
        self._kernel, self._draft, self._members = kernel, Draft(kernel), members
        self._rest, self._outer = {member.id: member for member in members}, tuple(outer)
        loops = [i for i in kernel.loop_order if any(i in member.loops for member in members)]
        if set(loops[: len(outer)]) != set(outer):
            raise TransformError(f"The loops {', '.join(outer)} must be the outermost ones.")
        self._loops = loops[len(outer) :]
        self._maker = LoopMaker(self._draft, self._loops[0])
        self._totals: list[TiledTotal] = []
        self._independent: dict[str, bool] = {}

    def frame(
        self, inames: Sequence[str], tile: list[int], block: list[int], sources: Sequence[str]
    ) -> Frame:
        maker, nest, members = self._maker, self._kernel.nest, self._members
        common = [i for i in self._loops if all(i in member.loops for member in members)]
        batch = [iname for iname in common if iname not in inames]
        free = self._independent = _independent(nest, members, common)
        renamed = {iname: maker.loop(f"{iname}_batch") for iname in batch}
        sides = []
        for iname, step, length, source in zip(inames, tile, block, sources):
            values = reach(members, nest.sizes.union(self._outer, batch, [iname]))
            values = regions.substitute(regions.hull(values), renamed)
            sides.append(Side(maker.cut(iname, values, length, step), step, source))
        blocks = [name for side in sides for name in side.cut.blocks]
        own = [*map(name_of, renamed.values())]
        parallel = [name for side in sides if free.get(side.cut.iname) for name in side.cut.blocks]
        batches = [renamed[iname].name for iname in batch if free.get(iname)]
        parallel[:0] = batches[: len(GROUP_AXES) - len(parallel)]
        for iname, axis in zip(reversed(parallel), GROUP_AXES):
            maker.tag(iname, axis)
        return Frame((*self._outer, *own, *blocks), renamed, *sides)

    def add_total(self, frame: Frame, update_id: str, depth: str, depth_block: int) -> None:
        update = self._rest.pop(update_id)
        start = self._rest.pop(self._kernel.nest.users[name_of(update.target)][0].id)
        self._totals.append(TiledTotal(self._maker, frame, start, update, depth, depth_block))

    def result(self, frame: Frame) -> Kernel:
        draft = self._draft
        items = [item for total in self._totals for item in total.items]
        origins = {name: origin for t in self._totals for name, origin in t.origins.items()}
        items += self._epilogue(frame, origins)
        ids = {member.id for member in self._members}
        last = max(number for number, item in enumerate(draft.items) if item.id in ids)
        before = [item for item in draft.items[:last] if item.id not in ids]
        after = draft.items[last + 1 :]

        # The checker sees surplus iterations as statements of their own, which nothing may read.
        exact = {name: region for t in self._totals for name, region in t.exact.items()}
        apart = [part for item in items for part in self._apart(item, exact.get(item.id))]
        draft.items = [*before, *apart, *after]
        proved(self._kernel, draft.build(), origins)
        draft.items = [*before, *items, *after]
        steps = {name: loops for total in self._totals for name, loops in total.steps.items()}
        return with_partial_totals(draft.build(), steps)

    def _apart(self, item: Item, exact: Any) -> list[Item]:
        if exact is None:
            return [item]
        surplus = item.region.subtract(exact).coalesce()
        twin = item.insn.copy(id=self._draft.fresh_id(f"surplus_{item.id}"))
        return [
            item.restricted(exact),
            *[Item(twin, {item.own_loops: surplus})] * (not surplus.is_empty()),
        ]

    def _epilogue(self, frame: Frame, origins: dict[str, Origin]) -> list[Item]:
        maker, draft = self._maker, self._draft
        rows, columns = frame.rows.cut, frame.columns.cut
        lanes = "vec" if columns.iname in self._independent else None
        offsets = (
            maker.loop(f"{rows.iname}_inner", rows.block),
            maker.loop(f"{columns.iname}_inner", columns.block, lanes),
        )
        shared, items = frame.values(*offsets), []
        inner = {
            iname: maker.loop(f"{iname}_rest")
            for iname in self._loops
            if iname not in shared and any(iname in s.loops for s in self._rest.values())
        }
        blocks = {total.name: element(total.name, offsets) for total in self._totals}
        for item in (item for item in draft.items if item.id in self._rest):
            own: dict[str, Expr] = {i: new for i, new in inner.items() if i in item.own_loops}
            loops = [*frame.loops[len(self._outer) :], *map(name_of, (*offsets, *own.values()))]
            remapping = Remapping(shared | own, loops, extra=maker.box(offsets))
            item = remapping.item(draft.without_rules_over(item, remapping.values), ())
            items.append(item.mapped(lambda expr: substitute(expr, blocks)))
            origins[item.id] = Origin(item.id, remapping.values)
        return items
