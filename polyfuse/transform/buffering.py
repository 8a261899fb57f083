"""`buffer_array`: working on a copy of part of an array, and storing it afterwards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import loopy as lp
import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.dataflow import sources
from polyfuse.errors import TransformError
from polyfuse.kernel.draft import Draft, Item, assignment
from polyfuse.kernel.expressions import (
    element,
    indices,
    substitute,
)
from polyfuse.kernel.instructions import read_names
from polyfuse.kernel.kernel import Kernel
from polyfuse.kernel.parser import parse_expression, resolve_extrema
from polyfuse.kernel.type_tags import TypedLike
from polyfuse.transform.copy_loops import tag_copy_loops
from polyfuse.transform.core import transform
from polyfuse.transform.evidence import proved_or_tested
from polyfuse.transform.selection import (
    Names,
    inames_of,
    one_array,
    read_address_space,
)
from polyfuse.transform.staging import Stage, Use
from polyfuse.transform.uses import Uses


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
    array, sweep, draft = (
        one_array(kernel, var_name),
        inames_of(kernel, buffer_inames),
        Draft(kernel),
    )
    uses = Uses(draft, p.Variable(var_name), sweep, within, writes=True)
    if not uses.are_affine():
        raise TransformError(f"An index of {var_name!r} is not affine, so its part is unknown.")
    stage = Stage(kernel, uses.found, lambda use: indices(use.node), sweep, None, ())
    name = draft.fresh_name(f"{var_name}_buf")
    space = lp.AddressSpace.LOCAL if temporary_is_local else read_address_space(temporary_scope)
    draft.temporaries[name] = stage.temporary(name, space, tags=frozenset([TypedLike(var_name)]))
    copy_loops = []

    def copy(role: str, value: Any, covered: Sequence[Use]) -> Item:
        inames = [draft.fresh_name(f"{var_name}_{role}_{axis}") for axis in stage.kept]
        draft.loop_order += inames
        copy_loops.extend(inames)
        base = element(var_name, stage.index(inames))
        buffer = element(name, [p.Variable(iname) for iname in inames])
        target, plain = (buffer, base) if role == "init" else (base, buffer)
        value = (
            resolve_extrema(parse_expression(value), (), ()) if isinstance(value, str) else value
        )
        value = plain if value is None else substitute(value, {"base": base, "buffer": buffer})
        region = stage.region(
            inames, covered, array.shape if fetch_bounding_box and role == "init" else None
        )
        item = assignment(
            draft.fresh_id(f"{role}_{var_name}"), target, value, stage.outer.union(inames), region
        )
        for unknown in sorted(
            read_names(item.insn, {}) - kernel.entry.all_variable_names() - {name, *inames}
        ):
            raise TransformError(f"{unknown!r} in the {role} expression is unknown.")
        return item

    writes = [use for use in uses.found if use.is_write]
    load = copy("init", init_expression, uses.found)
    store = copy("store", store_expression, writes) if writes else None
    uses.replace(stage, name)
    stage.insert(draft, load, store)
    result = draft.build()
    # A load that nothing needs would turn a pure output into an input.
    model = Model.of(result.nest)
    found = [sources(model, access) for access in model.by_array[name] if not access.is_write]
    if all(write is None or write.statement.id != load.id for f in found for write, _ in f.last):
        draft.items.remove(load)
        result = draft.build()
    return tag_copy_loops(
        proved_or_tested(kernel, result, {}), dict.fromkeys(copy_loops, default_tag)
    )
