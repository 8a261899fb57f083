"""The type of every variable of a kernel, from the types of its inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
import pymbolic.primitives as p

from polyfuse.adapter import LoopyError, ScalarCallable, ValueArg
from polyfuse.adapter.callables import with_types
from polyfuse.analysis.types.promotion import (
    BOOL,
    COUNT,
    PYTHON_TYPES,
    WEAK_FLOAT,
    WEAK_INT,
    Type,
    constant_type,
    operation_type,
    promote,
    summed,
)
from polyfuse.analysis.types.signatures import signature
from polyfuse.errors import ArgumentError, KernelError, PolyfuseError, first_line
from polyfuse.ir import functions, regions
from polyfuse.ir.conversions import is_index_mark, label_of
from polyfuse.ir.dtypes import as_dtype, is_half, is_supported, widened
from polyfuse.ir.expressions import (
    LOGICAL,
    Expr,
    free_names,
    indices,
    is_constant,
    is_reference,
    name_of,
    operands,
)
from polyfuse.ir.listing import signed_term
from polyfuse.ir.nest import Nest, index_names
from polyfuse.ir.ordering import hoisted
from polyfuse.ir.statements import Statement
from polyfuse.ir.type_tags import CallTypes, KeepsType, OutputOf, TypedLike, TypeLabel
from polyfuse.ir.variables import declared_dtype

_PYTHON_NAMES = {python.__name__: python for python in PYTHON_TYPES}


@dataclass
class Types:
    variables: dict[str, Type] = field(default_factory=dict)
    kernel: Any = field(default=None, kw_only=True)
    """The loopy kernel, whose preambles may declare functions."""
    callables: Mapping[Any, Any] = field(default_factory=dict)
    """The loopy callables that are registered with the kernel."""
    inferred_temporaries: set[str] = field(default_factory=set)
    labelled: dict[str, list[str]] = field(default_factory=dict)
    """The variables that have each `TypeLabel`."""

    def storage(self, name: str) -> np.dtype[Any]:
        """The type that an argument or a temporary has in memory."""
        dtype = self.variables[name].dtype
        return widened(dtype) if name in self.inferred_temporaries else dtype

    def of(self, expr: Expr) -> Type | None:
        """The type of an expression. None goes with any type, as the start of a `max` does."""
        if is_constant(expr):
            return constant_type(expr)
        if is_reference(expr):
            name = name_of(expr)
            if name not in self.variables and name in functions.CONSTANTS:
                return constant_type(functions.CONSTANTS[name])
            return self.variables.get(name)
        if is_index_mark(expr):
            return COUNT
        if (label := label_of(expr)) is not None:
            return self._labelled(label, expr.child)
        parts = (expr.then, expr.else_) if isinstance(expr, p.If) else operands(expr)
        if isinstance(expr, p.Sum):
            return reduce(self._with_term, parts[1:], self.of(parts[0]))
        known = [type_ for type_ in map(self.of, parts) if type_ is not None]
        if isinstance(expr, p.Call):
            name = name_of(expr)
            if name in (functions.LOWEST, functions.HIGHEST):
                return None
            if self.is_registered(name):
                if len(known) < len(parts):
                    return None
                return Type(self.specialize(name, known).arg_id_to_dtype[-1].numpy_dtype)
            if name not in functions.ARITIES and self.kernel is not None:
                if len(known) < len(parts):
                    return None
                if found := signature(self.kernel, name, known):
                    return found.result
        return operation_type(expr, known) if known or not parts else None

    def if_known(self, expr: Expr) -> Type | None:
        """The type of an expression, or None unless every variable that it rests on has one."""
        sources = _type_sources(expr, self.labelled)
        if any(name not in self.variables and name not in functions.CONSTANTS for name in sources):
            return None
        try:
            return self.of(expr)
        except KernelError:
            return None

    def is_in_memory(self, expr: Expr) -> bool:
        """Whether it reads a variable that holds its type, as an inferred float16 does not."""
        return is_reference(expr) and name_of(expr) not in self.inferred_temporaries

    def _labelled(self, label: str, value: Expr) -> Type | None:
        if label not in self.labelled:
            # It was an output that no call can supply.
            return (own := self.of(value)) and Type(own.dtype)
        found = {self.variables.get(name) for name in self.labelled[label]}
        if len(found - {None}) > 1:
            raise ArgumentError(
                f"{' and '.join(map(repr, self.labelled[label]))} must have one type: each was the "
                f"{label!r} of an assignment_to_subst. Declare their types before that step."
            )
        return None if None in found else found.pop()

    def _with_term(self, total: Type | None, term: Expr) -> Type | None:
        """`a - b` is spelled `a + -1*b`, but the -1 must not turn a bool `b` into an int64."""
        is_subtracted, rest = signed_term(term)
        own = self.of(rest)
        if total is None or own is None:
            return total or own
        result = promote(total, own)
        return promote(result, WEAK_INT) if is_subtracted and result == BOOL else result

    def can_reassociate(self, update: Statement) -> bool:
        """Whether the order of an accumulation's terms changes no more than a float's rounding.

        It does if each store truncates a fraction, makes a bool, or wraps a maximum around.
        """
        assert update.accumulation is not None and update.writes is not None
        if self.lacks_identity(update):
            return False
        total, value = self.variables[update.writes], self.of(update.value)
        if value is None or total.kind in "fc" or np.can_cast(value.dtype, total.dtype):
            return True
        wraps_alike = update.accumulation.operation.name in ("sum", "product")
        return wraps_alike and total.is_integer and value.is_integer

    def lacks_identity(self, update: Statement) -> bool:
        """Whether it is an `or` or an `and` into a number, which data may leave without a term.

        Folding in an empty partial total would turn that number into 0 or 1.
        """
        if update.accumulation is None or update.accumulation.operation.node not in LOGICAL:
            return False
        deciding = free_names(indices(update.target)).union(regions.names_in(update.region))
        counts = {n for n in deciding if self.variables.get(n) == COUNT} - self.inferred_temporaries
        may_skip = bool(update.guards) or deciding != counts
        return may_skip and self.variables.get(name_of(update.target), BOOL) != BOOL

    def is_registered(self, function: str) -> bool:
        return function not in functions.ARITIES and function in self.callables

    def specialize(self, function: str, arguments: Sequence[Type]) -> Any:
        """A registered `loopy.ScalarCallable`, for these arguments."""
        if not isinstance(self.callables[function], ScalarCallable):
            raise KernelError(
                f"{function!r} is a kernel. Inline it with lp.inline_callable_kernel."
            )
        try:
            dtypes = (type_.dtype for type_ in arguments)
            result = with_types(self.callables[function], dtypes, self.callables)
        except LoopyError as error:
            raise KernelError(f"In the call of {function!r}: {first_line(error)}") from error
        if (result.arg_id_to_dtype or {}).get(-1) is None:
            raise KernelError(f"The with_types method of {function!r} gave no result type.")
        return result


def infer_types(nest: Nest, given: Mapping[str, Any], *, settled: Types | None = None) -> Types:
    """`given` has a dtype per argument, or bool, int, float or complex for a Python scalar.

    A declared type wins over a given one, and a given one over an inferred one. The variables
    of `settled`, the types of an earlier form of the kernel, keep theirs.
    """
    types, writers = _stated_types(nest, given, settled)
    _require_inputs(nest, types, writers)
    _infer(nest, types, writers)
    if settled is None:
        types.inferred_temporaries -= _half_buffers(nest, types)
    for statement in nest.statements:
        _require_storable(statement, types)
    return types


def known_types(nest: Nest) -> Types:
    """The types that no call can change: those that follow from declarations and `CallTypes`."""
    given = {
        name: _PYTHON_NAMES.get(spelling) or as_dtype(spelling)
        for tag in nest.kernel.tags_of_type(CallTypes)
        for name, spelling in tag.types
    }
    try:
        types, writers = _stated_types(nest, given, None)
        unknown = nest.kernel.arg_dict.keys() - types.variables.keys()
        sources = {
            name: _type_sources(tuple(s.value for s in own), types.labelled)
            | set(models_of(nest, name))
            for name, own in writers.items()
        }
        while more := {n for n in sources.keys() - unknown if not unknown.isdisjoint(sources[n])}:
            unknown |= more
        _infer(nest, types, {name: own for name, own in writers.items() if name not in unknown})
    except PolyfuseError:
        # A call reports it.
        return Types(dict.fromkeys(index_names(nest), COUNT))
    return types


def with_call_types(entry: Any, given: Mapping[str, Any]) -> Any:
    """The loopy kernel with a note of a call's types, which `known_types` then counts on."""
    spelled = sorted(
        (name, dtype.name if isinstance(dtype, np.dtype) else dtype.__name__)
        for name, dtype in given.items()
    )
    others = entry.tags - entry.tags_of_type(CallTypes)
    return entry.copy(tags=others | {CallTypes(tuple(spelled))})


def models_of(nest: Nest, name: str) -> list[str]:
    """The variable, the one whose type it has, and so on."""
    chain = [name]
    for link in chain:
        models = (tag.name for tag in nest.arrays[link].tags_of_type(TypedLike))
        chain += [model for model in models if model in nest.arrays and model not in chain]
    return chain


def converts(nest: Nest, name: str) -> bool:
    """Whether the variable's type may be another than that of the values that it is given."""
    variable = nest.arrays[name]
    is_told = any(isinstance(tag, TypedLike | OutputOf) for tag in variable.tags)
    return is_told or name not in nest.temporaries or declared_dtype(variable) is not None


def _type_sources(expr: Expr, labelled: Mapping[str, list[str]]) -> set[str]:
    """The variables that an expression's type follows from. A subscript has no part in it."""
    if is_reference(expr):
        return {name_of(expr)}
    names = set(labelled.get(label_of(expr) or "", ()))
    return names.union(*(_type_sources(operand, labelled) for operand in operands(expr)))


def _stated_types(
    nest: Nest, given: Mapping[str, Any], settled: Types | None
) -> tuple[Types, dict[str, list[Statement]]]:
    """The types that need no inference, and the statements that write the other variables."""
    types = Types(dict.fromkeys(index_names(nest), COUNT), nest.callables, kernel=nest.kernel)
    if settled is not None:
        types.variables.update(settled.variables)
        types.inferred_temporaries.update(settled.inferred_temporaries)
    for variable in (*nest.kernel.args, *nest.temporaries.values()):
        for tag in variable.tags_of_type(TypeLabel):
            types.labelled.setdefault(tag.label, []).append(variable.name)
        if variable.name not in types.variables:
            stated = _stated_type(variable, given)
            if stated is not None:
                types.variables[variable.name] = stated
    return types, {name: nest.writers(name) for name in nest.arrays if name not in types.variables}


def _half_buffers(nest: Nest, types: Types) -> set[str]:
    """The buffers of 16-bit floats, which round as those do. A partial total need not."""
    return {
        name
        for name in types.inferred_temporaries
        if is_half(types.variables[name].dtype)
        and models_of(nest, name)[-1] not in types.inferred_temporaries
        and not all(s.accumulation or is_constant(s.value) for s in nest.writers(name))
    }


def _stated_type(variable: Any, given: Mapping[str, Any]) -> Type | None:
    stated: Any = declared_dtype(variable)
    if stated is None:
        stated = given.get(variable.name)
    if stated is None and getattr(variable, "initializer", None) is not None:
        stated = variable.initializer.dtype
    if stated is None:
        return None
    if isinstance(stated, type) and stated in PYTHON_TYPES and isinstance(variable, ValueArg):
        return PYTHON_TYPES[stated]
    dtype = np.dtype(stated).newbyteorder("=")
    if not is_supported(dtype):
        raise ArgumentError(
            f"{variable.name!r} has the dtype {dtype}. polyfuse computes with bool, integers, "
            "float16, bfloat16, float32, float64, complex64 and complex128."
        )
    return Type(dtype)


def _require_inputs(nest: Nest, types: Types, writers: Mapping[str, list[Statement]]) -> None:
    missing = [
        arg.name
        for arg in nest.kernel.args
        if arg.name not in types.variables
        and arg.name in nest.read
        and all(arg.name in writer.reads for writer in writers.get(arg.name, ()))
    ]
    if missing:
        raise KernelError(
            f"The dtype of {', '.join(map(repr, missing))} is not known. Give it with "
            f'pf.add_dtypes(kernel, {{"{",".join(missing)}": np.float32}}).'
        )


def _infer(nest: Nest, types: Types, writers: Mapping[str, list[Statement]]) -> None:
    models = {
        name: tag.name
        for name in writers
        for tag in nest.arrays[name].tags
        if isinstance(tag, TypedLike) and (tag.name in writers or tag.name in types.variables)
    }

    # What is stored in a stand-in would otherwise be stored in its model, and so widens that.
    given, writers = writers, dict(writers)
    for name in models:
        seen, model = {name}, models[name]
        while model in models and model not in seen:
            seen, model = seen | {model}, models[model]
        if model in writers and model not in models:
            writers[model] = [*writers[model], *writers[name]]

    returned = {n: tag.position for n in writers for tag in nest.arrays[n].tags_of_type(OutputOf)}
    converting = {insn.id for insn in nest.kernel.instructions if KeepsType() in insn.tags}
    for name in returned:
        writers[name] = [w for w in writers[name] if w.instruction not in converting]

    def next_type(name: str) -> Type | None:
        if name in models:
            return types.variables.get(models[name])
        found = [types.variables.get(name), *(types.of(writer.value) for writer in writers[name])]
        known = sorted(filter(None, found), key=lambda type_: type_.weak)
        if not known:
            return None
        result, operation = reduce(promote, known), nest.accumulators.get(name)
        return summed(result) if operation and operation.name in ("sum", "product") else result

    sources = {
        name: {models[name]} if name in models else {n for s in statements for n in s.reads}
        for name, statements in writers.items()
    }
    # Types only ever widen, so a variable should wait until those that it reads are settled.
    order = hoisted(sources, lambda name: sorted(sources[name] & sources.keys(), reverse=True))
    changed = True
    while changed:
        changed = False
        for name in order:
            while (type_ := next_type(name)) and type_ != types.variables.get(name):
                types.variables[name], changed = type_, True
    if weak := [name for name in returned if types.variables.get(name, BOOL).weak]:
        # The later kernels would get it as an array, so their types are found anew.
        first = min(map(returned.__getitem__, weak))
        fixed = {n: Type(types.variables[n].dtype) for n in weak if returned[n] == first}
        types.variables = {n: t for n, t in types.variables.items() if n not in writers} | fixed
        return _infer(nest, types, {n: own for n, own in given.items() if n not in fixed})
    for name in writers:
        type_ = types.variables.setdefault(name, WEAK_FLOAT)
        if name in nest.temporaries and name not in returned:
            types.inferred_temporaries.add(name)
        else:
            types.variables[name] = Type(type_.dtype)


def _require_storable(statement: Statement, types: Types) -> None:
    if statement.writes is None:
        return
    value, target = types.of(statement.value), types.variables[statement.writes]
    if value is not None and value.kind == "c" and target.kind != "c":
        raise ArgumentError(
            f"{statement.writes!r} is {target.dtype}, but the kernel stores complex values in it. "
            "Make it complex, or store real(...) or abs(...)."
        )
