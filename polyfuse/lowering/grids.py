"""The last pass: hardware loops become ids, and each launch gets its barriers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import pymbolic.primitives as p

from polyfuse.errors import TransformError
from polyfuse.ir import regions, tags
from polyfuse.ir.expressions import Expr, add, is_reference, map_operands, name_of, substitute
from polyfuse.ir.nest import Loop, Node, reach, statements_in
from polyfuse.ir.parallel.barriers import with_barriers
from polyfuse.ir.parallel.hardware import axes_up_to_last, software_loops
from polyfuse.ir.parallel.launches import LaunchStage, Relaunch, stages_in
from polyfuse.ir.parallel.reductions import name_generator
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import with_shape
from polyfuse.lowering import recomputation
from polyfuse.lowering.guard_elimination import GuardElimination
from polyfuse.lowering.launches import PlacedLaunches
from polyfuse.lowering.lowered import Context, Grid, HardwareAxis, LoweredNest, Repeat
from polyfuse.transform.hardware.instructions import instruction_of

_MAX_IDLE_TRIPS = 1024


def build_grids(placed: PlacedLaunches, context: Context) -> LoweredNest:
    return _GridBuilder(placed, context).result()


class _GridBuilder:
    def __init__(self, placed: PlacedLaunches, context: Context) -> None:
        self._given, self._target, launches = context.nest, context.target, placed.launches
        self._nest, self._parts = launches.nest, launches.parts
        self._recomputed, self._dependences = launches.recomputed, launches.dependences
        self._placements = placed.placements
        self._storage = {name: placement.storage for name, placement in self._placements.items()}
        self._fresh = name_generator(self._nest)
        self._tags = dict(self._nest.tags)
        self._spare_names: dict[str, str] = {}
        self._statements: list[Statement] = []

    def result(self) -> LoweredNest:
        schedule, storage = self._schedule(self._parts, ()), self._storage
        temporaries = {name: self._nest.temporaries[name] for name in storage}
        for name, temporary in temporaries.items():
            if temporary.shape != storage[name].shape:
                temporaries[name] = with_shape(temporary, storage[name].shape, "C")
        nest = replace(
            self._nest, statements=tuple(self._statements), temporaries=temporaries, tags=self._tags
        )
        # Every copy of a temporary now has an index, or a variable, of its own.
        vars(nest)["private_axes"] = dict.fromkeys(temporaries, ())
        return LoweredNest(nest, schedule, storage)

    def _schedule(
        self, parts: Iterable[LaunchStage | Relaunch], host: tuple[str, ...]
    ) -> tuple[Grid | Repeat, ...]:
        return tuple(
            self._grid(part) if isinstance(part, LaunchStage) else self._repeat(part, host)
            for part in parts
        )

    def _repeat(self, part: Relaunch, host: tuple[str, ...]) -> Repeat:
        iname = part.loop.iname
        inside = [statement for stage in stages_in(part.body) for statement in stage.statements]
        values = reach(inside, self._nest.sizes.union(host, [iname]))
        first, last = (regions.outer_bound(values, iname, upper=upper) for upper in (False, True))
        if first is None or last is None:
            raise TransformError(
                f"Groups depend on each other inside loop {iname!r}, so the host must run it, but "
                "its range depends on data. Use one group inside it, with tags l.0 or vec."
            )
        body = self._schedule(part.body, (*host, iname))
        if self._target.kind != "cpu":
            return Repeat(iname, first, last, body)
        # A kernel may have one schedule for small sizes and another for large ones.
        sizes = reach(inside, self._nest.sizes).remove_divs().coalesce()
        return Repeat(iname, first, last, body, regions.to_condition(sizes))

    def _grid(self, stage: LaunchStage) -> Grid:
        names = self._axis_names(stage)
        body: Sequence[Node] = stage.body
        if any(map(tags.is_local, names)):
            body = with_barriers(body, self._dependences, stage.host)
        body = recomputation.restored(self._nest, body, self._recomputed, stage.host)
        known: dict[object, Region] = {}
        placed = {
            statement: self._on_grid(statement, names, known)
            for statement in statements_in(body)
            if not statement.barrier
        }
        working = [placed[statement] for statement in stage.statements]
        axes = tuple(self._axis(tag, name, working, stage.host) for tag, name in names.items())
        items = [name for tag, name in names.items() if tags.is_local(tag)]
        if items or self._target.kind == "cpu":
            placed = GuardElimination(self._nest, placed, self._storage, items).statements()
        body = self._assemble(body, placed, names, stage.host, in_loop=False)
        self._statements += statements_in(body)
        marks = (self._given.kernel.iname_tags(i) for i in stage.inames if i in self._given.tags)
        wishes = (tag for each in marks for tag in each if isinstance(tag, tags.Occupancy))
        groups_per_core = max((wish.groups_per_core for wish in wishes), default=0)
        has_shuffles = any(statement.shuffle for statement in working)
        return Grid(axes, body, groups_per_core, self._target.warp_size * has_shuffles)

    def _axis_names(self, stage: LaunchStage) -> dict[str, str]:
        """A name for the id along each axis, up to the last one that is used of either kind."""
        nest, names = self._nest, {}
        for tag in axes_up_to_last(stage.axes):
            inames = (self._dependences.axes[s].get(tag, "") for s in stage.statements)
            own = (i for i in inames if i in self._given.tags and nest.bound(i, upper=False) == 0)
            names[tag] = next(own, None) or self._spare_name(tag)
        return names

    def _spare_name(self, tag: str) -> str:
        if tag not in self._spare_names:
            name = self._fresh(("group" if tags.is_group(tag) else "item") + tag[2:])
            self._spare_names[tag], self._tags[name] = name, tag
        return self._spare_names[tag]

    def _axis(
        self, tag: str, name: str, working: list[Statement], host: tuple[str, ...]
    ) -> HardwareAxis:
        ids = reach(working, self._nest.sizes.union(host, [name]))
        # A constant group size lets the device compiler specialise, at the cost of idle items.
        span = regions.constant_range(ids, name) if tags.is_local(tag) else None
        if span is not None:
            # The work-items of a shuffle must lie in one warp, in every row of the group.
            step = max((s.shuffle[1] for s in working if s.shuffle and tag == "l.0"), default=1)
            return HardwareAxis(tag, name, max(span.stop + -span.stop % step, 1))
        last = regions.outer_bound(ids, name, upper=True)
        if last is None:
            raise TransformError(
                f"The range of loop {name!r} depends on data, so it can't be tagged {tag}. Leave "
                "it untagged, and tag the inner loop of a split, whose length is constant."
            )
        # A statement that runs only at some sizes may give a bound that is too large at others.
        for bound in last.children if isinstance(last, p.Max) else ():
            if ids.is_subset(regions.compare(p.Variable(name), "<=", bound)):
                return HardwareAxis(tag, name, add(bound, 1))
        return HardwareAxis(tag, name, add(last, 1))

    def _on_grid(
        self, statement: Statement, names: Mapping[str, str], known: dict[object, Region]
    ) -> Statement:
        """The statement in terms of the ids, with the index of each temporary's copy explicit."""
        nest, own = self._nest, self._dependences.axes[statement]
        values = {
            iname: add(p.Variable(names[tag]), nest.bound(iname, upper=False))
            for tag, iname in own.items()
        }
        values = {iname: value for iname, value in values.items() if value != p.Variable(iname)}
        everywhere = statement.writes in self._recomputed
        lacking = () if everywhere else tuple(name for tag, name in names.items() if tag not in own)
        key = (id(statement.region), statement.loops, lacking)
        if key not in known:
            at_zero = regions.point(dict.fromkeys(lacking, 0))
            known[key] = regions.substitute(statement.region, values).intersect(at_zero)
        for name in nest.bound_variables(statement):
            if self._placements[name].storage.shape:
                raise TransformError(
                    f"{name!r} bounds a loop, so it must be a scalar, but this schedule needs "
                    "an array of its values. Keep it in the same loops as the loop that it bounds."
                )

        def offset(axis: str) -> Expr:
            return (
                p.Variable(names[axis]) if axis in names else substitute(nest.offset(axis), values)
            )

        def convert(expr: Expr) -> Expr:
            if isinstance(expr, p.Variable) and expr.name in values:
                return values[expr.name]
            expr = map_operands(expr, convert)
            if is_reference(expr) and (name := name_of(expr)) in self._placements:
                return self._placements[name].reference(name, expr, offset)
            return expr

        return replace(
            statement,
            loops=software_loops(nest, statement),
            region=known[key],
            target=convert(statement.target),
            value=convert(statement.value),
            guards=convert(statement.guards),
        )

    def _assemble(
        self,
        nodes: Sequence[Node],
        placed: Mapping[Statement, Statement],
        names: Mapping[str, str],
        loops: tuple[str, ...],
        *,
        in_loop: bool,
    ) -> tuple[Node, ...]:
        inside = [placed[statement] for statement in statements_in(nodes) if statement in placed]
        has_items = any(map(tags.is_local, names))
        region = None if in_loop else regions.EVERYWHERE
        result: list[Node] = []
        for node in self._with_warp_barrier(nodes, in_loop) if inside and has_items else nodes:
            if isinstance(node, Loop):
                body = self._assemble(node.body, placed, names, (*loops, node.iname), in_loop=True)
                result += [Loop(node.iname, body)] if body else []
            elif not (node.barrier or node.shuffle):
                result.append(placed[node])
            elif inside and has_items:
                region = self._uniform_reach(inside, names, loops) if region is None else region
                barrier = _with_all_items(placed[node]) if node.shuffle else node
                result.append(replace(barrier, loops=loops, region=region))
        return tuple(result)

    def _with_warp_barrier(self, nodes: Sequence[Node], in_loop: bool) -> Sequence[Node]:
        """A loop runs as long as its barriers ask, alike for all work-items.

        So one around an instruction that takes whole warps gets a barrier, which has no code.
        """
        own = (node for node in nodes if isinstance(node, Statement))
        if not in_loop or any(statement.barrier or statement.shuffle for statement in own):
            return nodes
        for statement in statements_in(nodes):
            instruction = instruction_of(self._nest, statement)
            takes_warps = instruction and instruction.lanes and instruction.is_on(self._target)
            if statement.shuffle or takes_warps:
                name = f"{statement.id}.warp"
                return [*nodes, Statement(name, name, (), regions.EVERYWHERE, barrier="warp")]
        return nodes

    def _uniform_reach(
        self, inside: Sequence[Statement], names: Mapping[str, str], loops: tuple[str, ...]
    ) -> Region:
        """The iterations of a loop in which some work-item of the group has work."""
        nest = self._nest
        bounds = {name for statement in inside for name in nest.bound_variables(statement)}
        bounds.difference_update(statement.writes for statement in inside)
        uniform = (name for name in bounds if not any(map(tags.is_local, nest.private_axes[name])))
        known = nest.sizes.union(loops, (name for t, name in names.items() if tags.is_group(t)))
        if bounds and self._target.kind == "cpu":
            # PoCL 3.0 miscompiles a loop whose barriers are under a condition on data. Where the
            # range is short whatever the data, only the other statements need the condition.
            region = reach(inside, known).remove_divs().coalesce()
            spans = [regions.constant_range(region, iname) for iname in loops]
            if all(span is not None and len(span) <= _MAX_IDLE_TRIPS for span in spans):
                return region
        region = reach(inside, known.union(uniform)).remove_divs().coalesce()
        for iname in loops if bounds else ():
            if any(regions.outer_bound(region, iname, upper=up) is None for up in (False, True)):
                raise TransformError(
                    f"Loop {iname!r} needs a barrier, but its range depends on data that differs "
                    "among a group's work-items. Give it the same bounds for the whole group."
                )
        return region


def _with_all_items(shuffle: Statement) -> Statement:
    """Every work-item reaches it, like a barrier. Its guard tells which have a value."""
    return replace(shuffle, barrier="warp", guards=(regions.to_condition(shuffle.region),))
