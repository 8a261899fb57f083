"""Sums over weights that are packed several to a word: a work-item decodes a vector of words."""

from __future__ import annotations

from collections.abc import Sequence

import pymbolic.primitives as p

from polyfuse.ir.expressions import free_names, is_integer, walk
from polyfuse.schedule import directives
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.splitting import Part, Splitter
from polyfuse.transform import add_prefetch

PACKED_LANES = 4
_MOST_FIELDS = 8


def values_per_word(nest: LoopNest, iname: str) -> int:
    """How many neighbouring iterations decode one element, as with `w[k//2]`."""
    divisors = [
        node.denominator
        for use in nest.elements
        if (axis := nest.unit_axis(use.array)) is not None and axis < len(use.index)
        for node in walk(use.index[axis])
        if isinstance(node, p.FloorDiv) and node.numerator == p.Variable(iname)
    ]
    return min((n for n in divisors if is_integer(n) and n <= _MOST_FIELDS), default=1)


def has_fields(nest: LoopNest, depth: Sequence[str]) -> bool:
    """Whether the last two loops of a sum go along a matrix's words, and over the fields of one."""
    if len(depth) < 2 or not nest.independent or not all(map(nest.is_fixed, depth[-2:])):
        return False
    words, fields = depth[-2:]
    count = nest.total_trips([words])
    has_more = len(depth) > 2 or count > PACKED_LANES
    if count % PACKED_LANES or not has_more or nest.total_trips([fields]) > _MOST_FIELDS:
        return False
    uses = nest.elements
    return any(nest.runs_along(x.node, words) and fields not in free_names(x.index) for x in uses)


def share_fields(splitter: Splitter, nest: LoopNest, depth: Sequence[str], width: int) -> None:
    """Let `width` work-items share a sum for which `has_fields` holds."""
    *groups, words, fields = depth
    parts = splitter.split(words, Part("vector"), Part("word", PACKED_LANES))
    (word,) = parts["word"]
    # The other operand was reshaped to match the fields, so its elements lie along both loops.
    uses = nest.found_in(splitter.kernel).elements
    _load_vectors(
        splitter, [x.array for x in uses if fields in free_names(x.index)], [word, fields]
    )
    shared = splitter.join([*groups, *parts["vector"]])
    splitter.split(shared, Part("sweep"), Part("step", 2, "unr"), Part("item", width, "l.0"))
    splitter.tags |= {word: "vec", fields: "unr"}
    splitter.kernel = directives.nested(splitter.kernel, [fields, word])


def unpack(splitter: Splitter, nest: LoopNest, run: str, fields: int) -> None:
    """`run` goes over the values of a vector of words, and over what those meet."""
    uses = nest.found_in(splitter.kernel).elements
    _load_vectors(splitter, [x.array for x in uses if nest.runs_along(x.node, run)], [run])
    parts = splitter.split(run, Part("word", PACKED_LANES, "vec"), Part("value", fields, "unr"))
    splitter.kernel = directives.nested(splitter.kernel, [*parts["value"], *parts["word"]])


def _load_vectors(splitter: Splitter, names: Sequence[str], inames: Sequence[str]) -> None:
    whole = splitter.kernel.nest
    loops = next(s.loops for s in whole.statements if inames[0] in s.loops)
    outer = ",".join(loops[: loops.index(inames[0])])
    for name in dict.fromkeys(name for name in names if name not in whole.written):
        before = splitter.kernel
        splitter.kernel = add_prefetch(before, name, ",".join(inames), fetch_outer_inames=outer)
        copying = directives.new_loops(before, splitter.kernel)
        splitter.tags |= {splitter.join(copying): "vec"} if copying else {}
