"""Structured statements. A variable is assigned in one place, or on the edges of one join."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from textwrap import indent
from typing import Any, NamedTuple, TypeAlias

from polyfuse.imperative.ir.buffers import Buffer, Pointer
from polyfuse.imperative.ir.expressions import (
    BOOL,
    Apply,
    Axis,
    Expr,
    Load,
    Var,
    loads_of,
    totals_in,
    variables_of,
)
from polyfuse.imperative.ir.expressions import walk as walk_expression
from polyfuse.imperative.ir.facts import Facts

Block: TypeAlias = "list[StructuredStatement]"
Rule: TypeAlias = Callable[[Expr], Expr]
IS_RERUN = Apply("is_rerun", BOOL, ())
"""In a shared loop: whether it runs again, in order, to find the state at a failed check."""


class Line(NamedTuple):
    file: str = ""
    number: int = 0

    def __str__(self) -> str:
        return f"{self.file}, line {self.number}"


class ArrayDescriptor(NamedTuple):
    """An array, as it is handed over: its first element, its shape and its strides."""

    first: Load
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]

    @staticmethod
    def of(buffer: Buffer) -> ArrayDescriptor:
        return ArrayDescriptor(Load(buffer, [0] * len(buffer.shape)), buffer.shape, buffer.strides)

    @property
    def expressions(self) -> Sequence[Expr]:
        return (*self.first.operands, *self.shape, *self.strides)


@dataclass(eq=False, repr=False)
class StructuredStatement:
    line: Line = field(default=Line(), kw_only=True)
    facts: Facts = field(default=(), kw_only=True)
    """What holds whenever it is reached."""

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    @property
    def expressions(self) -> Sequence[Expr]:
        """Those that it evaluates itself."""
        return ()

    @property
    def target(self) -> Load | None:
        """The element that it writes."""
        return None

    @property
    def windows(self) -> Sequence[ArrayDescriptor]:
        """The arrays that it hands on whole."""
        return ()

    @property
    def assigned(self) -> Sequence[Var]:
        return ()

    def change(self, rule: Rule) -> None:
        """Replace each of `expressions`."""

    @property
    def loads(self) -> frozenset[Load]:
        return loads_of(*self.expressions)

    @property
    def elements(self) -> frozenset[Load]:
        """Those that it reads or writes."""
        return self.loads | {self.target} if self.target else self.loads

    @property
    def buffers(self) -> list[Buffer]:
        return [each.buffer for each in (*self.elements, *(x.first for x in self.windows))]

    @property
    def all_axes(self) -> list[Axis]:
        """Those of an array statement, and those of its reductions."""
        totals = totals_in(*self.expressions)
        return [*getattr(self, "axes", ()), *(axis for each in totals for axis in each.axes)]

    @property
    def variables(self) -> frozenset[Var]:
        """Those that it reads, with the ones that addresses are computed from."""
        layouts = (x for each in self.buffers for x in each.variables)
        handed = (x for each in self.windows for x in each.expressions)
        return variables_of(*self.expressions, *layouts, *handed)

    def heading(self) -> str:
        raise NotImplementedError

    def __repr__(self) -> str:
        bodies = "\nelse\n".join(indent(listing(block), "    ") for block in self.blocks if block)
        return f"{self.heading()}\n{bodies}".rstrip()


@dataclass(eq=False, repr=False)
class Let(StructuredStatement):
    variable: Var
    value: Expr

    expressions = property(lambda self: (self.value,))
    assigned = property(lambda self: (self.variable,))

    def change(self, rule: Rule) -> None:
        self.value = rule(self.value)

    def heading(self) -> str:
        return f"{self.variable} = {self.value}"


@dataclass(eq=False, repr=False)
class ArrayStore(StructuredStatement):
    """For all points of `axes`, in any order: none reads or writes what another one writes."""

    element: Load
    value: Expr
    axes: Sequence[Axis] = ()

    target = property(lambda self: self.element)
    assigned = property(lambda self: [axis.counter for axis in self.axes])

    @property
    def expressions(self) -> Sequence[Expr]:
        return (self.value, *self.element.operands, *(axis.extent for axis in self.axes))

    def change(self, rule: Rule) -> None:
        self.value = rule(self.value)
        self.element = Load(self.element.buffer, list(map(rule, self.element.operands)))
        self.axes = [Axis(counter, rule(extent)) for counter, extent in self.axes]

    def heading(self) -> str:
        return f"{self.element} = {self.value}" + "".join(f" for {i} < {n}" for i, n in self.axes)


@dataclass(eq=False, repr=False)
class Accumulate(StructuredStatement):
    """A term of a total whose terms may be taken in any order."""

    total: Var
    name: str
    term: Expr

    expressions = property(lambda self: (self.term, self.total))
    assigned = property(lambda self: (self.total,))

    def change(self, rule: Rule) -> None:
        self.term = rule(self.term)

    def heading(self) -> str:
        return f"{self.total} {self.name}= {self.term}"


@dataclass(eq=False, repr=False)
class Allocate(StructuredStatement):
    buffer: Buffer

    expressions = property(lambda self: self.buffer.shape)

    def heading(self) -> str:
        return f"allocate {self.buffer}: {self.buffer.dtype}{list(self.buffer.shape)}"


@dataclass(eq=False, repr=False)
class Release(StructuredStatement):
    buffer: Buffer

    def heading(self) -> str:
        return f"release {self.buffer}"


@dataclass(eq=False, repr=False)
class Move(StructuredStatement):
    """The assignments on an edge of a join, all at once."""

    values: dict[Var, Expr] = field(default_factory=dict)
    pointers: dict[Pointer, ArrayDescriptor] = field(default_factory=dict)

    expressions = property(lambda self: list(self.values.values()))
    windows = property(lambda self: list(self.pointers.values()))
    assigned = property(lambda self: list(self.values))

    def change(self, rule: Rule) -> None:
        self.values = {variable: rule(value) for variable, value in self.values.items()}

    def heading(self) -> str:
        pairs = [*self.values.items(), *((p, f"&{w.first}") for p, w in self.pointers.items())]
        return "; ".join(f"{a} <- {b}" for a, b in pairs)


@dataclass(eq=False, repr=False)
class If(StructuredStatement):
    condition: Expr
    then: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)

    blocks = property(lambda self: (self.then, self.otherwise))
    expressions = property(lambda self: (self.condition,))

    def change(self, rule: Rule) -> None:
        self.condition = rule(self.condition)

    def heading(self) -> str:
        return f"if {self.condition}"


@dataclass(eq=False, repr=False)
class EndlessLoop(StructuredStatement):
    """It ends by a `Jump`."""

    body: Block

    blocks = property(lambda self: (self.body,))

    def heading(self) -> str:
        return "loop"


@dataclass(eq=False, repr=False)
class For(EndlessLoop):
    counter: Var
    start: Expr
    stop: Expr
    is_independent: bool = False
    """No iteration touches memory that another one writes."""
    scattered: Sequence[Buffer] = ()
    """It would be independent if each iteration added to its own copy of these."""
    work: Expr | None = None
    """If its iterations may be shared among the cores: how many operations it takes."""
    saved: Sequence[Buffer] = ()
    """If a check fails while it is shared, these are put back, and it runs again in order."""

    @property
    def trips(self) -> Expr:
        return self.stop - self.start

    @property
    def has_copies(self) -> bool:
        return any(IS_RERUN in walk_expression(*each.expressions) for each in self.body)

    expressions = property(lambda self: (self.start, self.stop))
    assigned = property(lambda self: (self.counter,))

    @property
    def variables(self) -> frozenset[Var]:
        sizes = (extent for each in self.saved for extent in each.shape)
        return variables_of(self.start, self.stop, self.work or 0, *sizes)

    def change(self, rule: Rule) -> None:
        self.start, self.stop = rule(self.start), rule(self.stop)

    def heading(self) -> str:
        kind = "parallel " * (self.work is not None)
        return f"{kind}for {self.counter} in range({self.start}, {self.stop})"


@dataclass(eq=False, repr=False)
class Label(StructuredStatement):
    name: str

    def heading(self) -> str:
        return f"{self.name}:"


@dataclass(eq=False, repr=False)
class Jump(StructuredStatement):
    """Forwards, and out of blocks."""

    label: Label

    def heading(self) -> str:
        return f"jump to {self.label.name}"


class CheckFailure(NamedTuple):
    """`make` gives the exception, from the values of the check."""

    make: Callable[..., BaseException]
    is_pythons: bool = True
    """False if Python would go on, as with an integer of more than 64 bits."""
    is_implied: bool = False
    """A kernel does without the check: it checks its own indices, and has NumPy's arithmetic."""


@dataclass(eq=False, repr=False)
class Check(StructuredStatement):
    condition: Expr
    failure: CheckFailure
    values: Sequence[Expr] = ()

    expressions = property(lambda self: (self.condition, *self.values))

    def change(self, rule: Rule) -> None:
        self.condition, self.values = rule(self.condition), list(map(rule, self.values))

    def heading(self) -> str:
        return f"check {self.condition}"


@dataclass(eq=False, repr=False)
class Handover(StructuredStatement):
    """It gives numbers and then arrays to Python, for `receiver`."""

    receiver: Any
    numbers: Sequence[Expr]
    arrays: Sequence[ArrayDescriptor]

    expressions = property(lambda self: self.numbers)
    windows = property(lambda self: self.arrays)

    def change(self, rule: Rule) -> None:
        self.numbers = list(map(rule, self.numbers))


class Exit(Handover):
    def heading(self) -> str:
        return f"exit with {[*self.numbers, *(each.first.buffer for each in self.arrays)]}"


class KernelCall(Handover):
    """A compiled kernel of the user's. A `Clobber` follows for each array that it writes."""

    def heading(self) -> str:
        return f"call a kernel with {[each.first.buffer for each in self.arrays]}"


@dataclass(eq=False, repr=False)
class Draw(Handover):
    """A random number. `receiver` names its C function, or else the first number points to that."""

    variable: Var

    assigned = property(lambda self: (self.variable,))

    def heading(self) -> str:
        return f"{self.variable} = a random number"


class Append(Handover):
    """An item for a list of Python's, which gets all of its items when the segment ends."""

    def heading(self) -> str:
        return f"append {[*self.numbers, *(each.first.buffer for each in self.arrays)]}"


@dataclass(eq=False, repr=False)
class Clobber(StructuredStatement):
    """It tells the passes that any element of a buffer may have been written."""

    element: Load

    target = property(lambda self: self.element)

    def heading(self) -> str:
        return f"clobber {self.element.buffer}"


@dataclass(eq=False, repr=False)
class KernelLaunch(Handover):
    """A kernel that does what `body` does. It is asked only if the condition holds."""

    condition: Expr
    body: Block

    blocks = property(lambda self: (self.body,))
    expressions = property(lambda self: (*self.numbers, self.condition))

    def heading(self) -> str:
        return f"launch a kernel if {self.condition}, or else"


Assignment: TypeAlias = Let | Move | ArrayStore | Accumulate


def listing(block: Sequence[StructuredStatement]) -> str:
    return "\n".join(filter(None, map(repr, block)))
