"""Finding out where a foreign transform's instructions come from.

Each instruction gets a condition `<serial> != 0 or i != 0 or j != 0`, and each reduction's body
one too. These are always true and have known types, so loopy carries them along and rewrites them:
after a split, one reads `<serial> != 0 or i_inner + 16*i_outer != 0 or j != 0`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import MultiAssignmentBase, Reduction, ValueArg
from polyfuse.analysis.checker.origins import Origin
from polyfuse.ir.expressions import Expr, is_constant, is_integer, rewrite, walk
from polyfuse.ir.instructions import Instruction, expressions_of, map_expressions, written_names

_FIRST_SERIAL = 1_987_000_000


@dataclass(frozen=True)
class _Mark:
    instruction: Instruction
    names: Sequence[str]
    is_reduction: bool


class Markers:
    """`marked` is a loopy kernel with markers. The methods read what a transform made of it."""

    def __init__(self, kernel: Any) -> None:
        self._marks: list[_Mark] = []
        self._scalars = [arg.name for arg in kernel.args if isinstance(arg, ValueArg)]
        self.marked = kernel.copy(instructions=[self._mark(insn) for insn in kernel.instructions])

    def _marker(self, insn: Instruction, names: Sequence[str], is_reduction: bool) -> Expr:
        self._marks.append(_Mark(insn, names, is_reduction))
        serial = _FIRST_SERIAL + len(self._marks) - 1
        return p.LogicalOr(
            tuple(p.Comparison(v, "!=", 0) for v in (serial, *map(p.Variable, names)))
        )

    def _mark(self, insn: Instruction) -> Instruction:
        def rule(node: Expr) -> Expr | None:
            if not isinstance(node, Reduction):
                return None
            body = rewrite(node.expr, rule)
            marker = self._marker(insn, node.inames, True)
            if isinstance(body, tuple):
                return replace(node, expr=(p.If(marker, body[0], 0), *body[1:]))
            return replace(node, expr=body if node.is_tuple_typed else p.If(marker, body, 0))

        if not isinstance(insn, MultiAssignmentBase):
            return insn
        marker = self._marker(insn, [*sorted(insn.within_inames), *self._scalars], False)
        marked = map_expressions(insn, lambda expr: rewrite(expr, rule))
        return marked.copy(predicates=marked.predicates | {marker})

    def _found(self, insn: Instruction, kernel: Any) -> Iterator[tuple[_Mark, dict[str, Expr]]]:
        for node in walk(expressions_of(insn, kernel.substitutions)):
            serial = (
                getattr(node.children[0], "left", None) if isinstance(node, p.LogicalOr) else None
            )
            if is_integer(serial) and 0 <= serial - _FIRST_SERIAL < len(self._marks):
                mark = self._marks[serial - _FIRST_SERIAL]
                yield mark, {n: test.left for n, test in zip(mark.names, node.children[1:])}

    def origins(self, kernel: Any) -> dict[str, Origin]:
        result: dict[str, Origin] = {}
        for insn in kernel.instructions:
            found = list(self._found(insn, kernel))
            # Loopy copies conditions to the statements that it adds, so a marker alone says little.
            own = [
                mark.instruction
                for mark, _ in found
                if not mark.is_reduction
                and (
                    mark.instruction.id == insn.id
                    or written_names(mark.instruction) == written_names(insn)
                )
            ]
            if own:
                values = [v for mark, v in found if mark.instruction is own[0]]
                inames = {n: e for v in values for n, e in v.items() if n not in self._scalars}
                result[insn.id] = Origin(own[0].id, inames)
        return result

    def fixed_scalars(self, kernel: Any) -> Mapping[str, Any]:
        """The scalar arguments that the transform replaced by constants."""
        return {
            name: value
            for insn in kernel.instructions
            for _, values in self._found(insn, kernel)
            for name, value in values.items()
            if name in self._scalars and name not in kernel.arg_dict and is_constant(value)
        }
