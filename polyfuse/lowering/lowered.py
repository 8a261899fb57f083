"""A kernel's work as launches: the result of lowering, and the code generator's input."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from textwrap import indent

from polyfuse.analysis.types.inference import Types
from polyfuse.ir import tags
from polyfuse.ir.expressions import Expr
from polyfuse.ir.listing import format_nodes, show
from polyfuse.ir.nest import Nest, Node
from polyfuse.target import Target


@dataclass(frozen=True)
class Context:
    """What every pass may know."""

    nest: Nest
    """As it was checked. Its parallel loops are legal."""
    target: Target
    types: Types | None = None
    """None before a call, when a scheduling rule asks whether its result can be launched."""


@dataclass(frozen=True)
class HardwareAxis:
    """A hardware axis. `name` is the id along it: it runs from 0 to `extent` - 1."""

    tag: str
    name: str
    extent: Expr


@dataclass(frozen=True)
class Grid:
    """One launch.

    `body` has no hardware loops, and has every barrier that it needs as a statement. Statements'
    regions and expressions use the axes' names, so a statement that belongs to one group or
    work-item has that in its region. Every work-item must reach every barrier.
    """

    axes: tuple[HardwareAxis, ...]
    body: tuple[Node, ...]
    groups_per_core: int = 0
    """How many groups its schedule counts on sharing a GPU's core. 0 for no demand."""
    warp_size: int = 0
    """The target's, if the body has shuffles."""


@dataclass(frozen=True)
class Repeat:
    """A sequential loop on the host. It includes `last`."""

    iname: str
    first: Expr
    last: Expr
    body: tuple[Grid | Repeat, ...]
    has_work: Expr = True
    """A condition on the sizes, without which nothing in it runs."""


@dataclass(frozen=True)
class Storage:
    """Where a temporary lives. Its accesses have one index per axis of `shape`, in C order."""

    space: str
    """"private", "local", "global" or "constant"."""
    shape: tuple[Expr, ...]
    per_started_group: bool = False
    """Global, in a persistent launch: the writer adds the started group's slice to the address."""
    lane_loop: str | None = None
    """Private to each iteration of this `vec` loop, and used nowhere else."""
    is_shared: bool = False
    """A group's work-items have one copy between them."""

    def __str__(self) -> str:
        return f"{self.space}[{', '.join(map(show, self.shape))}]"


@dataclass(frozen=True)
class LoweredNest:
    nest: Nest
    """The statements of all grids, with the temporaries that lowering added. Its `integers`
    include the axes' names."""
    schedule: tuple[Grid | Repeat, ...]
    storage: Mapping[str, Storage]

    def __str__(self) -> str:
        places = (f"{name}: {storage}" for name, storage in self.storage.items())
        return "\n".join([*places, *self._lines(self.schedule, ())])

    def _lines(self, parts: Iterable[Grid | Repeat], host: tuple[str, ...]) -> Iterator[str]:
        for part in parts:
            if isinstance(part, Grid):
                axes = (f"{axis.name} < {show(axis.extent)} on {axis.tag}" for axis in part.axes)
                yield f"launch({', '.join(axes)}):"
                known = (*host, *(axis.name for axis in part.axes))
                yield indent(format_nodes(self.nest, part.body, known), "    ")
            else:
                yield f"for {part.iname} from {show(part.first)} to {show(part.last)} on the host:"
                inside = self._lines(part.body, (*host, part.iname))
                yield from (indent(text, "    ") for text in inside)


def is_persistent(axes: Collection[str], target: Target) -> bool:
    """On a CPU, a few started groups loop over the logical ones: a group costs far more there."""
    return target.kind == "cpu" and bool(axes) and all(map(tags.is_group, axes))
