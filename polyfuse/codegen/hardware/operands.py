"""The addresses of an instruction's operands, and where it can run whole."""

from __future__ import annotations

from collections.abc import Iterable

import pymbolic.primitives as p

from polyfuse.codegen.expressions import ExpressionWriter
from polyfuse.codegen.printer import infix, text, word
from polyfuse.ir import regions
from polyfuse.ir.expressions import Expr, add, name_of
from polyfuse.ir.listing import show
from polyfuse.ir.regions import Region
from polyfuse.transform.hardware.matching import Match, Mismatch, Operand


def address(writer: ExpressionWriter, reference: Expr, offset: Expr) -> str:
    array = writer.module.array(name_of(reference))
    return text(infix(word(array.c_name), "+", writer.index(offset, in_range=True).code))


def holds_throughout(region: Region, box: Region, inames: Iterable[str], context: Region) -> Region:
    """The condition, on all else, under which `region` has every point of a box over `inames`."""
    missing = regions.without(box.subtract(region.gist(context.intersect(box))), inames)
    return regions.coalesced(missing.complement().gist(context))


def alignment_tests(writer: ExpressionWriter, found: Match, operand: Operand) -> list[str]:
    """The constants that tell if the operand is aligned, in CUDA. Elsewhere, a test at run time."""
    module, size = writer.module, found.instruction.alignment
    array, count = module.array(name_of(operand.reference)), size // operand.dtype.itemsize
    if count <= 1:
        return []
    if found.instruction.code:
        return [f"(size_t)({address(writer, operand.reference, operand.first)}) % {size} == 0"]
    # Only isl sees that divisions add up to a multiple.
    terms = operand.first.children if isinstance(operand.first, p.Sum) else [operand.first]
    integers = module.nest.integers
    affine = [term for term in terms if regions.to_affine(term, integers) is not None]
    is_multiple = regions.compare(p.Remainder(add(*affine), count), "==", 0)
    rest = [term for term in terms if term not in affine]
    offset = add(*rest) if writer.scope.context.is_subset(is_multiple) else operand.first
    test = module.alignment.of_run(array, offset, size)
    if test is None:
        raise Mismatch(f"`{show(operand.reference)}` may not start at a multiple of {size} bytes")
    return [test] * (test != "true")
