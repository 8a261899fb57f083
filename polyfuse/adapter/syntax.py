"""Loopy's parsers, of expressions, instructions and matches."""

from typing import Any

from loopy import MOST_RECENT_LANGUAGE_VERSION
from loopy.kernel.creation import (
    ELIF_RE,
    ELSE_RE,
    FOR_RE,
    IF_RE,
    INSN_RE,
    SPECIAL_INSN_RE,
    SUBST_RE,
    WITH_OPTIONS_RE,
    get_default_insn_options_dict,
    parse_insn_options,
    parse_special_insn,
    resolve_dependencies,
)
from loopy.library.reduction import parse_reduction_op
from loopy.match import MatchExpressionBase, parse_stack_match
from loopy.symbolic import (
    FunctionToPrimitiveMapper,
    LoopyParser,
    StringifyMapper,
    VarToTaggedVarMapper,
)
from loopy.transform.instruction import uniquify_instruction_ids


def matching_ids(kernel: Any, match: Any) -> set[str]:
    matches = parse_stack_match(match)
    return {insn.id for insn in kernel.instructions if matches(kernel, insn, ())}
