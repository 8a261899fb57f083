"""Where each temporary lives, and how its copies are laid out there."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from polyfuse.adapter import AddressSpace, LinearSubscript
from polyfuse.errors import TransformError
from polyfuse.ir import tags
from polyfuse.ir.expressions import Expr, element, indices, is_integer, multiply
from polyfuse.ir.nest import is_set_first
from polyfuse.ir.parallel.hardware import axes_of, copies_along
from polyfuse.ir.parallel.launches import LaunchStage
from polyfuse.ir.regions import IN, OUT
from polyfuse.ir.statements import Statement
from polyfuse.lowering.exact_dependences import ExactSyncDependences
from polyfuse.lowering.lowered import Storage, is_persistent
from polyfuse.target import MAX_LANES, Target

# On a CPU private arrays live on a thread's stack, once for each work-item of the group.
_PRIVATE_BYTES_ALONE = 64 << 10
_PRIVATE_BYTES_IN_GROUP = 1 << 10
_ALLOWANCE_IF_DECLARED = 4
_STACK_BYTES = 1 << 20
"""For all of a group's private arrays together. Overflowing the stack kills the process."""
_USUAL_ITEM_BYTES = 8


@dataclass(frozen=True)
class TemporaryLayout:
    """A temporary's storage, and how to index it."""

    storage: Storage
    leading: tuple[str, ...]
    """The private axes whose offsets come before the temporary's own indices."""
    order: tuple[int, ...]
    """Its own axes, from the largest stride to the smallest."""
    trailing: tuple[str, ...]

    def reference(self, name: str, node: Expr, offset: Callable[[str], Expr]) -> Expr:
        """The stored element that `node` means, given the offset along each private axis."""
        if isinstance(node, LinearSubscript):
            shape = self.storage.shape[len(self.leading) :][: len(self.order)]
            own: list[Expr] = []
            rest = node.index
            for extent in shape[:0:-1]:
                own.insert(0, p.Remainder(rest, extent))
                rest = p.FloorDiv(rest, extent)
            own.insert(0, rest)
        else:
            own = [indices(node)[axis] for axis in self.order]
        return element(name, [*map(offset, self.leading), *own, *map(offset, self.trailing)])


class Placer:
    def __init__(
        self,
        dependences: ExactSyncDependences,
        stages: Sequence[LaunchStage],
        recomputed: Collection[str],
        target: Target,
        item_bytes: Callable[[str], int | None],
    ) -> None:
        self._dependences, self._nest, self._target = dependences, dependences.nest, target
        self._recomputed, self._item_bytes = recomputed, item_bytes
        self._stage_of = {statement: stage for stage in stages for statement in stage.statements}
        self._local_bytes = dict.fromkeys(stages, 0)
        self._stack_bytes = dict.fromkeys(stages, 0)

    def place_all(self) -> dict[str, TemporaryLayout]:
        nest = self._nest
        used = [name for name in nest.temporaries if nest.users[name]]
        # Local memory goes first to the temporaries that asked for it.
        by_claim = sorted(used, key=lambda name: self._declared(name) is not AddressSpace.LOCAL)
        placed = {name: self._place(name) for name in by_claim}
        return {name: placed[name] for name in used}

    def _declared(self, name: str) -> Any:
        return self._nest.temporaries[name].address_space

    def _place(self, name: str) -> TemporaryLayout:
        nest, temporary = self._nest, self._nest.temporaries[name]
        if temporary.initializer is not None:
            shape = tuple(temporary.initializer.shape)
            return TemporaryLayout(Storage("constant", shape), (), tuple(range(len(shape))), ())
        users: dict[LaunchStage, list[Statement]] = {}
        for user in nest.users[name]:
            if user in self._stage_of:
                users.setdefault(self._stage_of[user], []).append(user)
        private = nest.private_axes[name]
        groups = sorted(filter(tags.is_group, private), reverse=True)
        items = sorted(filter(tags.is_local, private), reverse=True)
        loops = [axis for axis in private if not tags.is_hardware(axis)]
        if name in self._recomputed:
            alone = self._laid_out(name, "private", [a for a in loops if tags.is_ilp(nest.tags[a])])
            lanes = [a for a in loops if nest.tags[a] == "vec" and not _is_on_host(a, users)]
            return _in_lanes(alone, lanes[-1]) if lanes else alone

        shared = {tag for user in nest.users[name] for tag in self._dependences.axes[user]}
        shared.difference_update(private)
        declared = self._declared(name)
        if (
            declared is AddressSpace.GLOBAL
            or any(map(tags.is_group, shared))
            or self._outlives_launch(name, users)
        ):
            return self._laid_out(name, "global", [*groups, *items, *loops])
        if not shared and declared is not AddressSpace.LOCAL:
            lane = self._lane_loop(name, users)
            alone = self._laid_out(name, "private", [axis for axis in loops if axis != lane])
            alone = _in_lanes(alone, lane)
            if self._fits_private(name, alone, users) and self._reserve_stack(name, alone, users):
                return alone
        in_group = self._laid_out(name, "local", [*items, *loops])
        in_group = replace(in_group, storage=replace(in_group.storage, is_shared=bool(shared)))
        if self._reserve_local(name, in_group, users):
            return in_group
        if all(is_persistent(x.axes, self._target) for x in users):
            storage = replace(in_group.storage, space="global", per_started_group=True)
            return replace(in_group, storage=storage)
        return self._laid_out(name, "global", [*groups, *items, *loops])

    def _laid_out(self, name: str, space: str, axes: Sequence[str]) -> TemporaryLayout:
        """The placement with a copy for each offset along `axes`."""
        nest = self._nest
        trailing = tuple(axis for axis in axes if nest.tags.get(axis) == "vec")
        leading = tuple(axis for axis in axes if axis not in trailing)

        copies = partial(copies_along, nest, name)
        order, own = _padded_shape(nest.temporaries[name])
        shape = (*map(copies, leading), *own, *map(copies, trailing))
        return TemporaryLayout(Storage(space, shape), leading, order, trailing)

    def _bytes(self, name: str, placement: TemporaryLayout, unknown: int) -> int | None:
        shape = placement.storage.shape
        if not all(map(is_integer, shape)):
            return None
        return math.prod(map(int, shape)) * (self._item_bytes(name) or unknown)

    def _fits_private(
        self, name: str, placement: TemporaryLayout, stages: Collection[LaunchStage]
    ) -> bool:
        alone = self._target.kind == "cpu" and not any(
            tags.is_local(axis) for stage in stages for axis in stage.axes
        )
        limit = _PRIVATE_BYTES_ALONE if alone else _PRIVATE_BYTES_IN_GROUP
        if self._declared(name) is AddressSpace.PRIVATE:
            limit *= _ALLOWANCE_IF_DECLARED
        size = self._bytes(name, placement, _USUAL_ITEM_BYTES)
        return size is not None and size <= limit

    def _reserve_stack(
        self, name: str, placement: TemporaryLayout, stages: Collection[LaunchStage]
    ) -> bool:
        if self._target.kind != "cpu" or not placement.storage.shape:
            return True
        size = self._bytes(name, placement, _USUAL_ITEM_BYTES) or 0
        size *= MAX_LANES if placement.storage.lane_loop else 1
        taken = {s: self._stack_bytes[s] + size * self._most_work_items(s) for s in stages}
        if max(taken.values(), default=0) > _STACK_BYTES:
            return False
        self._stack_bytes.update(taken)
        return True

    def _most_work_items(self, stage: LaunchStage) -> int:
        most, extents = self._target.max_group_size, dict[str, int]()
        loops = {pair for user in stage.statements for pair in axes_of(self._nest, user).items()}
        for axis, iname in loops:
            if tags.is_local(axis):
                extent = self._nest.extent(iname)
                extents[axis] = max(extents.get(axis, 1), extent if is_integer(extent) else most)
        return min(math.prod(extents.values()), most)

    def _reserve_local(
        self, name: str, placement: TemporaryLayout, stages: Collection[LaunchStage]
    ) -> bool:
        asked = self._declared(name) is AddressSpace.LOCAL
        size = self._bytes(name, placement, 1 if asked else _USUAL_ITEM_BYTES)
        if size is None:
            return False
        size += -size % self._target.array_alignment
        taken = max((self._local_bytes[stage] for stage in stages), default=0)
        if taken + size <= self._target.local_memory_bytes:
            for stage in stages:
                self._local_bytes[stage] += size
            return True
        if asked:
            beside = f", beside {taken:,} for other temporaries," if taken else ""
            raise TransformError(
                f"The temporary {name!r} needs {size:,} bytes of local memory{beside} and the "
                f"device has {self._target.local_memory_bytes:,}. Use smaller tiles, or leave "
                "its address space open."
            )
        return False

    def _outlives_launch(self, name: str, users: Mapping[LaunchStage, list[Statement]]) -> bool:
        if len(users) == 1 and not next(iter(users)).host:
            return False
        return not all(self._needs_no_earlier_value(name, inside) for inside in users.values())

    def _lane_loop(self, name: str, stages: Collection[LaunchStage]) -> str | None:
        """The innermost `vec` loop that holds all uses, if each iteration starts afresh."""
        nest, users = self._nest, self._nest.users[name]
        private = nest.private_axes[name]
        around = self._nest.shared_loops(users[0], users[-1])
        for depth, iname in reversed(list(enumerate(around))):
            if nest.tags[iname] == "vec" and iname in private and not _is_on_host(iname, stages):
                runs_once = all(nest.axis(outer) in private for outer in around[:depth])
                return iname if runs_once or self._needs_no_earlier_value(name, users) else None
        return None

    def _needs_no_earlier_value(self, name: str, users: Sequence[Statement]) -> bool:
        """Whether all that `users` read was written by one before, in the same iteration."""
        if is_set_first(self._nest, name, users, under_guards=True):
            return True
        dependences = self._dependences
        for position, user in enumerate(users):
            for read in dependences.accesses(user, name):
                if read.is_write:
                    continue
                missing = read.relation
                for writer in reversed(users[:position]):
                    for write in dependences.accesses(writer, name):
                        if write.is_write and write.exact:
                            missing = missing.subtract(self._seen_by(user, writer, write.relation))
                    if missing.is_empty():
                        break
                if not missing.is_empty():
                    return False
        return True

    def _seen_by(self, reader: Statement, writer: Statement, written: Any) -> Any:
        """From the reader's instances to what the writer wrote in the same iteration."""
        instances = self._dependences.model.instances
        pairs = isl.Map.from_domain_and_range(instances(reader), instances(writer))
        for depth, iname in enumerate(self._nest.shared_loops(reader, writer)):
            if not tags.is_hardware(self._nest.tags[iname]):
                pairs = pairs.equate(IN, depth, OUT, depth)
        return pairs.apply_range(written)


def _is_on_host(iname: str, stages: Collection[LaunchStage]) -> bool:
    return any(iname in stage.host for stage in stages)


def _in_lanes(placement: TemporaryLayout, loop: str | None) -> TemporaryLayout:
    return replace(placement, storage=replace(placement.storage, lane_loop=loop))


def _padded_shape(temporary: Any) -> tuple[tuple[int, ...], tuple[Expr, ...]]:
    """The order of axes and the C-ordered shape that give the temporary its declared strides."""
    shape = tuple(temporary.storage_shape or temporary.shape)
    order = tuple(range(len(shape)))
    dim_tags = temporary.dim_tags or ()
    if len(shape) < 2 or not all(hasattr(tag, "stride") for tag in dim_tags):
        return order, shape
    strides = [tag.stride for tag in dim_tags]
    if len(strides) != len(shape) or not all(map(is_integer, (*strides, *shape))):
        if strides and strides[0] == 1 and strides[-1] != 1:
            return order[::-1], shape[::-1]
        return order, shape
    order = tuple(sorted(order, key=lambda axis: (-strides[axis], -shape[axis])))
    padded = [shape[order[0]]]
    for outer, inner in pairwise(order):
        padded.append(max(shape[inner], strides[outer] // max(strides[inner], 1)))
    return order, tuple(map(multiply, padded))
