"""Reads a kernel's instructions, keeping the `for` blocks that loopy's parser forgets."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import (
    Assignment,
    CallInstruction,
    InstructionBase,
    Optional,
    SubstitutionRule,
    TypeAnnotation,
    syntax,
)
from polyfuse.adapter.callables import SubArrayRef
from polyfuse.errors import KernelError, PolyfuseError, first_line
from polyfuse.frontend.characters import as_ascii
from polyfuse.frontend.parser import parse_expression
from polyfuse.frontend.scalarization import has_known_results
from polyfuse.ir.expressions import (
    Expr,
    conjunction,
    free_names,
    is_named_call,
    is_reference,
    name_of,
    nan_as_number,
    rewrite,
    walk,
)
from polyfuse.ir.functions import ARITIES
from polyfuse.ir.instructions import (
    Instruction,
    as_predicates,
    expressions_of,
    map_expressions,
    sorted_predicates,
    written_names,
)

_CALL = re.compile(r"(?P<lhs>)(?P<rhs>\w+\([^=]*\))\s*(\{(?P<options>.+)\})?")


@dataclass(frozen=True, eq=False)
class ForBlock:
    """One loop of a `for` block."""

    iname: str


@dataclass(eq=False)
class InstructionLine:
    """An instruction, and what the text says about its place."""

    insn: Instruction
    blocks: tuple[ForBlock, ...]
    conditions: tuple[Expr, ...]
    text: str
    duplicates: dict[str, str | None] = field(default_factory=dict)
    """The `dup=` option: inames for which this instruction wants a loop of its own."""


@dataclass(frozen=True)
class _Frame:
    opener: str
    options: dict[str, Any]
    blocks: tuple[ForBlock, ...] = ()
    conditions: tuple[Expr, ...] = ()
    tests: tuple[Expr, ...] = ()
    """The conditions of an `if` and its `elif`s so far."""
    first_line: int = 0


class TextReader:
    """The `lines`, `rules` and `declared` temporaries of a kernel's instructions."""

    def __init__(self, instructions: Any) -> None:
        self.lines: list[InstructionLine] = []
        self.rules: dict[str, Any] = {}
        self.declared: dict[str, Any] = {}
        self._stack = [_Frame("", syntax.get_default_insn_options_dict())]
        pieces = list(_logical_lines(instructions))
        taken = set(re.findall(r"\bcondition_\d+", " ".join(map(str, pieces))))
        self._flags = (name for n in count() if (name := f"condition_{n}") not in taken)
        for piece in pieces:
            if isinstance(piece, SubstitutionRule):
                self.rules[piece.name] = piece
            elif isinstance(piece, InstructionBase):
                self._add_object(piece)
            else:
                try:
                    self._read(piece)
                except PolyfuseError:
                    raise
                except (ValueError, RuntimeError, TypeError) as error:
                    raise KernelError(f"syntax error in `{piece}`: {first_line(error)}") from error
        if len(self._stack) > 1:
            raise KernelError(f"syntax error: `{self._stack[-1].opener}` has no `end`.")

    def _read(self, text: str) -> None:
        frame = self._stack[-1]
        _check_punctuation(text)
        if match := syntax.WITH_OPTIONS_RE.match(text):
            options = syntax.parse_insn_options(frame.options, match["options"])
            self._stack.append(replace(frame, opener=text, options=options, tests=()))
        elif match := syntax.FOR_RE.match(text):
            blocks = tuple(ForBlock(name) for name in re.split(r"\s*,\s*", match["inames"].strip()))
            self._stack.append(replace(frame, opener=text, blocks=frame.blocks + blocks, tests=()))
        elif (match := syntax.IF_RE.match(text)) and not re.search(r"[^=!<>]=[^=]", text):
            self._branch(text, (), match["predicate"], len(self.lines))
        elif (match := syntax.ELIF_RE.match(text)) or syntax.ELSE_RE.match(text):
            if not frame.tests or frame.opener == "else":
                raise ValueError("it follows no `if` or `elif`")
            self._stack.pop()
            self._branch(text, frame.tests, match and match["predicate"], frame.first_line)
        elif text == "end":
            if len(self._stack) == 1:
                raise ValueError("there is no block to end")
            self._stack.pop()
            self._evaluate_once(frame)
        elif match := syntax.SPECIAL_INSN_RE.match(text):
            insn, _ = syntax.parse_special_insn(match.groupdict(), frame.options)
            self._add(insn, text)
        elif match := syntax.SUBST_RE.match(text):
            self._add_rule(parse_expression(match["lhs"]), parse_expression(match["rhs"]))
        elif match := _CALL.fullmatch(text) or syntax.INSN_RE.match(text):
            self._add_assignment(match, text)
        elif text.endswith(":"):
            raise ValueError("a block has no colon, and closes with `end`")
        else:
            raise ValueError("expected an assignment, `for i`, `if ...` or `end`")

    def _branch(self, text: str, failed: tuple[Expr, ...], test: Any, first_line: int) -> None:
        outer = self._stack[-1]
        own = (parse_expression(test),) if test else ()
        conditions = (*outer.conditions, *map(p.LogicalNot, failed), *own)
        self._stack.append(
            _Frame(text, outer.options, outer.blocks, conditions, failed + own, first_line)
        )

    def _evaluate_once(self, frame: _Frame) -> None:
        """Loopy tests a condition for each statement. Keep its value if the body changes it."""
        body, outer = self.lines[frame.first_line :], self._stack[-1]
        early = [line for line in body if line is not body[-1] or line.blocks != frame.blocks]
        changed = set().union(*(written_names(line.insn) for line in early))
        if changed.isdisjoint(free_names(frame.tests)):
            return
        depth = len(outer.conditions)
        failed: tuple[Expr, ...] = ()
        for number, test in enumerate(frame.tests):
            name = next(self._flags)
            self.declared[name] = None
            flag = p.Variable(name)
            value = p.If(conjunction([*failed, test]), True, False)
            insn = Assignment(flag, value, within_inames=outer.options["within_inames"])
            insn = insn.copy(depends_on=frozenset(), depends_on_is_final=True)
            line = InstructionLine(insn, outer.blocks, outer.conditions, frame.opener)
            self.lines.insert(frame.first_line + number, line)
            for line in body:
                conditions = list(line.conditions)
                if conditions[depth + number : depth + number + 1] == [test]:
                    conditions[depth + number] = flag
                elif conditions[depth + number : depth + number + 1] == [p.LogicalNot(test)]:
                    conditions[depth + number] = p.LogicalNot(flag)
                line.conditions = tuple(conditions)
            failed += (p.LogicalNot(flag),)

    def _add_rule(self, head: Expr, body: Expr) -> None:
        parameters = getattr(head, "parameters", ())
        names = (head.function if isinstance(head, p.Call) else head, *parameters)
        if not all(isinstance(name, p.Variable) for name in names):
            raise ValueError("a rule starts like `f(x, y) :=`")
        name, *arguments = map(name_of, names)
        if len(set(arguments)) < len(arguments):
            raise ValueError("two parameters have one name")
        if name in self.rules:
            raise ValueError(f"the rule {name!r} is defined twice")
        self.rules[name] = SubstitutionRule(name, tuple(arguments), body)

    def _add_assignment(self, match: re.Match[str], text: str) -> None:
        left, value = _sides(match["lhs"].strip(), match["rhs"])
        targets = []
        for target in left if isinstance(left, tuple) else (left,):
            annotation = None
            if isinstance(target, TypeAnnotation):
                annotation, target = target, target.child
            if not is_reference(_place(target)):
                raise ValueError("the left side must be a variable or an array element")
            if annotation is not None:
                self._declare(name_of(target), annotation.type.value)
            targets.append(target)
        frame = self._stack[-1]
        names = [name_of(_place(target)) for target in targets]
        options = dict(syntax.parse_insn_options(frame.options, match["options"], names))
        duplicates = dict(options.pop("inames_to_dup"))
        options["id"] = options.pop("insn_id")
        # Read `if=` again, with the corrected parser.
        tests = re.findall(r"(?:^|,)\s*if\s*=([^,]*)", match["options"] or "")
        own = [parse_expression(test) for option in tests for test in option.split(":")]
        options["predicates"] = frame.options["predicates"] | as_predicates(own)
        build: Callable[..., Instruction] = Assignment
        if isinstance(value, tuple | list):
            raise ValueError("the right side must be one expression")
        if not targets and not (is_named_call(value) and needs_callee(CallInstruction((), value))):
            raise ValueError("nothing stores its value")
        if len(targets) != 1 or any(isinstance(target, SubArrayRef) for target in targets):
            build = CallInstruction
            del options["atomicity"]
        left = targets[0] if build is Assignment else tuple(targets)
        self._add(build(left, value, **options), text)
        self.lines[-1].duplicates = duplicates

    def _declare(self, name: str, dtype: Any) -> None:
        # Declaring `<> t` again in a later loop is harmless, unless the types disagree.
        if dtype is not None and self.declared.get(name) not in (None, dtype):
            raise ValueError(f"{name!r} was declared as {self.declared[name]} before")
        self.declared[name] = dtype if dtype is not None else self.declared.get(name)

    def _add_object(self, insn: Instruction) -> None:
        types = getattr(insn, "temp_var_types", ())
        for target, optional in zip(getattr(insn, "assignees", ()), types):
            if optional.has_value:
                self._declare(name_of(target), optional.value)
        if isinstance(insn, Assignment):
            insn = insn.copy(temp_var_type=Optional())
        insn = map_expressions(insn, lambda expr: rewrite(expr, nan_as_number))
        options = self._stack[-1].options
        self._add(
            insn.copy(
                depends_on=insn.depends_on | options["depends_on"],
                tags=insn.tags | options["tags"],
                predicates=insn.predicates | options["predicates"],
            ),
            str(getattr(insn, "assignee", insn.id)) + " = ...",
        )

    def _add(self, insn: Instruction, text: str) -> None:
        frame = self._stack[-1]
        conditions = frame.conditions + sorted_predicates(insn)
        self.lines.append(
            InstructionLine(insn.copy(predicates=frozenset()), frame.blocks, conditions, text)
        )


def _place(target: Expr) -> Expr:
    """The element in `a[i].x` and in `[i]: a[i]`."""
    if isinstance(target, p.Lookup) and target.name not in ("real", "imag"):
        return target.aggregate
    return target.subscript if isinstance(target, SubArrayRef) else target


def _sides(left: str, right: str) -> tuple[Expr, Expr]:
    """As in Python, `s *= a + b` is `s = s*(a + b)`."""
    update = re.fullmatch(r"(.*?[\w\]])\s*(\*\*|//|<<|>>|[-+*/%&|^])", left)
    if update is None:
        return parse_expression(left) if left else (), parse_expression(right)
    target = parse_expression(update[1])
    if not is_reference(_place(target)) or isinstance(parse_expression(right), tuple):
        raise ValueError(f"`{update[2]}=` updates one variable or element, which has a value")
    return target, parse_expression(f"{update[1]} {update[2]} ({right})")


def needs_callee(insn: Instruction) -> bool:
    """Whether it is a call that means nothing until its function is defined: one with sub-arrays,
    as in `[j]: y[j] = f([i]: x[i])` or `y[:] = f(x[i,:])`, or with several results or none."""
    value = getattr(insn, "expression", None)
    if not is_named_call(value) or name_of(value) in (*ARITIES, "min", "max"):
        return False
    has_arrays = any(isinstance(n, SubArrayRef | p.Slice) for n in walk(expressions_of(insn, {})))
    return has_arrays or (len(insn.assignees) != 1 and not has_known_results(name_of(value)))


def _check_punctuation(text: str) -> None:
    if ";" in text:
        raise ValueError("there is no `;`. A statement ends with its line, and commas part options")
    if wrong := re.search(r"=[<>!](?!=)", text):
        raise ValueError(f"`{wrong[0]}` is written `{wrong[0][::-1]}`")
    if "}" in text and "{" not in text:
        raise ValueError("the options lack their `{`")
    # Loopy would take all that follows a missing comma for the first option's value.
    for option in text.partition("{")[2].rstrip("} ").split(","):
        key, _, value = (part.strip() for part in option.partition("="))
        if key not in ("if", "dep_query", "nosync_query") and re.search(r"=|\w\s+\w", value):
            raise ValueError(f"`{option.strip()}` lacks a comma between options, or a colon")


def _logical_lines(instructions: Any) -> Iterator[Any]:
    """Instruction objects, and lines without comments, joined while a bracket is open."""
    if isinstance(instructions, str) or not isinstance(instructions, Iterable):
        instructions = [instructions]
    pending = ""
    for piece in instructions:
        if isinstance(piece, InstructionBase | SubstitutionRule):
            yield piece
            continue
        if not isinstance(piece, str):
            raise KernelError(f"An instruction must be text or a loopy instruction, not {piece!r}.")
        for line in piece.splitlines():
            pending = f"{pending} {as_ascii(line.partition('#')[0]).strip()}".strip()
            if pending and sum(map(pending.count, "([{")) <= sum(map(pending.count, ")]}")):
                yield pending
                pending = ""
    if pending:
        raise KernelError(f"syntax error in `{pending[:120]}`: a bracket is never closed.")
