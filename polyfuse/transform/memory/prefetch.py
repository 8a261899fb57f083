"""Transforms that put values into a temporary before the loops that use them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.violations import Violation
from polyfuse.errors import TransformError, unknown_name
from polyfuse.frontend.parser import parse_expression
from polyfuse.frontend.records import FieldOf
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item, assignment
from polyfuse.ir.expressions import (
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
from polyfuse.ir.instructions import scopes_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.rules import expand_rules, invoked_rule, reduction_inames, rules_that_mention
from polyfuse.transform.core import proved, transform
from polyfuse.transform.evidence import proved_or_tested
from polyfuse.transform.loops.remapping import Remapping
from polyfuse.transform.memory.copy_loops import AxisOptions, tag_copy_loops
from polyfuse.transform.memory.guarding import Guard, guard_for
from polyfuse.transform.memory.occurrences import Occurrences
from polyfuse.transform.memory.staging import StagingBuffer
from polyfuse.transform.memory.uses import Use
from polyfuse.transform.selection import (
    Names,
    inames_of,
    loop_among,
    name_list,
    new_name,
    one_address_space,
    one_array,
    read_address_space,
)


@dataclass(frozen=True)
class _Request:
    """What `add_prefetch` and `precompute` ask for, in common terms."""

    heads: Sequence[Expr]
    footprints: Sequence[Sequence[Expr]]
    sweep: Sequence[str]
    within: Any
    outer: Names | None
    axes: AxisOptions
    make_temporary: Callable[[Draft, StagingBuffer], Any]
    instruction_id: str
    box: Sequence[Expr] | None = None


def _stage_values(kernel: Kernel, request: _Request) -> Kernel:
    try:
        return _staged(kernel, request)
    except Violation:
        if request.box is None:
            raise
    # The box ends with the array, and at some sizes the kernel itself may read past that.
    return _staged(kernel, replace(request, box=None))


def _staged(kernel: Kernel, request: _Request) -> Kernel:
    draft, name = Draft(kernel), name_of(request.heads[0])
    uses = Occurrences(draft, request.heads, request.sweep, request.within)
    uses.narrow(request.footprints)
    around = frozenset().union(*(use.loops for use in uses.found))
    sweep = list(dict.fromkeys(loop_among(iname, around) for iname in request.sweep))
    request = replace(request, sweep=sweep)
    guard = guard_for(kernel.nest, dict(draft.rules), uses.found, sweep)
    template, swept = _template(draft, uses, guard, request)
    by_iteration = template is uses.found[0].node
    body = expand_rules(template, draft.rules)
    # Inner rules stay rules, to be precomputed in their turn, unless they hide a loop.
    inlined = rules_that_mention(draft.rules, kernel.loop_order) | {name}
    value = expand_rules(template, draft.rules, inlined.__contains__)
    if guard:
        body, value = guard.ahead(template, body), guard.ahead(template, value)
    order, labels = request.axes.ordered(swept, 0 if by_iteration else len(operands(template)))

    def axes_at(node: Expr) -> list[Expr]:
        index = [*map(p.Variable, swept), *operands(node)]
        return [index[axis] for axis in order]

    outer = None if request.outer is None else inames_of(kernel, request.outer)
    read = free_names(body) - free_names(tuple(axes_at(template)))
    stage = StagingBuffer(kernel, uses.found, lambda use: axes_at(use.node), sweep, outer, read)
    for iname in sorted(read.intersection(kernel.loop_order) - stage.outer):
        raise TransformError(f"The values depend on {iname}, which must be swept or stay outside.")
    free = {i for i in kernel.loop_order if all(i not in use.loops for use in uses.found)}
    loops = request.axes.loops(draft, order, labels, stage.kept, free)
    inames = [loops[axis] for axis in stage.kept]
    temporary = request.make_temporary(draft, stage)
    region = stage.region(inames, uses.found, None if by_iteration else request.box)
    for single in set(loops.values()).difference(inames):
        region = region.intersect(regions.between(0, p.Variable(single), 1))
    target = element(temporary.name, [p.Variable(iname) for iname in inames])
    fill_id = draft.fresh_id(request.instruction_id)
    fill = assignment(fill_id, target, 0, stage.outer.union(loops.values()), region)

    before = _with_guard(kernel, draft, uses, guard) if guard else kernel
    draft.temporaries[temporary.name] = temporary
    draft.loop_order += [iname for iname in loops.values() if iname not in draft.loop_order]
    values = {axis.name: index for axis, index in zip(axes_at(template), stage.index(inames))}
    fill = _computing(draft, fill, value, values, uses.found[0])
    if guard:
        draft.items = uses.rewritten(
            draft.items, lambda use: guard.at_use(use.node, stage.slot(temporary.name, use))
        )
    else:
        uses.replace(stage, temporary.name)
    stage.insert(draft, fill)
    result = proved_or_tested(before, draft.build())
    return tag_copy_loops(result, request.axes.tags(loops, labels, stage.kept))


def _template(
    draft: Draft, uses: Occurrences, guard: Guard | None, request: _Request
) -> tuple[Expr, list[str]]:
    """The use with a formal name for each index, and the swept loops that it still depends on.

    With an index that is not affine, or a condition that moves along, it keeps its indices, and the
    values are stored by iteration.
    """
    template, own = uses.found[0].node, guard.own if guard else None
    is_one = all(identical(use.node, template) for use in uses.found)
    by_iteration = is_one and (own is not None or request.axes.are_only(request.sweep))
    if uses.are_affine() and not by_iteration:
        formal = [p.Variable(f"'{n}") for n in range(len(operands(template)))]
        template = _with_arguments(template, formal)
    elif not is_one:
        raise TransformError(
            f"The uses of {request.heads[0]} differ and are not affine. Pick one with `within`."
        )
    needed = free_names((expand_rules(template, draft.rules), own))
    return template, [iname for iname in request.sweep if iname in needed]


def _with_guard(kernel: Kernel, draft: Draft, uses: Occurrences, guard: Guard) -> Kernel:
    """The kernel with the guard spelled out at each use, where it changes nothing."""
    proved(kernel, draft.build())

    def spelled(use: Use) -> Expr:
        return guard.at_use(use.node, guard.ahead(use.node, use.node))

    return draft.build(uses.rewritten(draft.items, spelled))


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


def _for_each_field(prefetch: Callable[..., Kernel]) -> Callable[..., Kernel]:
    """An array of vectors or structs is fetched one field at a time."""

    @wraps(prefetch)
    def apply(kernel: Kernel, var_name: str, *args: Any, **kwargs: Any) -> Kernel:
        name, bracket, index = str(var_name).partition("[")
        read = (a for a in kernel.nest.arrays.values() if kernel.nest.users[a.name])
        fields = [a.name for a in read for t in a.tags_of_type(FieldOf) if t.whole == name.strip()]
        for each in [field + bracket + index for field in fields] or [var_name]:
            kernel = prefetch(kernel, each, *args, **kwargs)
        return kernel

    return apply


@transform
@_for_each_field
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
    stands for a whole axis. A read that only a condition keeps in bounds is copied under it.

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
    if indices(wanted) and footprint_subscripts is not None:
        raise TransformError(
            f"{var_name!r} has an index, so footprint_subscripts must be left out."
        )
    footprints = [indices(wanted)] if indices(wanted) else _footprints(footprint_subscripts)
    sweep = inames_of(kernel, sweep_inames)
    for footprint in footprints:
        sweep += _loops_over_slices(kernel, array.name, footprint, sweep)
    if len(paddings) > max(len(array.shape), len(sweep), 1):
        raise TransformError(f"The padding {padding!r} is for more axes than the copy has.")
    space = one_address_space(
        temporary_address_space=temporary_address_space, temporary_scope=temporary_scope
    )

    def make_temporary(draft: Draft, stage: StagingBuffer) -> Any:
        name = _temporary_name(draft, temporary_name, f"{array.name}_fetch")
        return stage.temporary(name, space, paddings)

    # Copying a little more makes simpler loops. It is harmless if nothing writes the array.
    may_round_up = fetch_bounding_box or array.name not in kernel.nest.written
    labels = array.dim_names or range(len(array.shape) + len(sweep))
    axes = AxisOptions(
        "dim_arg_names",
        dim_arg_names,
        lambda axis, _: f"{array.name}_dim_{labels[min(axis, len(labels) - 1)]}",
        default_tag,
    )
    request = _Request(
        [getattr(wanted, "aggregate", wanted)],
        footprints,
        sweep,
        within,
        fetch_outer_inames,
        axes,
        make_temporary,
        _free_id(kernel, prefetch_insn_id) or rule_name or f"{array.name}_fetch_rule",
        array.shape if may_round_up else None,
    )
    return _stage_values(kernel, request)


def _temporary_name(draft: Draft, wanted: str | None, default: str) -> str:
    """Loopy would use a temporary of that name again. One with a suffix has no hazards."""
    is_used = isinstance(wanted, str) and wanted in draft.temporaries
    return draft.fresh_name(wanted) if is_used else new_name(draft, wanted, default)


def _free_id(kernel: Kernel, wanted: str | None) -> str | None:
    if wanted in kernel.entry.id_to_insn:
        raise TransformError(f"The instruction id {wanted!r} is taken.")
    return wanted


def _expressions(given: Any) -> list[Expr]:
    listed = given if isinstance(given, list | tuple) else [given]
    return [parse_expression(each) if isinstance(each, str) else each for each in listed]


def _footprints(subscripts: Any) -> list[tuple[Expr, ...]]:
    found = [] if subscripts is None else _expressions(subscripts)
    return [each if isinstance(each, tuple) else (each,) for each in found] or [()]


def _loops_over_slices(
    kernel: Kernel, name: str, footprint: Sequence[Expr], sweep: Names | None
) -> list[str]:
    """The loops that move along the axes that were given as `:`."""
    whole = [axis for axis, index in enumerate(footprint) if isinstance(index, p.Slice)]
    reads = Model.of(kernel.nest).reads(name) if whole else []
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
    `for i: y[i] = f_0[i] + f_0[i+1]`. Exactly the values that are used get computed, so
    `fetch_bounding_box` changes nothing. The axes are the swept loops that the rule names and then
    its arguments, unless `storage_axes` orders them. `subst_use` may list several tagged
    invocations, as in `["f$one", "f$two"]`.
    """
    rules, invocations = kernel.entry.substitutions, _expressions(subst_use)
    for invocation in invocations or [subst_use]:
        if invoked_rule(invocation, rules) is None:
            raise TransformError(unknown_name("substitution rule", str(invocation), rules))
        if name_of(invocation) != name_of(invocations[0]):
            raise TransformError(f"{invocation} is another rule. Precompute one at a time.")
    rule = rules[name_of(invocations[0])]
    space = read_address_space(temporary_address_space)

    def make_temporary(draft: Draft, stage: StagingBuffer) -> Any:
        return stage.temporary(
            _temporary_name(draft, temporary_name, rule.name), space, dtype=dtype
        )

    axes = AxisOptions(
        "precompute_inames",
        precompute_inames,
        lambda _, label: label if label in rule.arguments else f"{rule.name}_{label}",
        default_tag,
        storage_axis_to_tag or {},
        storage_axes,
        rule.arguments,
    )
    request = _Request(
        [getattr(each, "function", each) for each in invocations],
        [getattr(each, "parameters", ()) for each in invocations],
        inames_of(kernel, sweep_inames),
        within,
        precompute_outer_inames,
        axes,
        make_temporary,
        _free_id(kernel, compute_insn_id) or rule.name,
    )
    return _stage_values(kernel, request)
