"""Reading the arguments by which a transform names loops, arrays and instructions."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import islpy as isl

from polyfuse.adapter import AddressSpace, LoopyError, auto
from polyfuse.adapter.syntax import matching_ids
from polyfuse.errors import TransformError, first_line, unknown_name
from polyfuse.ir import tags
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import is_integer
from polyfuse.ir.functions import addressed_arrays
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, Nest, loops_in

Names = str | Iterable[str]


def name_list(names: Names | None) -> list[str]:
    """Names given as "i,j" or as a collection."""
    if isinstance(names, set | frozenset):
        names = sorted(names)
    elif isinstance(names, Iterator):
        names = list(names)
    listed: Any = [] if names is None else names.split(",") if isinstance(names, str) else names
    listed = list(listed) if isinstance(listed, Iterable) else [listed]
    if not all(isinstance(name, str) for name in listed):
        raise TransformError(f'Expected names, like "i,j", not {names!r}.')
    return [name.strip() for name in listed if name.strip()]


def known(kind: str, names: Names | None, choices: Collection[str]) -> list[str]:
    listed = name_list(names)
    for name in listed:
        if name not in choices:
            raise TransformError(unknown_name(kind, name, choices))
        if listed.count(name) > 1:
            raise TransformError(f"{name!r} is named twice.")
    return listed


def inames_of(kernel: Kernel, names: Names | None) -> list[str]:
    return known("iname", names, kernel.loop_order)


def copies_of(iname: str, loops: Iterable[str]) -> list[str]:
    """The loops like `i_1`, which in loopy would all be `i`."""
    return [loop for loop in loops if re.fullmatch(rf"{re.escape(iname)}_\d+", loop)]


def loop_among(iname: str, loops: Collection[str]) -> str:
    """`iname`, or else the only one of `loops` that is a copy of it."""
    later = copies_of(iname, loops)
    return later[0] if iname not in loops and len(later) == 1 else iname


def one_iname(kernel: Kernel, name: str) -> str:
    if name not in kernel.loop_order:
        raise TransformError(unknown_name("iname", name, kernel.loop_order))
    return name


def one_array(kernel: Kernel, name: str) -> Any:
    arrays = {n: a for n, a in kernel.nest.arrays.items() if n in kernel.entry.all_variable_names()}
    if not isinstance(name, str) or name not in arrays:
        raise TransformError(unknown_name("array", name, arrays))
    if name in addressed_arrays(tuple(user.value for user in kernel.nest.users[name])):
        raise TransformError(f"C code indexes {name!r} itself, so it must stay as it is.")
    return arrays[name]


def positive(what: str, value: Any) -> int:
    if not is_integer(value) or value < 1:
        raise TransformError(f"{what} must be a positive integer, not {value!r}.")
    return int(value)


def new_name(draft: Draft, wanted: str | None, default: str) -> str:
    """The name that the caller chose, or else a free one like `default`."""
    if wanted is None:
        return draft.fresh_name(default)
    if not isinstance(wanted, str) or not wanted.isidentifier():
        raise TransformError(f"{wanted!r} is not a valid name.")
    if draft.fresh_name.is_name_conflicting(wanted):
        raise TransformError(f"The name {wanted!r} is taken.")
    draft.fresh_name.add_name(wanted)
    return wanted


def matching(kernel: Kernel, within: Any) -> set[str]:
    """The ids of the instructions that a loopy match expression selects. None selects all."""
    entry = kernel.entry
    try:
        ids = matching_ids(entry, within)
    except Exception as error:  # Loopy's lexer and parser share no base class.
        reason = first_line(error) if isinstance(error, LoopyError) else "it has a syntax error"
        raise TransformError(
            f'Can\'t read the match {within!r}: {reason}. Write it like "id:name" or "writes:y".'
        ) from error
    if not ids and ">" in str(within):
        raise TransformError(
            f"No instruction matches {within!r}. To pick a rule's invocations, tag them, as in "
            "`f$one(i)`, or use loopy's transform through pf.checked."
        )
    if not ids and within is not None:
        raise TransformError(
            f"No instruction matches {within!r}. The ids are: {', '.join(entry.id_to_insn)}."
        )
    return ids


def one_address_space(**given: Any) -> Any:
    """The address space that several parameters may ask for."""
    spaces = {read_address_space(space) for space in given.values()} - {auto}
    if len(spaces) > 1:
        raise TransformError(f"{' and '.join(given)} ask for different address spaces.")
    return spaces.pop() if spaces else auto


def read_address_space(space: Any) -> Any:
    if space is None or space is auto:
        return auto
    names = {member.name.lower(): member for member in AddressSpace}
    if space not in [*names, *names.values()]:
        raise TransformError(unknown_name("address space", space, names))
    return AddressSpace(names.get(space, space))


def read_map(kernel: Kernel, given: Any, on_syntax_error: str) -> Any:
    """An `isl.Map`, from one or from text that may leave out the sizes. None for anything else."""
    if isinstance(given, str):
        sizes = f"[{', '.join(sorted(kernel.nest.sizes))}] -> "
        try:
            return isl.Map(sizes + given if given.lstrip().startswith("{") else given)
        except isl.Error as error:
            raise TransformError(on_syntax_error) from error
    if isinstance(given, isl.BasicMap):
        return given.to_map()
    return given if isinstance(given, isl.Map) else None


def sequential_loop(nest: Nest, iname: str) -> Loop:
    loop, *others = (each for each in loops_in(nest.body) if each.iname == iname)
    if others or any(tags.is_parallel(nest.tags[i]) for i in (*loop.outer, iname)):
        raise TransformError(f"Loop {iname} must be in one piece, and not yet in a parallel loop.")
    return loop
