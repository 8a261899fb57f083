"""isl's scheduler, for the skewed and shifted loops that can be tiled together."""

from __future__ import annotations

from functools import reduce
from itertools import product
from typing import Any

import islpy as isl

from polyfuse.ir import limits
from polyfuse.ir.expressions import Expr
from polyfuse.ir.regions import IN, OUT
from polyfuse.schedule.polyhedral.partial_schedule import DependenceGraph, Group, InstanceSet, Row

_LARGEST_COEFFICIENT = 8


def outermost_band(
    graph: DependenceGraph, group: Group, *, with_parallel_loop: bool = False
) -> list[Row]:
    """Rows that are each legal as the next loop, and so in any order and in tiles.

    It raises `LimitError` if isl spends more than the scheduler's allowance.
    """
    names = {subset: f"S{number}" for number, subset in enumerate(group)}
    validity = proximity = isl.UnionMap("{}")
    with limits.allowance("isl's scheduler", limits.MAX_SCHEDULER_OPERATIONS):
        for a, b in product(group, group):
            for found in graph.between(a, b):
                relation = found.relation.set_tuple_name(IN, names[a]).set_tuple_name(OUT, names[b])
                # Sums keep their order too, or two tiles of one wave might add to one element.
                validity = validity.union(relation)
                # Later uses of an element follow from the next one, and would hide its distance.
                proximity = proximity.union(relation.lexmin())
        instances = [subset.instances.set_tuple_name(names[subset]) for subset in group]
        domain = reduce(isl.UnionSet.union, map(isl.UnionSet.from_set, instances))
        context = isl.DEFAULT_CONTEXT
        context.set_schedule_whole_component(1)
        context.set_schedule_outer_coincidence(int(with_parallel_loop))
        context.set_schedule_max_coefficient(_LARGEST_COEFFICIENT)
        constraints = isl.ScheduleConstraints.on_domain(domain).set_validity(validity.coalesce())
        constraints = constraints.set_coincidence(validity).set_proximity(proximity)
        try:
            band = constraints.compute_schedule().get_root().child(0)
        except isl.Error as error:
            # The written order may itself need coefficients beyond the bound, or strides.
            if "unable to carry" not in str(error):
                raise
            return []
    if band.get_type() != isl.schedule_node_type.band:
        return []
    functions = band.band_get_partial_schedule()
    return [
        [_expression(functions.get_at(level), *pair) for pair in zip(group, instances)]
        for level in range(band.band_n_member())
    ]


def _expression(function: Any, subset: InstanceSet, instances: Any) -> Expr:
    space = instances.get_space().from_domain().add_dims(OUT, 1)
    (_, aff), *_ = function.extract_pw_aff(space.align_params(function.get_space())).get_pieces()
    return subset.expression(aff)
