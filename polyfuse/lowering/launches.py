"""The passes that divide a nest into launches, and give each temporary its memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from textwrap import indent

from polyfuse.ir.listing import format_nodes
from polyfuse.ir.nest import Nest
from polyfuse.ir.parallel.hardware import in_lockstep
from polyfuse.ir.parallel.launches import LaunchStage, Relaunch, divide, stages_in
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import TypedLike
from polyfuse.ir.variables import declared_dtype
from polyfuse.lowering import recomputation
from polyfuse.lowering.exact_dependences import ExactSyncDependences
from polyfuse.lowering.lowered import Context
from polyfuse.lowering.storage import Placer, TemporaryLayout


@dataclass(frozen=True)
class Launches:
    """No dependence joins two groups of one launch."""

    nest: Nest
    parts: tuple[LaunchStage | Relaunch, ...]
    dependences: ExactSyncDependences
    recomputed: Mapping[str, Statement]
    """The scalars that each work-item computes for itself. Their statements are in no part."""

    def __str__(self) -> str:
        return "\n".join(_lines(self.nest, self.parts))


@dataclass(frozen=True)
class PlacedLaunches:
    launches: Launches
    placements: Mapping[str, TemporaryLayout]

    def __str__(self) -> str:
        places = (f"{name}: {each.storage}" for name, each in self.placements.items())
        return "\n".join([*places, str(self.launches)])


def split_launches(nest: Nest, context: Context) -> Launches:
    recomputed = recomputation.recomputed_scalars(nest)
    dependences = ExactSyncDependences(nest, recomputed)
    body = recomputation.without(in_lockstep(nest, nest.body), recomputed)
    return Launches(nest, divide(body, dependences), dependences, recomputed)


def place_temporaries(launches: Launches, context: Context) -> PlacedLaunches:
    item_bytes = partial(_item_bytes, launches.nest, context)
    stages = stages_in(launches.parts)
    placer = Placer(launches.dependences, stages, launches.recomputed, context.target, item_bytes)
    return PlacedLaunches(launches, placer.place_all())


def _item_bytes(nest: Nest, context: Context, name: str) -> int | None:
    if (array := nest.arrays.get(name)) is None:
        return None
    if (dtype := declared_dtype(array)) is not None:
        return dtype.itemsize
    if context.types and name in context.types.variables:
        return context.types.storage(name).itemsize
    models = array.tags_of_type(TypedLike)
    return next((_item_bytes(nest, context, tag.name) for tag in models), None)


def _lines(nest: Nest, parts: Iterable[LaunchStage | Relaunch]) -> Iterator[str]:
    for part in parts:
        if isinstance(part, LaunchStage):
            yield f"launch:\n{indent(format_nodes(nest, part.body, part.host), '    ')}"
        else:
            yield f"for {part.loop.iname} on the host:"
            yield from (indent(text, "    ") for text in _lines(nest, part.body))
