"""A softmax between two matrix products, as in attention."""

from __future__ import annotations

from functools import partial, reduce
from typing import ClassVar

from polyfuse.analysis.accesses import Model
from polyfuse.ir.dtypes import DType, is_half
from polyfuse.ir.expressions import indices, name_of, operands
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.chains import ProductChain, find_product_chain
from polyfuse.schedule.gpu.base import GPURule, power_of_two
from polyfuse.schedule.gpu.copies import staged
from polyfuse.schedule.gpu.rows import with_assumed_bound
from polyfuse.schedule.gpu.tensor_cores import (
    MMA_ROWS,
    VECTOR_BYTES,
    WARPS,
    column_parts,
    depth_parts,
    fill_tiles,
    has_tensor_cores,
    mma_for,
    row_parts,
)
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.target import Target
from polyfuse.transform import (
    assignment_to_subst,
    duplicate_inames,
    fuse_reductions,
    keep_in_registers,
    privatize_temporaries_with_inames,
    use_instruction,
)
from polyfuse.transform.hardware.matching import exact_dtype, without_widening

_ROWS = WARPS * MMA_ROWS
WIDEST_HEAD = 128
_HALF = 2
_SCALAR_BYTES = 32
"""For what the threads of a row share: its maximum, its sum and their factors."""
_PADDING = VECTOR_BYTES // _HALF


class GPUChainedProducts(GPURule):
    """An online softmax between two products on tensor cores. A warp has 16 rows to itself.

    So its scores and totals stay in registers, and a row's maximum takes two shuffles.
    """

    parameters: ClassVar = {"block": (32, 64)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if not has_tensor_cores(target):
            return "the target has no tensor cores that it can use"
        chain = find_product_chain(kernel, nest)
        longest = max(nest.total_trips([iname]) for iname in (chain.depth, chain.column))
        if longest > WIDEST_HEAD:
            return f"its operands are not known to be at most {WIDEST_HEAD} wide"
        if any(not nest.has_own_range(iname) for iname in chain.passes):
            return "the range of its passes depends on the row"
        width, block = max(power_of_two(int(longest)), 32), self.values["block"]
        fixed = _ROWS * ((width + block + 2 * _PADDING) * _HALF + _SCALAR_BYTES)
        buffers = (target.local_memory_bytes - fixed) // (2 * block * (width + _PADDING) * _HALF)
        if block not in (32, 64) or buffers < 1:
            return "its tiles don't fit in local memory"
        # A tile can hold a factor only if that is one expression.
        sums = (s for s in nest.statements if s.loops[-1] in (chain.depth, chain.passes[-1]))
        for statement in [s for s in sums if not s.accumulation]:
            kernel = assignment_to_subst(kernel, name_of(statement.target))
        kernel = reduce(with_assumed_bound, (chain.depth, chain.column), kernel)
        chain = find_product_chain(kernel, nest := nest.found_in(kernel))
        return _Scheduler(kernel, nest, chain, block, width).result(is_pipelined=buffers > 1)


def _with_product_apart(kernel: Kernel, chain: ProductChain) -> tuple[Kernel, str]:
    """What follows the first product in its pass gets a loop of its own, which is returned too."""
    first = chain.passes[0]
    statements = [s for s in kernel.nest.statements if first in s.loops]
    product = [s for s in statements if chain.depth in s.loops][-1]
    rest = directives.with_ids(s.instruction for s in statements[statements.index(product) + 1 :])
    if not indices(product.target):
        kernel = privatize_temporaries_with_inames(kernel, first, product.writes)
    name = kernel.entry.get_var_name_generator()(f"{first}_scores")
    return duplicate_inames(kernel, first, rest, name), name


class _Scheduler:
    def __init__(
        self, kernel: Kernel, nest: LoopNest, chain: ProductChain, block: int, width: int
    ) -> None:
        self._chain, self._block, self._width = chain, block, width
        others = set(kernel.inames).difference(nest.inames)
        self._blocks = kernel.entry.get_var_name_generator()("block")
        kernel = fuse_reductions(kernel, ",".join(chain.passes), block, outer_iname=self._blocks)
        known = {*others, *chain.batch, chain.row, *chain.passes, chain.depth, self._blocks}
        self._columns = [iname for iname in kernel.inames if iname not in known]
        """The second product's, and the copies of it that start, rescale and end its totals."""
        kernel, self._scores = _with_product_apart(kernel, chain)
        self._splitter = splitter = Splitter(kernel)
        rows = splitter.split(chain.row, Part("tile"), Part("in", _ROWS))
        self._groups = splitter.on_groups(nest, [*chain.batch, *rows["tile"]])
        (self._row,) = rows["in"]
        splitter.applied([*self._groups, self._blocks, self._row])
        self._held = nest.found_in(splitter.kernel).own_arrays

    def result(self, *, is_pipelined: bool) -> Kernel | str:
        chain, splitter, row = self._chain, self._splitter, self._row
        first, last, inside = chain.passes[0], chain.passes[-1], [*self._groups, self._blocks]
        dtypes = [self._factors(depth) for depth in (chain.depth, last)]
        if None in dtypes:
            return "its products are not of two float16 or two bfloat16"
        block, width = self._block, self._width
        stage = partial(staged, splitter, padding=_PADDING)
        (queries,) = stage({row: _ROWS, chain.depth: width}, self._groups, dtype=dtypes[0])
        (keys,) = stage({first: block, chain.depth: width}, inside, dtype=dtypes[0])
        (values,) = stage({last: block, chain.column: width}, inside, dtype=dtypes[1])
        # The weights become a left operand by way of local memory.
        (weights,) = stage({last: block}, [*inside, row], dtype=dtypes[1])
        splitter.kernel = privatize_temporaries_with_inames(splitter.kernel, row, weights.name)
        fill_tiles(splitter, [queries], _HALF, self._groups, None)
        fill_tiles(splitter, [keys, values], _HALF, inside, self._blocks if is_pipelined else None)

        sums = [splitter.split(depth, *depth_parts(_HALF)) for depth in (chain.depth, last)]
        rows = splitter.split(row, Part("warp", WARPS, "l.2"), *row_parts(MMA_ROWS))
        lengths = {first: self._block} | dict.fromkeys(self._columns, self._width)
        columns = [splitter.split(iname, *column_parts(n)) for iname, n in lengths.items()]
        order = [*inside, *rows["warp"], *rows["quad"]]
        order += [i for each in columns for i in each["thread"]]
        order += [i for each in (*sums, *columns) for i in each["step"]]
        order += [*(each["mma"][0] for each in sums), *rows["half"]]
        order += [each["pair"][0] for each in columns]
        # The softmax takes a row at a time, so that its threads can combine their totals.
        for iname in (self._scores, *chain.passes[1:-1], *weights.loops):
            parts = splitter.split(iname, *column_parts(self._block))
            order += [*parts["thread"], *parts["step"], *parts["pair"]]
        kernel = reduce(keep_in_registers, self._held, splitter.applied(order))
        for each in sums:
            kernel = use_instruction(kernel, mma_for(_HALF), each["mma"][0])
        return kernel

    def _factors(self, depth: str) -> DType | None:
        """The type of 16 bits that holds both factors of the sum along this loop."""
        nest = self._splitter.kernel.nest
        found = next(s.accumulation for s in nest.statements if s.accumulation and depth in s.loops)
        types, factors = Model.of(nest).known_types, operands(found.contribution)
        dtype, *others = {exact_dtype(without_widening(x, types), types) for x in factors} or [None]
        return dtype if len(factors) == 2 and not others and dtype and is_half(dtype) else None
