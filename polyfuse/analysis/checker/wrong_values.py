"""Putting into words how a statement's value differs from its counterpart's."""

from __future__ import annotations

from dataclasses import dataclass

import islpy as isl

from polyfuse.analysis.accesses import Access, Relation
from polyfuse.analysis.checker.origins import Correspondence
from polyfuse.analysis.dataflow import precedes
from polyfuse.analysis.violations import (
    Instance,
    Violation,
    Witness,
    abbreviated,
    conflict_violation,
    element_of,
    element_text,
)
from polyfuse.ir.expressions import Expr
from polyfuse.ir.listing import show
from polyfuse.ir.places import WHOLE_VALUE, Place
from polyfuse.ir.statements import Statement


@dataclass(frozen=True)
class Pairs:
    """Instances of a new and an old statement, at which two expressions must agree."""

    new: Statement
    old: Statement
    relation: Relation
    depth: int = 0
    """How many statements were looked through to get here."""
    place: Place = WHOLE_VALUE
    """Where the expressions stand. If one is a whole statement's value, where the other does."""
    conditions: tuple[Expr, ...] = ()
    """What holds wherever the new statement uses its expression."""


def differs(pairs: Pairs, new: Expr, old: Expr) -> Violation:
    where = f" in `{abbreviated(pairs.old)}`" if pairs.old.target is not None else ""
    if isinstance(new, tuple):
        detail = f"The conditions or indices{where} have changed."
    else:
        detail = f"`{show(old)[:80]}`{where} has become `{show(new)[:80]}`."
    return Violation(detail, proven=False, kind="expression")


def maybe_unwritten(read: Access, write: Access) -> Violation:
    """No test may overrule it: the element's old value could be right by chance."""
    return Violation(
        f"`{show(read.node)}` in `{abbreviated(read.statement)}` may be an element that "
        f"`{abbreviated(write.statement)}` has not set. Read it only where it is set, and under "
        "the same conditions.",
        proven=False,
    )


def wrong_source(
    pairing: Correspondence,
    wrong: Relation,
    new: Access,
    old: Access,
    found: tuple[Access | None, Relation],
    wanted: tuple[Access | None, Relation],
) -> Violation:
    sample = Witness.of(wrong)
    index = element_of(pairing.old, old, sample, sample.right)
    place = element_text(old, index)
    source = expected = None
    if found[0] is not None:
        point = sample.image(found[1], sample.left) or ()
        source = pairing.old_instance(found[0].statement, point, sample)
    if wanted[0] is not None:
        expected = Instance(wanted[0].statement, sample.image(wanted[1], sample.right) or ())
    instances = [instance for instance in (expected, source) if instance is not None]
    if old.statement.target is None:
        got, due = (f"the value from {i}" if i else "its old value" for i in (source, expected))
        sentence = f"{place} would end with {got} instead of {due}."
    else:
        reader = Instance(old.statement, sample.right)
        instances.insert(0, reader)
        if expected is not None and not _ran_already(pairing, expected, new, sample):
            how = "read" if new.array == old.array and new.statement in pairing.anchors else "use"
            what = place if how == "read" else f"a value of {place} from"
            sentence = f"{reader.subject} would {how} {what} before {expected} writes it."
        elif source is not None:
            sentence = f"{reader.subject} would read {place} after {source} has overwritten it."
            instances = [reader, source]
        elif expected is not None:
            sentence = (
                f"{reader.subject} would not see the value that {expected} writes to {place}."
            )
        else:
            sentence = f"{reader.subject} would read {show(new.node)} instead of {place}."
    writes = [write for write in (found[0], wanted[0]) if write is not None]
    return conflict_violation(sentence, sample, instances[:2], [old, *writes], index)


def _ran_already(pairing: Correspondence, old: Instance, read: Access, sample: Witness) -> bool:
    """Whether the counterpart of an old instance precedes the sampled new read."""
    for copy in pairing.copies[old.statement]:
        earlier = precedes(pairing.new, copy, read.statement).reverse()
        origins = earlier.apply_range(pairing.anchors[copy].relation)
        for axis, value in enumerate(old.point):
            origins = origins.fix_val(isl.dim_type.out, axis, isl.Val(str(value)))
        if sample.image(origins, sample.left) is not None:
            return True
    return False


def wrong_updates(
    pairing: Correspondence, pairs: Pairs, read: Access, write: Access, seen: Relation
) -> Violation:
    model = pairing.old if read.statement is pairs.old else pairing.new
    sample = Witness.of(seen.flatten_domain())
    depth = len(pairs.new.loops)
    new_point, old_point = sample.left[:depth], sample.left[depth:]
    index = element_of(model, read, sample, old_point if model is pairing.old else new_point)
    reader, writer = Instance(pairs.old, old_point), Instance(write.statement, sample.right)
    subject = "the result" if pairs.old.target is None else reader.subject
    sentence = (
        f"{subject} would see other updates of {element_text(read, index)} than before, "
        f"such as those around {writer}."
    )
    return conflict_violation(sentence, sample, (reader, writer), (read, write), index, "updates")
