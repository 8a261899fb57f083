"""What one warp's accesses touch, read off a scheduled kernel's access maps."""

import math
from collections import defaultdict

import islpy as isl
import numpy as np

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.sizes import evaluate_shape
from polyfuse.ir.listing import show
from polyfuse.ir.parallel.hardware import axes_of
from polyfuse.lowering.passes import lower
from polyfuse.target import NAMED_TARGETS

WARP, SECTOR_BYTES, BANKS, BANK_BYTES = 32, 32, 32, 4
SIZE = 1024
"""Every size: rows start on a sector, and the first tiles are full."""


def _requests(kernel, spaces):
    """Each access with the bytes that each work-item of the first warp touches in one go."""
    nest, model = kernel.nest, Model.of(kernel.nest)
    sizes = dict.fromkeys(nest.sizes, SIZE)
    storage = lower(nest, NAMED_TARGETS["cuda"]).storage
    width = max(nest.extent(i) for i, tag in nest.tags.items() if tag == "l.0")
    for statement in nest.statements:
        axes, loops = axes_of(nest, statement), statement.loops
        for access in model.accesses(statement):
            space = storage[access.array].space if access.array in storage else "global"
            if space not in spaces or not nest.arrays[access.array].shape:
                continue
            shape = evaluate_shape(nest.arrays[access.array].shape, sizes)
            item = model.types.storage(access.array).itemsize
            pairs = access.relation.wrap()
            for name in pairs.get_var_names(isl.dim_type.param):
                position = pairs.find_dim_by_name(isl.dim_type.param, name)
                pairs = pairs.fix_val(isl.dim_type.param, position, SIZE)
            for position, iname in enumerate(loops):
                if iname not in (axes.get("l.0"), axes.get("l.1")) and nest.tags[iname] != "vec":
                    pairs = pairs.fix_val(isl.dim_type.set, position, 0)
            points, touched = [], defaultdict(set)
            pairs.foreach_point(points.append)
            for point in points:
                count = pairs.dim(isl.dim_type.set)
                at = [
                    point.get_coordinate_val(isl.dim_type.set, n).to_python() for n in range(count)
                ]
                ids = {tag: at[loops.index(iname)] for tag, iname in axes.items()}
                lane = ids.get("l.0", 0) + width * ids.get("l.1", 0)
                if lane < WARP:
                    start = item * np.ravel_multi_index(at[-len(shape) :], shape)
                    touched[lane].update(range(start, start + item))
            assert touched
            yield f"{'write' if access.is_write else 'read'} {show(access.node)}", touched


def sector_use(kernel):
    """For each global access: the share of the fetched sectors that the warp uses.

    An element that the whole warp shares is left out.
    """
    shares = {}
    for name, touched in _requests(kernel, ["global"]):
        if len(set(map(frozenset, touched.values()))) > 1:
            used = set().union(*touched.values())
            shares[name] = len(used) / SECTOR_BYTES / len({byte // SECTOR_BYTES for byte in used})
    return shares


def bank_conflicts(kernel):
    """For each local access: how many times longer it takes than so many words must."""
    factors = {}
    for name, touched in _requests(kernel, ["local"]):
        words = {byte // BANK_BYTES for each in touched.values() for byte in each}
        deepest = np.bincount([word % BANKS for word in words]).max()
        factors[name] = deepest / math.ceil(len(words) / BANKS)
    return factors
