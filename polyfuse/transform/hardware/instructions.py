"""What a hardware instruction is, and those that are built in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from itertools import product
from string import Template
from typing import Any

from pytools.tag import UniqueTag, tag_dataclass

from polyfuse.errors import TransformError, unknown_name
from polyfuse.frontend.parser import parse_expression
from polyfuse.ir.dtypes import as_dtype
from polyfuse.ir.expressions import (
    Expr,
    free_names,
    indices,
    is_integer,
    is_reference,
    linear_form,
    name_of,
    walk,
)
from polyfuse.ir.nest import Nest
from polyfuse.ir.reductions import find_accumulation
from polyfuse.ir.statements import Statement
from polyfuse.target import LANGUAGES, Target

ANY_STRIDE = None
"""In a layout: any stride that keeps the operand's alignment."""


@dataclass(frozen=True, repr=False)
class HardwareInstruction:
    """A small loop nest that one piece of code runs whole. `use_instruction` puts it in a kernel.

    >>> pairs = HardwareInstruction(
    ...     "add2", {"e": 2}, "y[e] = y[e] + x[e]", [{"y": "float32", "x": "float32"}],
    ...     code={"opencl": "vstore2(vload2(0, $y) + vload2(0, $x), 0, $y)"})
    >>> pairs.operands.keys()
    dict_keys(['y', 'x'])
    """

    name: str
    loops: Mapping[str, int]
    """Each one's length."""
    statement: str
    types: Sequence[Mapping[str, Any]]
    """The combinations of dtypes that its operands may have."""
    _: KW_ONLY
    code: Mapping[str, str] = field(default_factory=dict)
    """A statement for each language that has it. `$x` is the address of the first element of x."""
    layouts: Mapping[str, Sequence[tuple[int | None, ...]]] = field(default_factory=dict)
    """The strides, in elements, that an operand may have. The default is dense, in C order."""
    alignment: int = 0
    """The bytes that each operand's address must be a multiple of."""
    spaces: Mapping[str, str] = field(default_factory=dict)
    """Where operands must be: in "private", "local" or "global" memory."""
    lanes: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """If a whole warp runs it: the axis and the length of each loop over the warp's work-items."""
    is_asynchronous: bool = False
    """Its stores arrive by the next barrier."""

    def __post_init__(self) -> None:
        target, value = self.assignment
        for language in self.code.keys() - set(LANGUAGES):
            self._refuse(unknown_name("language", language, LANGUAGES))
        for text in self.code.values():
            names = set(Template(text).get_identifiers())
            if not Template(text).is_valid() or not names <= self.operands.keys():
                self._refuse(f"in its code, each $ must name one of {', '.join(self.operands)}.")
        if not self.loops or not all(is_integer(n) and n > 0 for n in self.loops.values()):
            self._refuse("it needs loops of positive constant lengths.")
        if not self.types or any(each.keys() != self.operands.keys() for each in self.dtypes):
            self._refuse(f"types must list dicts with a dtype for {', '.join(self.operands)}.")
        for node in walk((target, value)):
            forms = map(linear_form, indices(node))
            if not all(form and form.keys() <= self.lengths.keys() for form in forms):
                self._refuse(f"the indices of `{node}` must be sums of multiples of its loops.")
            if is_reference(node) and self.operands.get(name_of(node), node) != node:
                self._refuse(f"{name_of(node)!r} must have the same index wherever it stands.")
        own = [linear_form(index) or {} for index in indices(target)]
        is_plain = all(len(form) == 1 for form in own) and free_names(target) >= self.loops.keys()
        if not is_plain and find_accumulation(target, value) is None:
            self._refuse("it must accumulate, or have an axis of its target for each loop.")
        if self.code and (self.lanes or self.is_asynchronous):
            self._refuse("only built-in instructions can be asynchronous, or take a whole warp.")

    def _refuse(self, reason: str) -> None:
        raise TransformError(f"The instruction {self.name!r}: {reason}")

    @cached_property
    def assignment(self) -> tuple[Expr, Expr]:
        """The target and the value."""
        target, sign, value = str(self.statement).partition("=")
        if not sign or not indices(parsed := parse_expression(target)):
            self._refuse('its statement must assign to an element, as in "y[e] = 2*x[e]".')
        return parsed, parse_expression(value)

    @cached_property
    def operands(self) -> Mapping[str, Expr]:
        """The element of each, with the target first."""
        nodes = (node for node in walk(self.assignment) if is_reference(node))
        return {name_of(node): node for node in nodes if name_of(node) not in self.lengths}

    @cached_property
    def lengths(self) -> Mapping[str, int]:
        return {**self.loops, **{name: length for name, (_, length) in self.lanes.items()}}

    @cached_property
    def dtypes(self) -> list[dict[str, str]]:
        """`types` by name, which for bfloat16 needs no import."""
        return [
            {name: x if x == "bfloat16" else as_dtype(x).name for name, x in dict(each).items()}
            for each in self.types
        ]

    def is_on(self, target: Target) -> bool:
        """Elsewhere its nest runs as loops."""
        if self.code:
            return target.language in self.code
        if self.name.startswith("dot4"):
            is_wide_enough = target.vector_bytes >= 4 * self.loops["j"]
            return target.has_byte_dots and is_wide_enough and target.language == "opencl"
        return target.language == "cuda" and target.compute_capability >= 80

    def _key(self) -> str:
        fields = (self.code, self.layouts, self.alignment, self.spaces, self.lanes)
        return repr((self.name, self.loops, self.statement, self.dtypes, *fields))

    def __hash__(self) -> int:
        return hash(self._key())

    def update_persistent_hash(self, key_hash: Any, key_builder: Any) -> None:
        key_builder.rec(key_hash, self._key())

    def __repr__(self) -> str:
        return f"<instruction {self.name!r}>"


@tag_dataclass
class UsesInstruction(UniqueTag):
    """The innermost loops of the statements in this loop are the instruction's."""

    instruction: HardwareInstruction


def instruction_of(nest: Nest, statement: Statement) -> HardwareInstruction | None:
    """The one that a step chose. Later steps may have spoilt the match."""
    inames = nest.kernel.inames
    marks = (tag for iname in statement.loops if iname in inames for tag in inames[iname].tags)
    found = (tag.instruction for tag in marks if isinstance(tag, UsesInstruction))
    return None if statement.barrier else next(found, None)


def _mma(
    depth: int, total: str, types: Sequence[tuple[str, str, str]], layouts: Any
) -> HardwareInstruction:
    """NVIDIA's 16 x 8 product. Each of a warp's 32 threads has 2 x 2 of the totals."""
    return HardwareInstruction(
        f"mma.m16n8k{depth}",
        {"k": depth, "half": 2, "pair": 2},
        f"c[half, pair] = c[half, pair] + {total}(a[8*half + quad, k])"
        f"*{total}(b[2*thread + pair, k])",
        [dict(zip("cab", each)) for each in types],
        layouts={"a": layouts, "b": layouts},
        alignment=16,
        spaces={"c": "private", "a": "local", "b": "local"},
        lanes={"thread": ("l.0", 4), "quad": ("l.1", 8)},
    )


def _dot4(lanes: int) -> HardwareInstruction:
    """A CPU's sums of 4 products of bytes, in each 32-bit lane. An operand may be one for all."""
    return HardwareInstruction(
        f"dot4.x{lanes}",
        {"j": lanes, "k": 4},
        "c[j] = c[j] + int32(a[j, k])*int32(b[j, k])",
        [dict(zip("cab", each)) for each in product(("int32", "uint32", "int64"), _BYTES, _BYTES)],
        layouts={name: [(4, 1), (0, 1)] for name in "ab"},
    )


def _copy(size: int, dtypes: Sequence[str]) -> HardwareInstruction:
    return HardwareInstruction(
        f"cp.async.x{16 // size}",
        {"e": 16 // size},
        "target[e] = source[e]",
        [{"target": dtype, "source": dtype} for dtype in dtypes],
        alignment=16,
        spaces={"target": "local", "source": "global"},
        is_asynchronous=True,
    )


_BYTES, _HALVES = ("int8", "uint8"), ("float16", "bfloat16")
_TOTALS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_BY_ROWS, _BY_COLUMNS = (ANY_STRIDE, 1), (1, ANY_STRIDE)
INSTRUCTIONS = {
    each.name: each
    for each in (
        _mma(16, "float32", [("float32", x, x) for x in _HALVES], [_BY_ROWS, _BY_COLUMNS]),
        _mma(32, "int32", list(product(_TOTALS, _BYTES, _BYTES)), [_BY_ROWS]),
        *map(_dot4, (4, 8, 16)),
        _copy(1, _BYTES),
        _copy(2, (*_HALVES, "int16", "uint16")),
        _copy(4, ("float32", "int32", "uint32")),
    )
}
