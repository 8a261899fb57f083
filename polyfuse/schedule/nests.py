"""One loop nest of a kernel, with the facts about its structure that rules ask for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from polyfuse.analysis.accesses import Access, Model
from polyfuse.analysis.checker.races import carried_conflicts
from polyfuse.analysis.contractions import Contraction, find_contractions
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, contains, free_names, indices, linear_form, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Nest, Node, loops_in, statements_in
from polyfuse.ir.references import Reference, references
from polyfuse.ir.regions import IN, OUT
from polyfuse.ir.statements import Statement
from polyfuse.ir.variables import declared_dtype
from polyfuse.target import Strided

_TRIPS_ASSUMED = 16
"""How much more an access counts for each loop around it."""
_FEWEST_LANES = 4


def loops_inside(
    kernel: Kernel, iname: str, statements: Iterable[Statement] | None = None
) -> tuple[str, ...]:
    statements = kernel.nest.statements if statements is None else statements
    users = (s.loops for s in statements if iname in s.loops)
    held = {inner for loops in users for inner in loops[loops.index(iname) + 1 :]}
    return tuple(inner for inner in kernel.inames if inner in held)


def axes_along(index: Sequence[Expr], iname: str) -> list[int]:
    return [axis for axis, value in enumerate(index) if iname in free_names(value)]


def sole_axis(index: Sequence[Expr], iname: str) -> int | None:
    """The axis along which a step of the loop moves to the next index, if it moves no other."""
    axes = axes_along(index, iname)
    is_step = len(axes) == 1 and (linear_form(index[axes[0]]) or {}).get(iname) == 1
    return axes[0] if is_step else None


def has_own_bounds(statement: Statement, iname: str, sizes: Iterable[str] = ()) -> bool:
    """Whether the loop's range depends on no other loop, no data, and no size but `sizes`."""
    region = statement.region
    own = regions.only(region, {iname, *sizes})
    return regions.without(region, [iname]).intersect(own).is_subset(region)


@dataclass(frozen=True, eq=False)
class LoopNest:
    """An outermost loop of a kernel with all that it holds. A distributed loop counts once."""

    _kernel: Kernel
    _roots: tuple[Loop, ...]
    layouts: Mapping[str, Strided] = field(default_factory=dict)

    @staticmethod
    def all(kernel: Kernel, layouts: Mapping[str, Strided] | None = None) -> list[LoopNest]:
        return LoopNest._among(kernel, kernel.nest.body, layouts or {})

    @staticmethod
    def _among(
        kernel: Kernel, nodes: Iterable[Node], layouts: Mapping[str, Strided]
    ) -> list[LoopNest]:
        nests: list[LoopNest] = []
        for root in nodes:
            if isinstance(root, Loop):
                inames = {loop.iname for loop in loops_in([root])}
                joined = [nest for nest in nests if not inames.isdisjoint(nest.inames)]
                roots = (*(other for nest in joined for other in nest._roots), root)
                nests = [nest for nest in nests if nest not in joined]
                nests.append(LoopNest(kernel, roots, layouts))
        return nests

    @staticmethod
    def first(kernel: Kernel) -> LoopNest | None:
        """The first nest that has no tags yet."""
        return next((nest for nest in LoopNest.all(kernel) if not nest.is_tagged), None)

    def found_in(self, kernel: Kernel) -> LoopNest:
        """The nest that holds the same statements after a transform."""
        if kernel is self._kernel:
            return self
        ids, heads = self.ids, {(root.iname,) for root in self._roots}
        depth, paths = len(self.enclosing), kernel.nest.paths
        # Spelling a reduction out renames its statements, but not their loops.
        own = (
            paths[s] for s in kernel.nest.statements if s.id in ids or s.loops[depth:][:1] in heads
        )
        roots = dict.fromkeys(loop for path in own for loop in path[depth : depth + 1])
        return LoopNest(kernel, tuple(roots), self.layouts)

    def parts(self) -> list[LoopNest]:
        """Its separate nests, after a transform has distributed its outermost loop."""
        return LoopNest._among(self._kernel, self._roots, self.layouts)

    def inner_nests(self) -> list[LoopNest]:
        """The nests inside its outermost loop, each as it is in one iteration of that loop."""
        nodes = (node for root in self._roots for node in root.body)
        return LoopNest._among(self._kernel, nodes, self.layouts)

    @cached_property
    def enclosing(self) -> tuple[str, ...]:
        """The loops around an inner nest."""
        return self._roots[0].outer if self._roots else ()

    @cached_property
    def inames(self) -> tuple[str, ...]:
        """All its loops, each after those that enclose it."""
        own = {loop.iname for loop in loops_in(self._roots)}
        return tuple(iname for iname in self._kernel.inames if iname in own)

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        return tuple(statements_in(self._roots))

    @cached_property
    def ids(self) -> frozenset[str]:
        return frozenset(statement.id for statement in self.statements)

    @cached_property
    def elements(self) -> list[Reference]:
        """Its reads and writes of array elements."""
        whole = self._kernel.nest
        return [use for s in self.statements for use in references(whole, s) if use.index]

    @cached_property
    def contractions(self) -> list[Contraction]:
        return find_contractions(self._kernel.nest, self.statements, self.enclosing)

    @property
    def own_arrays(self) -> list[str]:
        """The temporary arrays that only this nest uses."""
        whole, own = self._kernel.nest, set(self.statements)
        return [
            name
            for name, temporary in whole.temporaries.items()
            if temporary.shape and name in whole.written and own.issuperset(whole.users[name])
        ]

    @property
    def item_bytes(self) -> int:
        """The size of the widest element that it writes: that of a float64 if it is untyped."""
        types = Model.of(self._kernel.nest).types
        written = (statement.writes or "" for statement in self.statements)
        return 8 if types is None else max(4, *(types.storage(name).itemsize for name in written))

    @property
    def is_tagged(self) -> bool:
        return any(self._kernel.nest.tags[iname] for iname in self.inames)

    @property
    def has_data_dependent_bounds(self) -> bool:
        return any(map(self._kernel.nest.bound_variables, self.statements))

    @cached_property
    def common(self) -> tuple[str, ...]:
        """The loops that enclose every statement."""
        return tuple(i for i in self.inames if all(i in s.loops for s in self.statements))

    @cached_property
    def innermost(self) -> tuple[str, ...]:
        """The loops that hold no other."""
        outer = {iname for statement in self.statements for iname in statement.loops[:-1]}
        return tuple(iname for iname in self.inames if iname not in outer)

    def inside(self, iname: str) -> tuple[str, ...]:
        """The loops that a loop encloses."""
        return loops_inside(self._kernel, iname, self.statements)

    @cached_property
    def independent(self) -> tuple[str, ...]:
        """The common loops whose iterations share no written element, so may go anywhere.

        Like `carries`, this takes a temporary that stays inside a loop for private to it. The
        transforms have the last word.
        """
        model, candidates = Model.of(self._all_parallel), list(self.common)
        written = {statement.writes for statement in self.statements}
        distinct: dict[str, dict[object, Access]] = {}
        for statement in self.statements:
            for access in model.accesses(statement):
                if access.array in written:
                    key = (id(access.relation), access.is_write)
                    distinct.setdefault(access.array, {})[key] = access
        for accesses in distinct.values():
            writes = [access for access in accesses.values() if access.is_write]
            for a, b in ((a, b) for a in writes for b in accesses.values()):
                pairs = regions.in_one_iteration(model.conflict(a, b), len(self.enclosing))
                for iname in list(candidates):
                    ours, theirs = a.statement.loops.index(iname), b.statement.loops.index(iname)
                    if not pairs.is_subset(pairs.equate(IN, ours, OUT, theirs)):
                        candidates.remove(iname)
        return tuple(candidates)

    @cached_property
    def inner(self) -> tuple[str, ...]:
        """The loops that are not `independent`."""
        return tuple(iname for iname in self.inames if iname not in self.independent)

    @property
    def only_reduces(self) -> bool:
        """Whether it is a perfect nest in which every loop carries a reduction."""
        is_perfect = self.common == self.inames
        return is_perfect and all(self.carries(iname) == "reduction" for iname in self.inames)

    def carries(self, iname: str) -> str | None:
        """What joins a loop's iterations where it stands: "dependence", "reduction" or None."""
        if iname not in self._carried:
            self._carried[iname] = self._find_carried(iname)
        return self._carried[iname]

    @cached_property
    def _carried(self) -> dict[str, str | None]:
        return {}

    def _find_carried(self, iname: str) -> str | None:
        nest = self._all_parallel
        parts = [loop for loop in loops_in(nest.body) if loop.iname == iname]
        if any(next(carried_conflicts(nest, loop), None) for loop in parts):
            return "dependence"
        reduces = any(
            s.accumulation
            and iname
            not in free_names((*indices(s.target), *nest.private_index(s.writes or "", s)))
            for loop in parts
            for s in loop.statements
        )
        return "reduction" if reduces else None

    @cached_property
    def _all_parallel(self) -> Nest:
        nest = self._kernel.nest
        return replace(nest, tags={**nest.tags, **dict.fromkeys(self.inames, "vec")})

    def trips(self, iname: str) -> int | None:
        """The most iterations that a loop makes, or None if that depends on sizes or data."""
        nest = self._kernel.nest
        span = regions.constant_range(nest.values_of(iname).intersect(nest.assumptions), iname)
        return None if span is None else len(span)

    def total_trips(self, inames: Iterable[str]) -> float:
        """The product of the loops' lengths. It is infinite if one is not constant."""
        lengths = map(self.trips, inames)
        return math.prod(math.inf if length is None else max(length, 1) for length in lengths)

    def is_long(self, iname: str, than: int) -> bool:
        trips = self.trips(iname)
        return trips is None or trips > than

    def fills_vectors(self, iname: str) -> bool:
        return self.can_vectorize and self.is_long(iname, _FEWEST_LANES - 1)

    def is_fixed(self, iname: str) -> bool:
        """Whether a loop has the same constant bounds wherever it runs."""
        users = (statement for statement in self.statements if iname in statement.loops)
        return self.trips(iname) is not None and all(has_own_bounds(s, iname) for s in users)

    def has_own_range(self, iname: str) -> bool:
        """Whether neither data nor another loop changes the range of a loop."""
        users = (statement for statement in self.statements if iname in statement.loops)
        return all(has_own_bounds(s, iname, self._kernel.nest.sizes) for s in users)

    def stride_cost(self, iname: str, statements: Iterable[Statement] | None = None) -> float:
        """How far a step of the loop moves through memory, averaged over its accesses.

        It is 0 if each access stays in place or moves to the next element, and 1 if each moves
        to the next row. Writes, and accesses in deeper loops, count more. `statements` picks some.
        """
        model, total, count = Model.of(self._all_parallel), 0.0, 0.0
        for statement in self.statements if statements is None else statements:
            for access in model.accesses(statement) if iname in statement.loops else ():
                if indices(access.node):
                    weight = _TRIPS_ASSUMED ** len(statement.loops)
                    weight *= 1.5 if access.is_write else 1
                    total += weight * self._distance(access, iname)
                    count += weight
        return total / count if count else 0.0

    def by_stride(self, inames: Sequence[str]) -> list[str]:
        """The loops from the longest stride to the shortest. Equal ones stay in order."""
        return sorted(inames, key=lambda iname: -self.stride_cost(iname))

    def unit_stride_against(self, iname: str) -> set[str]:
        """The unit-stride loops of the accesses that `iname` steps through row by row."""
        model = Model.of(self._all_parallel)
        return {
            other
            for statement in self.statements
            for access in model.accesses(statement)
            if self._distance(access, iname) >= 1
            for other in free_names(indices(access.node)).intersection(self.inames)
            if self._distance(access, other) == 0
        }

    def _distance(self, access: Access, iname: str) -> float:
        index = indices(access.node)
        moving = axes_along(index, iname)
        if not moving:
            return 0
        unit = self.unit_axis(access.array)
        if unit is None:
            return len(index) - min(moving)
        if moving != [unit]:
            return max(abs(axis - unit) for axis in moving)
        return 0 if abs((linear_form(index[unit]) or {}).get(iname, 0)) == 1 else 0.5

    def unit_axis(self, name: str) -> int | None:
        """The axis along which an array's elements are neighbours, if it has one."""
        if name in self.layouts:
            return self.layouts[name].unit_axis
        array = self._kernel.nest.arrays[name]
        strides = [getattr(tag, "stride", None) for tag in array.dim_tags or ()]
        units = [axis for axis, stride in enumerate(strides) if stride == 1]
        return units[-1] if units else len(array.shape) - 1

    def known_strides(self, name: str) -> tuple[int, ...] | None:
        """Those of a view, if they are compiled in."""
        return self.layouts[name].strides if name in self.layouts else None

    def runs_along(self, element: Expr, iname: str) -> bool:
        """Whether a step of the loop moves to the next element in memory."""
        axis = sole_axis(indices(element), iname)
        return axis is not None and axis == self.unit_axis(name_of(element))

    @cached_property
    def can_vectorize(self) -> bool:
        """False if it has complex numbers or atomic updates, which have no vector form."""
        nest = self._kernel.nest
        variables = {**nest.kernel.arg_dict, **nest.temporaries}
        seen: set[str] = set()
        pending = list(self.statements)
        while pending:
            statement = pending.pop()
            if contains(statement.value, complex | np.complexfloating):
                return False
            for name in (variables.keys() & {statement.writes, *statement.reads}) - seen:
                seen.add(name)
                if (dtype := declared_dtype(variables[name])) is None:
                    pending += nest.writers(name)
                elif dtype.kind == "c":
                    return False
        return not any(statement.atomic for statement in self.statements)
