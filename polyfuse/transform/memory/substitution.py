"""Between stored values and substitution rules."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import pymbolic.primitives as p
from pytools import UniqueNameGenerator

from polyfuse.adapter import Assignment, SubstitutionRule
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.dataflow import unwritten
from polyfuse.analysis.types.inference import converts, models_of
from polyfuse.analysis.types.marks import with_marks_resolved
from polyfuse.analysis.types.places import keeping_meaning
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.conversions import as_index, as_stored
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import (
    Expr,
    Index,
    call,
    free_names,
    indices,
    is_integer,
    is_reference,
    linear_form,
    name_of,
    substitute,
    subtract,
)
from polyfuse.ir.instructions import read_names, scopes_of, written_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest, index_names
from polyfuse.ir.places import Place, rewrite_in_place
from polyfuse.ir.rules import expand_rules, invoked_rule, rules_that_mention
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import TypeLabel
from polyfuse.ir.variables import tagged
from polyfuse.transform.core import proved, transform
from polyfuse.transform.evidence import proved_or_tested
from polyfuse.transform.memory.uses import Use, visit_uses
from polyfuse.transform.selection import Names, inames_of, matching, one_array


@transform
def assignment_to_subst(
    kernel: Kernel,
    lhs_name: str,
    extra_arguments: Names = (),
    within: Any = None,
    force_retain_argument: bool = False,
) -> Kernel:
    """Compute a variable's value where it is read, by a rule named `<name>_subst`.

    The variable needs a single assignment. A temporary that nothing reads any more goes away; an
    argument is still written. Each use keeps its value: it gets a cast where the variable would
    have converted the value, or where a subscript would widen it.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,j]: 0<=i<=n and 0<=j<n}", "<> t[i] = 2*x[i] \\n y[j] = t[j+1]")
    >>> print(assignment_to_subst(knl, "t"))
    for j in range(n):
        y[j] = 2*x[j + 1]
    """
    one_array(kernel, lhs_name)
    kernel = with_marks_resolved(kernel)
    draft, ids, extra = Draft(kernel), matching(kernel, within), inames_of(kernel, extra_arguments)
    writers = [item for item in draft.items if lhs_name in written_names(item.insn)]
    if len(writers) != 1 or not isinstance(writers[0].insn, Assignment):
        raise TransformError(f"{lhs_name!r} has {len(writers)} assignments, and needs exactly one.")
    (writer,) = writers
    if lhs_name in read_names(writer.insn, draft.rules):
        raise TransformError(f"The assignment to {lhs_name!r} reads {lhs_name!r} itself.")
    offsets = _index_offsets(writer, kernel)
    name = draft.fresh_name(f"{lhs_name}_subst")
    arguments = (*offsets, *extra)
    body = expand_rules(writer.insn.expression, draft.rules)
    formal = {iname: p.Variable(draft.fresh_name(f"{name}_{iname}")) for iname in arguments}
    draft.rules[name] = SubstitutionRule(
        name, tuple(map(name_of, formal.values())), substitute(body, formal)
    )
    needed = free_names(body).intersection(kernel.loop_order).difference(offsets)
    computed = _outside_subscripts(body)

    def invocation(use: Use) -> Expr | None:
        if use.is_write or not is_reference(use.node) or name_of(use.node) != lhs_name:
            return None
        for iname in sorted(needed - use.loops):
            raise TransformError(
                f"The value depends on {iname}, and {use.item.id!r} is outside that loop."
            )
        pairs = zip(indices(use.node), offsets.values())
        values = [subtract(index, offset) for index, offset in pairs]
        values = [
            _as_iname(value, kernel) if iname in computed else value
            for iname, value in zip(offsets, values)
        ]
        return call(name, *values, *map(p.Variable, extra)) if arguments else p.Variable(name)

    readers = {x.id for x in draft.items if lhs_name in read_names(x.insn, draft.rules)} & ids
    if not readers:
        raise TransformError(f"No matching instruction reads {lhs_name!r}.")
    conversion = _conversion(kernel, draft, lhs_name, name, body)

    def inlined(item: Item) -> Item:
        item = item.mapped(lambda expr: expand_rules(expr, kernel.entry.substitutions))
        item = visit_uses(kernel, item, invocation).mapped(conversion)
        return _with_reductions(item, writer, draft)

    draft.update(inlined, readers)
    still_read = any(lhs_name in read_names(item.insn, draft.rules) for item in draft.items)
    if lhs_name in draft.temporaries and not still_read:
        draft.items.remove(writer)
        del draft.temporaries[lhs_name]
        for stale in rules_that_mention(draft.rules, [lhs_name]):
            del draft.rules[stale]
    reduced = writer.all_loops - writer.own_loops
    draft.loop_order.sort(key=reduced.__contains__)
    check = proved_or_tested if _is_lookup_table(kernel.nest, lhs_name) else proved
    return check(kernel, draft.build())


def _is_lookup_table(nest: Nest, name: str) -> bool:
    """Whether it is read at indices from data, and each element then holds its formula's value.

    The checker can't follow such a read, and a test alone could pass by chance.
    """
    model = Model.of(nest)
    reads = model.reads(name)
    fill = nest.writers(name)[-1]

    def ends_before(first: Statement, second: Statement) -> bool:
        is_earlier = nest.positions[first] < nest.positions[second]
        return is_earlier and not model.shared_depth(first, second)

    own = [s for s in nest.statements if s.instruction == fill.instruction]
    inputs = frozenset().union(*(statement.reads for statement in own))
    changes = [s for s in nest.statements if s.writes in inputs and s not in own]
    return (
        not all(read.affine for read in reads)
        and all(ends_before(fill, r.statement) and unwritten(model, r).is_empty() for r in reads)
        and all(ends_before(change, own[0]) for change in changes)
    )


def _conversion(
    kernel: Kernel, draft: Draft, variable: str, rule: str, value: Expr
) -> Callable[[Expr], Expr]:
    """A function that makes each invocation of the rule mean what the variable did."""
    nest, types = kernel.nest, Model.of(kernel.nest).known_types
    type_, dtype, label = types.variables.get(variable), None, None
    if converts(nest, variable) and type_ is None:
        label = _label(draft, models_of(nest, variable)[-1], variable)
    elif converts(nest, variable) and type_ is not None and not type_.weak:
        dtype = types.storage(variable)

    def converted(node: Expr, place: Place) -> Expr | None:
        if invoked_rule(node, [rule]) is None:
            return None
        if label is not None:
            return as_stored(label, node)
        return keeping_meaning(node, value, dtype, types, place)

    return partial(rewrite_in_place, rule=converted)


def _label(draft: Draft, model: str, inlined: str) -> str:
    """Tag the variable whose type a call will decide, and return its label."""
    if model == inlined and model in draft.temporaries:
        return ""
    variables = draft.base.nest.variables
    others = (variable for name, variable in variables.items() if name != model)
    taken = {tag.label for variable in others for tag in variable.tags_of_type(TypeLabel)}
    label = UniqueNameGenerator(taken)(model)
    draft.redeclare(tagged(variables[model], TypeLabel(label)))
    return label


def _outside_subscripts(expr: Expr) -> set[str]:
    """The scalars whose own types count, as they don't in a subscript."""
    found: set[str] = set()

    def note(node: Expr, place: Place) -> None:
        if isinstance(node, p.Variable) and not place.bits:
            found.add(node.name)

    rewrite_in_place(expr, note)
    return found


def _as_iname(index: Expr, kernel: Kernel) -> Expr:
    """An index as a value with the type of an iname."""
    if is_integer(index):
        return Index(index)
    return index if free_names(index) <= index_names(kernel.nest) else as_index(index)


def _index_offsets(writer: Item, kernel: Kernel) -> dict[str, Expr]:
    """For each axis of the target, its iname and what is added to it."""
    offsets: dict[str, Expr] = {}
    for index in indices(writer.insn.assignee):
        form = linear_form(index) or {}
        inames = [name for name in free_names(index) if name in kernel.loop_order]
        if len(inames) != 1 or form.get(inames[0]) != 1 or inames[0] in offsets:
            raise TransformError(
                f"Each index of `{writer.insn.assignee}` must be a different iname, plus an offset."
            )
        offsets[inames[0]] = subtract(index, p.Variable(inames[0]))
    return offsets


def _with_reductions(reader: Item, writer: Item, draft: Draft) -> Item:
    """The reader, with regions for the reductions that it has taken over."""
    scopes = dict(reader.regions)
    reduced = writer.all_loops - writer.own_loops
    for loops in scopes_of(reader.insn, draft.rules):
        if loops not in scopes:
            bounds = writer.regions[writer.own_loops | (loops & reduced)].gist(writer.region)
            for iname in sorted(writer.own_loops.intersection(regions.names_in(bounds))):
                if iname not in loops or iname in free_names(indices(writer.insn.assignee)):
                    raise TransformError(f"The bounds of its reduction depend on {iname}.")
            scopes[loops] = scopes[loops - reduced].intersect(bounds)
    return Item(reader.insn, scopes)
