"""`realize_reduction`: a reduction's start and update as instructions of their own."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from polyfuse.adapter import TemporaryVariable
from polyfuse.analysis.checker.origins import Origin
from polyfuse.ir.draft import Draft, as_item
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.type_tags import Accumulator
from polyfuse.transform.core import proved, transform
from polyfuse.transform.selection import Names, known, matching


@transform
def realize_reduction(
    kernel: Kernel,
    insn_id_filter: Names | None = None,
    unknown_types_ok: bool = True,
    *,
    within: Any = None,
) -> Kernel:
    """Spell reductions out as statements, which other transforms can then move one by one.

    Before: `y = sum(k, x[k])`. After: `y_sum = 0`, `for k: y_sum = y_sum + x[k]`, `y = y_sum`.
    """
    ids = matching(kernel, within)
    if insn_id_filter is not None:
        ids &= set(known("instruction", insn_id_filter, kernel.entry.id_to_insn))
    return realized(kernel, ids)


def realized(kernel: Kernel, ids: Collection[str]) -> Kernel:
    nest, draft = kernel.nest, Draft(kernel)
    ids = {s.instruction for s in nest.statements if s.part and s.instruction in ids}
    if not ids:
        return kernel
    waiting = {item.id: item for item in draft.items}
    origins: dict[str, Origin] = {}
    draft.items = []
    for statement in nest.statements:
        if statement.instruction not in ids:
            # An instruction whose reductions stay takes the place of its last statement.
            if statement.id == statement.instruction:
                draft.items.append(waiting[statement.id])
            continue
        source = waiting[statement.instruction].insn
        name = statement.id
        name = name if name == source.id else draft.fresh_id(name.replace(".", "_"))
        atomicity = source.atomicity if statement.atomic else ()
        draft.items.append(as_item(statement).copy(id=name, tags=source.tags, atomicity=atomicity))
        origins[name] = Origin(statement.id)
        if statement.part and statement.writes:
            operation = nest.accumulators[statement.writes]
            marks = frozenset([Accumulator(operation.name)] if operation else [])
            draft.temporaries[statement.writes] = TemporaryVariable(
                statement.writes, shape=(), tags=marks
            )
    return proved(kernel, draft.build(), origins)
