"""A kernel's work as launches: the planner's result, and the source writer's input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from polyfuse.kernel.expressions import Expr
from polyfuse.kernel.nest import Nest, Node


@dataclass(frozen=True)
class Axis:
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

    axes: tuple[Axis, ...]
    body: tuple[Node, ...]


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


@dataclass(frozen=True)
class Plan:
    nest: Nest
    """The statements of all grids, with the temporaries that planning added. Its `integers`
    include the axes' names."""
    schedule: tuple[Grid | Repeat, ...]
    storage: Mapping[str, Storage]


def is_persistent(grid: Grid, kind: str) -> bool:
    """On a CPU, a few started groups loop over the logical ones: a group costs far more there."""
    return kind == "cpu" and bool(grid.axes) and all(a.tag.startswith("g.") for a in grid.axes)
