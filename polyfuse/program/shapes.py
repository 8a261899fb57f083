"""The sizes of every call and the shape of every array, from the arguments of a program."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyfuse.errors import ArgumentError
from polyfuse.program.flow import CallSite, Flow
from polyfuse.runtime.binding import declared_placement, solve_placed
from polyfuse.runtime.layouts import Placement
from polyfuse.runtime.symbols import traced_value


class Shapes:
    """Sizes belong to a call: two calls of a kernel may each have their own `n`."""

    def __init__(self, flow: Flow, values: Mapping[str, Any]) -> None:
        self._values = values
        self._solved: dict[Any, dict[str, int]] = {}
        self.placements = {name: declared.placement for name, declared in flow.declared.items()}
        """Of each array, when it is stored plainly."""
        for name in flow.interface.arrays:
            if name in values:
                self._place(name, Placement.of(values[name]))
        self.sizes: dict[CallSite, dict[str, int]] = {}
        for site in flow.sites:
            with site.blamed():
                self.sizes[site] = self._solve(site)
            for use in site.uses:
                if use.array not in self.placements:
                    place = declared_placement(
                        site.callee.parameters, use.argument, self.sizes[site]
                    )
                    self.placements[use.array] = place

    def _place(self, name: str, given: Placement) -> None:
        declared = self.placements.setdefault(name, given).with_numbers(traced_value)
        axes = zip(given.shape, given.strides, declared.strides)
        if (given.shape, given.offset) != (declared.shape, declared.offset) or any(
            length > 1 and stride != other for length, stride, other in axes
        ):
            raise ArgumentError(
                f"The program was traced for {name!r} with shape {declared.shape} and strides "
                f"{declared.strides}, not {given.shape} and {given.strides}. Call the function."
            )

    def _solve(self, site: CallSite) -> dict[str, int]:
        callee, values = site.callee, self._values
        if site.is_traced:
            return {name: site.numbers[name] for name in site.sizes}
        placed = {
            use.argument: self.placements[use.array]
            for use in site.uses
            if use.array in self.placements
        }
        given = {own: values[name] for own, name in site.scalars.items() if name in values}
        given |= site.numbers
        given = {name: value for name, value in given.items() if name in site.sizes}
        # 2.0 equals 2, but is no size.
        key = (callee, *placed.items(), *((n, type(value), value) for n, value in given.items()))
        if key not in self._solved:
            sizes = solve_placed(callee.parameters, placed, given)
            callee.requirements.check(sizes)
            self._solved[key] = sizes
        return self._solved[key]
