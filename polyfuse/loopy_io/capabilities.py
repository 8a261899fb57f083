"""The address spaces and loop tags that plain loopy can generate code for."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polyfuse.adapter import AddressSpace, auto
from polyfuse.adapter.tags import InameImplementationTag, UnrollTag
from polyfuse.ir import tags
from polyfuse.ir.expressions import is_integer
from polyfuse.ir.nest import Nest, is_set_first
from polyfuse.ir.parallel.hardware import copies_along
from polyfuse.ir.parallel.launches import LaunchStage
from polyfuse.ir.parallel.sync_dependences import SyncDependences
from polyfuse.ir.statements import Statement

_MAX_UNROLLED = 64
_MAX_ELEMENTS_ON_CHIP = 4096


@dataclass(frozen=True)
class Allocation:
    """A temporary's address space, and the private axes that need an index there."""

    space: Any
    axes: tuple[str, ...] = ()


def allocation_of(
    dependences: SyncDependences, name: str, stage_of: Mapping[Statement, LaunchStage]
) -> Allocation:
    nest, temporary = dependences.nest, dependences.nest.temporaries[name]
    users, private, declared = nest.users[name], nest.private_axes[name], temporary.address_space
    users = [user for user in users if user in stage_of]
    if name not in nest.written or not users:
        return Allocation(declared)
    is_fresh = is_set_first(nest, name, users)
    stages = {stage_of[user] for user in users}
    in_one_launch = len(stages) == 1 and (is_fresh or not stage_of[users[0]].host)
    around = nest.shared_loops(users[0], users[-1])

    def needs_index(axis: str) -> bool:
        if axis not in around:
            return True
        return not is_fresh and any(
            nest.axis(i) not in private for i in around[: around.index(axis)]
        )

    def fits(axes: Sequence[str]) -> bool:
        shape = [*(copies_along(nest, name, axis) for axis in axes), *temporary.shape]
        is_asked_for = declared is not auto
        return all(map(is_integer, shape)) and (
            is_asked_for or math.prod(shape) <= _MAX_ELEMENTS_ON_CHIP
        )

    loops = tuple(axis for axis in private if not tags.is_hardware(axis) and needs_index(axis))
    items, groups = (tuple(filter(kind, private)) for kind in (tags.is_local, tags.is_group))
    shared = {tag for user in users for tag in dependences.axes[user] if tag not in private}
    if in_one_launch and declared is not AddressSpace.GLOBAL:
        if not shared and declared is not AddressSpace.LOCAL:
            if fits(loops):
                return Allocation(AddressSpace.PRIVATE, loops)
        elif not any(map(tags.is_group, shared)) and fits(items + loops):
            return Allocation(AddressSpace.LOCAL, items + loops)
    return Allocation(AddressSpace.GLOBAL, groups + items + loops)


def plain_tags(nest: Nest, iname: str, *, keep_ilp: bool = False) -> frozenset[Any]:
    """The loop's tags, with what loopy can't generate replaced by unrolling or by nothing."""
    tag, known = nest.tags[iname], nest.kernel.inames.get(iname)
    given = frozenset() if known is None else known.tags
    if tag not in ("vec", "ilp", "ilp.seq", "unr"):
        return given
    span = nest.span(iname)
    if span and (tag == "unr" or (keep_ilp and tag != "vec")):
        return given
    others = frozenset(tag for tag in given if not isinstance(tag, InameImplementationTag))
    return others | {UnrollTag()} if span and len(span) <= _MAX_UNROLLED else others


def in_local_memory(allocations: Mapping[str, Allocation]) -> list[str]:
    return [name for name, each in allocations.items() if each.space is AddressSpace.LOCAL]
