"""A segment's statements, much as Python would spell them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from textwrap import indent

from pytools import UniqueNameGenerator

from polyfuse.imperative.ir import statements as ir
from polyfuse.imperative.ir.buffers import Buffer
from polyfuse.imperative.ir.expressions import Apply, Const, Expr, Load, Polynomial, Var

_LEVELS = (
    {"less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
    | {"equal": "==", "not_equal": "!="},
    {"bitwise_or": "|"},
    {"bitwise_and": "&"},
    {"add": "+", "subtract": "-"},
    {"multiply": "*", "divide": "/", "floor_divide": "//", "remainder": "%"},
)
"""From the loosest binding to the tightest."""
_OPERATORS = {name: (n, sign) for n, level in enumerate(_LEVELS) for name, sign in level.items()}
_SUM, _PRODUCT = _OPERATORS["add"][0], _OPERATORS["multiply"][0]


def as_python(block: Sequence[ir.StructuredStatement]) -> str:
    return _Printer().block(block)


class _Printer:
    def __init__(self) -> None:
        self._fresh = UniqueNameGenerator()
        self._names: dict[Var | Buffer, str] = {}

    def _name(self, item: Var | Buffer) -> str:
        if item not in self._names:
            self._names[item] = self._fresh(getattr(item, "title", "") or item.stem)
        return self._names[item]

    def block(self, block: Sequence[ir.StructuredStatement]) -> str:
        return "\n".join(line for statement in block for line in self._lines(statement))

    def _lines(self, statement: ir.StructuredStatement) -> Iterator[str]:
        if heading := self._heading(statement):
            yield heading
        for position, block in enumerate(statement.blocks):
            if (text := self.block(block)) or not position:
                yield from ["else:"] * position
                yield indent(text or "pass", "    ")

    def _heading(self, it: ir.StructuredStatement) -> str:
        show = self.expression
        if isinstance(it, ir.For):
            ends = ", ".join(map(show, [it.stop] if it.start == 0 else [it.start, it.stop]))
            return f"for {show(it.counter)} in range({ends}):" + "  # shared" * (
                it.work is not None
            )
        if isinstance(it, ir.Let | ir.ArrayStore):
            return f"{show(it.target or it.assigned[0])} = {show(it.value)}"
        if isinstance(it, ir.Accumulate):
            return f"{show(it.total)} = {show(Apply(it.name, it.total.dtype, [it.total, it.term]))}"
        if isinstance(it, ir.Move):
            pairs = [(show(variable), show(value)) for variable, value in it.values.items()]
            pairs += ((self._name(a), self._name(b.first.buffer)) for a, b in it.pointers.items())
            return " = ".join(map(", ".join, zip(*pairs)))
        if isinstance(it, ir.Allocate):
            return f"{self._name(it.buffer)} = empty([{', '.join(map(show, it.buffer.shape))}])"
        if isinstance(it, ir.Check | ir.If):
            return f"{'if' if it.blocks else 'assert'} {show(it.condition)}{':' * bool(it.blocks)}"
        if isinstance(it, ir.Jump):
            return f"goto({it.label.name})"
        plain = {
            ir.EndlessLoop: "while True:",
            ir.Exit: "return",
            ir.KernelLaunch: "if not launched():",
        }
        return "" if isinstance(it, ir.Release | ir.Clobber) else plain.get(type(it), it.heading())

    def expression(self, expr: Expr, least: int = 0) -> str:
        """It gets parentheses if it binds less tightly than `least`."""
        if isinstance(expr, int | Const):
            return repr(getattr(expr, "value", expr))
        if isinstance(expr, Var):
            return self._name(expr)
        if isinstance(expr, Load):
            return f"{self._name(expr.buffer)}[{', '.join(map(self.expression, expr.operands))}]"
        if isinstance(expr, Polynomial):
            level, text = _SUM if len(expr.terms) > 1 else _PRODUCT, self._polynomial(expr)
        elif isinstance(expr, Apply) and expr.name in _OPERATORS:
            (level, sign), (left, right) = _OPERATORS[expr.name], expr.operands
            text = f"{self.expression(left, level)} {sign} {self.expression(right, level + 1)}"
        else:
            name = getattr(expr, "name", "")
            operands = ", ".join(map(self.expression, expr.operands))
            return f"{expr.dtype if name == 'cast' else name}({operands})"
        return f"({text})" if level < least else text

    def _polynomial(self, expr: Polynomial) -> str:
        text = ""
        for atoms, factor in sorted(
            expr.terms.items(), key=lambda term: (not term[0], term[1] < 0)
        ):
            parts = [self.expression(atom, _PRODUCT + 1) for atom in atoms]
            parts = parts if parts and abs(factor) == 1 else [str(abs(factor)), *parts]
            text += f" {'-' if factor < 0 else '+'} {'*'.join(parts)}"
        return text[3:] if text.startswith(" +") else f"-{text[3:]}"
