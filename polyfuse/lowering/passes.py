"""The passes that take a checked nest to launches, in order.

Each takes an immutable value and the `Context`, and returns a new value. With POLYFUSE_PRINT_PASSES
set, the code after each is printed to stderr.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from polyfuse.analysis.types.inference import Types
from polyfuse.analysis.types.marks import at_types
from polyfuse.ir import limits
from polyfuse.ir.listing import format_nest
from polyfuse.ir.nest import Nest
from polyfuse.ir.parallel.reductions import lower_parallel_reductions
from polyfuse.lowering.grids import build_grids
from polyfuse.lowering.if_conversion import with_selects
from polyfuse.lowering.lane_indices import with_plain_lane_indices
from polyfuse.lowering.launches import place_temporaries, split_launches
from polyfuse.lowering.lowered import Context, LoweredNest
from polyfuse.lowering.ordered_sums import with_ordered_sums
from polyfuse.lowering.register_accumulators import with_register_accumulators
from polyfuse.lowering.wide_fields import with_wide_fields
from polyfuse.lowering.zero_fill import with_zero_fills
from polyfuse.target import Target

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Pass(NamedTuple, Generic[_In, _Out]):
    name: str
    run: Callable[[_In, Context], _Out]


def _rewriting(name: str, function: Callable[[Nest], Nest]) -> Pass[Nest, Nest]:
    return Pass(name, lambda nest, _: function(nest))


def _at_call(name: str, function: Callable[[Nest, Types], Nest]) -> Pass[Nest, Nest]:
    return Pass(name, lambda nest, known: function(nest, known.types) if known.types else nest)


def _parallel_reductions(nest: Nest, context: Context) -> Nest:
    return lower_parallel_reductions(nest, context.target.warp_size)


PASSES: tuple[Pass[Any, Any], ...] = (
    # Nest to Nest. The interpreter can run each result, on a target without warps.
    _at_call("resolve_marks", at_types),
    _at_call("ordered_sums", with_ordered_sums),
    _rewriting("zero_fill", with_zero_fills),
    _rewriting("if_conversion", with_selects),
    _rewriting("lane_indices", with_plain_lane_indices),
    _at_call("wide_fields", with_wide_fields),
    Pass("parallel_reductions", _parallel_reductions),
    _rewriting("register_accumulators", with_register_accumulators),
    # Nest to Launches, to PlacedLaunches, to LoweredNest.
    Pass("split_launches", split_launches),
    Pass("place_temporaries", place_temporaries),
    Pass("build_grids", build_grids),
)


def run_passes(context: Context) -> Iterator[tuple[str, Any]]:
    """Each pass's name and result."""
    value: Any = context.nest
    for name, run in PASSES:
        value = run(value, context)
        yield name, value


def lower(nest: Nest, target: Target, types: Types | None = None) -> LoweredNest:
    with limits.analysis_budget("Planning the launches"):
        for name, value in run_passes(Context(nest, target, types)):
            if os.environ.get("POLYFUSE_PRINT_PASSES"):
                text = format_nest(value) if isinstance(value, Nest) else value
                print(f"# {nest.kernel.name} after {name}\n{text}\n", file=sys.stderr)
    return value
