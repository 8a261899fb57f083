"""A kernel that loopy made, with loopy's types and arithmetic written out, once they are known."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from polyfuse.adapter import Reduction, TypeCast, ValueArg, to_loopy_type
from polyfuse.analysis.types.c_expressions import INT, Translator, combined, loopy_type
from polyfuse.analysis.types.inference import Types, infer_types
from polyfuse.analysis.types.promotion import WEAK_FLOAT, Type
from polyfuse.errors import KernelError
from polyfuse.ir import limits
from polyfuse.ir.arithmetic_marks import LoopyArithmetic, mark_of
from polyfuse.ir.dtypes import DType, is_half
from polyfuse.ir.expressions import Expr, free_names, identical, is_constant, name_of, walk
from polyfuse.ir.instructions import expressions_of, map_expressions, written_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.rules import expand_rules
from polyfuse.ir.type_tags import TypedLike
from polyfuse.ir.variables import declared_dtype, map_variables


def with_loopy_arithmetic(kernel: Kernel, given: Mapping[str, Any] | None = None) -> Kernel:
    """`given` has a call's dtypes. Without a call, it waits until all arguments have theirs."""
    entry = kernel.entry
    if not any(map(mark_of, entry.instructions)):
        return kernel
    with limits.analysis_budget("Reading the kernel's types"):
        untyped = {arg.name for arg in entry.args if declared_dtype(arg) is None}
        if given is None and untyped - kernel.nest.sizes:
            return kernel
        return _translated(kernel, given or {})


def _translated(kernel: Kernel, given: Mapping[str, Any]) -> Kernel:
    entry, types = kernel.entry, infer_types(kernel.nest, given)
    real = [i for i in entry.instructions if mark_of(i) and _is_plain_c(i, entry, types)]
    declared: dict[str, DType] = {}
    # A copy that a step has made follows its source, whose type may just have changed.
    for _ in entry.instructions:
        declared = _inferred(kernel, real, types, given)
        if all(types.variables[name] == Type(dtype) for name, dtype in declared.items()):
            break
        types = infer_types(kernel.nest, {**given, **declared})
    translator = Translator(_dtypes(kernel, types), types)
    new = {insn.id: _translate(insn, entry, translator, types) for insn in real}
    instructions = [new.get(insn.id, insn) for insn in entry.instructions]

    def typed(variable: Any) -> Any:
        dtype = declared.get(variable.name)
        return variable if dtype is None else variable.copy(dtype=to_loopy_type(dtype))

    unmarked = [insn.copy(tags=insn.tags - {mark_of(insn)}) for insn in instructions]
    return kernel.with_entry(map_variables(entry.copy(instructions=unmarked), typed))


def _is_plain_c(insn: Any, entry: Any, types: Types) -> bool:
    """Complex numbers follow NumPy in loopy too. It has no float16, and no Python floats."""
    parts = expressions_of(insn, entry.substitutions)
    found = [types.variables[name] for name in free_names(parts) & types.variables.keys()]
    scalars = (arg.name for arg in entry.args if isinstance(arg, ValueArg))
    weak = {name for name in scalars if types.variables.get(name) == WEAK_FLOAT}
    literals = (types.of(n) for n in walk(parts) if is_constant(n) or isinstance(n, TypeCast))
    is_real = all(t.kind != "c" and not is_half(t.dtype) for t in (*found, *filter(None, literals)))
    return is_real and weak.isdisjoint(free_names(parts))


def _dtypes(kernel: Kernel, types: Types) -> dict[str, DType]:
    index, dtypes = kernel.entry.index_dtype.numpy_dtype, {}
    for name, type_ in types.variables.items():
        argument = kernel.entry.arg_dict.get(name)
        stated = None if argument is None else declared_dtype(argument)
        dtypes[name] = stated or (index if type_.weak and type_.is_integer else type_.dtype)
    return dtypes


def _inferred(
    kernel: Kernel, real: Sequence[Any], types: Types, given: Mapping[str, Any]
) -> dict[str, DType]:
    """Loopy's types for the untyped variables that only its own instructions write."""
    entry, ids = kernel.entry, {insn.id for insn in real}
    # A Python integer is taken for an int32 in arithmetic, but may be too large to store in one.
    wide = {name for name, kind in given.items() if kind is int} - kernel.nest.sizes
    free = {
        name
        for name, array in kernel.nest.arrays.items()
        if declared_dtype(array) is None and name not in given and not array.tags_of_type(TypedLike)
    }
    values: list[tuple[str, Expr]] = []
    for insn in entry.instructions:
        if insn.id not in ids or wide & free_names(insn.expression):
            free -= written_names(insn)
            continue
        value = expand_rules(insn.expression, entry.substitutions)
        while len(insn.assignees) > 1 and isinstance(value, Reduction):
            value = value.expr
        values += zip(map(name_of, insn.assignees), value if type(value) is tuple else [value])
    values = [(name, value) for name, value in values if name in free]
    free = {name for name, _ in values}
    known = {name: dtype for name, dtype in _dtypes(kernel, types).items() if name not in free}
    for _ in range(2 * len(free) + 2):
        before = dict(known)
        for name, value in values:
            if (dtype := loopy_type(value, known, types)) is not None:
                known[name] = combined([known.get(name, dtype), dtype])
        if known == before:
            break
    return {name: known[name] for name in sorted(free & known.keys())}


def _translate(insn: Any, entry: Any, translator: Translator, types: Types) -> Any:
    plain = map_expressions(insn, lambda expr: expand_rules(expr, entry.substitutions))
    target = translator.inferred(insn.assignees[0])
    _require_unmoved(insn, entry, target, types)
    stored = translator(plain.expression, target).beside(target).expr
    if isinstance(stored, TypeCast) and stored.type.numpy_dtype == target:
        stored = stored.child

    def others(expr: Expr) -> Expr:
        return stored if expr is plain.expression else translator(expr, INT).expr

    new = map_expressions(plain, others)
    is_same = identical(expressions_of(new, {}), expressions_of(plain, {}))
    return insn if is_same else new


def _require_unmoved(insn: Any, entry: Any, target: DType, types: Types) -> None:
    """A step that moves a value into or out of a statement was proved for NumPy's arithmetic."""
    then, now = mark_of(insn), LoopyArithmetic.of(insn, entry)
    assert then is not None
    truncates = target.kind != "f" and (then.fractions or now.fractions)
    widens = any(t.is_integer and t.dtype.itemsize < 4 for t in types.variables.values())
    if then != now and (truncates or widens):
        raise KernelError(
            f"With these dtypes, loopy's arithmetic in `{insn.assignees[0]} = ...` is not NumPy's, "
            "and a step has moved part of it. Give all arguments, outputs included, their dtypes "
            "before that step."
        )
