"""Fitting an operator's kernel to its place: names, broadcasting and casts."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Assignment, ValueArg, type_cast
from polyfuse.adapter.domains import with_sets
from polyfuse.analysis.sizes import default_sizes
from polyfuse.errors import ArgumentError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import (
    Expr,
    add,
    element,
    free_names,
    indices,
    map_references,
    name_of,
    simplify_index,
    substitute,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import references
from polyfuse.ir.type_tags import DefaultsTo
from polyfuse.ir.variables import map_layout, map_variables, with_shape


def renamed(kernel: Kernel, names: Mapping[str, str]) -> Kernel:
    """The kernel with other names for some arguments, which may be sizes."""
    names = {old: new for old, new in names.items() if old != new and old in kernel.entry.arg_dict}
    if not names:
        return kernel
    variables = {old: p.Variable(new) for old, new in names.items()}

    def moved(variable: Any) -> Any:
        variable = map_layout(variable, lambda expr: substitute(expr, variables))
        return variable.copy(name=names.get(variable.name, variable.name))

    draft = _without_rules(kernel)
    draft.update(lambda item: item.renamed(names))
    draft.args = list(map(moved, draft.args))
    draft.temporaries = {name: moved(temporary) for name, temporary in draft.temporaries.items()}
    assumptions = regions.rename(kernel.nest.assumptions, names).get_basic_sets()[0]
    draft.base = kernel.with_entry(with_sets(kernel.entry, assumptions=assumptions))
    return draft.build()


def broadcast(kernel: Kernel, ranks: Mapping[str, int]) -> Kernel:
    """The kernel for arguments that lack some of their leading axes, as NumPy would take them."""
    declared = {
        name: kernel.entry.arg_dict[name] for name in ranks.keys() & kernel.nest.arrays.keys()
    }
    shorter = {name: arg for name, arg in declared.items() if ranks[name] < len(arg.shape)}
    if not shorter:
        return kernel

    def rebuild(node: Expr) -> Expr:
        name, index = name_of(node), indices(node)
        value, dtype = element(name, index[len(index) - ranks[name] :]), shorter[name].dtype
        return value if ranks[name] or dtype is None else type_cast(dtype, value)

    def shortened(arg: Any) -> Any:
        # A scalar stays untyped: as an integer, it would count as a size.
        rank = ranks[arg.name]
        return with_shape(arg, arg.shape[-rank:]) if rank else ValueArg(arg.name)

    draft = _without_rules(kernel)
    draft.update(lambda item: item.mapped(lambda expr: map_references(expr, shorter, rebuild)))
    draft.args = [shortened(arg) if arg.name in shorter else arg for arg in draft.args]
    before, after = (_in_shapes(args) for args in (kernel.entry.args, draft.args))
    for size in sorted(before - after - ranks.keys() - default_sizes(kernel.entry).keys()):
        name = next(name for name, arg in shorter.items() if size in free_names(arg.shape))
        raise ArgumentError(f"{name!r} needs {len(shorter[name].shape)} axes, not {ranks[name]}.")
    return draft.build()


def with_cast(kernel: Kernel, name: str) -> Kernel:
    """The kernel with a variable's declared type moved into its assignments, as a cast.

    The conversion then survives if the variable is replaced by its value.
    """
    entry = kernel.entry
    dtype = entry.get_var_descriptor(name).dtype
    if dtype is None:
        return kernel

    def untyped(variable: Any) -> Any:
        return variable.copy(dtype=None) if variable.name == name else variable

    instructions = [
        insn.copy(expression=type_cast(dtype, insn.expression))
        if isinstance(insn, Assignment) and name_of(insn.assignee) == name
        else insn
        for insn in entry.instructions
    ]
    return kernel.with_entry(map_variables(entry.copy(instructions=instructions), untyped))


def with_default_extents(kernel: Kernel) -> Kernel:
    """The kernel with defaults for sizes that no input's shape has.

    An axis that is indexed by data has a size of its own. If a loop also runs along that axis,
    either length stands in for the other.
    """
    nest, entry = kernel.nest, kernel.entry
    inputs = [arg for arg in entry.args if arg.name not in nest.outputs]
    unknown = set(nest.sizes - _in_shapes(inputs) - default_sizes(entry).keys())
    pairs = list(_axes_and_loops(nest)) if unknown else []
    defaults = {}
    for size, value in pairs * len(unknown):
        if getattr(size, "name", None) in unknown and unknown.isdisjoint(free_names(value)):
            defaults[size.name] = DefaultsTo(value)
            unknown.remove(size.name)
    args = [
        a.copy(tags=a.tags | {defaults[a.name]}) if a.name in defaults else a for a in entry.args
    ]
    return kernel.with_entry(entry.copy(args=args)) if defaults else kernel


def _axes_and_loops(nest: Nest) -> Iterator[tuple[Expr, Expr]]:
    """The lengths of an argument's axis and of a loop that indexes it, in both orders."""
    for statement in (each for each in nest.statements if not nest.bound_variables(each)):
        for use in references(nest, statement):
            shape = () if use.array in nest.temporaries else nest.arrays[use.array].shape or ()
            for index, extent in zip(use.index, shape):
                if getattr(index, "name", None) in nest.tags and extent is not None:
                    length = simplify_index(add(nest.bound(index.name, upper=True), 1))
                    yield from ((extent, length), (length, extent))


def _in_shapes(args: Any) -> set[str]:
    return free_names(tuple(getattr(arg, "shape", ()) for arg in args))


def _without_rules(kernel: Kernel) -> Draft:
    draft = Draft(kernel)
    draft.update(draft.without_rules)
    draft.rules = {}
    return draft
