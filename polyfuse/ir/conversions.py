"""Marks that keep the meaning of a value which a transform has moved into another expression.

They are `CommonSubexpression` nodes, which loopy's transforms pass along.
"""

from __future__ import annotations

import pymbolic.primitives as p

from polyfuse.ir.expressions import Expr, rewrite, walk

_INDEX, _LIKE, _OPAQUE = "index", "like ", "opaque"


def as_value(expr: Expr) -> Expr:
    """`expr`, computed as it would be for a temporary, wherever it stands.

    Its integers are not widened in a subscript, and its sign makes no subtraction of a sum.
    """
    return p.CommonSubexpression(expr)


def as_index(expr: Expr) -> Expr:
    """`expr`, computed as it would be in a subscript. The result has the type of an iname."""
    return p.CommonSubexpression(expr, _INDEX)


def as_stored(label: str, expr: Expr) -> Expr:
    """`as_value(expr)`, converted to the type of the variable with the tag `TypeLabel(label)`.

    With no label, that is the type of a new array: it is not weak, and a float16 is rounded.
    """
    return p.CommonSubexpression(expr, _LIKE + label)


def as_opaque(expr: Expr) -> Expr:
    """`as_value(expr)`, in a vector of int32 that the device's compiler may not look into."""
    return p.CommonSubexpression(expr, _OPAQUE)


def is_opaque(expr: Expr) -> bool:
    return is_mark(expr) and expr.prefix == _OPAQUE


def is_negative_product(expr: Expr) -> bool:
    """Whether it is spelled like `-x` or `-2*x`, which a sum would subtract."""
    return isinstance(expr, p.Product) and type(expr.children[0]) is int and expr.children[0] < 0


def is_mark(expr: Expr) -> bool:
    return isinstance(expr, p.CommonSubexpression)


def has_marks(expr: Expr) -> bool:
    return any(map(is_mark, walk(expr)))


def unmarked(expr: Expr) -> Expr:
    return rewrite(expr, lambda node: unmarked(node.child) if is_mark(node) else None)


def is_index_mark(expr: Expr) -> bool:
    return is_mark(expr) and expr.prefix == _INDEX


def label_of(expr: Expr) -> str | None:
    """The label, if `expr` is from `as_stored`."""
    prefix = (expr.prefix or "") if is_mark(expr) else ""
    return prefix.removeprefix(_LIKE) if prefix.startswith(_LIKE) else None
