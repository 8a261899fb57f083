"""The rule for a product of a vector and a matrix of quantised weights."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import pymbolic.primitives as p

from polyfuse.analysis.contractions import Contraction, is_rectangular
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import Expr, free_names, name_of, walk
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule import directives
from polyfuse.schedule.cpu.contraction import operands
from polyfuse.schedule.cpu.contraction.decoding import (
    MOST_VECTORS,
    packed_element,
    with_groups_as_loops,
)
from polyfuse.schedule.nests import LoopNest
from polyfuse.schedule.rule import CPUScheduleRule, Declined, NestRule
from polyfuse.target import Target
from polyfuse.transform import (
    add_dtypes,
    add_prefetch,
    pack_input,
    privatize_temporaries_with_inames,
)

_MOST_FIELDS = 16
"""That one integer is unpacked into."""
_FEWEST_LANES = 8
_UNROLLED_VECTORS = 2
_LONGEST_CHAIN = 8
"""Of additions that wait for each other."""
_TOTALS_IN_A_STRIP = 4096


class _Product(NamedTuple):
    found: Contraction
    loops: list[str]
    """Those that step through the matrix, from the longest step to the shortest."""
    fields: list[str]
    """Those that stay on one of its integers."""

    @property
    def adds_lines(self) -> bool:
        return self.loops[-1] in self.found.rows

    def vectors(self, nest: LoopNest) -> int:
        return math.prod(nest.trips(iname) or 1 for iname in self.found.columns)

    def length(self, nest: LoopNest) -> int:
        return nest.trips(self.loops[-1]) or 0


class DecodedMatrixVector(NestRule, CPUScheduleRule):
    """One pass over a matrix of integers, which are unpacked and scaled in registers.

    Beside the loops of a plain product, it has those over the groups that share a scale, and over
    the fields of an integer. The totals stay in vectors through all of them.
    """

    parameters: ClassVar = {"lines": (4, 8, 2)}

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        for product in _products(kernel, nest):
            kernel = with_groups_as_loops(kernel, nest.found_in(kernel), product.found)
        nest = nest.found_in(kernel)
        products = _products(kernel, nest)
        _require_one_pass(nest, products)
        schedule = self._across_lines if products[0].adds_lines else self._along_lines
        return schedule(directives.realized(kernel, nest), target, nest, products)

    def _along_lines(
        self, kernel: Kernel, target: Target, nest: LoopNest, products: Sequence[_Product]
    ) -> Kernel:
        """A vector of totals for each of a few lines, which is folded once at their end."""
        row = [iname for iname in products[0].loops if iname in products[0].found.rows][-1]
        vectors, count = products[0].found.columns, products[0].vectors(nest)
        groups = [iname for iname in nest.independent if iname not in (row, *vectors)]
        # Half of the registers hold totals, or more if that lets two lines share each load.
        room = target.vector_registers // count
        lines = min(
            self.values["lines"], max(room // 2, 1 + (target.vector_registers > 2 * count + 3))
        )
        kernel, bundle, line = directives.split(kernel, row, lines)
        apart = [line, *vectors]
        inner = list(nest.inner)
        kernel = _with_own_totals(
            directives.nested(kernel, [*groups, bundle, *apart, *inner]), apart
        )
        tags = {**directives.group_tags([*groups, bundle][-3:]), **dict.fromkeys(apart, "unr")}
        for product in products:
            kernel = _with_scales_converted(kernel, product, line)
            kernel, own = _with_lanes(kernel, target, nest, product)
            tags |= {iname: tag for iname, tag in own.items() if tag}
            inner = [*(iname for iname in inner if iname not in product.found.depth), *own]
        return directives.tagged(directives.nested(kernel, [*inner, *apart]), tags)

    def _across_lines(
        self, kernel: Kernel, target: Target, nest: LoopNest, products: Sequence[_Product]
    ) -> Kernel:
        """A strip of columns for each group, whose totals take in a few lines at a time."""
        column, length = products[0].loops[-1], products[0].length(nest)
        spread = [iname for iname in products[0].fields if iname in products[0].found.rows]
        spread += products[0].found.columns
        groups = [iname for iname in nest.independent if iname not in (column, *spread)]
        totals = length * math.prod(nest.trips(iname) or 1 for iname in spread)
        strips = target.cores * -(-totals // (target.cores * _TOTALS_IN_A_STRIP))
        kernel, strip, lane = directives.split(kernel, column, 64 * -(-length // (64 * strips)))
        inner = list(nest.inner)
        kernel = directives.nested(kernel, [*groups, strip, *spread, lane, *inner])
        kernel, unrolled = _with_own_totals(kernel, [*spread, lane]), []
        for found, loops, fields in products:
            *outer, last = (iname for iname in loops if iname in found.depth)
            chain = math.prod(nest.trips(iname) or 1 for iname in fields if iname not in spread)
            count = math.gcd(nest.trips(last) or 1, max(_LONGEST_CHAIN // chain, 1))
            kernel, bundle, line = directives.split(kernel, last, count)
            inner = [*(iname for iname in inner if iname not in found.depth), *outer, bundle]
            unrolled += [line, *(iname for iname in fields if iname not in spread)]
        if not spread:
            # Two vectors of totals take turns, or each addition would wait for the last.
            width = target.vector_bytes // 4
            kernel, pair, lane = directives.split(kernel, lane, 2 * width)
            kernel, copy, lane = directives.split(kernel, lane, width)
            inner, spread = [*inner, pair], [copy]
        kernel = directives.nested(kernel, [*inner, lane, *unrolled, *spread])
        tags = {lane: "vec", **dict.fromkeys([*unrolled, *spread], "unr")}
        return directives.tagged(kernel, {**directives.group_tags([*groups, strip][-3:]), **tags})


def _products(kernel: Kernel, nest: LoopNest) -> list[_Product]:
    products = []
    for found in nest.contractions:
        if found.columns and packed_element(kernel, found.left) is None:
            found = found.transposed()
        has_few = math.prod(nest.trips(i) or math.inf for i in found.columns) <= MOST_VECTORS
        if not has_few or (matrix := packed_element(kernel, found.left)) is None:
            raise Declined("it has a product that is not of a few vectors and a matrix of integers")
        loops = operands.in_memory_order(kernel, nest, [matrix], [*found.rows, *found.depth])
        fields = [iname for iname in loops if iname not in free_names(matrix)]
        products.append(_Product(found, [i for i in loops if i not in fields], fields))
    if not products:
        raise Declined("no accumulation has a matrix and a vector for operands")
    return products


def _require_one_pass(nest: LoopNest, products: Sequence[_Product]) -> None:
    if nest.enclosing or not nest.can_vectorize:
        raise Declined("it lies in another loop, or has no vector form")
    if any(nest.carries(iname) == "dependence" for iname in nest.inames):
        raise Declined("its loops do more than reduce")
    first = products[0]
    for product in products:
        found, loops, fields = product
        if not all(map(nest.trips, (*loops, *fields))) or not is_rectangular(found):
            raise Declined("its loops have no constant lengths")
        if math.prod(nest.trips(iname) or 0 for iname in fields) > _MOST_FIELDS:
            raise Declined("it uses each integer many times")
        if {*found.depth} <= {*fields} or not {*found.rows} <= {*nest.independent}:
            raise Declined("its matrix has no rows and columns")
        if not any(nest.runs_along(x, loops[-1]) for x in operands.elements_in(found.left)):
            raise Declined("its integers don't lie along memory")
        is_alike = (found.rows, found.columns) == (first.found.rows, first.found.columns)
        if not is_alike or product.adds_lines != first.adds_lines:
            raise Declined("its matrices lie in different directions")


def _with_lanes(
    kernel: Kernel, target: Target, nest: LoopNest, product: _Product
) -> tuple[Kernel, dict[str, str | None]]:
    """The tags of the depth's loops, in order. That of the lanes is outermost, to fold once."""
    found, length = product.found, product.length(nest)
    depth = [iname for iname in product.loops if iname in found.depth]
    unrolled = [iname for iname in product.fields if iname in found.depth]
    lanes = min(target.vector_bytes // 4, 1 << length.bit_length() - 1)
    if wide := [iname for iname in unrolled if _suits_lanes(nest, found, iname)]:
        unrolled.remove(lane := wide[-1])
    else:
        kernel = _with_vector_in_order(kernel, nest, found, [*depth[:-1], *unrolled, depth[-1]])
        if length % lanes:
            depth, lane, length = depth[:-1], depth[-1], 1
        else:
            kernel, depth[-1], lane = directives.split(kernel, depth[-1], lanes)
            length //= lanes
    # Each step of the loops that remain fetches the next lines, so it should not be too short.
    if (copies := math.gcd(length, 2 * _UNROLLED_VECTORS if wide else _UNROLLED_VECTORS)) > 1:
        kernel, depth[-1], copy = directives.split(kernel, depth[-1], copies)
        unrolled.insert(0, copy)
    return kernel, {lane: "vec", **dict.fromkeys(depth), **dict.fromkeys(unrolled, "unr")}


def _with_scales_converted(kernel: Kernel, product: _Product, line: str) -> Kernel:
    """The kernel that widens the lines' float16 scales first, in vectors and not one by one."""
    found = product.found
    if operands.total_dtype(kernel, found).itemsize < 4:
        # The type of the result would change with theirs.
        return kernel
    for element in operands.elements_in(found.left):
        name, used = name_of(element), free_names(element)
        groups = [iname for iname in (*found.batch, *product.loops) if iname in used]
        groups = [iname for iname in groups if iname not in found.rows]
        is_scale = product.loops[-1] not in used and len(groups) == 1 and used & {*found.rows}
        is_read_once = sum(name_of(x) == name for x in _all_elements(kernel)) == 1
        if is_scale and is_read_once and operands.stored_dtype(kernel, element) == np.float16:
            wide, before = Draft(kernel).fresh_name(f"{name}_wide"), kernel
            kernel = add_prefetch(kernel, name, [line, *groups], temporary_name=wide)
            lane = directives.new_loops(before, kernel)[-1]
            kernel = directives.tagged(add_dtypes(kernel, {wide: np.float32}), {lane: "vec"})
    return kernel


def _all_elements(kernel: Kernel) -> list[Expr]:
    return operands.elements_in((s.target, s.value) for s in kernel.nest.statements)


def _with_vector_in_order(
    kernel: Kernel, nest: LoopNest, found: Contraction, inames: Sequence[str]
) -> Kernel:
    """The kernel with a copy of the vector along these loops, unless it lies along the last."""
    scattered = {}
    for element in operands.elements_in([found.term]):
        name, used = name_of(element), free_names(element).intersection(nest.inames)
        is_vector = used.isdisjoint(found.rows) and name not in kernel.nest.written
        if is_vector and inames[-1] in used and not nest.runs_along(element, inames[-1]):
            scattered[name] = [i for i in (*found.columns, *found.batch, *inames) if i in used]
    for name, loops in scattered.items():
        if all(map(nest.trips, loops)):
            kernel = pack_input(kernel, name, ",".join(loops))
            kernel = directives.tagged(kernel, {kernel.inames[len(loops) - 1]: "vec"})
    return kernel


def _suits_lanes(nest: LoopNest, found: Contraction, field: str) -> bool:
    """Whether an integer's fields fill a vector, and differ in no more than a shift."""
    choices = (node.condition for node in walk(found.term) if isinstance(node, p.If))
    return (nest.trips(field) or 0) >= _FEWEST_LANES and field not in free_names(tuple(choices))


def _with_own_totals(kernel: Kernel, inames: Sequence[str]) -> Kernel:
    """The kernel with a total for each iteration of these loops, so that they can move inside."""
    nest = kernel.nest
    totals = [
        name
        for name in nest.temporaries
        if any(writer.accumulation for writer in nest.writers(name))
        if {*inames} <= {*nest.loops_around(name)} and not nest.temporaries[name].shape
    ]
    if not totals:
        return kernel
    return privatize_temporaries_with_inames(kernel, ",".join(inames), ",".join(totals))
