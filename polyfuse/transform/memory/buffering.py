"""`buffer_array`: working on a copy of part of an array, and storing it afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.bounds import out_of_bounds
from polyfuse.analysis.checker.check import require_runnable
from polyfuse.analysis.dataflow import reads_initial_value, sources
from polyfuse.errors import TransformError
from polyfuse.frontend.parser import parse_expression, resolve_extrema
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, assignment
from polyfuse.ir.expressions import element, indices, substitute
from polyfuse.ir.instructions import read_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.type_tags import TypedLike
from polyfuse.transform.core import is_unchecked, transform
from polyfuse.transform.evidence import proved_or_tested
from polyfuse.transform.memory.copy_loops import tag_copy_loops
from polyfuse.transform.memory.occurrences import Occurrences
from polyfuse.transform.memory.staging import StagingBuffer
from polyfuse.transform.memory.uses import Use
from polyfuse.transform.selection import Names, inames_of, one_address_space, one_array


@transform
def buffer_array(
    kernel: Kernel,
    var_name: str,
    buffer_inames: Names,
    init_expression: Any = None,
    store_expression: Any = None,
    within: Any = None,
    default_tag: Any = None,
    temporary_scope: Any = None,
    temporary_is_local: bool | None = None,
    fetch_bounding_box: bool = False,
) -> Kernel:
    """Work on a copy of what the `buffer_inames` loops touch of an array, and store it afterwards.

    Before: `for k: c[i] = c[i] + a[i,k]`. After: `c_buf = c[i]`, `for k: c_buf = c_buf + a[i,k]`,
    `c[i] = c_buf`. The two expressions may use `base` and `buffer`, as in "0" and "base + buffer".
    """
    array, sweep = one_array(kernel, var_name), inames_of(kernel, buffer_inames)
    draft = Draft(kernel)
    uses = Occurrences(draft, [p.Variable(var_name)], sweep, within, writes=True)
    if not uses.are_affine():
        raise TransformError(f"An index of {var_name!r} is not affine, so its part is unknown.")
    stage = StagingBuffer(kernel, uses.found, lambda use: indices(use.node), sweep, None, ())
    name = draft.fresh_name(f"{var_name}_buf")
    locality = None if temporary_is_local is None else "local" if temporary_is_local else "private"
    space = one_address_space(temporary_scope=temporary_scope, temporary_is_local=locality)
    draft.temporaries[name] = stage.temporary(name, space, tags=frozenset([TypedLike(var_name)]))
    copy_loops = []
    idle: dict[str, Item] = {}

    def copy(role: str, value: Any, covered: Sequence[Use]) -> Item:
        inames = [draft.fresh_name(f"{var_name}_{role}_{axis}") for axis in stage.kept]
        draft.loop_order += inames
        copy_loops.extend(inames)
        base = element(var_name, stage.index(inames))
        buffer = element(name, [p.Variable(iname) for iname in inames])
        target, plain = (buffer, base) if role == "init" else (base, buffer)
        if isinstance(value, str):
            value = resolve_extrema(parse_expression(value), (), ())
        value = plain if value is None else substitute(value, {"base": base, "buffer": buffer})
        box = array.shape if fetch_bounding_box and role == "init" else None
        region, loops = stage.region(inames, covered, box), stage.outer.union(inames)
        item = assignment(draft.fresh_id(f"{role}_{var_name}"), target, value, loops, region)
        names = kernel.entry.all_variable_names() | {name, *inames}
        for unknown in sorted(read_names(item.insn, {}) - names):
            raise TransformError(f"{unknown!r} in the {role} expression is unknown.")
        idle[item.id] = assignment(item.id, base, base, item.own_loops, region)
        return item

    writes = [use for use in uses.found if use.is_write]
    if store_expression is not None and not writes:
        raise TransformError(f"Nothing writes {var_name!r} there, so store_expression has no use.")
    unbuffered = {item.id: item for item in draft.items}
    load = copy("init", init_expression, uses.found)
    store = copy("store", store_expression, writes) if writes else None
    uses.replace(stage, name)
    stage.insert(draft, load, store)
    result = draft.build()
    # A load that nothing needs would turn a pure output into an input.
    model = Model.of(result.nest)
    found = [sources(model, read) for read in model.reads(name)]
    if all(write is None or write.statement.id != load.id for f in found for write, _ in f.last):
        draft.items.remove(load)
        result = draft.build()
    if not all(access.certain for access in Model.of(kernel.nest).by_array[var_name]):
        _require_safe(kernel, result)
        result = _with_inputs_of(kernel, result, var_name)
        # Where data decides what is written, each copy is proved against `x = x` in its place.
        draft.temporaries = dict(kernel.entry.temporary_variables)
        draft.rules = dict(kernel.entry.substitutions)
        kernel = draft.build([(unbuffered | idle)[item.id] for item in draft.items])
    return tag_copy_loops(proved_or_tested(kernel, result), dict.fromkeys(copy_loops, default_tag))


def _require_safe(before: Kernel, after: Kernel) -> None:
    """The copies run whatever the data, which must bring no race and no access out of bounds."""
    if not is_unchecked():
        require_runnable(before.nest, after.nest)
    already = regions.unite(sizes for _, sizes in out_of_bounds(before.nest))
    for message, sizes in out_of_bounds(after.nest):
        if not sizes.is_subset(already):
            raise TransformError(f"Without the conditions on data, {message}.")


def _with_inputs_of(before: Kernel, after: Kernel, name: str) -> Kernel:
    """Loading an output only to store it back doesn't oblige a call to supply it."""
    if name not in before.nest.outputs or reads_initial_value(before.nest, name):
        return after
    args = [arg.copy(is_input=False) if arg.name == name else arg for arg in after.entry.args]
    return after.with_entry(after.entry.copy(args=args))
