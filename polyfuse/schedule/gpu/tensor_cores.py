"""Products of 16-bit floats and of bytes, on NVIDIA's tensor cores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.contractions import is_rectangular
from polyfuse.errors import TransformError
from polyfuse.ir.dtypes import DType, is_half
from polyfuse.ir.expressions import Expr, free_names, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.gpu.base import GPURule, at_most, item_bytes
from polyfuse.schedule.gpu.copies import Tile, through_registers
from polyfuse.schedule.gpu.tiling import Tiling
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.products import Product, find_product
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.target import WARP, Target
from polyfuse.transform import shift
from polyfuse.transform.hardware.instructions import INSTRUCTIONS
from polyfuse.transform.hardware.matching import exact_dtype, without_widening
from polyfuse.transform.hardware.replacing import use_instruction
from polyfuse.transform.loops.tags import set_occupancy
from polyfuse.transform.memory.tiles import multi_buffer

MMA_ROWS, MMA_COLUMNS, MMA_DEPTH_BYTES = 16, 8, 32
VECTOR_BYTES = 16
"""What a thread copies at once, and a row of `ldmatrix`. So much padding avoids bank conflicts."""
WARPS = 4
_GROUPS_PER_CORE = 2
_TOTAL_BYTES = 512
"""Half of the registers that a thread has then."""


class _Shape(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int

    @property
    def warps(self) -> tuple[int, int]:
        """Along the rows and the columns. A square tile for each warp needs the fewest loads."""
        down = 1 if self.rows <= MMA_ROWS or 2 * self.rows < self.columns else 2
        down = WARPS if self.columns <= MMA_COLUMNS or 2 * self.columns < self.rows else down
        return down, WARPS // down


def has_tensor_cores(target: Target) -> bool:
    return INSTRUCTIONS[mma_for(2)].is_on(target) and target.max_group_size >= WARPS * WARP


class GPUTensorCores(GPURule):
    """A sum of products whose factors are float16, bfloat16 or bytes, perhaps once decoded."""

    parameters: ClassVar = {
        "rows": (128, 64, 32),
        "columns": (128, 64, 32),
        "depth_bytes": (64, 128),
    }

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        if not has_tensor_cores(target):
            return "the target has no tensor cores that it can use"
        for name, value in self.values.items():
            if value & (value - 1) or value < (64 if name == "depth_bytes" else 32):
                return f"{name} must be a power of two, of 32 at least for a side and 64 for bytes"
        product = find_product(kernel, nest)
        dtypes = factor_dtypes(product)
        if dtypes is None:
            return "its terms are not products of two float16, two bfloat16 or two bytes"
        sides = (product.row, product.column)
        if not all(is_rectangular(x, (s, *x.depth)) for x in product.found for s in sides):
            return "the range of its sum depends on the row or the column"
        shape = self._shape(product, target, dtypes[product.row].itemsize)
        if shape is None:
            return "no tiles of its operands fit in local memory"
        return _scheduled(product, shape, dtypes)

    def _shape(self, product: Product, target: Target, size: int) -> _Shape | None:
        """The largest tile within the parameters that the registers and local memory hold."""
        nest, kernel, depth = product.nest, product.kernel, self.values["depth_bytes"]
        rows = max(at_most(self.values["rows"], nest, product.row), MMA_ROWS)
        columns = max(at_most(self.values["columns"], nest, product.column), WARPS * MMA_COLUMNS)
        totals = sum(max(item_bytes(kernel, x.update.writes or "") or 0, 4) for x in product.found)
        if not all(_is_copied(product, side, size) for side in (product.row, product.column)):
            # The next tile's elements wait in registers too.
            totals *= 2
        while True:
            # Either axis of a tile may be the padded one.
            padded = sum(
                max(n * (depth + VECTOR_BYTES), (n * size + VECTOR_BYTES) * depth // size)
                for n in (rows, columns)
            )
            fits = 2 * padded * len(product.found) <= target.local_memory_bytes
            if fits and rows * columns * totals <= WARPS * WARP * _TOTAL_BYTES:
                return _Shape(rows, columns, depth)
            if rows >= columns and rows > 2 * MMA_ROWS:
                rows //= 2
            elif columns > WARPS * MMA_COLUMNS:
                columns //= 2
            else:
                return None


def _is_copied(product: Product, side: str, size: int) -> bool:
    """Whether its operands can go to their tiles as they are, and so asynchronously."""
    types = Model.of(product.kernel.nest).known_types
    parts = [
        (without_widening(x, types), k) for k in product.depths for x in product.operands(side, k)
    ]
    return all(
        isinstance(part, p.Subscript)
        and types.storage(name_of(part)).itemsize == size
        and (size == 2 or not product.runs_along(side, depth))
        for part, depth in parts
    )


def factor_dtypes(product: Product) -> dict[str, DType] | None:
    """The type of the operands along the rows and along the columns, if tensor cores take those.

    Each holds its factor exactly, so float32 is never rounded. Beside a float, a byte becomes one.
    """
    types, sides = Model.of(product.kernel.nest).known_types, (product.row, product.column)
    found: set[tuple[str, DType | None]] = set()
    for each in product.found:
        factors: Sequence[Expr] = each.term.children if isinstance(each.term, p.Product) else ()
        if each.operation.name != "sum" or len(factors) != 2:
            return None
        for factor in factors:
            own = [side for side in sides if side in free_names(factor)]
            found.add(("".join(own), exact_dtype(without_widening(factor, types), types)))
    dtypes = {side: dtype for side, dtype in found if dtype is not None}
    if len(found) != 2 or dtypes.keys() != set(sides):
        return None
    halves = {dtype for dtype in dtypes.values() if is_half(dtype)}
    if len(halves) > 1 or not all(
        x in halves or (x.kind in "iu" and x.itemsize == 1) for x in dtypes.values()
    ):
        return None
    return dict.fromkeys(sides, *halves) if halves else dtypes


def _scheduled(product: Product, shape: _Shape, dtypes: dict[str, DType]) -> Kernel:
    row, column, size = product.row, product.column, dtypes[product.row].itemsize
    lengths = {row: shape.rows, column: shape.columns}
    tiling = Tiling(product, lengths | dict.fromkeys(product.depths, shape.depth_bytes // size))
    splitter, lanes = tiling.splitter, VECTOR_BYTES // size
    tiles: dict[str, list[Tile]] = {depth: [] for depth in product.depths}
    for depth, own in tiles.items():
        for side in lengths:
            # `ldmatrix` can transpose only elements of 16 bits.
            is_last = size == 2 and product.runs_along(side, depth)
            own += tiling.stage(side, depth, side_last=is_last, padding=lanes, dtype=dtypes[side])
    down, across = shape.warps
    rows = splitter.split(tiling.inside[row], Part("warp", down), *row_parts(shape.rows // down))
    columns = splitter.split(
        tiling.inside[column], Part("warp", across), *column_parts(shape.columns // across)
    )
    sums = [splitter.split(tiling.inside[depth], *depth_parts(size)) for depth in tiles]
    warps = [*rows["warp"], *columns["warp"]]
    inner = [*rows["quad"], *columns["thread"], *(i for each in sums for i in each["step"])]
    inner += [*rows["step"], *columns["step"], *(each["mma"][0] for each in sums)]
    splitter.applied([*tiling.outer, *warps, *inner, *rows["half"], *columns["pair"]])
    splitter.tags |= {splitter.join(warps): "l.2"} if warps else {}
    for depth, own in tiles.items():
        fill_tiles(
            splitter, own, size, tiling.around(depth), next(iter(tiling.sweeps[depth]), None)
        )
    kernel = splitter.applied()
    for each in sums:
        kernel = use_instruction(kernel, mma_for(size), each["mma"][0])
    return set_occupancy(kernel, columns["thread"][0], _GROUPS_PER_CORE)


def mma_for(size: int) -> str:
    return f"mma.m16n8k{MMA_DEPTH_BYTES // size}"


def row_parts(rows: int) -> list[Part]:
    """How a warp's rows go to its threads."""
    return [Part("step", rows // MMA_ROWS, "unr"), Part("half", 2, "unr"), Part("quad", 8, "l.1")]


def column_parts(columns: int) -> list[Part]:
    return [
        Part("step", columns // MMA_COLUMNS, "unr"),
        Part("thread", 4, "l.0"),
        Part("pair", 2, "vec"),
    ]


def depth_parts(size: int) -> list[Part]:
    return [Part("step", 0, "unr"), Part("mma", MMA_DEPTH_BYTES // size)]


def fill_tiles(
    splitter: Splitter, tiles: Sequence[Tile], size: int, around: Sequence[str], sweep: str | None
) -> None:
    """Share the copies out. Along `sweep`, each is made a tile ahead, into a second buffer.

    A plain copy is asynchronous. One that decodes or transposes loads its elements before the
    products of the tile before, and stores them after those.
    """
    shares = [_share_out(splitter, tile, VECTOR_BYTES // size) for tile in tiles]
    kernel, early, late = splitter.applied(), [tile.fill for tile in tiles], list[str]()
    readers = {user.instruction for tile in tiles for user in kernel.nest.users[tile.name][1:]}
    copy = f"cp.async.x{VECTOR_BYTES // size}"
    for tile, (items, own) in zip(tiles, shares):
        try:
            splitter.kernel = use_instruction(splitter.kernel, copy, own[-1])
        except TransformError:
            if sweep is not None:
                early += through_registers(splitter, tile, [*around, *items], own, elements=True)
                late.append(tile.fill)
    if sweep is not None:
        kernel = multi_buffer(splitter.applied(), ",".join(tile.name for tile in tiles), sweep)
        kernel = shift(kernel, sweep, -1, directives.with_ids(early))
        if late:
            after = directives.with_ids(sorted(readers))
            kernel = shift(kernel, sweep, 0, directives.with_ids(late), after=after)
        splitter.kernel = kernel


def _share_out(splitter: Splitter, tile: Tile, lanes: int) -> tuple[list[str], list[str]]:
    """Returns the loops over the threads, and each thread's own, of which the last has 16 bytes.

    Eight threads store at once. They take 128 bytes of one row, or else 64 bytes of two rows that
    are 4 apart, and so 64 bytes apart in the banks.
    """
    (far, _), (near, length) = tile.loops.items()
    turn, warp = Part("turn", 0, "unr"), Part("warp", WARPS, "l.2")
    vector, is_long = Part("lane", lanes, "vec"), length >= 8 * lanes
    slow = splitter.split(far, turn, warp, Part("low", 1 if is_long else 2), Part("high", 4))
    fast = splitter.split(
        near, turn, Part("low", 2 if is_long else 1), Part("thread", 4, "l.0"), vector
    )
    quad = splitter.join([*slow["high"], *slow["low"], *fast["low"]])
    splitter.tags[quad] = "l.1"
    items = [*slow["warp"], quad, *fast["thread"]]
    own = [*slow["turn"], *fast["turn"], *fast["lane"]]
    splitter.kernel = directives.nested(splitter.kernel, [*items, *own])
    return items, own
