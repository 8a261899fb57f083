"""The rule for one reduction over the rows of a matrix, such as its column sums."""

from __future__ import annotations

from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.cpu.contraction.matrix_vector import MatrixVector
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.structure import require_inner_reduction
from polyfuse.target import Target


class ColumnTotals(MatrixVector):
    """As for a vector times a matrix: a partial result for each block of rows, read as they lie."""

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        require_inner_reduction(nest)
        if len(nest.independent) > 1 or nest.enclosing:
            return "it has other loops around its rows and columns"
        (column,) = nest.independent
        deepest = max(nest.statements, key=lambda statement: len(statement.loops))
        reduced = [iname for iname in deepest.loops if iname != column]
        if len(reduced) + 1 < len(nest.inames) or nest.has_data_dependent_bounds:
            return "it makes several passes, or its bounds depend on data"
        if any(nest.carries(iname) != "reduction" for iname in reduced):
            return "its rows do more than reduce"
        rows = reduced[-1]
        if not nest.stride_cost(column) < nest.stride_cost(rows):
            return "its columns don't lie along memory"
        if not nest.is_long(rows, self.values["block"]):
            return "its rows fit into one block"
        if not nest.can_vectorize or not nest.is_long(column, 1):
            return "its columns make no vectors"
        return self._in_blocks(kernel, target, nest, reduced[:-1], rows, [column], has_strips=True)
