"""A temporary that holds what a group of loops will use: the heart of prefetching and buffering."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import AddressSpace, TemporaryVariable
from polyfuse.errors import TransformError
from polyfuse.ir import regions, tags
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    free_names,
    is_integer,
    linear_form,
    subtract,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.ordering import nested
from polyfuse.ir.references import references
from polyfuse.ir.regions import Region
from polyfuse.transform.memory.uses import Use


@dataclass(frozen=True)
class _Axis:
    base: Expr
    extent: Expr


class StagingBuffer:
    """The elements that some uses touch in one iteration of the `outer` loops, and their box."""

    def __init__(
        self,
        kernel: Kernel,
        uses: Sequence[Use],
        index_of: Callable[[Use], Sequence[Expr]],
        sweep: Collection[str],
        outer: Collection[str] | None,
        sources: Collection[str],
    ) -> None:
        """`sources` are the variables that the staged values are read from."""
        self._kernel, self._uses, self._index_of = kernel, uses, index_of
        self._shared = frozenset.intersection(*(use.loops for use in uses))
        outer = self._default_outer(sweep, sources) if outer is None else outer
        # Loopy would repeat the whole copy in each iteration of a loop that is swept too.
        self.outer = frozenset(outer).difference(sweep)
        for iname in sorted(self.outer - self._shared):
            raise TransformError(
                f"Not every use is inside the loop {iname}. Narrow it with `within`."
            )
        self._elements = [f"'{axis}" for axis in range(len(index_of(uses[0])))]
        reach = self._reach(uses)
        self._axes = [self._fit(reach, name) for name in self._elements]

    def _default_outer(self, sweep: Collection[str], sources: Collection[str]) -> set[str]:
        nest, order = self._kernel.nest, self._kernel.loop_order
        named = free_names(tuple(tuple(self._index_of(use)) for use in self._uses)).union(sources)
        first_swept = min((order.index(iname) for iname in sweep), default=len(order))
        last_needed = max(map(order.index, named & self._shared.difference(sweep)), default=-1)
        outer = set()
        for iname in self._shared.difference(sweep):
            tag = nest.tags[iname]
            # Work-items and lanes share a copy that doesn't depend on them.
            is_shared = tags.is_parallel(tag) and not tags.is_group(tag)
            # Leaving a loop out is free if it is inside the needed ones. Else they must pass it,
            # which is what a tile's inner loop is for.
            stays = order.index(iname) < last_needed and not self._is_inside_a_tile(iname)
            changes = any(iname in each.loops for name in sources for each in nest.writers(name))
            encloses = order.index(iname) < first_swept and not is_shared
            if iname in named or tags.is_group(tag) or (encloses and (stays or changes)):
                outer.add(iname)
        return outer

    def _is_inside_a_tile(self, iname: str) -> bool:
        """Whether some index is like `iname + length*other`, as after a split."""
        nest = self._kernel.nest
        span = nest.span(iname)
        uses = (
            use for s in nest.statements if span and iname in s.loops for use in references(nest, s)
        )
        forms = (linear_form(index) or {} for use in uses for index in use.index)
        return any(
            form.get(iname) == 1
            and any(n not in ("", iname) and w == len(span or ()) for n, w in form.items())
            for form in forms
        )

    def _reach(self, uses: Sequence[Use]) -> Region:
        wanted = self._kernel.nest.sizes.union(self.outer, self._elements)
        parts = []
        for use in uses:
            pairs = zip(self._elements, self._index_of(use))
            ties = (regions.compare(p.Variable(name), "==", index) for name, index in pairs)
            parts.append(regions.only(regions.intersect([use.region, *ties]), wanted))
        return regions.unite(parts)

    def _fit(self, reach: Region, name: str) -> _Axis:
        """The base that makes the axis shortest. A constant length beats any other."""
        nest, value = self._kernel.nest, p.Variable(name)
        line = regions.without(reach, [other for other in self._elements if other != name])
        fits = []
        for part in [regions.hull(line), *(convex.to_set() for convex in line.get_basic_sets())]:
            lowest = regions.outer_bound(part, name, upper=False)
            candidates = lowest.children if isinstance(lowest, p.Max) else [lowest]
            for base in (candidate for candidate in candidates if candidate is not None):
                offsets = line.intersect(
                    regions.compare(p.Variable("'"), "==", subtract(value, base))
                )
                offsets = regions.only(offsets, nest.sizes | {"'"})
                if (span := regions.constant_range(offsets, "'")) is not None:
                    fits.append((len(span), _Axis(add(base, span.start), max(len(span), 1))))
                elif offsets.is_subset(regions.compare(0, "<=", p.Variable("'"))):
                    last = regions.outer_bound(offsets, "'", upper=True)
                    fits += [] if last is None else [(1 << 62, _Axis(base, add(last, 1)))]
        # An index like `i % 4` is its own base.
        for index in {self._index_of(use)[self._elements.index(name)] for use in self._uses}:
            is_fixed = free_names(index) <= nest.sizes | self.outer
            if is_fixed and line.is_subset(regions.compare(value, "==", index)):
                return _Axis(index, 1)
        if not fits:
            raise TransformError("The part to be stored has no bound that is known before the run.")
        return min(fits, key=lambda fit: (fit[0], len(str(fit[1].base))))[1]

    @property
    def kept(self) -> list[int]:
        """The axes that the temporary has: those longer than 1."""
        return [number for number, axis in enumerate(self._axes) if axis.extent != 1]

    def temporary(self, name: str, space: Any, padding: Sequence[int] = (), **options: Any) -> Any:
        """`padding` lengthens the last axes."""
        shape = [self._axes[number].extent for number in self.kept]
        for axis, extra in zip(reversed(range(len(shape))), reversed(padding)):
            shape[axis] = add(shape[axis], extra)
        if space in (AddressSpace.PRIVATE, AddressSpace.LOCAL) and not all(map(is_integer, shape)):
            raise TransformError(
                f"{name!r} would have the shape ({', '.join(map(show, shape))}), but "
                f"{space.name.lower()} memory needs a constant one. Split the loop, and sweep its "
                "inner part."
            )
        return TemporaryVariable(name, shape=tuple(shape), address_space=space, **options)

    def slot(self, name: str, use: Use) -> Expr:
        """The temporary's element for a use."""
        index = self._index_of(use)
        return element(name, [subtract(index[n], self._axes[n].base) for n in self.kept])

    def index(self, inames: Sequence[str]) -> list[Expr]:
        """The original index at a point of the copying loops."""
        offsets = dict(zip(self.kept, map(p.Variable, inames)))
        return [add(offsets.get(n, 0), axis.base) for n, axis in enumerate(self._axes)]

    def region(
        self, inames: Sequence[str], uses: Sequence[Use], box: Sequence[Expr] | None = None
    ) -> Region:
        """Where the copying loops run. With `box`, an array's shape, they may overshoot."""
        reach, index = self._reach(uses), self.index(inames)
        exact = regions.substitute(reach, dict(zip(self._elements, index)))
        if box is None:
            return exact.coalesce()
        inside = [regions.box(map(p.Variable, inames), (self._axes[n].extent for n in self.kept))]
        inside += [regions.inside(value, extent) for value, extent in zip(index, box)]
        if any(part is None for part in inside):
            return exact.coalesce()
        # The hull drops a bound that some piece only implies, so the outer loops' come back here.
        inside.append(regions.without(exact, inames).remove_divs().polyhedral_hull().to_set())
        shadows = [exact]
        if exact.n_basic_set() > 1 and len(inames) > 1:
            # The hull of a stencil's cross has slanted sides, which make for intricate loops.
            shadows = [regions.without(exact, set(inames) - {iname}) for iname in inames]
        inside += [regions.hull(shadow.remove_divs()) for shadow in shadows]
        return regions.intersect(inside).remove_redundancies()

    def insert(self, draft: Draft, before: Item | None, after: Item | None = None) -> None:
        """Put the outer loops outermost, and the two items around the loops that they serve."""
        others = frozenset().union(*(use.loops for use in self._uses)) - self.outer
        new = [i for item in (before, after) if item for i in item.all_loops if i in others]
        # Statements next to the uses keep sharing their loops, so they see the same order.
        draft.loop_order = nested(draft.loop_order, set(product(self.outer, others.union(new))))

        def path(loops: Collection[str]) -> list[str]:
            return sorted(loops, key=draft.loop_order.index)[: len(self.outer) + 1]

        def edge(uses: Sequence[Use], step: int) -> int:
            position = draft.position(uses[0].item.id)
            inner = [path(use.loops) for use in uses if len(use.loops) > len(self.outer)]
            while 0 <= position + step < len(draft.items) and any(
                path(loops) in inner for loops in draft.items[position + step].regions
            ):
                position += step
            return position

        last, first = edge(self._uses[::-1], 1), edge(self._uses, -1)
        draft.items[last + 1 : last + 1] = [after] if after else []
        draft.items[first:first] = [before] if before else []
