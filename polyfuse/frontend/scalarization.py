"""Instructions with vectors, structs, several results or none, as assignments of one number."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymbolic.primitives as p
from constantdict import constantdict
from pyopencl import cltypes

from polyfuse.adapter import (
    Assignment,
    CallInstruction,
    MultiAssignmentBase,
    PyOpenCLTarget,
    Reduction,
    ScalarCallable,
    TemporaryVariable,
    TypeCast,
    auto,
    to_loopy_type,
    type_cast,
)
from polyfuse.adapter.callables import random123_function
from polyfuse.errors import KernelError
from polyfuse.frontend.records import FieldOf, field_named, fields_of, is_record, is_vector
from polyfuse.frontend.wrappers import Result, wrapper
from polyfuse.ir.dtypes import DType, kind_of
from polyfuse.ir.expressions import (
    Expr,
    call,
    free_names,
    indices,
    is_reference,
    map_operands,
    name_of,
    operands,
    walk,
    with_name,
    with_operands,
)
from polyfuse.ir.functions import ARITIES
from polyfuse.ir.instructions import PLACEMENT, Instruction, expressions_of
from polyfuse.ir.realization import reduction_updates
from polyfuse.ir.rules import expand_rules, rules_that_mention

REDUCTION_STEP = "_step of "
"""Starts the name of the function that combines two pairs in a reduction that loopy realized."""
_NOT_ELEMENTWISE = (p.Comparison, p.LogicalAnd, p.LogicalOr, p.LogicalNot, TypeCast, p.Subscript)


@dataclass(frozen=True)
class _Record:
    dtype: DType
    fields: dict[str, Expr]


def scalarized(unit: Any) -> Any:
    """The unit, whose instruction list is in order, with the same loops."""
    entry = unit.default_entrypoint
    variables = (*entry.args, *entry.temporary_variables.values())
    records = {v.name: v.dtype.numpy_dtype for v in variables if is_record(v.dtype)}
    if not records and not any(map(_is_compound, entry.instructions)):
        return unit
    # A variable without a type takes that of a record which it is given, wherever that happens.
    while (result := _Scalarizer(unit, records)).found.keys() - records.keys():
        records = result.found | records
    return result.unit()


def _is_compound(insn: Instruction) -> bool:
    calls = (node for node in walk(expressions_of(insn, {})) if isinstance(node, p.Call))
    has_results = isinstance(insn, CallInstruction) and isinstance(insn.expression, p.Call)
    return has_results or any(_vector_type(name_of(node)) for node in calls)


def has_known_results(function: str) -> bool:
    """Whether a call of it with several results needs no registered callable."""
    is_random = random123_function(function) is not None
    return is_random or function == "make_tuple" or function.startswith(REDUCTION_STEP)


def _vector_type(function: str) -> DType | None:
    """That of `make_float4` and the like."""
    found = re.fullmatch(r"make_([a-z]+\d+)", function)
    return getattr(cltypes, found[1], None) if found else None


class _Scalarizer:
    def __init__(self, unit: Any, records: dict[str, DType]) -> None:
        self._unit, self._entry, self._records = unit, unit.default_entrypoint, records
        self._fresh_name = self._entry.get_var_name_generator()
        self._fresh_id = self._entry.get_instruction_id_generator()
        self._callables = dict(unit.callables_table)
        self._temporaries = dict(self._entry.temporary_variables)
        self._wrappers: dict[Result, str] = {}
        self._parts = {
            name: {field: self._fresh_name(f"{name}_{field}") for field in fields_of(dtype)}
            for name, dtype in records.items()
        }
        self.found: dict[str, DType] = {}
        """The variables that are given records."""
        self._errors: list[KernelError] = []
        self._instructions: list[Instruction] = []
        for insn in self._entry.instructions:
            try:
                self._instructions += self._split(insn)
            except KernelError as error:
                # It may be gone once more types are known.
                self._errors.append(error)

    def unit(self) -> Any:
        for error in self._errors:
            raise error
        entry, rules = self._entry, self._entry.substitutions
        stale = rules_that_mention(rules, self._records)
        temporaries = (part for each in self._temporaries.values() for part in self._declare(each))
        entry = entry.copy(
            instructions=self._instructions,
            args=[part for arg in entry.args for part in self._declare(arg)],
            temporary_variables={each.name: each for each in temporaries},
            substitutions=constantdict({n: r for n, r in rules.items() if n not in stale}),
        )
        return self._unit.copy(callables_table=constantdict(self._callables)).with_kernel(entry)

    def _declare(self, variable: Any) -> Iterator[Any]:
        if (record := self._records.get(variable.name)) is None:
            yield variable
            return
        for field, name in self._parts[variable.name].items():
            if kind_of(record[field]) not in "biufc":
                raise KernelError(f"The field {field!r} of {variable.name!r} must be one number.")
            changes = {"name": name, "dtype": to_loopy_type(record[field])}
            changes["tags"] = variable.tags | {FieldOf(variable.name, field, record)}
            if getattr(variable, "initializer", None) is not None:
                changes["initializer"] = variable.initializer[field].copy()
            if getattr(variable, "base_storage", None):
                changes["base_storage"] = f"{variable.base_storage}_{field}"
            yield variable.copy(**changes)

    def _split(self, insn: Instruction) -> list[Instruction]:
        if not isinstance(insn, MultiAssignmentBase):
            return [insn]
        rules = self._entry.substitutions
        targets, value, tests = expand_rules(
            (insn.assignees, insn.expression, tuple(insn.predicates)), rules
        )
        predicates = frozenset(map(self._number, tests))
        if isinstance(value, Reduction) and len(targets) > 1:
            targets, value = self._number((targets, value))
            return [insn.copy(assignees=targets, expression=value, predicates=predicates)]
        results = [self._value(value)] if len(targets) == 1 else self._results(value, len(targets))
        pairs = [pair for each in zip(targets, results) for pair in self._stores(*each)]
        if not targets:
            pairs = [(p.Variable(self._temporary("effect")), results[0])]
        is_same = pairs == [(*targets, value)] and predicates == frozenset(tests)
        if is_same and isinstance(insn, Assignment):
            return [insn]
        return list(self._assignments(insn.copy(predicates=predicates), pairs))

    def _assignments(self, insn: Instruction, pairs: list[tuple[Expr, Expr]]) -> Iterator[Any]:
        """All values are computed from what the variables held before the instruction."""
        written = [name_of(target) for target, _ in pairs]
        for position, (target, _) in enumerate(pairs):
            for name in free_names((*insn.predicates, *indices(target))) & {*written[:position]}:
                raise KernelError(
                    f"`{insn}` writes {name!r}, which its conditions or targets read."
                )
        if any(free_names(value) & {*written[:n]} for n, (_, value) in enumerate(pairs)):
            copies = [p.Variable(self._temporary(f"{name}_new")) for name in written]
            targets, values = zip(*pairs)
            pairs = [*zip(copies, values), *zip(targets, copies)]
        common = {name: getattr(insn, name) for name in (*PLACEMENT, "tags")}
        for number, (target, value) in enumerate(pairs):
            own = {"id": self._fresh_id(insn.id)} if number else {}
            is_atomic = any(each.var_name == name_of(target) for each in insn.atomicity)
            atomicity = insn.atomicity if is_atomic else ()
            yield Assignment(target, value, atomicity=atomicity, **common | own)

    def _temporary(self, stem: str) -> str:
        name = self._fresh_name(stem)
        self._temporaries[name] = TemporaryVariable(name, shape=())
        return name

    def _stores(self, target: Expr, value: Any) -> list[tuple[Expr, Expr]]:
        name, place = name_of(target), self._value(target)
        if isinstance(place, p.Lookup):
            raise KernelError(f"`{target}` is a field, so declare the dtype of {name!r}.")
        if isinstance(value, _Record) and not isinstance(place, _Record):
            variable = self._temporaries.get(name) or self._entry.arg_dict[name]
            if variable.dtype not in (None, auto) or name in self._records:
                raise KernelError(f"`{target}` is one number, and can't hold a vector or a struct.")
            self.found[name] = value.dtype
            return []
        if not isinstance(place, _Record):
            return [(place, value)]
        _require_alike(target, [place, value], may_broadcast=is_vector(place.dtype))
        return [(part, _field(value, field)) for field, part in place.fields.items()]

    def _number(self, expr: Expr) -> Expr:
        if isinstance(value := self._value(expr), _Record):
            raise KernelError(f"`{expr}` must be one number. Pick a field, as in `.x`.")
        return value

    def _value(self, expr: Expr) -> Any:
        if is_reference(expr) and name_of(expr) in self._records:
            name, plain = name_of(expr), map_operands(expr, self._number)
            fields = {field: with_name(plain, part) for field, part in self._parts[name].items()}
            return _Record(self._records[name], fields)
        parts = [self._value(operand) for operand in operands(expr)]
        records = [part for part in parts if isinstance(part, _Record)]
        if isinstance(expr, p.Call) and (found := self._call(expr, parts)) is not None:
            return found
        if not records:
            is_same = all(a is b for a, b in zip(parts, operands(expr)))
            return expr if is_same else with_operands(expr, parts)
        dtype = records[0].dtype
        if isinstance(expr, p.Lookup):
            if (field := field_named(dtype, expr.name)) is None:
                raise KernelError(f"In `{expr}`: the fields are {', '.join(fields_of(dtype))}.")
            return records[0].fields[field]
        is_choice = isinstance(expr, p.If) and not isinstance(parts[0], _Record)
        is_refused = isinstance(expr, (*_NOT_ELEMENTWISE, p.If, tuple)) or not is_vector(dtype)
        if is_refused and not is_choice:
            raise KernelError(f"`{expr}` takes no vector or struct. Pick a field, as in `.x`.")
        _require_alike(expr, parts[is_choice:], may_broadcast=is_vector(dtype))
        fields = records[0].fields
        return _Record(
            dtype, {f: with_operands(expr, [_field(x, f) for x in parts]) for f in fields}
        )

    def _call(self, expr: Expr, parts: Sequence[Any]) -> Any:
        """None for a function that works field by field, or on numbers alone."""
        name = name_of(expr)
        if (dtype := _vector_type(name)) is not None:
            if len(parts) != len(fields := fields_of(dtype)):
                raise KernelError(f"In `{expr}`: {name} takes {len(fields)} numbers.")
            numbers = map(self._number, expr.parameters)
            return _Record(dtype, {f: type_cast(dtype[f], x) for f, x in zip(fields, numbers)})
        if not any(isinstance(part, _Record) for part in parts) or name in (*ARITIES, "min", "max"):
            return None
        if name == "dot" and len(parts) == 2:
            _require_alike(expr, parts, may_broadcast=False)
            return p.Sum(tuple(map(p.Product, zip(*(part.fields.values() for part in parts)))))
        return self._results(expr, 1)[0]

    def _results(self, expr: Expr, count: int) -> list[Any]:
        """For a call without results, a number that makes the call."""
        if not isinstance(expr, p.Call):
            raise KernelError(f"`{expr}` is one value, and can't be assigned to {count} targets.")
        name, parts = name_of(expr), list(map(self._value, expr.parameters))
        if name.startswith(REDUCTION_STEP):
            return _reduction_step(name.removeprefix(REDUCTION_STEP), parts)
        if name == "make_tuple" and len(parts) == max(count, 1):
            return parts
        records = tuple(part.dtype if isinstance(part, _Record) else None for part in parts)
        numbers = [x for part in parts for x in getattr(part, "fields", {"": part}).values()]
        callee = self._callee(expr, name)
        target = PyOpenCLTarget() if random123_function(callee.name) else self._entry.target
        whole = Result(callee, target, records, count)
        # Only the types of vectors and structs are needed now, and no number's type changes those.
        guessed = [record or np.dtype(np.float32) for record in records]
        dtypes: Any = whole.specialized(guessed).arg_id_to_dtype if any(records) else {}

        def result(number: int, field: str | None = None) -> Any:
            if field is None and is_record(dtype := dtypes.get(-1 - number)):
                record = dtype.numpy_dtype
                return _Record(record, {f: result(number, f) for f in fields_of(record)})
            return call(self._wrapped(replace(whole, number=number, field=field)), *numbers)

        return list(map(result, range(max(count, 1))))

    def _callee(self, expr: Expr, name: str) -> Any:
        callee = self._callables.get(name) or random123_function(name)
        if not isinstance(callee, ScalarCallable):
            raise KernelError(
                f"In `{expr}`: polyfuse can't tell the types of {name!r}, which has vectors, or "
                "not exactly one result. Define it with register_callable."
            )
        if type(callee).emit_call_insn is not ScalarCallable.emit_call_insn:
            raise KernelError(f"{name!r} has its own emit_call_insn, which polyfuse can't follow.")
        return callee

    def _wrapped(self, result: Result) -> str:
        if result not in self._wrappers:
            stem = f"{result.callee.name}_{result.number}{result.field or ''}"
            while (name := self._fresh_name(stem)) in self._callables:
                pass
            self._wrappers[result], self._callables[name] = name, wrapper(name, result)
        return self._wrappers[result]


def _reduction_step(operation: str, parts: Sequence[Expr]) -> list[Expr]:
    name = operation if operation.startswith("segmented") else f"{operation}(last)"
    updates = reduction_updates(name, list(parts[:2]), list(parts[2:]))
    values = [value for _, value in updates]
    return values if operation.startswith("segmented") else values[::-1]


def _field(value: Any, field: str) -> Expr:
    return value.fields[field] if isinstance(value, _Record) else value


def _require_alike(expr: Expr, values: Sequence[Any], *, may_broadcast: bool) -> None:
    fields = {tuple(x.fields) if isinstance(x, _Record) else () for x in values}
    if len(fields - {()} if may_broadcast else fields) > 1:
        raise KernelError(f"In `{expr}`, vectors or structs meet that have different fields.")
