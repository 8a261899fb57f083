"""Matching a lowered sub-nest again, and choosing who writes its instruction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from string import Template

import cgen

from polyfuse.codegen.assignments import Code
from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.hardware import dot_products
from polyfuse.codegen.hardware.operands import address, alignment_tests, holds_throughout
from polyfuse.codegen.hardware.tensor_cores import WarpProduct
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import text
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.vector.addresses import flat_index
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, name_of
from polyfuse.ir.nest import Loop
from polyfuse.ir.statements import Statement
from polyfuse.transform.hardware.instructions import instruction_of
from polyfuse.transform.hardware.matching import Match, Mismatch, match


def instruction_code(
    module: Module, loop: Loop, scope: Scope, as_loops: Callable[[], Code]
) -> Code | None:
    """None unless the loop starts a sub-nest that this target runs as an instruction."""
    statements = [statement for statement in loop.statements if not statement.barrier]
    instruction = instruction_of(module.nest, statements[0]) if len(statements) == 1 else None
    if instruction is None or not instruction.is_on(module.target) or scope.lanes is not None:
        return None
    (statement,) = statements
    loops = statement.loops[statement.loops.index(loop.iname) :]
    around = loops[: -len(instruction.loops)]
    if len(loops) < len(instruction.loops) or (around and not instruction.lanes):
        return None
    try:
        found = match(module.nest, statement, instruction, module.types, partial(_locate, module))
        if instruction.lanes:
            return WarpProduct(module, statement, found, around, scope).code()
        return _by_addresses(module, statement, found, scope, as_loops)
    except Mismatch as reason:
        # Whether rows are aligned is up to the call, and a plain copy serves nearly as well.
        if not instruction.is_asynchronous:
            module.notes[f"Loop {loops[-1]!r} does not use {instruction.name}: {reason}."] = None
        return None


def waits_before_barriers(module: Module) -> list[cgen.Generable]:
    """Asynchronous copies must have arrived before the other work-items go on to read them."""
    used = (instruction_of(module.nest, statement) for statement in module.nest.statements)
    is_needed = any(each and each.is_asynchronous and each.is_on(module.target) for each in used)
    return [cgen.Statement("pf_wait_for_copies()")] * is_needed


def _locate(module: Module, reference: Expr) -> tuple[str, Expr]:
    array = module.array(name_of(reference))
    if array.is_register and array.shape == ():
        raise Mismatch(f"{name_of(reference)!r} has no address")
    if array.lane_loop is not None:
        raise Mismatch(f"{name_of(reference)!r} lives in the lanes of a vector")
    return array.space, flat_index(module, reference)


def _by_addresses(
    module: Module, statement: Statement, found: Match, scope: Scope, as_loops: Callable[[], Code]
) -> Code:
    """The instruction where it is whole and aligned, and the loops elsewhere."""
    instruction, writer = found.instruction, ExpressionWriter(module, scope, in_index=True)
    is_checked = module.signature.check_bounds and module.bounds.checked(statement)
    if is_checked or module.signature.dry_run:
        return as_loops()
    if instruction.is_asynchronous:
        _require_late_stores_safe(module, statement, found)
    whole = holds_throughout(statement.region, found.box, found.loops.values(), scope.context)
    if whole.is_empty():
        return as_loops()
    writer_whole = ExpressionWriter(module, scope.given(whole))
    tests = [t for x in found.operands.values() for t in alignment_tests(writer_whole, found, x)]
    places = {
        name: address(writer_whole, x.reference, x.first) for name, x in found.operands.items()
    }
    call = cgen.Statement(_call(module, found, places))
    if not scope.context.is_subset(whole):
        tests.append(f"({text(writer.condition(regions.to_condition(whole)).code)})")
    if not tests:
        return [call]
    return [cgen.If(" && ".join(dict.fromkeys(tests)), cgen.Block([call]), cgen.Block(as_loops()))]


def _require_late_stores_safe(module: Module, statement: Statement, found: Match) -> None:
    """Lowering has put a barrier before the next use of an array that work-items share."""
    if name_of(found.operands["source"].reference) in module.nest.written:
        raise Mismatch("the kernel writes its source")
    if not module.lowered.storage[name_of(statement.target)].is_shared:
        raise Mismatch("its target is not shared among work-items")


def _call(module: Module, found: Match, places: dict[str, str]) -> str:
    instruction = found.instruction
    if instruction.code:
        bracketed = {name: f"({place})" for name, place in places.items()}
        return Template(instruction.code[module.target.language]).substitute(bracketed)
    function = (
        "pf_copy_async" if instruction.is_asynchronous else dot_products.function(module, found)
    )
    return f"{function}({', '.join(places[name] for name in instruction.operands)})"
