"""The loop nest: the one order that is checked, printed, interpreted and turned into code."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, TypeAlias

import pymbolic.primitives as p

from polyfuse.adapter import AddressSpace, TemporaryVariable, ValueArg
from polyfuse.adapter.domains import assumptions_of, domains_of
from polyfuse.errors import KernelError, TransformError
from polyfuse.ir import limits, regions, tags
from polyfuse.ir.expressions import (
    Expr,
    add,
    free_names,
    identical,
    indices,
    linear_form,
    subtract,
    walk,
)
from polyfuse.ir.instructions import expressions_of
from polyfuse.ir.realization import StatementBuilder
from polyfuse.ir.reductions import OPERATIONS, Operation
from polyfuse.ir.regions import Region
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import Accumulator
from polyfuse.ir.variables import declared_dtype


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop. One iname makes several if statements outside it come between those inside."""

    iname: str
    body: tuple[Node, ...]

    @cached_property
    def statements(self) -> tuple[Statement, ...]:
        return tuple(statements_in(self.body))

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(s.writes for s in self.statements if s.writes is not None)

    @property
    def instructions(self) -> set[str]:
        return {statement.instruction for statement in self.statements}

    @property
    def outer(self) -> tuple[str, ...]:
        """The loops around it."""
        loops = self.statements[0].loops
        return loops[: loops.index(self.iname)]


Node: TypeAlias = Loop | Statement


def statements_in(nodes: Iterable[Node]) -> Iterator[Statement]:
    for node in nodes:
        yield from node.statements if isinstance(node, Loop) else (node,)


def loops_in(nodes: Iterable[Node]) -> Iterator[Loop]:
    for node in nodes:
        if isinstance(node, Loop):
            yield node
            yield from loops_in(node.body)


def build_tree(statements: Iterable[Statement], depth: int = 0) -> tuple[Node, ...]:
    """Neighbours share each loop as far as their loops agree."""
    nodes: list[Node] = []
    for head, run in groupby(statements, key=lambda statement: statement.loops[depth : depth + 1]):
        members = list(run)
        nodes += [Loop(head[0], build_tree(members, depth + 1))] if head else members
    return tuple(nodes)


def reach(statements: Iterable[Statement], names: Collection[str]) -> Region:
    """The values of `names` at which some of the statements run."""
    distinct = {id(statement.region): statement.region for statement in statements}
    return regions.unite(regions.only(region, names) for region in distinct.values())


def _starts_at_zero(values: Region, iname: str) -> bool:
    """Whether 0 is the least value at all sizes. The constraints may say so only for integers."""
    first = values.intersect(regions.compare(p.Variable(iname), "==", 0))
    never_less = values.is_subset(regions.compare(0, "<=", p.Variable(iname)))
    return never_less and values.is_subset(regions.without(first, [iname]))


def integer_arguments(kernel: Any) -> frozenset[str]:
    """The scalar arguments of a loopy kernel that are known to be integers."""
    used = {name for domain in domains_of(kernel) for name in domain.get_var_names(regions.PARAM)}
    used.update(assumptions_of(kernel).get_var_names(regions.PARAM))
    for insn in kernel.instructions:
        for node in walk(expressions_of(insn, kernel.substitutions)):
            if isinstance(node, p.Subscript):
                used.update(name for index in indices(node) for name in linear_form(index) or ())
    for array in (*kernel.args, *kernel.temporary_variables.values()):
        if isinstance(getattr(array, "shape", None), tuple):
            used |= free_names(array.shape)
    return frozenset(
        arg.name
        for arg in kernel.args
        if isinstance(arg, ValueArg)
        and (arg.name in used or (arg.dtype is not None and arg.dtype.is_integral()))
    )


@dataclass(frozen=True, eq=False)
class Nest:
    """A kernel's statements in the order in which they run, with the variables that they use."""

    kernel: Any
    """The loopy kernel, for its arguments, tags and assumptions."""
    statements: tuple[Statement, ...]
    temporaries: Mapping[str, Any]
    accumulators: Mapping[str, Operation | None]
    """The temporaries that hold reductions."""
    tags: Mapping[str, str | None]
    sizes: frozenset[str]
    callables: Mapping[Any, Any] = field(default_factory=dict)
    """The loopy callables that are registered with the kernel, for their types."""

    @staticmethod
    def of(kernel: Any, loop_order: Sequence[str], *, flatten: bool = False) -> Nest:
        """With `flatten`, a reduction of a reduction of the same kind is read as one."""
        sizes = integer_arguments(kernel)
        limits.require_within(
            len(kernel.instructions),
            limits.MAX_STATEMENTS,
            "The number of statements",
            "Use loops for repeated statements, or split the kernel.",
        )
        built = StatementBuilder(kernel, loop_order, sizes.union(loop_order), flatten)
        limits.require_within(
            max((len(statement.loops) for statement in built.statements), default=0),
            limits.MAX_LOOP_DEPTH,
            "The loop depth",
            "Join some loops, or split fewer.",
        )
        for statement in built.statements:
            for iname in sorted((statement.reads & kernel.inames.keys()) - set(statement.loops)):
                raise KernelError(
                    f"Instruction {statement.instruction!r} uses {iname} outside its loop."
                )
        temporaries = dict(kernel.temporary_variables)
        temporaries.update({n: TemporaryVariable(n, shape=()) for n in built.accumulators})
        loop_tags = {iname: tags.tag_name(kernel, iname) for iname in loop_order}
        statements = tuple(built.statements)
        accumulators = dict(built.accumulators)
        for name, temporary in temporaries.items():
            for tag in temporary.tags_of_type(Accumulator):
                accumulators[name] = OPERATIONS[tag.operation]
        return Nest(kernel, statements, temporaries, accumulators, loop_tags, sizes)

    @cached_property
    def body(self) -> tuple[Node, ...]:
        return build_tree(self.statements)

    @cached_property
    def paths(self) -> Mapping[Statement, tuple[Loop, ...]]:
        """The loops around each statement, outermost first."""
        paths: dict[Statement, tuple[Loop, ...]] = dict.fromkeys(self.statements, ())
        for loop in loops_in(self.body):
            for statement in loop.statements:
                paths[statement] += (loop,)
        return paths

    @cached_property
    def positions(self) -> Mapping[Statement, int]:
        return {statement: position for position, statement in enumerate(self.statements)}

    @cached_property
    def integers(self) -> frozenset[str]:
        """The names that affine expressions may use."""
        return self.sizes.union(self.tags)

    @cached_property
    def assumptions(self) -> Region:
        return assumptions_of(self.kernel).to_set()

    @cached_property
    def arrays(self) -> Mapping[str, Any]:
        """Every variable that lives in memory: the array arguments and the temporaries."""
        arguments = {a.name: a for a in self.kernel.args if not isinstance(a, ValueArg)}
        return {**arguments, **self.temporaries}

    @cached_property
    def written(self) -> frozenset[str]:
        return frozenset(s.writes for s in self.statements if s.writes is not None)

    @cached_property
    def read(self) -> frozenset[str]:
        return frozenset().union(*(statement.reads for statement in self.statements))

    @cached_property
    def variables(self) -> Mapping[str, Any]:
        """What the kernel declares: its arguments, and the temporaries other than accumulators."""
        return {**self.kernel.arg_dict, **self.kernel.temporary_variables}

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(part for statement in self.statements for part in statement.expressions)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(arg.name for arg in self.kernel.args if arg.name in self.written)

    @cached_property
    def users(self) -> Mapping[str, list[Statement]]:
        """The statements that read or write each array."""
        users: dict[str, list[Statement]] = {name: [] for name in self.arrays}
        for statement in self.statements:
            for name in users.keys() & {statement.writes, *statement.reads}:
                users[name].append(statement)
        return users

    def writers(self, name: str) -> list[Statement]:
        return [user for user in self.users.get(name, ()) if user.writes == name]

    def sole_definition(self, name: str) -> Statement | None:
        """The statement that alone sets a scalar temporary, if it has no guard."""
        if name not in self.temporaries or self.temporaries[name].shape:
            return None
        writers = self.writers(name)
        return writers[0] if len(writers) == 1 and not writers[0].guards else None

    def loops_around(self, name: str) -> list[str]:
        """The inames that all the users of an array have, outermost first."""
        users = self.users[name]
        return [iname for iname in users[0].loops if all(iname in user.loops for user in users)]

    def shared_loops(self, a: Statement, b: Statement) -> tuple[str, ...]:
        """The loops that enclose both."""
        return tuple(x.iname for x, y in zip(self.paths[a], self.paths[b]) if x is y)

    def with_statements(self, statements: Iterable[Statement]) -> Nest:
        """Itself if they are its own, so that what was found out about it is kept."""
        statements = tuple(statements)
        return self if statements == self.statements else replace(self, statements=statements)

    def first_loop(self, iname: str) -> Loop:
        return next(loop for loop in loops_in(self.body) if loop.iname == iname)

    def bound_variables(self, statement: Statement) -> list[str]:
        """The temporaries that bound the statement's loops."""
        return [name for name in regions.names_in(statement.region) if name in self.temporaries]

    def static_region(self, statement: Statement) -> Region:
        """Where the statement may run, whatever the data."""
        bounds = self.bound_variables(statement)
        return regions.without(statement.region, bounds) if bounds else statement.region

    def axis(self, iname: str) -> str:
        """A loop's hardware axis, which loops of other names may share, or else its name."""
        tag = self.tags[iname]
        return tag if tag is not None and tags.is_hardware(tag) else iname

    def loop_on(self, statement: Statement, axis: str) -> str | None:
        return next((iname for iname in statement.loops if self.axis(iname) == axis), None)

    def values_of(self, iname: str) -> Region:
        """The values that a loop takes, as a region of its iname and the sizes."""
        return reach((s for s in self.statements if iname in s.loops), self.sizes | {iname})

    def span(self, iname: str) -> range | None:
        """From the loop's least value to its largest at any sizes, if both are constant."""
        return regions.constant_range(self.values_of(iname), iname)

    def extent(self, iname: str) -> Expr:
        """How many offsets a loop has over the whole run, in terms of the sizes."""
        return add(subtract(self.bound(iname, upper=True), self.bound(iname, upper=False)), 1)

    def bound(self, iname: str, *, upper: bool) -> Expr:
        """The first or last value of a loop over the whole run, in terms of the sizes."""
        if (iname, upper) not in self._bounds:
            values = self.values_of(iname)
            bound = regions.outer_bound(values, iname, upper=upper)
            if bound is None:
                raise TransformError(
                    f"The range of loop {iname!r} depends on data, so it can't be spread over "
                    "hardware or be distributed. Leave it as it is, and use a part of constant "
                    f"length: the inner loop of a split, as in split_iname(kernel, {iname!r}, 64, "
                    "inner_tag=...). If it comes from a split, that inner loop is there already."
                )
            span = regions.constant_range(values, iname) if free_names(bound) else None
            if not upper and linear_form(bound) is None and _starts_at_zero(values, iname):
                bound = 0
            self._bounds[iname, upper] = span[-1 if upper else 0] if span else bound
        return self._bounds[iname, upper]

    @cached_property
    def _bounds(self) -> dict[tuple[str, bool], Expr]:
        return {}

    def offset(self, iname: str) -> Expr:
        """The iteration's number, from 0: the id of the group or work-item that runs it."""
        first = self.bound(iname, upper=False)
        return p.Variable(iname) if first == 0 else subtract(p.Variable(iname), first)

    @cached_property
    def private_axes(self) -> Mapping[str, tuple[str, ...]]:
        """For each temporary, the axes along which every iteration has a copy of its own.

        As in loopy, a temporary that is used only inside a parallel loop, and is not indexed by
        it, is private to the iteration. The same holds for a loop that was distributed.
        """
        return {name: self._private_axes(name) for name in self.temporaries}

    def _private_axes(self, name: str) -> tuple[str, ...]:
        users = self.users[name]
        if name not in self.written:
            return ()
        space = self.temporaries[name].address_space
        axes = []
        for axis in map(self.axis, users[0].loops):
            inames = [self.loop_on(user, axis) for user in users]
            if inames[0] is None or None in inames:
                continue
            tag = self.tags[inames[0]]
            pieces = {loop for user in users for loop in self.paths[user] if loop.iname == axis}
            if not tags.is_parallel(tag) and len(pieces) == 1:
                continue
            too_narrow_to_share = (space is AddressSpace.PRIVATE and tags.is_hardware(tag)) or (
                space is AddressSpace.LOCAL and tags.is_group(tag)
            )
            if too_narrow_to_share or not any(
                user.writes == name and iname in free_names(indices(user.target))
                for user, iname in zip(users, inames)
            ):
                axes.append(axis)
        return tuple(axes)

    def private_index(self, name: str, statement: Statement) -> tuple[Expr, ...]:
        """Which copy of a temporary the statement uses."""
        inames = [(self.loop_on(statement, axis), axis) for axis in self.private_axes.get(name, ())]
        return tuple(
            p.Variable(axis) if iname == axis else self.offset(iname)
            for iname, axis in inames
            if iname is not None
        )


def index_names(nest: Nest) -> frozenset[str]:
    """The inames, and the scalars that give a loop's extent, an array's layout or an offset."""
    kernel = nest.kernel
    sizes = set(assumptions_of(kernel).get_var_names(regions.PARAM))
    for domain in domains_of(kernel):
        sizes.update(domain.get_var_names(regions.PARAM))
    for array in nest.arrays.values():
        strides = [getattr(tag, "stride", None) for tag in array.dim_tags or ()]
        sizes |= free_names((array.shape, *strides, array.offset))
    scalars = [arg for arg in kernel.args if isinstance(arg, ValueArg)]
    typed = {arg.name for arg in scalars if declared_dtype(arg) is not None}
    return (nest.integers - typed) | sizes.intersection(arg.name for arg in scalars)


def is_set_first(
    nest: Nest, name: str, users: Sequence[Statement], *, under_guards: bool = False
) -> bool:
    """Whether `name` is a scalar that the first user sets wherever one of the others runs.

    With `under_guards`, it may have conditions on data that the others share.
    """
    first, path = users[0], nest.paths[users[0]]
    if first.target != p.Variable(name) or name in first.reads:
        return False
    if first.guards:
        around = path[-1].statements if path else nest.statements
        later = {each.writes for each in around[around.index(first) :]}
        if not under_guards or not later.isdisjoint(free_names(first.guards)):
            return False
    return all(
        nest.paths[user][: len(path)] == path
        and identical(user.guards[: len(first.guards)], first.guards)
        and (user.region is first.region or user.region.is_subset(first.region))
        for user in users[1:]
    )
