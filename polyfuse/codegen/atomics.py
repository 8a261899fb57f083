"""An atomic update: a GPU's own instruction where it has one, and else compare-and-swap."""

from __future__ import annotations

from dataclasses import replace

import cgen
import numpy as np

from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.library.helpers import signed
from polyfuse.codegen.memory import ElementAccess
from polyfuse.codegen.printer import text, word
from polyfuse.errors import KernelError
from polyfuse.ir.expressions import call, free_names, operands
from polyfuse.ir.statements import Statement


def atomic_update(
    writer: ExpressionWriter, statement: Statement, address: ElementAccess
) -> list[cgen.Generable]:
    """The statement, less the address's condition."""
    module, dtype = writer.module, address.array.dtype
    if dtype.kind not in "iuf" or dtype.itemsize < 4:
        raise KernelError(
            f"{statement.writes!r} is {dtype}, and only integers and floats of 32 or 64 bits "
            "can be updated atomically."
        )
    if dtype.itemsize == 8:
        module.helpers.require(module.renderer.enable_atomics64)
    return _by_instruction(writer, statement, address) or _by_swaps(writer, statement, address)


def _by_instruction(
    writer: ExpressionWriter, statement: Statement, address: ElementAccess
) -> list[cgen.Generable]:
    module, array, update = writer.module, address.array, statement.accumulation
    if (
        module.target.kind != "gpu"
        or update is None
        or statement.writes in free_names(update.contribution)
    ):
        return []
    function = module.renderer.atomic(update.operation.name, array.dtype)
    # The instruction computes in the element's type, and rounds once.
    is_one_step = len(operands(statement.value)) == 2 and len(update.path) == 1
    is_exact = module.types.of(statement.value) == array.type and (
        is_one_step or array.dtype.kind != "f"
    )
    if function is None or not is_exact or update.operation.name not in ("sum", "max", "min"):
        return []
    # A term may be spelled as a subtraction, so it is taken with a total that changes nothing.
    start = -0.0 if array.dtype.kind == "f" else update.operation.start
    neutral = module.ops.to(writer(start), array.type)
    term = replace(writer, replaced=(statement.target, neutral))(statement.value)
    place, code = text(module.memory.element(address)), module.memory.encoded(term, array, 1)
    return [cgen.Statement(f"{function}(&{place}, {text(code)})")]


def _by_swaps(
    writer: ExpressionWriter, statement: Statement, address: ElementAccess
) -> list[cgen.Generable]:
    module, array = writer.module, address.array
    memory, renderer, bits = module.memory, module.renderer, signed(np.dtype(array.dtype))
    place, seen, old = map(module.names.own, ("place", "seen", "old"))
    before = memory.decoded(call(renderer.bit_cast(array.dtype), word(old)), array, 1)
    value = replace(writer, replaced=(statement.target, before))(statement.value)
    new = text(call(renderer.bit_cast(bits), memory.encoded(value, array, 1)))
    pointer = f"volatile {renderer.pointer(array.space, bits)}"
    swap = renderer.compare_and_swap(bits)
    attempt = [
        cgen.Assign(old, seen),
        cgen.Assign(seen, f"{swap}({place}, {old}, {new})"),
    ]
    return [
        cgen.Assign(f"{pointer}{place}", f"({pointer})&{text(memory.element(address))}"),
        # A plain read would race with the others' swaps. Swapping 0 for 0 only reads.
        cgen.Statement(f"{renderer.type_name(bits)} {old}, {seen} = {swap}({place}, 0, 0)"),
        cgen.DoWhile(f"{seen} != {old}", cgen.Block(attempt)),
    ]
