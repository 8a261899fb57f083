"""One statement as C: a plain store, an atomic update, or an accumulation across lanes."""

from __future__ import annotations

from dataclasses import replace

import cgen
import pymbolic.primitives as p

from polyfuse.analysis.types.powers import as_float, with_float_operands
from polyfuse.analysis.types.promotion import BOOL, Type, promote
from polyfuse.codegen.atomics import atomic_update
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.library import macros
from polyfuse.codegen.memory import ElementAccess
from polyfuse.codegen.printer import text
from polyfuse.codegen.values import NotVectorizable, Value
from polyfuse.ir.dtypes import is_half
from polyfuse.ir.expressions import Expr, contains, indices, name_of
from polyfuse.ir.listing import show
from polyfuse.ir.reductions import Accumulation
from polyfuse.ir.statements import Statement

Code = list[cgen.Generable]
SYMBOLS = {"sum": "+", "product": "*", "max": "max", "min": "min", "any": "|", "all": "&"}
_TOTAL = p.Variable(".total")


def only_if(condition: Value | None, code: Code) -> Code:
    if condition is None or not code or condition.constant:
        return code
    return [cgen.If(text(condition.code), cgen.Block(code))] if condition.constant is None else []


def assignment(writer: ExpressionWriter, statement: Statement) -> Code:
    """The statement, less its guards."""
    lanes, name = writer.scope.lanes, name_of(statement.target)
    if statement.atomic and writer.module.array(name).space != "private":
        if lanes is not None:
            raise NotVectorizable(f"{name!r} is updated atomically")
        return _atomic_update(writer, statement)
    if lanes is not None and _is_shared_by_lanes(writer, statement):
        if statement.accumulation is None:
            raise NotVectorizable(f"every iteration writes {show(statement.target)}")
        return _accumulate(writer, statement, statement.accumulation)
    if lanes is not None and statement.accumulation is not None and name not in lanes.private:
        steps = [lanes.step(index) for index in indices(statement.target)]
        if not any(step is not None and step != 0 for step in steps):
            raise NotVectorizable(f"several lanes may update {show(statement.target)}")
    if _adds_products(writer, statement) and writer.module.is_loop_sum(statement):
        total = replace(writer(statement.target), is_total=True)
        value = replace(writer, replaced=(statement.target, total))(statement.value)
        return store(writer, statement.target, value)
    return store(writer, statement.target, writer(_stored_value(writer, statement)))


def _stored_value(writer: ExpressionWriter, statement: Statement) -> Expr:
    types = writer.module.types
    is_float = types.variables[name_of(statement.target)].kind in "fc"
    return as_float(statement.value, types) if is_float else statement.value


def _adds_products(writer: ExpressionWriter, statement: Statement) -> bool:
    update = statement.accumulation
    if update is None or writer.module.array(name_of(statement.target)).type.kind not in "fc":
        return False
    return contains(update.contribution, p.Product | p.Power)


def _is_shared_by_lanes(writer: ExpressionWriter, statement: Statement) -> bool:
    lanes = writer.scope.lanes
    if lanes is None or statement.writes in lanes.private:
        return False
    return not lanes.varies(indices(statement.target))


def store(writer: ExpressionWriter, target: Expr, value: Value) -> Code:
    module, array = writer.module, writer.module.array(name_of(target))
    if array.is_register:
        return _store_in_register(writer, target, value)
    address = writer.address(target, is_store=True)
    if array.is_argument and module.signature.dry_run:
        kept = [part for part in (address.offset, address.mask, value) if part]
        checks = [text(part.code) for part in kept if part.constant is None]
        checks = [cgen.Statement(f"(void)({code})") for code in checks]
        return only_if(address.condition, checks or [cgen.Statement("")])
    if writer.scope.lanes is not None and target in writer.scope.lanes.streamed:
        module.used.add(macros.STREAM)
        return [
            cgen.Statement(
                module.memory.stream(address, value, writer.scope.lanes.streamed[target])
            )
        ]
    if (mask := address.mask) is not None and _repeats_lanes(writer, address):
        # Those lanes have stored here already. To put back what they find needs no branches.
        address = replace(address, mask=None)
        found = module.memory.load(replace(address, condition=None))
        value = module.ops.select(mask, module.ops.to(value, array.type), found, array.type)
    return only_if(address.condition, [cgen.Statement(module.memory.store(address, value))])


def _repeats_lanes(writer: ExpressionWriter, address: ElementAccess) -> bool:
    """Whether it is a whole vector, masked only where the loop's last one moves back."""
    lanes, step = writer.scope.lanes, address.step
    is_whole = step is not None and step.constant == 1 and not is_half(address.array.dtype)
    return is_whole and lanes is not None and address.mask is lanes.wanted


def _is_first_value(writer: ExpressionWriter, name: str) -> bool:
    """Whether the lanes have nothing in this scalar yet, so that those masked off lose nothing."""
    lanes, statement = writer.scope.lanes, writer.statement
    if lanes is None or statement is None or name not in lanes.private:
        return False
    is_first = writer.module.nest.users[name][0].id == statement.id
    return is_first and statement.loops[-1] == lanes.iname and not indices(statement.target)


def _store_in_register(writer: ExpressionWriter, target: Expr, value: Value) -> Code:
    ops, lanes, mask = writer.module.ops, writer.scope.lanes, writer.scope.mask
    array = writer.module.array(name_of(target))
    if lanes is not None and (mask is lanes.wanted or _is_first_value(writer, name_of(target))):
        mask = None
    if lanes is not None and (value.width > 1 or mask is not None):
        lanes.varying.add(name_of(target))
    place, condition = writer.register(target)
    if is_half(array.dtype):
        value = ops.rounded_to_half(value, array.dtype)
    value = ops.to(value, array.type)
    if mask is not None:
        value = ops.select(mask, value, place, array.type)
    code = ops.code_in(value, place.dtype, place.width)
    return only_if(condition, [cgen.Assign(text(place.code), text(code))])


def accumulator_type(
    writer: ExpressionWriter, statement: Statement, accumulation: Accumulation
) -> Type:
    """The type in which lanes may collect an accumulation's terms."""
    types, operation = writer.module.types, accumulation.operation.name
    own = types.variables[name_of(statement.target)]
    if types.lacks_identity(statement):
        raise NotVectorizable(f"{statement.writes!r} is {own.dtype}, not a bool")
    if operation in ("any", "all"):
        return BOOL
    type_ = promote(own, types.of(statement.value) or own)
    if type_.kind == "c":
        raise NotVectorizable("OpenCL has no vectors of complex numbers")
    if not types.can_reassociate(statement):
        raise NotVectorizable(
            f"{statement.writes!r} is {own.dtype}, but its terms are {type_.dtype}"
        )
    return type_


def _accumulate(writer: ExpressionWriter, statement: Statement, accumulation: Accumulation) -> Code:
    ops, lanes, mask = writer.module.ops, writer.scope.lanes, writer.scope.mask
    assert lanes is not None
    if lanes.wanted is not None and mask is not lanes.wanted:
        mask = lanes.wanted if mask is None else ops.logical("&&", lanes.wanted, mask)
    type_ = accumulator_type(writer, statement, accumulation)
    total = lanes.accumulators.get(statement)
    accumulation = replace(
        accumulation, value=with_float_operands(statement.value, writer.module.types)
    )
    start = total or ops.to(writer(accumulation.operation.start), type_)
    onto_start = replace(writer, replaced=(_TOTAL, replace(start, is_total=total is not None)))
    updated = ops.to(onto_start(accumulation.onto(_TOTAL)), type_)
    if mask is not None:
        updated = ops.select(mask, updated, start, type_)
    dtype = ops.computed_in(type_)
    terms = Value(ops.code_in(updated, dtype, lanes.width), type_, dtype, lanes.width)
    if total is not None:
        return [cgen.Assign(text(total.code), text(terms.code))]
    scalar = replace(writer, scope=replace(writer.scope, mask=None))
    return only_if(mask and ops.any_lane(mask), add_lanes(scalar, statement, terms))


def add_lanes(writer: ExpressionWriter, statement: Statement, terms: Value) -> Code:
    """Accumulate all lanes of `terms` into the statement's target."""
    assert statement.accumulation is not None
    ops, symbol = writer.module.ops, SYMBOLS[statement.accumulation.operation.name]
    total = ops.binary(
        symbol, writer(statement.target), ops.across_lanes(symbol, terms), terms.type
    )
    return store(replace(writer, scope=replace(writer.scope, lanes=None)), statement.target, total)


def _atomic_update(writer: ExpressionWriter, statement: Statement) -> Code:
    module, address = writer.module, writer.address(statement.target, is_store=True)
    if address.array.is_argument and module.signature.dry_run:
        return store(writer, statement.target, writer(statement.value))
    update = atomic_update(writer, statement, address)
    return only_if(address.condition, update) if address.condition else [cgen.Block(update)]
