"""Transforms that put values into a temporary before the loops that use them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.errors import TransformError, unknown_name
from polyfuse.kernel import regions
from polyfuse.kernel.draft import Draft, Item, assignment
from polyfuse.kernel.expressions import (
    Expr,
    element,
    free_names,
    identical,
    indices,
    is_integer,
    is_reference,
    name_of,
    operands,
    substitute,
)
from polyfuse.kernel.instructions import scopes_of
from polyfuse.kernel.kernel import Kernel
from polyfuse.kernel.parser import parse_expression
from polyfuse.kernel.rules import expand_rules, invoked_rule, reduction_inames, rules_that_mention
from polyfuse.transform.copy_loops import tag_copy_loops
from polyfuse.transform.core import transform
from polyfuse.transform.evidence import proved_or_tested
from polyfuse.transform.remapping import Remapping
from polyfuse.transform.selection import (
    Names,
    inames_of,
    name_list,
    new_name,
    one_array,
    read_address_space,
)
from polyfuse.transform.staging import Stage, Use
from polyfuse.transform.uses import Uses


def _stage_values(
    kernel: Kernel,
    wanted: Expr,
    sweep_inames: Names | None,
    within: Any,
    outer_inames: Names | None,
    loop_names: Sequence[str | None],
    make_temporary: Callable[[Draft, Stage], Any],
    instruction_id: str,
    box: Sequence[Expr] | None,
    default_tag: Any,
    loop_tags: Mapping[Any, Any],
    default_names: Callable[[int], str],
    footprint: Sequence[Expr] = (),
) -> Kernel:
    draft, sweep = Draft(kernel), inames_of(kernel, sweep_inames)
    uses = Uses(draft, wanted, sweep, within)
    uses.narrow(footprint)
    sample = uses.found[0]
    template = sample.node
    body = expand_rules(template, draft.rules)
    if uses.are_affine():
        formal = [p.Variable(f"'{n}") for n in range(len(operands(sample.node)))]
        template = _with_arguments(sample.node, formal)
        body = expand_rules(template, draft.rules)
        extra = [p.Variable(iname) for iname in sweep if iname in free_names(body)]

        def index_of(use: Use) -> list[Expr]:
            return [*extra, *operands(use.node)]

        formal = [*extra, *formal]
    elif all(identical(use.node, sample.node) for use in uses.found):
        # With an index that is not affine, the values are stored by iteration instead.
        formal, box = [p.Variable(iname) for iname in sweep if iname in free_names(body)], None

        def index_of(use: Use) -> list[Expr]:
            return formal
    else:
        raise TransformError(
            f"The uses of {wanted} differ and are not affine. Pick one with `within`."
        )

    outer = None if outer_inames is None else inames_of(kernel, outer_inames)
    read = free_names(body) - free_names(tuple(formal))
    stage = Stage(kernel, uses.found, index_of, sweep, outer, read)
    for iname in sorted(read.intersection(kernel.loop_order) - stage.outer):
        raise TransformError(f"The values depend on {iname}, which must be swept or stay outside.")
    inames = []
    for axis in stage.kept:
        chosen = loop_names[axis] if axis < len(loop_names) and loop_names[axis] else None
        reused = chosen in kernel.loop_order and all(chosen not in use.loops for use in uses.found)
        inames.append(chosen if chosen and reused else new_name(draft, chosen, default_names(axis)))
    temporary = make_temporary(draft, stage)
    draft.temporaries[temporary.name] = temporary
    values = {variable.name: value for variable, value in zip(formal, stage.index(inames))}
    fill = assignment(
        draft.fresh_id(instruction_id),
        element(temporary.name, [p.Variable(iname) for iname in inames]),
        0,
        stage.outer.union(inames),
        stage.region(inames, uses.found, box),
    )
    draft.loop_order += [iname for iname in inames if iname not in draft.loop_order]
    # Inner rules stay rules, to be precomputed in their turn, unless they hide a loop.
    inlined = rules_that_mention(draft.rules, kernel.loop_order) | {name_of(wanted)}
    value = expand_rules(template, draft.rules, inlined.__contains__)
    fill = _computing(draft, fill, value, values, sample)
    uses.replace(stage, temporary.name)
    stage.insert(draft, fill)
    result = proved_or_tested(kernel, draft.build(), {})
    wanted_tags = {
        iname: loop_tags.get(iname, loop_tags.get(axis, default_tag))
        for axis, iname in zip(stage.kept, inames)
    }
    return tag_copy_loops(result, wanted_tags)


def _with_arguments(node: Expr, arguments: Sequence[Expr]) -> Expr:
    if isinstance(node, p.Call):
        return p.Call(p.Variable(name_of(node)), tuple(arguments))
    return element(name_of(node), arguments)


def _computing(
    draft: Draft, fill: Item, body: Expr, values: Mapping[str, Expr], sample: Use
) -> Item:
    """`fill` with the value `body`. Each reduction in it gets a loop of its own."""
    insn = fill.insn.copy(expression=substitute(body, values))
    scopes = dict(fill.regions)
    for loops in scopes_of(insn, {})[1:]:
        reduced = loops - fill.own_loops
        bounds = sample.item.regions[sample.loops | reduced].gist(sample.item.regions[sample.loops])
        bounds = regions.substitute(bounds, values)
        for iname in sorted(set(regions.names_in(bounds)).intersection(draft.loop_order) - loops):
            raise TransformError(f"A reduction's bounds depend on {iname}. Don't sweep that loop.")
        scopes[loops] = fill.region.intersect(bounds)
    fill = Item(insn, scopes)
    for iname in sorted(reduction_inames(body), key=draft.loop_order.index):
        draft.loop_order.append(draft.fresh_name(iname))
        renaming = Remapping.renaming({iname: draft.loop_order[-1]})
        fill = renaming.item(fill, draft.loop_order, draft.data)
    return fill


@transform
def add_prefetch(
    kernel: Kernel,
    var_name: str,
    sweep_inames: Names | None = None,
    dim_arg_names: Sequence[str] | None = None,
    default_tag: Any = None,
    rule_name: str | None = None,
    temporary_name: str | None = None,
    temporary_address_space: Any = None,
    temporary_scope: Any = None,
    footprint_subscripts: Any = None,
    fetch_bounding_box: bool = False,
    fetch_outer_inames: Names | None = None,
    prefetch_insn_id: str | None = None,
    within: Any = None,
    *,
    padding: int | Sequence[int] = 0,
) -> Kernel:
    """Copy what the `sweep_inames` loops read of an array, halo included, and read the copy.

    The copy goes to private, local or global memory as its users need. `padding` lengthens its
    last axis, against bank conflicts; a list lengthens as many of the last axes. `var_name` may
    have an index, as in "a[i,:]". It picks the reads that move with those loops, and a slice
    stands for a whole axis.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,k]: 0<=i<n and 0<=k<3}", "y[i] = sum(k, x[i+k])")
    >>> print(add_prefetch(knl, "x", "k"))
    for i in range(n):
        for x_dim_0 in range(3):
            x_fetch[x_dim_0] = x[x_dim_0 + i]
        y_sum = 0
        for k in range(3):
            y_sum = y_sum + x_fetch[k]
        y[i] = y_sum
    """
    wanted = parse_expression(var_name) if isinstance(var_name, str) else None
    if not is_reference(wanted):
        raise TransformError(f"Expected the name of an array, not {var_name!r}.")
    paddings: Sequence[Any] = padding if isinstance(padding, list | tuple) else [padding]
    if not all(is_integer(extra) and extra >= 0 for extra in paddings):
        raise TransformError(f"The padding must be 0 or a positive integer, not {padding!r}.")
    array = one_array(kernel, name_of(wanted))
    footprint = indices(wanted) or _footprint(footprint_subscripts)
    wanted = getattr(wanted, "aggregate", wanted)
    sweep = name_list(sweep_inames) + _loops_over_slices(
        kernel, array.name, footprint, sweep_inames
    )
    space = read_address_space(
        temporary_scope if temporary_address_space is None else temporary_address_space
    )

    def make_temporary(draft: Draft, stage: Stage) -> Any:
        name = new_name(draft, temporary_name, f"{array.name}_fetch")
        return stage.temporary(name, space, paddings)

    # Copying a little more makes simpler loops. It is harmless if nothing writes the array.
    may_round_up = fetch_bounding_box or array.name not in kernel.nest.written
    labels = array.dim_names or range(len(array.shape) + len(sweep))
    return _stage_values(
        kernel,
        wanted,
        sweep,
        within,
        fetch_outer_inames,
        name_list(dim_arg_names) if isinstance(dim_arg_names, str) else dim_arg_names or (),
        make_temporary,
        prefetch_insn_id or rule_name or f"{array.name}_fetch_rule",
        array.shape if may_round_up else None,
        default_tag,
        {},
        lambda axis: f"{array.name}_dim_{labels[min(axis, len(labels) - 1)]}",
        footprint,
    )


def _footprint(subscripts: Any) -> tuple[Expr, ...]:
    first = subscripts[0] if isinstance(subscripts, list | tuple) and subscripts else subscripts
    parsed = parse_expression(first) if isinstance(first, str) else first
    return () if parsed is None else parsed if isinstance(parsed, tuple) else (parsed,)


def _loops_over_slices(
    kernel: Kernel, name: str, footprint: Sequence[Expr], sweep: Names | None
) -> list[str]:
    """The loops that move along the axes that were given as `:`."""
    whole = [axis for axis, index in enumerate(footprint) if isinstance(index, p.Slice)]
    reads = [a for a in Model.of(kernel.nest).by_array[name] if not a.is_write and whole]
    moving = free_names(tuple(indices(a.node)[axis] for a in reads for axis in whole))
    return [i for i in kernel.loop_order if i in moving and i not in name_list(sweep)]


@transform
def precompute(
    kernel: Kernel,
    subst_use: Any,
    sweep_inames: Names | None = None,
    within: Any = None,
    *,
    storage_axes: Names | None = None,
    temporary_name: str | None = None,
    precompute_inames: Names | None = None,
    precompute_outer_inames: Names | None = None,
    storage_axis_to_tag: Mapping[str, Any] | None = None,
    default_tag: Any = None,
    dtype: Any = None,
    fetch_bounding_box: bool = False,
    temporary_address_space: Any = None,
    compute_insn_id: str | None = None,
) -> Kernel:
    """Store the values that a substitution rule takes in the `sweep_inames` loops.

    Before: `for i: y[i] = f(i) + f(i+1)`. After: a loop that fills `f_0`, and then
    `for i: y[i] = f_0[i] + f_0[i+1]`. Exactly the values that are used get computed, in the order
    of the rule's arguments, so `storage_axes` and `fetch_bounding_box` change nothing.
    """
    first = subst_use[0] if isinstance(subst_use, list | tuple) and subst_use else subst_use
    wanted = parse_expression(first) if isinstance(first, str) else first
    rules = kernel.entry.substitutions
    if invoked_rule(wanted, rules) is None:
        raise TransformError(unknown_name("substitution rule", first, rules))
    wanted = getattr(wanted, "function", wanted)
    rule = rules[name_of(wanted)]
    free = free_names(expand_rules(rule.expression, rules)).difference(rule.arguments)
    labels = [i for i in inames_of(kernel, sweep_inames) if i in free] + list(rule.arguments)
    names = name_list(precompute_inames)
    defaults = [label if label in rule.arguments else f"{rule.name}_{label}" for label in labels]
    by_label = dict(storage_axis_to_tag or {})
    axis_tags = {axis: by_label[label] for axis, label in enumerate(labels) if label in by_label}

    def make_temporary(draft: Draft, stage: Stage) -> Any:
        name = new_name(draft, temporary_name, rule.name)
        return stage.temporary(name, read_address_space(temporary_address_space), dtype=dtype)

    return _stage_values(
        kernel,
        wanted,
        sweep_inames,
        within,
        precompute_outer_inames,
        names,
        make_temporary,
        compute_insn_id or rule.name,
        None,
        default_tag,
        by_label | axis_tags,
        lambda axis: defaults[axis] if axis < len(defaults) else f"{rule.name}_{axis}",
    )
