"""C instructions, the symbols of manglers and `indexof`, as ordinary calls and arithmetic."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import (
    AddressSpace,
    Assignment,
    CallInstruction,
    TemporaryVariable,
    ValueArg,
    auto,
    to_loopy_type,
)
from polyfuse.errors import KernelError
from polyfuse.frontend.wrappers import CCode, Symbol, wrapper
from polyfuse.ir.expressions import (
    Expr,
    add,
    call,
    element,
    indices,
    is_reference,
    literal,
    multiply,
    name_of,
    rewrite,
)
from polyfuse.ir.functions import ADDRESS, ANYWHERE
from polyfuse.ir.instructions import PLACEMENT, Instruction
from polyfuse.ir.variables import flat_index

_NOT_CODE = re.compile(r'/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|(?:\.|->)\s*[A-Za-z_]\w*', re.DOTALL)


def symbols_as_calls(expr: Expr, entry: Any, known: Collection[str], table: Any) -> Expr:
    """A name that only a mangler knows becomes a call of a function, which goes into `table`."""

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, p.Variable) or node.name in known:
            return None
        for dtype, spelling in filter(None, (m(entry, node.name) for m in entry.symbol_manglers)):
            name = f"{node.name}_symbol"
            table[name] = wrapper(name, Symbol(to_loopy_type(dtype).numpy_dtype, spelling))
            return call(name)
        return None

    return rewrite(expr, rule) if entry.symbol_manglers else expr


def c_code_as_call(
    insn: Any, variables: Mapping[str, Any], integers: Collection[str], table: Any
) -> Instruction:
    """`variables` has the declarations, or None for an argument that is inferred.

    The code reads every variable that it names, unless it starts by assigning to that.
    """
    code = _NOT_CODE.sub(" ", insn.code)
    _require_no_jump(code)
    written, bound = [name_of(target) for target in insn.assignees], dict(insn.iname_exprs)
    named = {*re.findall(r"\b[A-Za-z_]\w*", code), *insn.read_variables, *written, *bound}
    declared, arguments = [], []
    for name in sorted(named & {*variables, *integers, *insn.within_inames, *bound}):
        is_read = name in insn.read_variables or name not in written or _is_read(code, name)
        variable = None if name in bound else variables.get(name)
        if name in written and getattr(variable, "dtype", None) in (None, auto):
            raise KernelError(f"C code writes {name!r}, so declare it, with its dtype.")
        space = _space_of(name, variable, code)
        if space and is_read and name in written and len(written) > 1:
            raise KernelError(f"C code that updates the array {name!r} can have no other assignee.")
        declared.append((name, space, name in written))
        arguments += _passed(bound.get(name, p.Variable(name)), variable, bool(space), is_read)
    results = []
    for target in insn.assignees or [None]:
        name = next(n for number in range(len(table) + 1) if (n := f"c_code_{number}") not in table)
        table[name] = wrapper(name, CCode(insn.code, tuple(declared), target and name_of(target)))
        position = [] if target is None else _position(target, variables[name_of(target)])
        results.append(call(name, *arguments, *position))
    common = {name: getattr(insn, name) for name in (*PLACEMENT, "tags", "within_inames_is_final")}
    if len(written) == 1:
        return Assignment(insn.assignees[0], results[0], **common)
    return CallInstruction(insn.assignees, call("make_tuple", *results), **common)


def _require_no_jump(code: str) -> None:
    has_own_loop = re.search(r"\b(for|while|switch)\b", code)
    if found := re.search(
        r"\b(return)\b" if has_own_loop else r"\b(return|break|continue)\b", code
    ):
        raise KernelError(
            f"C code can't leave the kernel's loops with `{found[1]}`. Put the statements that it "
            "skips under an `if`."
        )


def _is_read(code: str, name: str) -> bool:
    """False only if each use is a plain assignment, or follows one that is sure to run."""
    uses = list(re.finditer(rf"\b{name}\b", code))
    store = re.compile(rf"{name}\s*(\[[^;=]*\])?\s*=(?!=)(?![^;]*\b{name}\b)")
    if not uses or not (first := store.match(code, uses[0].start())):
        return True
    before = code[: uses[0].start()]
    is_sure = before.count("{") == before.count("}") and before.rstrip()[-1:] in ("", ";", "}")
    return not is_sure or (first[1] is not None and len(uses) > 1)


def _space_of(name: str, variable: Any, code: str) -> str | None:
    """Where the array is that the code indexes. None for a scalar."""
    if variable is None or isinstance(variable, ValueArg):
        if re.search(rf"\b{name}\s*\[", code):
            raise KernelError(f"C code indexes {name!r}, so declare it, with its shape.")
        return None
    is_temporary = isinstance(variable, TemporaryVariable)
    if is_temporary and (variable.shape == () or not re.search(rf"\b{name}\s*\[", code)):
        return None
    if not isinstance(variable.shape, tuple) or None in variable.shape:
        raise KernelError(f"C code uses the array {name!r}, so declare its shape.")
    if is_temporary and variable.initializer is not None:
        return "constant"
    if is_temporary and variable.address_space is auto:
        raise KernelError(f"C code indexes the temporary {name!r}, so declare its address space.")
    return AddressSpace(variable.address_space).name.lower() if is_temporary else "global"


def _passed(value: Expr, variable: Any, is_array: bool, is_read: bool) -> list[Expr]:
    dtype = getattr(getattr(variable, "dtype", None), "numpy_dtype", None)
    if is_array:
        value = element(variable.name, [call(ANYWHERE)] * len(variable.shape))
    elif is_read:
        return [value]
    unread = p.If(p.Comparison(0, "==", 1), value, np.False_)
    example = unread if dtype is None else literal(dtype.type(0))
    return [call(ADDRESS, value if is_read else unread), example] if is_array else [example]


def _position(target: Expr, variable: Any) -> list[Expr]:
    if not isinstance(variable.shape, tuple):
        return []
    if len(indices(target)) != len(variable.shape):
        raise KernelError(f"Name the element that the C code writes, as in `{variable.name}[i]`.")
    return [flat_index(variable, indices(target))]


def with_flat_indices(expr: Expr, arrays: Mapping[str, Any]) -> Expr:
    """`indexof(a[i,j])` counts elements. A `vec` axis is the fastest, and has 4 for 3."""

    def rule(node: Expr) -> Expr | None:
        if not isinstance(node, p.Call) or name_of(node) not in ("indexof", "indexof_vec"):
            return None
        array = arrays.get(name_of(x)) if is_reference(x := (*node.parameters, None)[0]) else None
        if array is None or len(node.parameters) > 1:
            raise KernelError(f"`{node}` must have one element of an array as its argument.")
        strides = [getattr(tag, "stride", None) for tag in array.dim_tags or ()]
        width = multiply(*(4 if n == 3 else n for n, s in zip(array.shape, strides) if s is None))
        steps = (1 if stride is None else multiply(stride, width) for stride in strides)
        return add(0, *map(multiply, steps, rewrite(indices(x), rule)))

    return rewrite(expr, rule)
