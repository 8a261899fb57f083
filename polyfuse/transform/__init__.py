"""Transforms: functions from kernel to kernel, each checked."""

from polyfuse.transform.builders import make_copy_kernel, make_einsum, to_batched
from polyfuse.transform.core import unchecked
from polyfuse.transform.foreign.checked import checked
from polyfuse.transform.fusion.kernels import fuse_kernels
from polyfuse.transform.fusion.loops import distribute, duplicate_inames, fuse_loops, rename_iname
from polyfuse.transform.hardware.instructions import HardwareInstruction
from polyfuse.transform.hardware.replacing import use_instruction
from polyfuse.transform.loops.divisions import simplify_divisions
from polyfuse.transform.loops.inames import (
    chunk_iname,
    join_inames,
    map_domain,
    prioritize_loops,
    shift,
    skew,
    split_iname,
)
from polyfuse.transform.loops.rescheduling import reschedule, separate_temporaries
from polyfuse.transform.loops.tags import add_inames_for_unused_hw_axes, set_occupancy, tag_inames
from polyfuse.transform.loops.tiling import separate_full_tiles, tile, unroll_and_jam
from polyfuse.transform.memory.buffering import buffer_array
from polyfuse.transform.memory.cse import reuse_values
from polyfuse.transform.memory.layout import (
    add_padding,
    set_temporary_address_space,
    split_array_axis,
    tag_array_axes,
)
from polyfuse.transform.memory.packing import pack_input
from polyfuse.transform.memory.prefetch import add_prefetch, precompute
from polyfuse.transform.memory.privatization import privatize_temporaries_with_inames
from polyfuse.transform.memory.row_buffers import buffer_rows
from polyfuse.transform.memory.substitution import assignment_to_subst
from polyfuse.transform.memory.tiles import keep_in_registers, multi_buffer, stage_operands
from polyfuse.transform.parameters import add_and_infer_dtypes, add_dtypes, assume, fix_parameters
from polyfuse.transform.recipes import recipe
from polyfuse.transform.reductions.chains import fuse_reductions
from polyfuse.transform.reductions.ownership import partition_scatter
from polyfuse.transform.reductions.padding import pad_window
from polyfuse.transform.reductions.partial_accumulators import partial_totals
from polyfuse.transform.reductions.realization import realize_reduction
from polyfuse.transform.reductions.register_tiles import tile_contraction
from polyfuse.transform.reductions.scans import privatize_scan, realize_scan
from polyfuse.transform.reductions.scatter import atomic_scatter, privatize_scatter
from polyfuse.transform.reductions.splitting import split_reduction_inward, split_reduction_outward
from polyfuse.transform.replay import replay

__all__ = [
    "HardwareInstruction",
    "add_and_infer_dtypes",
    "add_dtypes",
    "add_inames_for_unused_hw_axes",
    "add_padding",
    "add_prefetch",
    "assignment_to_subst",
    "assume",
    "atomic_scatter",
    "buffer_array",
    "buffer_rows",
    "checked",
    "chunk_iname",
    "distribute",
    "duplicate_inames",
    "fix_parameters",
    "fuse_kernels",
    "fuse_loops",
    "fuse_reductions",
    "join_inames",
    "keep_in_registers",
    "make_copy_kernel",
    "make_einsum",
    "map_domain",
    "multi_buffer",
    "pack_input",
    "pad_window",
    "partial_totals",
    "partition_scatter",
    "precompute",
    "prioritize_loops",
    "privatize_scan",
    "privatize_scatter",
    "privatize_temporaries_with_inames",
    "realize_reduction",
    "realize_scan",
    "recipe",
    "rename_iname",
    "replay",
    "reschedule",
    "reuse_values",
    "separate_full_tiles",
    "separate_temporaries",
    "set_occupancy",
    "set_temporary_address_space",
    "shift",
    "simplify_divisions",
    "skew",
    "split_array_axis",
    "split_iname",
    "split_reduction_inward",
    "split_reduction_outward",
    "stage_operands",
    "tag_array_axes",
    "tag_inames",
    "tile",
    "tile_contraction",
    "to_batched",
    "unchecked",
    "unroll_and_jam",
    "use_instruction",
]
