"""`np.array([f(x) for x in items])` as a loop that fills the array, for any number of items."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from polyfuse.imperative.ir.blocks import allocated_in, walk, written_in
from polyfuse.imperative.ir.expressions import variables_of
from polyfuse.imperative.ir.statements import StructuredStatement
from polyfuse.imperative.ops.builtins import CountedItems, Method
from polyfuse.imperative.python.names import own_nodes
from polyfuse.imperative.values.arrays import as_array, empty, fill
from polyfuse.imperative.values.builder import Unsupported, builder
from polyfuse.imperative.values.symbolic import Array, is_number, number

_ITEMS, _STORE, _PLACE = "_polyfuse_items", "_polyfuse_store", "_polyfuse_place"


class NeedsAList(BaseException):
    """The items differ in type or shape, or may change before the array is made."""


def is_an_array_of_items(function: Any, call: ast.Call) -> bool:
    is_array = function is np.array or function is np.asarray
    node = call.args[0] if is_array and len(call.args) == 1 and not call.keywords else None
    return (
        isinstance(node, ast.ListComp)
        and [clause.ifs for clause in node.generators] == [[]]
        and not any(isinstance(each, ast.NamedExpr) for each in own_nodes(node))
    )


@lru_cache(maxsize=1024)
def filling_definition(node: ast.ListComp) -> ast.FunctionDef:
    """It takes pairs of a place and an item, and a function that stores a value in a place."""
    target = ast.Tuple([ast.Name(_PLACE, ast.Store()), node.generators[0].target], ast.Store())
    store = ast.Call(ast.Name(_STORE, ast.Load()), [ast.Name(_PLACE, ast.Load()), node.elt], [])
    loop = ast.For(target, ast.Name(_ITEMS, ast.Load()), [ast.Expr(store)], [])
    parameters = ast.arguments([], [ast.arg(_ITEMS), ast.arg(_STORE)], None, [], [], None, [])
    definition = ast.FunctionDef("array", parameters, [loop], [])
    return ast.fix_missing_locations(ast.copy_location(definition, node))


class Filling:
    """The array is allocated before the loop, once the first value shows its dtype and shape.

    There must be an item.
    """

    def __init__(self, items: CountedItems) -> None:
        build, self._items = builder(), items
        self._block, self._position, self._facts = build.block, len(build.block), build.facts
        self._first_number = next(build.numbers)
        self._length = items.stop - items.start
        self._result: Array | None = None
        self._has_arrays = False

    def run(self, definition: Callable[..., Any]) -> Array:
        items = self._items
        pairs = CountedItems(
            0, self._length, lambda n: (number(n, int), items.item(items.start + n))
        )
        definition(pairs, Method(self._store))
        loop = self._block[self._position :]
        writes_others = not {each.root for each in written_in(loop)} <= allocated_in(walk(loop))
        if self._result is None or (self._has_arrays and writes_others):
            raise NeedsAList
        return self._result

    def _store(self, place: Any, value: Any) -> None:
        self._has_arrays |= not is_number(value)
        try:
            item = as_array(value)
        except Unsupported:
            raise NeedsAList from None
        result = self._result = self._allocated(item) if self._result is None else self._result
        if (item.dtype, item.extents) != (result.dtype, result.extents[1:]):
            raise NeedsAList
        fill(result[place, ...], item.at)

    def _allocated(self, item: Array) -> Array:
        late = (x for x in variables_of(*item.extents) if x.number > self._first_number)
        if any(each.example is None for each in late):
            raise NeedsAList
        build, before = builder(), list[StructuredStatement]()
        with build.inside(before):
            build.facts = self._facts
            result = empty([self._length, *item.extents], item.dtype)
        self._block[self._position : self._position] = before
        return result
