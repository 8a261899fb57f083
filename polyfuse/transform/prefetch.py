"""Transforms that put values into a temporary before the loops that use them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import loopy as lp
import pymbolic.primitives as p

from polyfuse.analysis.accesses import Model
from polyfuse.analysis.dataflow import sources
from polyfuse.errors import TransformError, unknown_name
from polyfuse.kernel import regions, tags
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
    walk,
)
from polyfuse.kernel.instructions import read_names, scopes_of
from polyfuse.kernel.kernel import Kernel
from polyfuse.kernel.parser import parse_expression, resolve_extrema
from polyfuse.kernel.rules import expand_rules, invoked_rule, reduction_inames
from polyfuse.kernel.type_tags import TypedLike
from polyfuse.transform.core import transform
from polyfuse.transform.evidence import proved_or_tested
from polyfuse.transform.loops import split_iname
from polyfuse.transform.remapping import Remapping
from polyfuse.transform.selection import (
    Names,
    inames_of,
    matching,
    name_list,
    new_name,
    one_array,
    read_address_space,
)
from polyfuse.transform.staging import Stage, Use, visit_uses
from polyfuse.transform.tags import tag_inames

_DEFAULT_GROUP_SIZE = 64


class _Uses:
    """The occurrences of an array or a rule inside the swept loops."""

    def __init__(
        self, draft: Draft, wanted: Expr, sweep: Collection[str], within: Any, writes: bool = False
    ) -> None:
        self._draft, self._wanted, self._sweep, self._writes = draft, wanted, sweep, writes
        self._ids, name = matching(draft.base, within), name_of(wanted)
        plain = {n: r for n, r in draft.rules.items() if n != name}
        hiding = {
            rule
            for rule in plain
            if name
            in {name_of(n) for n in _named_nodes(expand_rules(plain[rule].expression, plain))}
        }
        draft.items = [
            item.mapped(lambda expr: expand_rules(expr, plain, hiding.__contains__))
            if hiding and item.id in self._ids
            else item
            for item in draft.items
        ]
        self.found: list[Use] = []
        for item in draft.items:
            visit_uses(
                draft.base, item, lambda use: self.found.append(use) if self._is_one(use) else None
            )
        if not self.found:
            where = f" inside {', '.join(sweep)}" if sweep else ""
            raise TransformError(f"Nothing {'uses' if writes else 'reads'} {wanted}{where}.")

    def _is_one(self, use: Use) -> bool:
        node = use.node
        if not (is_reference(node) or isinstance(node, p.Call)) or name_of(node) != name_of(
            self._wanted
        ):
            return False
        head = getattr(node, "aggregate", getattr(node, "function", node))
        return (
            use.item.id in self._ids
            and (self._writes or not use.is_write)
            and (not self._sweep or not use.loops.isdisjoint(self._sweep))
            and getattr(self._wanted, "tags", frozenset()) <= getattr(head, "tags", frozenset())
        )

    def replace(self, stage: Stage, name: str) -> None:
        draft = self._draft
        draft.items = [
            visit_uses(draft.base, item, lambda u: stage.slot(name, u) if self._is_one(u) else None)
            for item in draft.items
        ]

    def are_affine(self) -> bool:
        integers = self._draft.base.nest.integers
        arguments = (index for use in self.found for index in operands(use.node))
        return all(regions.to_affine(index, integers) is not None for index in arguments)


def _named_nodes(expr: Expr) -> list[Expr]:
    return [node for node in walk(expr) if is_reference(node) or isinstance(node, p.Call)]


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
    loop_tags: Mapping[str, Any],
    default_names: Callable[[int], str],
) -> Kernel:
    draft, sweep = Draft(kernel), inames_of(kernel, sweep_inames)
    uses = _Uses(draft, wanted, sweep, within)
    sample = uses.found[0]
    body = expand_rules(sample.node, draft.rules)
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
    fill = _computing(draft, fill, body, values, sample)
    uses.replace(stage, temporary.name)
    stage.insert(draft, fill)
    result = proved_or_tested(kernel, draft.build(), {})
    return _tag_copy_loops(result, {iname: loop_tags.get(iname, default_tag) for iname in inames})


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
            raise TransformError(f"The bounds of a reduction depend on {iname}; sweep over it.")
        scopes[loops] = fill.region.intersect(bounds)
    fill = Item(insn, scopes)
    for iname in sorted(reduction_inames(body), key=draft.loop_order.index):
        draft.loop_order.append(draft.fresh_name(iname))
        fill = Remapping.renaming({iname: draft.loop_order[-1]}).item(fill, draft.loop_order)
    return fill


def _tag_copy_loops(kernel: Kernel, wanted: Mapping[str, Any]) -> Kernel:
    """Apply the tags. "l.auto" puts the last loop on l.0, the one before on l.1, and so on."""
    nest = kernel.nest
    group_size: dict[str, int] = {}
    for iname, tag in nest.tags.items():
        span = regions.constant_range(nest.values_of(iname), iname) if tags.is_local(tag) else None
        if tag and span:
            group_size[tag] = max(group_size.get(tag, 0), len(span))
    axes = sorted(group_size) or ["l.0"]
    chosen = {i: tag for i, tag in wanted.items() if tag not in (None, "l.auto") and i in nest.tags}
    automatic = [i for i, tag in wanted.items() if tag == "l.auto" and not nest.tags.get(i, "gone")]
    for iname, axis in zip(reversed(automatic), axes):
        span, size = (
            regions.constant_range(nest.values_of(iname), iname),
            group_size.get(axis, _DEFAULT_GROUP_SIZE),
        )
        if span is not None and len(span) <= size:
            chosen[iname] = axis
        else:
            kernel = split_iname(kernel, iname, size, inner_tag=axis)
    return tag_inames(kernel, chosen) if chosen else kernel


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
    padding: int = 0,
) -> Kernel:
    """Copy what the `sweep_inames` loops read of an array, halo included, and read the copy.

    The copy goes to private, local or global memory as its users need. `padding` lengthens its
    last axis, against bank conflicts. `var_name` may have slices, as in "a[i,:]", for whole axes.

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
    if not is_integer(padding) or padding < 0:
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
        return stage.temporary(name, space, padding)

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
    defaults = [f"{rule.name}_{label}" for label in labels]
    by_label = dict(storage_axis_to_tag or {})
    loop_tags = {d: by_label[label] for d, label in zip(defaults, labels) if label in by_label}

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
        by_label | loop_tags,
        lambda axis: defaults[axis] if axis < len(defaults) else f"{rule.name}_{axis}",
    )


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
    uses = _Uses(draft, p.Variable(var_name), sweep, within, writes=True)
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
    return _tag_copy_loops(
        proved_or_tested(kernel, result, {}), dict.fromkeys(copy_loops, default_tag)
    )
