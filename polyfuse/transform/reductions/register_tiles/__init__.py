"""`tile_contraction`: cache blocks, packed panels and a register tile, proved as one step."""

from polyfuse.transform.reductions.register_tiles.blocks import ACROSS_DEPTH, ALONG_DEPTH, IN_PLACE
from polyfuse.transform.reductions.register_tiles.tiling import tile_contraction

__all__ = ["ACROSS_DEPTH", "ALONG_DEPTH", "IN_PLACE", "tile_contraction"]
