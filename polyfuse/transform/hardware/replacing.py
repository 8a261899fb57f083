"""`use_instruction`: a sub-nest becomes one instruction of the hardware."""

from __future__ import annotations

from functools import partial
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import AddressSpace
from polyfuse.analysis.accesses import Model
from polyfuse.errors import TransformError, unknown_name
from polyfuse.ir import tags
from polyfuse.ir.expressions import Expr, add, indices, multiply, name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.parallel.hardware import copies_along
from polyfuse.ir.statements import Statement
from polyfuse.transform.core import record_evidence, transform
from polyfuse.transform.hardware.instructions import (
    INSTRUCTIONS,
    HardwareInstruction,
    UsesInstruction,
)
from polyfuse.transform.hardware.matching import Mismatch, match
from polyfuse.transform.loops.tags import with_loop_tag
from polyfuse.transform.selection import one_iname


@transform
def use_instruction(kernel: Kernel, instruction: Any, iname: str) -> Kernel:
    """Run the innermost loops of the statement in `iname` as one hardware instruction.

    `instruction` is the name of a built-in one, or a `HardwareInstruction`. The loops, the
    arithmetic, the types and the operands' layouts must be the instruction's. The nest stays in the
    kernel, and runs as loops in the interpreter and on a target that lacks the instruction.
    """
    if not isinstance(instruction, HardwareInstruction):
        if not isinstance(instruction, str) or instruction not in INSTRUCTIONS:
            raise TransformError(unknown_name("instruction", instruction, INSTRUCTIONS))
        instruction = INSTRUCTIONS[instruction]
    elif instruction.code:
        # The match is proved, but not that the user's code does what its nest says.
        record_evidence("asserted")
    elif instruction not in INSTRUCTIONS.values():
        raise TransformError(f"The instruction {instruction.name!r} has no code in any language.")
    nest, types = kernel.nest, Model.of(kernel.nest).known_types
    for statement in (s for s in nest.statements if one_iname(kernel, iname) in s.loops):
        text = f"`{show(statement.target)} = {show(statement.value)}`"
        used = statement.reads & nest.arrays.keys() | {statement.writes or ""}
        for name in sorted(used - types.variables.keys()):
            raise TransformError(f"The type of {name!r} is needed for this. Use add_dtypes first.")
        try:
            found = match(nest, statement, instruction, types, partial(_locate, nest, statement))
        except Mismatch as reason:
            raise TransformError(f"{text} is no {instruction.name}: {reason}.") from None
        own = [found.loops[name] for name in instruction.loops]
        if iname not in own or any(tags.is_hardware(nest.tags[each]) for each in own):
            raise TransformError(
                f"The loops of the instruction would be {', '.join(own)}. Name one of those, and "
                "tag none of them g.N or l.N."
            )
    return with_loop_tag(kernel, iname, UsesInstruction(instruction))


def _locate(nest: Nest, statement: Statement, reference: Expr) -> tuple[str | None, Expr]:
    """Where an element will be, as far as that shows before lowering."""
    name, index = name_of(reference), indices(reference)
    if name not in nest.arrays:
        raise Mismatch(f"{name!r} is not in memory")
    array = nest.arrays[name]
    if name not in nest.temporaries:
        strides = (getattr(tag, "stride", p.Variable("'")) for tag in array.dim_tags or ())
        return "global", add(*map(multiply, index, strides))
    private = nest.private_axes[name]
    copies = [axis for axis in private if not tags.is_hardware(axis)]
    shape = [*(copies_along(nest, name, axis) for axis in copies), *array.shape]
    index = (*map(p.Variable, copies), *index)
    offset = add(*(multiply(value, *shape[axis + 1 :]) for axis, value in enumerate(index)))
    if isinstance(array.address_space, AddressSpace):
        return array.address_space.name.lower(), offset
    items = {nest.axis(i) for i in statement.loops if tags.is_local(nest.tags[i])}
    return (None if not items else "private" if items <= set(private) else "local"), offset
