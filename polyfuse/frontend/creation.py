"""`make_kernel`: loopy's kernel language, with the meaning that a reader expects."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import islpy as isl
from constantdict import constantdict

from polyfuse.adapter import CInstruction, CTarget, LoopyError, OpenCLTarget, TargetBase, library
from polyfuse.adapter.domains import assumptions_of, with_sets
from polyfuse.adapter.syntax import (
    MOST_RECENT_LANGUAGE_VERSION,
    resolve_dependencies,
    uniquify_instruction_ids,
)
from polyfuse.errors import KernelError, first_line, unknown_name, warn
from polyfuse.frontend.array_layouts import with_fixed_axes_separated
from polyfuse.frontend.data_bounds import with_bound_reads
from polyfuse.frontend.declarations import Declarations
from polyfuse.frontend.foreign_code import c_code_as_call, symbols_as_calls
from polyfuse.frontend.loop_names import LoopNamer
from polyfuse.frontend.loopy_fields import check_options
from polyfuse.frontend.misspellings import Spelling
from polyfuse.frontend.parser import resolve_extrema
from polyfuse.frontend.source_order import obey_dependencies, open_loops, warn_where_loopy_differs
from polyfuse.frontend.text import InstructionLine, TextReader, needs_callee
from polyfuse.frontend.written_domains import WrittenDomains
from polyfuse.ir import limits
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import free_names, indices, name_of
from polyfuse.ir.instructions import (
    as_predicates,
    expressions_of,
    map_expressions,
    read_names,
    written_names,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import prioritized
from polyfuse.ir.parameters import fix_values
from polyfuse.ir.regions import PARAM
from polyfuse.ir.rules import invoked_rule, reduction_inames


def make_kernel(
    domains: Any, instructions: Any, kernel_data: Any = (...,), **options: Any
) -> Kernel:
    """Make a kernel from loopy domains and instructions. It takes `loopy.make_kernel`'s arguments.

    Statements run in text order, loops nest as written, and an empty loop skips only its body.
    A kernel that calls a function with sub-arrays, or with several results or none, is loopy's
    until `merge` or `register_callable` defines that function.

    >>> print(make_kernel("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = 5 + sum(j, x[j])"))
    for i in range(n):
        y_sum = 0
        for j in range(i):
            y_sum = y_sum + x[j]
        y[i] = 5 + y_sum
    """
    known = inspect.signature(library.make_kernel).parameters
    for option in options.keys() - known.keys():
        raise KernelError(unknown_name("make_kernel option", option, known))
    instructions = list(instructions) if isinstance(instructions, Iterator) else instructions
    with limits.analysis_budget("Reading the kernel"):
        written = WrittenDomains(domains, _words(instructions) | _words(kernel_data))
        text = TextReader(instructions)
        if not any(needs_callee(line.insn) for line in text.lines):
            return _make_kernel(written, text, kernel_data, options)
    options = {"lang_version": MOST_RECENT_LANGUAGE_VERSION, **options}
    try:
        return library.make_kernel(domains, instructions, kernel_data, **options)
    except (LoopyError, ValueError) as error:
        raise KernelError(f"make_kernel: {first_line(error)}") from error


def _words(given: Any) -> set[str]:
    parts = given if isinstance(given, list | tuple) else [given]
    return {word for part in parts for word in re.findall(r"\w+", str(getattr(part, "name", part)))}


def _make_kernel(
    written: WrittenDomains, text: TextReader, kernel_data: Any, options: dict[str, Any]
) -> Kernel:
    limits.require_within(
        len(text.lines), limits.MAX_STATEMENTS, "The number of statements", "Use loops."
    )
    limits.require_within(
        max((len(line.blocks) for line in text.lines), default=0),
        limits.MAX_LOOP_DEPTH,
        "The loop depth",
        "Join some loops.",
    )
    rules = {**(options.pop("substitutions", None) or {}), **text.rules}
    for name, rule in rules.items():
        inames = set(written.inames).difference(rule.arguments)
        rules[name] = replace(rule, expression=resolve_extrema(rule.expression, inames, ()))
    declarations = Declarations(
        kernel_data, options, text.declared | dict.fromkeys(written.elements)
    )
    fixed = options.pop("fixed_parameters", None) or {}
    priorities = options.pop("loop_priority", None) or ()
    if any(isinstance(priority, str) for priority in priorities):
        warn('A string in loop_priority is read letter by letter. Give tuples: {("j", "i")}.')
    in_sequence = options.pop("seq_dependencies", False)
    shell = _with_foreign_code(_empty_unit(options), text.lines, rules, written, declarations)

    _find_loops(text.lines, written, rules)
    _inherit_loops(text.lines, written, rules, declarations.temporaries)
    _check_spelling(text.lines, rules, written, declarations, shell.default_entrypoint)
    _resolve_ids(text.lines, shell.default_entrypoint)
    lines = obey_dependencies(text.lines, rules)
    if not in_sequence:
        warn_where_loopy_differs(lines, rules)
    open_loops(lines, 0, written.inames, rules)
    lines = with_bound_reads(lines, written, rules)

    draft = Draft(Kernel(shell, ()))
    draft.rules = rules
    namer = LoopNamer(written, rules, lines, declarations)
    draft.items = [namer.name_loops(line) for line in lines]
    draft.loop_order = namer.order
    for priority in sorted(priorities):
        for iname in () if isinstance(priority, str) else priority:
            if iname not in (known := {*namer.order, *written.inames}):
                raise KernelError(f"In loop_priority: {unknown_name('iname', iname, known)}")
        draft.loop_order = prioritized(draft.loop_order, [i for i in priority if i in namer.order])
    kernel = declarations.complete(draft, written.parameters)
    return with_fixed_axes_separated(fix_values(kernel, fixed)) if fixed else kernel


def _with_foreign_code(
    shell: Any,
    lines: Sequence[InstructionLine],
    rules: dict[str, Any],
    written: WrittenDomains,
    declarations: Declarations,
) -> Any:
    """Turn C instructions and manglers' symbols into calls, and register their functions."""
    table, sizes = dict(shell.callables_table), written.parameters
    names = set().union(*(written_names(line.insn) for line in lines))
    known = names.union(declarations.names, sizes, written.inames, rules)
    as_calls = partial(symbols_as_calls, entry=shell.default_entrypoint, known=known, table=table)
    for name, rule in rules.items():
        value = as_calls(rule.expression, known=known.union(rule.arguments))
        rules[name] = replace(rule, expression=value)
    for line in lines:
        if isinstance(line.insn, CInstruction):
            variables = dict.fromkeys([*names, *line.insn.read_variables]) | declarations.variables
            loops = (block.iname for block in line.blocks)
            line.insn = c_code_as_call(line.insn, variables, sizes.union(loops), table)
        line.insn = map_expressions(line.insn, as_calls)
        line.conditions = as_calls(line.conditions)
    return shell.copy(callables_table=constantdict(table))


def _empty_unit(options: Mapping[str, Any]) -> Any:
    """A translation unit with the user's name, assumptions, preambles and options."""
    options = {"lang_version": MOST_RECENT_LANGUAGE_VERSION, **options}
    assumptions = options.pop("assumptions", None)
    check_options(options.get("options"))
    target = options.get("target")
    if isinstance(target, TargetBase) and not isinstance(target, OpenCLTarget | CTarget):
        warn(
            f"target={type(target).__name__}() applies only to generate_code_v2 and .to_loopy(). "
            "Other code is in the language of the device, or of generate_code(target=...)."
        )
    try:
        unit = library.make_kernel("{:}", [], [], **options)
    except (LoopyError, TypeError, ValueError) as error:
        raise KernelError(f"make_kernel: {first_line(error)}") from error
    entry = unit.default_entrypoint
    return unit.with_kernel(with_sets(entry, assumptions=read_assumptions(assumptions or "")))


def read_assumptions(assumptions: Any) -> Any:
    """Constraints on the sizes, as the convex set that loopy wants."""
    if isinstance(assumptions, isl.BasicSet):
        return assumptions
    if not isinstance(assumptions, str):
        raise KernelError(f"Assumptions must be text, like 'n >= 1', not {assumptions!r}.")
    domain = assumptions if "{" in assumptions else f"{{ : {assumptions}}}"
    if re.search(r"\w\[", domain.partition(":")[2]):
        raise KernelError(f"The assumption {assumptions!r} reads an array. It may name only sizes.")
    region = WrittenDomains(domain).region(frozenset()).coalesce()
    if region.is_empty():
        raise KernelError(f"The assumption {assumptions!r} can never hold.")
    if region.n_basic_set() != 1:
        raise KernelError(f"The assumption {assumptions!r} must be a conjunction, without `or`.")
    return region.get_basic_sets()[0]


def _find_loops(
    lines: Sequence[InstructionLine], written: WrittenDomains, rules: Mapping[str, Any]
) -> None:
    """Set each instruction's conditions and `within_inames`, and resolve its `max` and `min`."""
    inames = frozenset(written.inames)
    for line in lines:
        for target in getattr(line.insn, "assignees", ()):
            if invoked_rule(target, rules):
                raise KernelError(f"In `{line.text}`: {name_of(target)!r} is a rule's name.")
        insn = line.insn.copy(predicates=as_predicates(line.conditions))
        opened = [block.iname for block in line.blocks]
        for iname in sorted(insn.within_inames.union(opened, line.duplicates) - inames):
            raise KernelError(f"In `{line.text}`: {unknown_name('iname', iname, inames)}")
        if len(set(opened)) < len(opened):
            raise KernelError(f"`{line.text}` is inside two `for` blocks over the same iname.")
        loops = insn.within_inames.union(opened)
        # Any use outside the call makes an iname a loop of the statement.
        loops |= inames & free_names(resolve_extrema(expressions_of(insn, rules), inames, loops))
        insn = map_expressions(insn, partial(resolve_extrema, inames=inames, loops=loops))
        loops |= inames & free_names(expressions_of(insn, rules))
        reduced = reduction_inames(expressions_of(insn, rules))
        loops |= written.enclosing(loops | reduced)
        is_final = insn.within_inames_is_final or bool(opened)
        line.insn = insn.copy(within_inames=loops, within_inames_is_final=is_final)


def _inherit_loops(
    lines: Sequence[InstructionLine],
    written: WrittenDomains,
    rules: Mapping[str, Any],
    temporaries: Collection[str],
) -> None:
    """A statement outside blocks joins the open loops in which its temporaries change."""
    writers: dict[str, list[tuple[InstructionLine, set[str]]]] = {}
    for line in lines:
        for target in getattr(line.insn, "assignees", ()):
            name = name_of(target)
            closed = free_names(indices(target)).union(block.iname for block in line.blocks)
            if name in temporaries:
                writers.setdefault(name, []).append((line, closed))
    open_lines = [
        (line, read_names(line.insn, rules), reduction_inames(expressions_of(line.insn, rules)))
        for line in lines
        if not line.insn.within_inames_is_final
    ]
    changed = True
    while changed:
        changed = False
        for line, reads, reduced in open_lines:
            loops = set(line.insn.within_inames)
            bounds = set().union(*(written.parents.get(iname, ()) for iname in loops | reduced))
            inherited = bounds.intersection(written.inames)
            for name in (reads | bounds) & writers.keys():
                inherited |= set.intersection(
                    *(set(w.insn.within_inames) - closed for w, closed in writers[name])
                )
            if not inherited - reduced <= loops:
                line.insn = line.insn.copy(within_inames=frozenset(loops | (inherited - reduced)))
                changed = True


def _check_spelling(
    lines: Sequence[InstructionLine],
    rules: Mapping[str, Any],
    written: WrittenDomains,
    declarations: Declarations,
    empty: Any,
) -> None:
    sizes = written.parameters | declarations.layout_names
    spelling = Spelling(lines, rules, written.inames, sizes | declarations.names)
    spelling.check_inames()
    spelling.check_calls(declarations.names, bool(empty.preambles or empty.preamble_generators))
    unused = declarations.names - spelling.used - sizes
    spelling.check_declarations(unused, declarations.temporaries)
    spelling.check_targets(declarations.temporaries)
    known = (sizes | spelling.used | declarations.names).difference(written.inames)
    for name in sorted(set(assumptions_of(empty).get_var_names(PARAM)) - known):
        raise KernelError(f"In the assumptions: {unknown_name('size', name, sizes or known)}")
    loops = {line.insn.within_inames for line in lines}
    if loops and all(map(written.is_contradictory, loops)):
        raise KernelError(
            f"The domain is empty at all sizes, so `{lines[0].text}` would never run. Check the "
            f"bounds of {', '.join(sorted(lines[0].insn.within_inames))}."
        )


def _resolve_ids(lines: Sequence[InstructionLine], empty: Any) -> None:
    """Give every instruction an id, and turn the patterns in `dep=` into ids."""
    kernel = uniquify_instruction_ids(empty.copy(instructions=[line.insn for line in lines]))
    ids = [insn.id for insn in kernel.instructions]
    if len(set(ids)) < len(ids):
        raise KernelError(f"Two instructions have the id {max(ids, key=ids.count)!r}.")
    for line, insn in zip(lines, kernel.instructions):
        for name in insn.depends_on:
            if isinstance(name, str) and name.isidentifier() and name not in kernel.id_to_insn:
                raise KernelError(f"In `{line.text}`: {unknown_name('instruction id', name, ids)}")
    try:
        kernel = resolve_dependencies(kernel)
    except LoopyError as error:
        raise KernelError(first_line(error)) from error
    for line, insn in zip(lines, kernel.instructions):
        line.insn = insn
