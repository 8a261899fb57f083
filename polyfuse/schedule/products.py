"""Recognising a matrix product, and bringing it into the form from which rules cut tiles.

`find_product` rewrites the nest, for the rules that split its loops themselves. `deepest_product`
changes nothing, since `tile_contraction` takes a nest as it is written.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from polyfuse.analysis.contractions import (
    Contraction,
    definition,
    find_contractions,
    inlined,
    loops_used,
)
from polyfuse.errors import TransformError
from polyfuse.ir.expressions import Expr, free_names, indices, name_of, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import Declined
from polyfuse.schedule.splitting import Splitter
from polyfuse.transform import assignment_to_subst, buffer_array

THIN = 7
"""With a loop this short, too little is reused to repay the copies."""
_LONGEST_JOINED = 256


@dataclass(frozen=True)
class Product:
    """A nest of contractions over the same rows and columns, with their totals in scalars."""

    kernel: Kernel
    nest: LoopNest
    found: Sequence[Contraction]
    row: str
    column: str

    @property
    def is_single(self) -> bool:
        """Whether it is one product, with one loop over its sum."""
        return len(self.found) == len(self.found[0].depth) == 1

    @property
    def depths(self) -> list[str]:
        """The loop to tile of each sum."""
        return list(dict.fromkeys(_longest(self.nest, each.depth) for each in self.found))

    def operands(self, side: str, depth: str) -> list[Expr]:
        """The parts of the terms that move along both loops."""
        parts = (part for each in self.found for part in (*each.left, *each.right))
        return list(dict.fromkeys(part for part in parts if {side, depth} <= free_names(part)))

    def runs_along(self, side: str, depth: str) -> bool:
        """Whether neighbours along the side, rather than along the sum, are close in memory."""
        for node in walk(self.operands(side, depth)):
            if {side, depth} <= free_names(indices(node)):
                unit = self.nest.unit_axis(name_of(node))
                return unit is not None and side in free_names(indices(node)[unit])
        return False


def find_product(kernel: Kernel, nest: LoopNest) -> Product:
    found = _contractions(nest)
    if not found:
        raise Declined("it has no contraction with both rows and columns")
    if nest.has_data_dependent_bounds:
        raise Declined("its loops' bounds depend on data")
    row, column = (_longest(nest, loops) for loops in (found[0].rows, found[0].columns))
    if not {row, column} <= set(nest.independent):
        raise Declined(f"{row} and {column} are not independent loops around all the statements")
    kernel = directives.nested(kernel, [*nest.independent, *nest.inner])
    kernel = _with_operands_inlined(with_depths_joined(kernel, found), nest, row, column)
    for each in _contractions(nest.found_in(kernel)):
        if indices(each.update.target):
            name, within = each.update.writes or "", f"id:{each.update.instruction}"
            kernel = buffer_array(kernel, name, ",".join(each.depth), within=within)
    nest = nest.found_in(kernel)
    product = Product(kernel, nest, _contractions(nest), row, column)
    if not all(nest.is_long(iname, THIN) for iname in (row, column, *product.depths)):
        raise Declined("it is too thin for tiles")
    if not all(any(product.operands(x, depth) for depth in product.depths) for x in (row, column)):
        raise Declined("its operands are not tiles of arrays")
    return product


def deepest_product(kernel: Kernel, nest: LoopNest) -> Contraction:
    """The nest's contraction with rows and columns, if it can have tiles."""
    candidates = _with_columns(_flattened_contractions(kernel, nest))
    found = max(candidates, key=lambda each: len(each.update.loops), default=None)
    if found is None:
        raise Declined("no accumulation has operands that each lack a loop of the other")
    _require_tileable(nest, found, candidates)
    return found


def _flattened_contractions(kernel: Kernel, nest: LoopNest) -> list[Contraction]:
    """Those of the nest, with a sum of sums read as one."""
    whole, ids = kernel.nest, {statement.instruction for statement in nest.statements}
    if sum(statement.part == "update" for statement in nest.statements) > 1:
        whole = Nest.of(kernel.entry, kernel.loop_order, flatten=True)
    own = [statement for statement in whole.statements if statement.instruction in ids]
    return find_contractions(whole, own, nest.enclosing)


def _require_tileable(nest: LoopNest, found: Contraction, others: Sequence[Contraction]) -> None:
    if not nest.can_vectorize:
        raise Declined("it has complex numbers or atomic updates")
    for iname in found.batch:
        if iname not in nest.enclosing and nest.carries(iname) == "dependence":
            raise Declined(f"the iterations of {iname} depend on each other")
    kept = {*found.batch, *found.rows, *found.columns}
    if any(kept <= set(each.update.loops) and kept.intersection(each.depth) for each in others):
        raise Declined("two contractions share their loops, in different roles")


def _contractions(nest: LoopNest) -> list[Contraction]:
    return _with_columns(nest.contractions)


def _with_columns(contractions: Iterable[Contraction]) -> list[Contraction]:
    return [each for each in contractions if each.columns]


def _longest(nest: LoopNest, inames: Sequence[str]) -> str:
    """The longest loop, and of those the closest in memory."""
    return max(nest.by_stride(inames)[::-1], key=lambda i: min(nest.total_trips([i]), 64))


def with_depths_joined(kernel: Kernel, found: Sequence[Contraction]) -> Kernel:
    """One loop for a sum that is written by groups of weights, or by bytes and their halves."""
    for each in found:
        nest = next(x for x in LoopNest.all(kernel) if each.depth[0] in x.inames)
        inner = each.depth[1:]
        if inner and all(map(nest.is_fixed, inner)) and nest.total_trips(inner) <= _LONGEST_JOINED:
            index = (i for node in walk(each.term) for i in indices(node))
            # A window's offsets are added to other loops, so it has no tiles along them.
            is_window = any(
                len(names := free_names(i) & set(nest.inames)) > 1 and names & set(each.depth)
                for i in index
            )
            with suppress(TransformError):
                splitter = Splitter(kernel)
                splitter.join(each.depth[:1] if is_window else each.depth)
                kernel = splitter.kernel
    return kernel


def _with_operands_inlined(kernel: Kernel, nest: LoopNest, row: str, column: str) -> Kernel:
    """Without the scalars in which a sum's loop decodes one side, so that a tile can hold that."""
    skipped: set[str] = set()
    while name := _decoded_scalar(kernel, nest.found_in(kernel), {row, column}, skipped):
        skipped.add(name)
        with suppress(TransformError):
            kernel = assignment_to_subst(kernel, name)
    return kernel


def _decoded_scalar(
    kernel: Kernel, nest: LoopNest, sides: set[str], skipped: set[str]
) -> str | None:
    whole = kernel.nest
    for each in _contractions(nest):
        for reader in (s for s in nest.statements if not set(each.depth).isdisjoint(s.loops)):
            for name in sorted(reader.reads - skipped):
                writer = definition(whole, name, reader)
                if writer is None or set(each.depth).isdisjoint(writer.loops):
                    continue
                if not sides <= loops_used(whole, inlined(whole, writer, writer.value)):
                    return name
    return None
