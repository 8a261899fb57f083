"""The register tile that suits a CPU, and the layouts in which it reads its operands."""

from __future__ import annotations

from typing import Any

import islpy as isl
import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.contractions import Contraction
from polyfuse.target import LINE_BYTES, Target

_PAGE_BYTES = 4096
_ROWS = 6
_REGISTERS_PER_VECTOR = 8
"""A vector of the tile's width takes six totals, one of the right operand, and a share of one for
the left operand."""
_WIDEST_WITH_16_REGISTERS = 32
"""PoCL may report 64-byte vectors and yet compile for AVX2, where each takes two registers."""
SMALL_BLOCK = {"block_rows": 132, "block_columns": 128}
"""For a product that has too few of the usual blocks to keep the cores busy."""


def register_tile(target: Target, dtype: Any) -> tuple[int, int]:
    """The rows and columns of the part of a product that stays in registers.

    >>> register_tile(Target(vector_bytes=32), np.float32)
    (6, 16)
    """
    width = target.vector_bytes
    if target.vector_registers <= 16:
        width = min(width, _WIDEST_WITH_16_REGISTERS)
    return _ROWS, _vectors_per_row(target) * max(width // _item_bytes(dtype), 1)


def edge_width(dtype: Any, columns: int) -> int | None:
    """A cache line, for a tile so wide that a few last columns would waste most of it."""
    per_line = LINE_BYTES // _item_bytes(dtype)
    return per_line if columns >= 4 * per_line else None


def _vectors_per_row(target: Target) -> int:
    return max(target.vector_registers // _REGISTERS_PER_VECTOR, 1)


def rows_that_fit(target: Target, found: Contraction) -> int:
    """The tile's rows, less those whose registers this contraction needs for something else."""
    # Beside an element of the left operand, a comparison that keeps NaN takes two for its masks.
    free = target.vector_registers - (1 if found.operation.node is p.Sum else 3)
    return max(min(free // _vectors_per_row(target) - len(found.right), _ROWS), 2)


def cache_block(target: Target, dtype: Any, packs_left: bool, packs_right: bool) -> tuple[int, ...]:
    """The rows, columns and depth of a group's work.

    A block packs its operands for itself. So it has many rows if the right operand is packed, and
    many columns if the left one is. Otherwise small blocks share the work out better.
    """
    per_line = LINE_BYTES // _item_bytes(dtype)
    # With many cores, a product of middling size must still have a block for each.
    tall = 86 if target.cores <= 4 else 43 if target.cores <= 16 else 22
    tiles, lines, depth = {
        (False, True): (tall, 8, 384),
        (True, True): (min(tall, 43), 16, 128),
        (True, False): (16, 16, 384),
        (False, False): (16, 8, 512),
    }[packs_left, packs_right]
    return tiles * _ROWS, lines * per_line, depth


def few_rows_block(dtype: Any) -> dict[str, int]:
    """For a product that is bound by reading its right operand: a page of each of a few rows."""
    columns = _PAGE_BYTES // _item_bytes(dtype)
    return {"tile_rows": 4, "block_rows": 24, "block_columns": columns, "block_depth": 16}


def _item_bytes(dtype: Any) -> int:
    """Narrower types are computed in 4 bytes."""
    return max(np.dtype(dtype).itemsize, 4)


def panel_layouts(target: Target, dtype: Any) -> dict[str, isl.Map]:
    """Where the tile wants each element of the "left" and "right" operands and of the "result".

    An operand that is stored so, with its last panel padded, is read in place. A result has the
    layout of a left operand, so that a chain of products needs no repacking.
    """
    rows, columns = register_tile(target, dtype)
    by_rows = isl.Map(f"{{[i, k] -> [floor(i/{rows}), i mod {rows}, k]}}")
    by_columns = isl.Map(f"{{[k, j] -> [floor(j/{columns}), k, j mod {columns}]}}")
    return {"left": by_rows, "right": by_columns, "result": by_rows}
