"""The CPU rules for contractions: matrix products and their kin, and matrix-vector nests."""

from polyfuse.schedule.cpu.contraction.borders import PaddedWindow
from polyfuse.schedule.cpu.contraction.byte_dots import ByteDots
from polyfuse.schedule.cpu.contraction.column_totals import ColumnTotals
from polyfuse.schedule.cpu.contraction.decoded_vector import DecodedMatrixVector
from polyfuse.schedule.cpu.contraction.deep import DeepContraction
from polyfuse.schedule.cpu.contraction.depthwise import DepthwiseWindow
from polyfuse.schedule.cpu.contraction.joined import JoinedContraction
from polyfuse.schedule.cpu.contraction.matrix_vector import MatrixVector
from polyfuse.schedule.cpu.contraction.small import SmallContraction
from polyfuse.schedule.cpu.contraction.tile_shapes import panel_layouts, register_tile
from polyfuse.schedule.cpu.contraction.tiled import TiledContraction

__all__ = [
    "ByteDots",
    "ColumnTotals",
    "DecodedMatrixVector",
    "DeepContraction",
    "DepthwiseWindow",
    "JoinedContraction",
    "MatrixVector",
    "PaddedWindow",
    "SmallContraction",
    "TiledContraction",
    "panel_layouts",
    "register_tile",
]
