"""Several kernels as one that runs them in order, with their arguments matched by name."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pymbolic.primitives as p
from constantdict import constantdict
from pytools import UniqueNameGenerator

from polyfuse.adapter import ScalarCallable, TemporaryVariable, ValueArg, make_program
from polyfuse.adapter.domains import with_sets
from polyfuse.errors import TransformError, warn
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, Item
from polyfuse.ir.expressions import (
    Expr,
    call,
    is_integer,
    linear_form,
    name_of,
    rename_variables,
    rewrite,
    subtract,
    walk,
)
from polyfuse.ir.instructions import written_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.type_tags import DefaultsTo, KeepsType, OutputOf, TypedLike
from polyfuse.ir.variables import tagged, with_shape
from polyfuse.transform.loops.remapping import Remapping


def concatenate(
    kernels: Sequence[Kernel],
    temporaries: Collection[str],
    name: str,
    suffixes: Sequence[str] | None = None,
) -> tuple[Kernel, dict[str, int]]:
    """The joint kernel, and for each instruction the number of the kernel that it is from."""
    interface = _Interface()
    for kernel in kernels:
        interface.add(kernel)
    joint = Draft(kernels[0])
    joint.items, joint.loop_order = [], []
    joint.temporaries, joint.rules, joint.iname_tags = {}, {}, {}
    everything = set().union(*(kernel.entry.all_variable_names() for kernel in kernels))
    fresh_name, fresh_id = UniqueNameGenerator(everything), UniqueNameGenerator()
    taken, source = set(interface.args).union(*map(_built_in_names, kernels)), {}
    passed_on = _passed_on(kernels)
    _warn_of_integer_outputs(kernels, passed_on)
    for number, kernel in enumerate(kernels):
        part = Draft(kernel)
        own = [*part.loop_order, *part.temporaries, *part.rules]
        suffix = suffixes[number] if suffixes else ""
        others = [*kernels[:number], *kernels[number + 1 :]] if suffix else []
        theirs = set().union(*(other.entry.all_variable_names() for other in others))
        common = [n for n in part.temporaries if n in theirs]
        names = {old: fresh_name(old + suffix) for old in common}
        _rename(part, names | {old: fresh_name(old) for old in own if old in taken - names.keys()})
        taken.update(part.loop_order, part.temporaries, part.rules)
        for item in part.items:
            insn = item.insn.copy(id=fresh_id(item.id))
            if any(passed_on.get(target, number) < number for target in written_names(insn)):
                insn = insn.tagged(KeepsType())
            joint.items.append(Item(insn, item.regions))
            source[joint.items[-1].id] = number
        joint.loop_order += part.loop_order
        for own_name, temporary in part.temporaries.items():
            is_fused = temporary.tags_of_type(OutputOf)
            joint.temporaries[own_name] = _output_of(number, temporary) if is_fused else temporary
        joint.rules |= part.rules
        joint.iname_tags |= {iname: part.iname_tags[iname] for iname in part.loop_order}
    for passed, number in passed_on.items():
        interface.args[passed] = _output_of(number, interface.args[passed])
    joint.args = [arg for arg in interface.args.values() if arg.name not in temporaries]
    for array in (interface.args[name] for name in temporaries):
        if array.offset != 0:
            raise TransformError(f"{array.name!r} has an offset, so it can't be a temporary.")
        joint.temporaries[array.name] = TemporaryVariable(
            array.name, array.dtype, shape=array.shape, tags=array.tags
        )

    assumptions = interface.assumptions.coalesce().get_basic_sets()[0]
    entry = with_sets(joint.build().entry, name=name, assumptions=assumptions)
    loop_order = tuple(iname for iname in joint.loop_order if iname in entry.inames)
    return Kernel(_unit_of(entry, kernels), loop_order), source


def _unit_of(entry: Any, kernels: Sequence[Kernel]) -> Any:
    """The joint loopy kernel, with the preambles and the functions of all its parts."""
    entries = [kernel.entry for kernel in kernels]
    generators = dict.fromkeys(each for part in entries for each in part.preamble_generators)
    entry = entry.copy(preambles=_preambles(entries), preamble_generators=tuple(generators))
    unit = make_program(entry).with_entrypoints(entry.name)
    callables = (pair for kernel in kernels for pair in kernel.unit.callables_table.items())
    functions = {name: each for name, each in callables if isinstance(each, ScalarCallable)}
    return unit.copy(callables_table=constantdict({**functions, **unit.callables_table}))


def _passed_on(kernels: Sequence[Kernel]) -> dict[str, int]:
    """The untyped outputs that later kernels use, each with the number of its first writer."""
    first: dict[str, int] = {}
    for number, kernel in enumerate(kernels):
        for name in kernel.nest.outputs:
            first.setdefault(name, number)
    return {
        name: number
        for name, number in first.items()
        if all(getattr(k.entry.arg_dict.get(name), "dtype", None) is None for k in kernels)
        and any(name in later.entry.arg_dict for later in kernels[number + 1 :])
    }


def _warn_of_integer_outputs(kernels: Sequence[Kernel], passed_on: Mapping[str, int]) -> None:
    """Loopy would infer one type from all the writers."""
    for name, number in passed_on.items():
        values = (statement.value for statement in kernels[number].nest.writers(name))
        if all(map(is_integer, values)) and any(
            name in k.nest.written for k in kernels[number + 1 :]
        ):
            warn(
                f"{name!r} gets an integer type from kernel {number}, so what later kernels "
                "store in it is truncated. Declare its dtype, or start it with a float."
            )


def _output_of(number: int, array: Any) -> Any:
    earlier = array.tags_of_type(OutputOf)
    position = (number, *(inner for tag in earlier for inner in tag.position))
    return array.copy(tags=array.tags - earlier | {OutputOf(position)})


def _built_in_names(kernel: Kernel) -> set[str]:
    """The functions and constants that it uses, which another kernel's names must not hide."""
    nodes = walk(kernel.nest.expressions)
    names = {name_of(node) for node in nodes if isinstance(node, p.Call | p.Variable)}
    return names - kernel.entry.all_variable_names() - kernel.nest.temporaries.keys()


def _preambles(entries: Sequence[Any]) -> tuple[tuple[Any, str], ...]:
    """Each tag counts once in a kernel, so two kernels' different texts need different ones."""
    texts: dict[Any, str] = {}
    for entry in entries:
        for tag, text in reversed(dict(reversed(entry.preambles)).items()):
            while texts.setdefault(tag, text) != text:
                tag = f"{tag} "
    return tuple(texts.items())


def _rename(draft: Draft, names: Mapping[str, str]) -> None:
    """Rename loops, temporaries and rules."""
    for iname in [old for old in draft.loop_order if old in names]:
        Remapping.renaming({iname: names[iname]}).apply(draft)
        draft.loop_order.remove(iname)
        draft.iname_tags[names[iname]] = draft.iname_tags[iname]
    others = {
        old: new for old, new in names.items() if old in draft.temporaries or old in draft.rules
    }
    if not others:
        return

    def renamed_call(node: Expr) -> Expr | None:
        if isinstance(node, p.Call) and name_of(node) in others:
            return call(others[name_of(node)], *rewrite(node.parameters, renamed_call))
        return None

    def renamed_rule(rule: Any) -> Any:
        free = {old: new for old, new in others.items() if old not in rule.arguments}
        body = rewrite(rename_variables(rule.expression, free), renamed_call)
        return replace(rule, name=others.get(rule.name, rule.name), expression=body)

    def renamed_temporary(temporary: Any) -> Any:
        models = temporary.tags_of_type(TypedLike)
        tags = temporary.tags - models | {TypedLike(others.get(t.name, t.name)) for t in models}
        return temporary.copy(name=others.get(temporary.name, temporary.name), tags=tags)

    draft.update(lambda item: item.renamed(others).mapped(partial(rewrite, rule=renamed_call)))
    draft.rules = {rule.name: rule for rule in map(renamed_rule, draft.rules.values())}
    draft.temporaries = {t.name: t for t in map(renamed_temporary, draft.temporaries.values())}


class _Interface:
    """The arguments of the kernels so far, and what they require of the sizes."""

    def __init__(self) -> None:
        self.args: dict[str, Any] = {}
        self.assumptions = regions.EVERYWHERE
        self._sizes: set[str] = set()

    def add(self, kernel: Kernel) -> None:
        new_sizes = kernel.nest.sizes - self.args.keys()
        self._sizes |= kernel.nest.sizes
        self.assumptions = self.assumptions.intersect(kernel.nest.assumptions)
        shared = [arg for arg in kernel.entry.args if arg.name in self.args]
        self.args |= {arg.name: arg for arg in kernel.entry.args if arg.name not in self.args}
        for arg in shared:
            self.args[arg.name] = self._merged(self.args[arg.name], arg, new_sizes)
        if self.assumptions.is_empty():
            raise TransformError("No sizes suit all the kernels' shapes and assumptions.")

    def _merged(self, old: Any, new: Any, new_sizes: Collection[str]) -> Any:
        if None not in (old.dtype, new.dtype) and old.dtype != new.dtype:
            raise TransformError(
                f"{old.name!r} is {old.dtype.numpy_dtype} in one kernel and "
                f"{new.dtype.numpy_dtype} in another."
            )
        dtype = new.dtype if old.dtype is None else old.dtype
        first, second = (getattr(arg, "shape", ()) for arg in (old, new))
        arrays = [arg for arg in (old, new) if not isinstance(arg, ValueArg)]
        if len(first) != len(second):
            raise TransformError(
                f"{old.name!r} has {len(first)} axes in one kernel and {len(second)} in another."
            )
        # Of two tags that exclude each other, the earlier kernel's holds.
        unique = tuple(type(tag) for tag in old.tags if isinstance(tag, DefaultsTo | OutputOf))
        tags = old.tags | {tag for tag in new.tags if not isinstance(tag, unique)}
        if not arrays:
            return old.copy(dtype=dtype, tags=tags)
        if old.name in self._sizes:
            raise TransformError(f"{old.name!r} is a size in one kernel and an array in another.")
        if len({array.offset for array in arrays}) > 1:
            raise TransformError(f"{old.name!r} has the offsets {old.offset} and {new.offset}.")
        shape = tuple(self._extent(old.name, a, b, new_sizes) for a, b in zip(first, second))
        merged = arrays[0] if shape == first else with_shape(arrays[0], shape)
        is_output = any(arg.is_output for arg in arrays)
        # What an earlier kernel returns needs no supplying, whatever a later one reads of it.
        is_input = old.is_input or (new.is_input and not old.is_output)
        return merged.copy(dtype=dtype, tags=tags, is_output=is_output, is_input=is_input)

    def _extent(self, name: str, first: Expr, second: Expr, new_sizes: Collection[str]) -> Expr:
        excess = subtract(second, first)
        if first == second or is_integer(excess):
            return second if first != second and excess > 0 else first
        fits = regions.to_region(p.Comparison(second, "<=", first))
        if fits is None:
            raise TransformError(
                f"{name!r} has the length {show(first)} in one kernel and "
                f"{show(second)} in another."
            )
        # The later kernel may use less of the array. Unless a call says so, it uses all.
        self.assumptions = self.assumptions.intersect(fits)
        for size, weight in (linear_form(excess) or {}).items():
            if weight == 1 and size in new_sizes and not self.args[size].tags_of_type(DefaultsTo):
                value = subtract(p.Variable(size), excess)
                self.args[size] = tagged(self.args[size], DefaultsTo(value))
                break
        return first
