"""Reads of a temporary's elements that nothing has written.

Where such a read is sure to happen and to reach an output, the call is refused. Where data
decides, the temporary starts as zeros. A copy that nothing uses, such as a tile's padding, is
neither.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from polyfuse.analysis.accesses import Access, Model, Relation
from polyfuse.analysis.checker.liveness import live_instances
from polyfuse.analysis.dataflow import sources, unwritten
from polyfuse.analysis.sizes import evaluate
from polyfuse.ir import limits, regions
from polyfuse.ir.expressions import Expr, element
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest, is_set_first
from polyfuse.ir.regions import OUT
from polyfuse.ir.statements import Statement


@dataclass(frozen=True)
class UnsetRead:
    condition: Expr
    """On the sizes at which it happens."""
    text: str
    array: str
    index: tuple[Expr, ...]
    """The first element that is not set, in terms of the sizes."""

    def message(self, sizes: Mapping[str, int] | None = None) -> str:
        index = self.index if sizes is None else [evaluate(i, sizes) for i in self.index]
        place = show(element(self.array, index))
        return f"`{self.text}` is read before it is set: nothing has written {place}"


def unset_reads(nest: Nest) -> list[UnsetRead]:
    """The reads of unset elements that reach an output whatever the data."""
    model, found = Model.of(nest), []
    with limits.analysis_budget("Finding reads of unset temporaries"):
        for read, missing in _doubtful_reads(model):
            if not read.exact:
                continue
            for _, relation in sources(model, read).since:
                missing = missing.subtract_domain(relation.domain())
            missing = _reaching_an_output(model, read.statement, missing.reverse(), set())
            if missing is not None:
                found.append(_described(nest, read, missing))
    return found


def needing_zeros(nest: Nest) -> list[str]:
    """The temporaries whose contents before the first write may matter."""
    model, names = Model.of(nest), dict[str, None]()
    with limits.analysis_budget("Finding reads of unset temporaries"):
        for read, missing in _doubtful_reads(model):
            live = live_instances(model) if read.array not in names else None
            if live is None or not missing.intersect_domain(live[read.statement]).is_empty():
                names[read.array] = None
    return list(names)


def _doubtful_reads(model: Model) -> list[tuple[Access, Relation]]:
    """Each read that may find an element unset, with those instances and elements."""
    if "unset" not in model.flows:
        nest = model.nest
        reads = (
            access
            for name, temporary in nest.kernel.temporary_variables.items()
            if temporary.initializer is None
            and nest.users[name]
            and not is_set_first(nest, name, nest.users[name])
            for user in nest.users[name]
            for access in model.accesses(user)
            if access.array == name and not access.is_write
        )
        pairs = ((read, unwritten(model, read)) for read in reads)
        model.flows["unset"] = [pair for pair in pairs if not pair[1].is_empty()]
    return model.flows["unset"]


def _reaching_an_output(
    model: Model, statement: Statement, used: Relation, seen: set[Statement]
) -> Any:
    """Of the elements that `used` relates to instances, some that are sure to reach an output."""
    if used.is_empty() or statement in seen:
        return None
    if statement.writes not in model.nest.temporaries:
        return used.domain()
    seen.add(statement)
    for reader, flow in _sure_readers(model, statement):
        found = _reaching_an_output(model, reader, used.apply_range(flow.reverse()), seen)
        if found is not None:
            return found
    return None


def _sure_readers(model: Model, writer: Statement) -> Iterator[tuple[Statement, Relation]]:
    for read in model.by_array[writer.writes or ""]:
        if read.is_write or not read.exact:
            continue
        found = sources(model, read, reassociate=True)
        for write, flow in found.writes:
            if write.statement is writer and write.exact:
                for other, changed in found.since:
                    flow = flow if other.accumulates else flow.subtract_domain(changed.domain())
                yield read.statement, flow


def _described(nest: Nest, read: Access, elements: Any) -> UnsetRead:
    elements = elements.project_out(OUT, 0, len(nest.private_axes[read.array]))
    first = elements.lexmin()
    index = tuple(regions.to_expression(first.dim_min(axis)) for axis in range(first.dim(OUT)))
    return UnsetRead(regions.to_condition(elements.params()), show(read.node), read.array, index)
