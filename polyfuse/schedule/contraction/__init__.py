"""The CPU rules for contractions: matrix products and their kin, and matrix-vector nests."""

from polyfuse.schedule.contraction.column_totals import ColumnTotals
from polyfuse.schedule.contraction.deep import DeepContraction
from polyfuse.schedule.contraction.matrix_vector import MatrixVector
from polyfuse.schedule.contraction.small import SmallContraction
from polyfuse.schedule.contraction.tile_shapes import panel_layouts, register_tile
from polyfuse.schedule.contraction.tiled import TiledContraction

__all__ = [
    "ColumnTotals",
    "DeepContraction",
    "MatrixVector",
    "SmallContraction",
    "TiledContraction",
    "panel_layouts",
    "register_tile",
]
