"""Sums that a call's types forbid to reassociate, such as an integer's of fractions."""

from __future__ import annotations

from dataclasses import replace

from polyfuse.analysis.checker.races import find_races
from polyfuse.analysis.types.assumptions import NO_IDENTITY
from polyfuse.analysis.types.inference import Types, with_call_types
from polyfuse.errors import ArgumentError
from polyfuse.ir.nest import Nest
from polyfuse.ir.tags import is_hardware


def with_ordered_sums(nest: Nest, types: Types) -> Nest:
    """A nest whose analyses know it, if these types make the order of a total's terms matter."""
    ordered = {s.writes for s in nest.statements if s.accumulation and not types.can_reassociate(s)}
    if not ordered:
        return nest
    dtypes = {
        arg.name: type(type_.dtype.type(0).item()) if type_.weak else type_.dtype
        for arg in nest.kernel.args
        if (type_ := types.variables.get(arg.name))
    }
    typed = replace(nest, kernel=with_call_types(nest.kernel, dtypes))
    asserted = {(race.earlier.array, race.loop.iname) for race in find_races(nest)}
    for race in find_races(typed):
        name, iname = race.earlier.array, race.loop.iname
        # A `vec` loop falls back on scalars.
        if name in ordered and is_hardware(nest.tags[iname]) and (name, iname) not in asserted:
            if types.lacks_identity(race.earlier.statement):
                raise ArgumentError(
                    f"{name!r} is {types.storage(name)}, so with the tag {nest.tags[iname]} on "
                    f"{iname}, {NO_IDENTITY}. Make it a bool, or remove the tag."
                )
            raise ArgumentError(
                f"{name!r} is {types.storage(name)}, so it is truncated after each of its terms, "
                f"whose order matters. The tag {nest.tags[iname]} on {iname} does not keep it. "
                "Make it a float, cast the terms as in int64(...), or remove the tag."
            )
    return typed
