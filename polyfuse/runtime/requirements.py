"""What a call must satisfy before it may run, in a form that needs no isl to check."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain

from polyfuse.analysis import dataflow
from polyfuse.analysis.bounds import out_of_bounds
from polyfuse.analysis.sizes import describe, evaluate
from polyfuse.analysis.unset import UnsetRead, unset_reads
from polyfuse.errors import ArgumentError
from polyfuse.ir import limits, regions
from polyfuse.ir.expressions import Expr, free_names
from polyfuse.ir.nest import Nest
from polyfuse.runtime.arguments import Parameters


@dataclass(frozen=True)
class Requirements:
    assumptions: tuple[Expr, ...]
    out_of_bounds: tuple[tuple[str, Expr], ...]
    """Messages, each with the condition on the sizes under which it applies."""
    unset: tuple[UnsetRead, ...]
    updated: frozenset[str]
    """The outputs whose values before the call matter."""
    zeroed: frozenset[str]
    """The outputs that start as zeros if the call allocates them."""

    @staticmethod
    @limits.analysis_budget("Finding what a call must satisfy")
    def of(nest: Nest, parameters: Parameters) -> Requirements:
        assumed = regions.to_condition(nest.assumptions)
        is_conjunction = nest.assumptions.n_basic_set() == 1 and hasattr(assumed, "children")
        read = {name for name in nest.outputs if dataflow.reads_initial_value(nest, name)}
        partial = {name for name in nest.outputs if not dataflow.writes_every_element(nest, name)}
        return Requirements(
            assumed.children if is_conjunction else (assumed,),
            tuple((text, regions.to_condition(sizes)) for text, sizes in out_of_bounds(nest)),
            tuple(unset_reads(nest)),
            frozenset(name for name in read if parameters.arrays[name].is_input),
            frozenset(read | partial),
        )

    def check(self, sizes: Mapping[str, int]) -> None:
        for assumption in self.assumptions:
            if not evaluate(assumption, sizes):
                values = describe(sizes, free_names(assumption))
                raise ArgumentError(
                    f"The kernel assumes {spell_condition(assumption)}, but {values}."
                )
        unset = (
            (read.message(sizes), True) for read in self.unset if evaluate(read.condition, sizes)
        )
        for message, condition in chain(self.out_of_bounds, unset):
            if evaluate(condition, sizes):
                values = f" with {describe(sizes)}" if sizes else ""
                raise ArgumentError(f"{message.rstrip('.')}{values}.")


def spell_condition(condition: Expr) -> str:
    """A condition as a user would write it: isl turns `n mod 4 = 0` into `n == 4*(n // 4)`."""
    text = str(regions.to_region(condition))
    text = text[text.index(":") + 1 : text.rindex("}")].strip()
    return re.sub(r"\((\w+)\)", r"\1", text)
