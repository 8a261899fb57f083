"""Loopy can't compile the marks of `conversions.py`, so each becomes an assumption about types."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from polyfuse.ir.conversions import has_marks, is_index_mark, is_mark, label_of, unmarked
from polyfuse.ir.expressions import Expr
from polyfuse.ir.instructions import map_kernel
from polyfuse.ir.nest import Nest, index_names
from polyfuse.ir.places import Place, conditions_to_stand, rewrite_in_place
from polyfuse.ir.type_tags import EXACT_STORES, Assumes, TypeLabel
from polyfuse.ir.variables import with_variable_tags


def without_marks(entry: Any, nest: Nest) -> Any:
    """`entry`, which was exported from `nest`, with assumptions in the place of its marks."""
    if not has_marks(nest.expressions):
        return entry
    return with_variable_tags(map_kernel(entry, unmarked), _assumptions(nest))


def _assumptions(nest: Nest) -> dict[str, set[Assumes]]:
    found: dict[str, set[Assumes]] = defaultdict(set)

    def note(node: Expr, place: Place) -> None:
        if not is_mark(node):
            return
        place = Place(64) if is_index_mark(node) else place
        conditions = list(conditions_to_stand(unmarked(node.child), place))
        if label := label_of(node):
            labelled = (name for name, v in nest.arrays.items() if TypeLabel(label) in v.tags)
            conditions += [(name, EXACT_STORES) for name in labelled]
        for name, condition in conditions:
            if name not in index_names(nest):
                found[name].add(Assumes(condition, "to_loopy()"))

    rewrite_in_place(nest.expressions, note)
    return found
