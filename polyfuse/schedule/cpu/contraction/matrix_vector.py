"""The rule for matrix-vector products, in either orientation or in both at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from polyfuse.analysis.contractions import Contraction, is_rectangular
from polyfuse.ir.expressions import free_names, indices
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.cpu.contraction.vector_panels import by_panels, find_panels
from polyfuse.schedule.cpu.rules import ColumnReduction
from polyfuse.schedule.nests import LoopNest, has_own_bounds, loops_inside
from polyfuse.schedule.rule import CPUScheduleRule, Declined, NestRule
from polyfuse.schedule.split_k import SplitSum, split_sum
from polyfuse.target import Target
from polyfuse.transform import fuse_loops, privatize_temporaries_with_inames, separate_full_tiles

_FEW_TRIPS = 15
"""Lines this short are better served by vectors across them."""


class _Product(NamedTuple):
    found: Contraction
    across: str
    """The loop that steps from line to line."""
    along: str

    @property
    def adds_lines(self) -> bool:
        return self.across in self.found.depth


class MatrixVector(NestRule, CPUScheduleRule):
    """One pass over the matrix, several of its lines at a time, with vectors along the lines.

    A line is a row or a column, whichever lies along memory. A product that adds lines together
    gets a partial result for each block of lines, so that the blocks can run in parallel. A matrix
    that is stored in panels needs none: a group keeps the totals of a few panels in registers.
    """

    parameters: ClassVar = {"lines": (4, 8, 2), "block": (256, 64, 1024), "width": (16384, 4096)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if panels := find_panels(kernel, nest):
            return by_panels(kernel, target, panels)
        products = _products(nest)
        across = list(dict.fromkeys(product.across for product in products))
        if len(across) > 1 and all(product.adds_lines for product in products):
            # Two sums by columns share one loop, and so one pair of launches.
            kernel = fuse_loops(directives.realized(kernel, nest), across[0], across[1])
            return self.schedule(kernel, target, nest.found_in(kernel))
        _require_one_pass(nest, products)
        lines, along = products[0].across, list(dict.fromkeys(each.along for each in products))
        batch = [i for i in products[0].found.update.loops if i in nest.independent]
        groups = [iname for iname in batch if iname not in (lines, *along)]
        if not any(product.adds_lines for product in products):
            return self._bundled(
                directives.realized(kernel, nest), groups, lines, along, are_independent=True
            )
        has_strips = len(along) == 1 and all(product.adds_lines for product in products)
        return self._in_blocks(kernel, target, nest, groups, lines, along, has_strips=has_strips)

    def _in_blocks(
        self,
        kernel: Kernel,
        target: Target,
        nest: LoopNest,
        groups: list[str],
        lines: str,
        along: list[str],
        *,
        has_strips: bool,
    ) -> Kernel:
        """A partial result for each block of lines, and a second launch that adds them up."""
        split = split_sum(kernel, nest, lines, self.values["block"], along)
        kernel, groups = split.kernel, [*groups, split.blocks]
        if has_strips and nest.is_long(along[0], self.values["width"]):
            kernel, strips, along[0] = directives.split(kernel, along[0], self.values["width"])
            groups.append(strips)
        kernel = self._bundled(kernel, groups, split.steps, along, are_independent=False)
        return added_up(kernel, target, split)

    def _bundled(
        self, kernel: Kernel, groups: list[str], lines: str, along: list[str], are_independent: bool
    ) -> Kernel:
        """Several lines side by side, so that they share each load of a vector."""
        kernel, bundles, line = directives.split(kernel, lines, self.values["lines"])
        inner = [iname for iname in loops_inside(kernel, line) if iname not in (*groups, *along)]
        kernel = directives.nested(kernel, [*groups, bundles, line, *inner, *along])
        if totals := _kept_across(kernel, line, [*inner, *along]):
            kernel = privatize_temporaries_with_inames(kernel, line, ",".join(totals))
        # The lines that are left over run one by one.
        first = next(s for s in kernel.nest.statements if line in s.loops)
        whole = kernel if has_own_bounds(first, line) else separate_full_tiles(kernel, line)
        rest = directives.new_loops(kernel, whole)
        lanes = [iname for iname in (*along, *rest) if not loops_inside(whole, iname)]
        shared_out = [*groups, bundles] if are_independent else groups
        tags = {
            **directives.group_tags(shared_out[-3:]),
            **dict.fromkeys(lanes, "vec"),
            line: "unr",
        }
        return directives.tagged(directives.nested(whole, [*inner, *along, line]), tags)


def added_up(kernel: Kernel, target: Target, split: SplitSum) -> Kernel:
    """The kernel with a schedule for the nests that add the partial results up."""
    for part in split.rest(kernel):
        folded = ColumnReduction().apply(kernel, target, part)
        kernel = kernel if isinstance(folded, str) else folded
    return kernel


def _products(nest: LoopNest) -> list[_Product]:
    return [
        _Product(found, *loops)
        for found in nest.contractions
        if not found.columns and (loops := _matrix_loops(nest, found))
    ]


def _require_one_pass(nest: LoopNest, products: Sequence[_Product]) -> None:
    if not products:
        raise Declined("no accumulation has a matrix and a vector for operands")
    if not nest.can_vectorize:
        raise Declined("it has complex numbers or atomic updates")
    across, updates = products[0].across, [product.found.update for product in products]
    for product in products:
        if product.across != across:
            raise Declined("its matrices lie in different directions")
        if not is_rectangular(product.found):
            raise Declined("its lines differ in length")
        if not all(nest.is_long(iname, _FEW_TRIPS) for iname in (across, product.along)):
            raise Declined("its matrix is too narrow")
        if product.adds_lines and (len(product.found.depth) > 1 or nest.enclosing):
            raise Declined("it adds lines together inside another sequential loop")
    for iname in updates[0].loops:
        is_summed = any(iname in product.found.depth for product in products)
        if not is_summed and iname in nest.inames and nest.carries(iname) == "dependence":
            raise Declined(f"the iterations of {iname} depend on each other")
    deepest = min(len(update.loops) for update in updates)
    for statement in nest.statements:
        is_pass = len(statement.loops) >= deepest and statement not in updates
        if is_pass and (statement.accumulation or indices(statement.target)):
            raise Declined("it makes other passes over the lines")


def _matrix_loops(nest: LoopNest, found: Contraction) -> tuple[str, str] | None:
    for matrix in operands.elements_in(found.left):
        names = free_names(indices(matrix))
        for ours, theirs in ((found.depth, found.rows), (found.rows, found.depth)):
            along = [iname for iname in ours if nest.runs_along(matrix, iname)]
            # In a filter's `x[i + k]` the lines overlap, so there is no matrix to stream.
            across = [i for i in theirs if i in names and not nest.runs_along(matrix, i)]
            if along and across:
                return across[-1], along[-1]
    return None


def _kept_across(kernel: Kernel, line: str, inner: Sequence[str]) -> list[str]:
    """The temporaries of one line that live through more than one iteration of its loops."""
    nest = kernel.nest
    return [
        name
        for name in nest.temporaries
        if nest.users[name] and line in (around := nest.loops_around(name))
        if set(inner).isdisjoint(around)
        if not any(line in free_names(indices(writer.target)) for writer in nest.writers(name))
    ]
