"""Where paths of the control flow meet, and the variables that differ between them.

A variable gets its phi only when it is read, so a dead one costs nothing and can't conflict. At the
head of a loop, the phi is made before the back edge is known. If that brings another type or shape,
the phi's form is noted among the hints, and the segment is interpreted again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from polyfuse.imperative.ir.buffers import Pointer, dense_strides
from polyfuse.imperative.ir.expressions import (
    BOOL,
    FALSE,
    INDEX,
    LARGEST_SIZE,
    TRUE,
    Expr,
    Var,
    cast,
    dtype_of,
    example_of,
    interval_of,
    value_of,
    variables_of,
)
from polyfuse.imperative.ir.facts import Facts, Guarding
from polyfuse.imperative.ir.statements import Block, Check, Label, Line, Move
from polyfuse.imperative.values.builder import Unsupported, builder, stem_of
from polyfuse.imperative.values.kinds import (
    beyond_native,
    carrier_for,
    chosen,
    fits_carrier,
    in_order,
    tag_among,
)
from polyfuse.imperative.values.symbolic import Array, Kind, Number, as_number, is_number
from polyfuse.ir.dtypes import DType
from polyfuse.tracing.state.purity import is_same
from polyfuse.tracing.state.pytrees import MISSING

State: TypeAlias = dict[Any, Any]


class Restart(BaseException):
    """The hints have changed."""


class Conflict(Unsupported):
    """The values that come to a join have no common form."""

    join: Join


class Location(NamedTuple):
    """A variable: a local name or, without a frame, an attribute or an item of Python's."""

    frame: Any
    key: str
    label: str
    """It is the same in each interpretation."""


class MaybeUnbound(NamedTuple):
    value: Any
    is_bound: Expr


@dataclass(frozen=True)
class _NumberForm:
    kinds: tuple[Kind, ...]
    dtypes: frozenset[DType]
    constants: tuple[Expr, ...]

    @property
    def carrier(self) -> DType:
        return carrier_for(self.constants, *self.dtypes)


@dataclass(frozen=True)
class _ArrayForm:
    dtype: DType
    varying: tuple[bool, ...]
    is_dense: bool
    has_unit_stride: bool
    is_writable: bool


class _Same(NamedTuple):
    value: Any


class Edge(NamedTuple):
    state: State
    block: Block
    move: Move


@dataclass(eq=False)
class Join:
    site: tuple[str, Any]
    """Its statement, in the same words in each interpretation."""
    line: Line
    facts: Facts
    first: int
    """Variables with lower numbers are from before the statement."""
    last: int = 0
    edges: list[Edge] = field(default_factory=list)
    condition: Expr | None = None
    """That of the first edge, if there are two and it tells them apart."""
    is_open: bool = False
    """It heads a loop whose back edge is still to come."""
    phis: list[Phi] = field(default_factory=list)
    label: Label | None = None


@dataclass(eq=False)
class Phi:
    join: Join
    place: Location
    value: Any = None
    form: Any = None
    example: Any = None
    is_made: bool = False


class Phis:
    def __init__(self, hints: dict[Any, Any], initial: Callable[[Location], Any]) -> None:
        self._hints, self._initial = hints, initial

    def merged(self, join: Join) -> State:
        join.last = next(builder().numbers)
        first, *others = (edge.state for edge in join.edges)
        state = dict(first)
        for place in dict.fromkeys(place for each in (first, *others) for place in each):
            if any(each.get(place, Phi) is not first.get(place, Phi) for each in others):
                state[place] = Phi(join, place)
        return state

    def read(self, state: State, place: Location) -> Any:
        value = state[place] if place in state else self._initial(place)
        if not isinstance(value, Phi):
            return value
        if not value.is_made:
            try:
                self._make(value)
            except Conflict as conflict:
                conflict.join = getattr(conflict, "join", value.join)
                conflict.args = (f"`{place.key}` {conflict.args[0]}",)
                raise
        return value.value

    def close(self, join: Join) -> None:
        """The back edge has been added, if there is one."""
        join.is_open, is_stale = False, False
        for phi in join.phis:
            try:
                sources = list(self._sources(phi, {phi}))
                if phi.form is None and all(each is phi.value for each in sources):
                    continue
                form = self._form(phi, sources)
            except Conflict as conflict:
                conflict.join, conflict.args = join, (f"`{phi.place.key}` {conflict.args[0]}",)
                raise
            if phi.form is None or not _is_like(form, phi.form):
                key, is_stale = (join.site, phi.place.label), True
                self._hints[key] = form if key in self._hints else self._first_guess(phi, form)
        if is_stale:
            raise Restart
        for phi in [each for each in join.phis if each.form]:
            self._connect(phi, join.edges[1:])

    def _first_guess(self, phi: Phi, form: tuple[Any, bool]) -> tuple[Any, bool]:
        """Other phis may be too wide as yet, as that of `t = 0.0` is for a float32 total."""
        values = list(self._sources(phi, {phi}, through_all=True))
        if not isinstance(form[0], _NumberForm) or not all(map(is_number, values)):
            return form
        return reduce(_widened, (_form_of(x, phi.example, phi.join) for x in values)), form[1]

    def _sources(self, phi: Phi, seen: set[Phi], *, through_all: bool = False) -> Iterator[Any]:
        """The values that may reach it. Phis that are not made yet are looked through."""
        for edge in phi.join.edges:
            value = edge.state[phi.place] if phi.place in edge.state else self._initial(phi.place)
            if not isinstance(value, Phi):
                yield value
            elif value not in seen:
                seen.add(value)
                if not through_all and (value.is_made or value.join.is_open):
                    yield self.read({phi.place: value}, phi.place)
                else:
                    yield from self._sources(value, seen, through_all=through_all)

    def _make(self, phi: Phi) -> None:
        join, sources = phi.join, list(self._sources(phi, {phi}))
        if not join.is_open and all(_is_identical(each, sources[0]) for each in sources):
            phi.value, phi.is_made = sources[0], True
            return
        if join.condition is not None and (picked := self._selected(phi)) is not None:
            phi.value, phi.is_made = picked, True
            return
        bound = [each for each in map(_unwrapped, sources) if each is not MISSING]
        if not bound:
            raise Conflict("is read in a loop before it is bound")
        phi.example = bound[0]
        is_new = (join.site, phi.place.label) not in self._hints
        if join.is_open and is_new and len(sources) == 1 and isinstance(sources[0], Array):
            # `x += y` binds the name to the array that it had.
            phi.value, phi.is_made = phi.example, True
            join.phis.append(phi)
            return
        phi.form = self._form(phi, sources)
        self._specialise_on_shapes(join, phi.form[0])
        phi.value, phi.is_made = self._variable(phi, phi.form[0], bound), True
        if phi.form[1]:
            phi.value = MaybeUnbound(phi.value, builder().variable("is_bound", BOOL))
        join.phis += [phi] * join.is_open
        self._connect(phi, join.edges)

    def _specialise_on_shapes(self, join: Join, form: Any) -> None:
        """Where the arguments choose between shapes, all that follows would have to broadcast."""
        is_known = join.condition is not None and example_of(join.condition) is not None
        varies = isinstance(form, _ArrayForm) and any(form.varying)
        if is_known and varies and not self._hints.get((join.site, "specialise")):
            self._hints[join.site, "specialise"] = True
            raise Restart

    def _selected(self, phi: Phi) -> Any:
        """A choice between integers that both exist before the branch needs no variable."""
        values = [edge.state.get(phi.place) for edge in phi.join.edges]
        if len(values) != 2 or not all(map(is_number, values)):
            return None
        a, b = map(as_number, values)
        used = variables_of(a.expr, a.tag, b.expr, b.tag)
        are_integers = all(dtype_of(each.expr).kind in "bi" for each in (a, b))
        if not are_integers or any(variable.number > phi.join.first for variable in used):
            return None
        assert phi.join.condition is not None
        result = chosen(phi.join.condition, a, b)
        # The bounds of a window in several axes make a long condition, which proofs need.
        longest = 1000 if dtype_of(result.expr) == BOOL else 300
        return result if len(repr(result.expr)) < longest else None

    def _form(self, phi: Phi, sources: Sequence[Any]) -> tuple[Any, bool]:
        """Also whether it may be unbound."""
        bound = [each for each in map(_unwrapped, sources) if each is not MISSING]
        forms = [_form_of(each, phi.example, phi.join) for each in bound]
        hint, may_be_unbound = phi.form or self._hints.get(
            (phi.join.site, phi.place.label), (None, False)
        )
        may_be_unbound |= any(each is MISSING or type(each) is MaybeUnbound for each in sources)
        return reduce(_widened, forms if hint is None else [hint, *forms]), may_be_unbound

    def _variable(self, phi: Phi, form: Any, examples: Sequence[Any]) -> Any:
        build, name = builder(), str(phi.place.key)
        if isinstance(form, _Same):
            return form.value
        if isinstance(form, tuple):
            return tuple(self._variable(phi, *pair) for pair in zip(form, zip(*examples)))
        if isinstance(form, _NumberForm):
            count = len(form.kinds)
            tag = build.variable("type", INDEX, (0, count - 1)) if count > 1 else 0
            lows, highs = zip(*(interval_of(as_number(each).expr) for each in examples))
            is_bounded = not phi.join.is_open and form.carrier.kind in "iu"
            interval = (min(lows), max(highs)) if is_bounded else None
            return Number(build.variable(name, form.carrier, interval), form.kinds, tag)
        shape = tuple(
            build.variable("length", INDEX, (0, LARGEST_SIZE)) if varies else extent
            for varies, extent in zip(form.varying, examples[0].extents)
        )
        strides = list(dense_strides(shape))
        for axis in range(0 if form.is_dense else len(shape) - form.has_unit_stride):
            strides[axis] = build.variable("stride", INDEX, (-LARGEST_SIZE, LARGEST_SIZE))
        stem, born = stem_of(name), phi.join.last or phi.join.first
        pointer = Pointer(stem, next(build.numbers), form.dtype, shape, tuple(strides), born)
        result = Array(pointer, shape, is_writable=form.is_writable)
        result.scope = -1
        return result

    def _connect(self, phi: Phi, edges: Sequence[Edge]) -> None:
        for edge in edges:
            value, target = self.read(edge.state, phi.place), phi.value
            if type(target) is MaybeUnbound:
                flag = value.is_bound if type(value) is MaybeUnbound else TRUE
                edge.move.values[target.is_bound] = FALSE if value is MISSING else flag  # type: ignore[index]
            _move(edge, phi.form[0], _unwrapped(target), _unwrapped(value))


def _unwrapped(value: Any) -> Any:
    return value.value if type(value) is MaybeUnbound else value


def _is_identical(a: Any, b: Any) -> bool:
    return a is b or (type(a) is not tuple and is_same(a, b))


def _form_of(value: Any, example: Any, join: Join) -> Any:
    if is_number(value):
        number = as_number(value)
        if value_of(number.expr) is None:
            return _NumberForm(number.kinds, frozenset([dtype_of(number.expr)]), ())
        return _NumberForm(number.kinds, frozenset(), (number.expr,))
    if type(value) is tuple and type(example) is tuple and len(value) == len(example):
        return tuple(_form_of(*pair, join) for pair in zip(value, example))
    if not isinstance(value, Array) or not isinstance(example, Array):
        return _Same(value)
    proves = builder().prover.proves

    def varies(a: Expr, b: Expr) -> bool:
        is_early = all(x.number < join.first or x.example is not None for x in variables_of(b))
        return not is_early or (a != b and not proves(join.facts, Guarding.ANY, a - b, b - a))

    if value.ndim != example.ndim:
        raise Conflict("has arrays of different ranks")
    varying = tuple(map(varies, value.extents, example.extents))
    has_unit_stride = value.window.strides[-1:] == (1,)
    return _ArrayForm(value.dtype, varying, value.is_contiguous, has_unit_stride, value.is_writable)


def _widened(a: Any, b: Any) -> Any:
    if type(a) is not type(b) or (isinstance(a, _Same) and not _is_identical(a.value, b.value)):
        raise Conflict("has different kinds of values on different paths")
    if isinstance(a, _Same):
        return a
    if isinstance(a, tuple):
        return tuple(map(_widened, a, b))
    if isinstance(a, _NumberForm):
        constants = tuple(dict.fromkeys(a.constants + b.constants))
        return _NumberForm(in_order(a.kinds + b.kinds), a.dtypes | b.dtypes, constants)
    if a.dtype != b.dtype or len(a.varying) != len(b.varying):
        raise Conflict(f"is an array of {a.dtype} on one path, and of {b.dtype} on another")
    return _ArrayForm(
        a.dtype,
        tuple(map(max, a.varying, b.varying)),
        a.is_dense and b.is_dense,
        a.has_unit_stride and b.has_unit_stride,
        a.is_writable and b.is_writable,
    )


def _is_like(a: Any, b: Any) -> bool:
    if isinstance(a, _NumberForm):
        return (a.kinds, a.carrier) == (b.kinds, b.carrier)
    return all(map(_is_like, a, b)) if type(a) is tuple else isinstance(a, _Same) or a == b


def _move(edge: Edge, form: Any, target: Any, value: Any) -> None:
    move = edge.move
    if isinstance(form, _Same):
        return
    if isinstance(form, tuple):
        for parts in zip(form, target, [MISSING] * len(form) if value is MISSING else value):
            _move(edge, *parts)
    elif isinstance(form, _NumberForm):
        number = as_number(form.kinds[0](0) if value is MISSING else value)
        move.values[target.expr] = cast(number.expr, form.carrier)
        if isinstance(target.tag, Var):
            move.values[target.tag] = tag_among(number, form.kinds)
        if (is_exact := fits_carrier(number.expr, form.carrier)) != TRUE:
            failure = beyond_native("a variable that may be a float has a huge integer")
            edge.block.insert(edge.block.index(move), Check(is_exact, failure, line=move.line))
    elif value is MISSING:
        target.buffer.sources.append(target.buffer)
    else:
        pointer, window = target.buffer, value.window
        pointer.sources.append(value.buffer)
        move.pointers[pointer] = window
        move.values |= {
            a: b for a, b, varies in zip(pointer.shape, window.shape, form.varying) if varies
        }
        if not form.is_dense:
            move.values |= {a: b for a, b in zip(pointer.strides, window.strides) if a != 1}
