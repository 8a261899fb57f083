"""Fusing elementwise operators with their neighbours, where no rule did."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

import pymbolic.primitives as p

from polyfuse.analysis.dataflow import reads_initial_value, writes_every_element
from polyfuse.errors import LimitError, TransformError
from polyfuse.ir.expressions import indices
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Nest
from polyfuse.ir.references import references
from polyfuse.pipeline.editing import renamed, with_cast
from polyfuse.pipeline.functions import FunctionOperator
from polyfuse.pipeline.lowering import is_status, lowered, memoized
from polyfuse.pipeline.operators import INPUT, OUTPUT, Fused, Operator, tagged
from polyfuse.transform import assignment_to_subst, assume, fuse_kernels
from polyfuse.transform.core import always_checked
from polyfuse.transform.fusion.concatenation import concatenate


class FusedKernels(Fused):
    """Operators whose kernels are fused. All but one at most are elementwise."""

    def __init__(self, parts: Sequence[Operator]) -> None:
        super().__init__(parts)
        self._scheduler = next(filter(None, (part._scheduler for part in parts)), None)

    def variant(self, shape: tuple[int, ...], ranks: Mapping[str, int]) -> tuple[Hashable, ...]:
        return tuple(
            part._variant(shape, {own: ranks[name] for own, name in names.items() if name in ranks})
            for part, names in zip(self.parts, self._renamed)
        )

    def lower(self, *variant: Any) -> Kernel:
        kernels = [lowered(part, own) for part, own in zip(self.parts, variant)]
        result = self._linked(kernels, 0, ())
        for position in range(1, len(kernels)):
            link = tagged(OUTPUT, position - 1)
            reader = self._linked(kernels, position, result.nest.arrays[link].shape)
            result = _joined(result, reader, link, self.parts[position]._recomputes_input)
        return result

    def _linked(self, kernels: list[Kernel], position: int, shape: Sequence[Any]) -> Kernel:
        """A part's kernel, with names that it shares with the others only where it should.

        `shape` is that of the result before it. Sizes keep their names if they can, for errors.
        """
        kernel, taken = kernels[position], set(self.arguments)
        for number, other in enumerate(kernels):
            if number != position:
                yielding = other.nest.sizes if number > position else ()
                taken |= other.entry.all_variable_names().difference(yielding)
        own = [*kernel.nest.sizes & taken, *filter(is_status, kernel.nest.outputs)]
        names = {name: tagged(name, position) for name in own}
        if position < len(kernels) - 1:
            names[OUTPUT] = tagged(OUTPUT, position)
        if position > 0:
            names[INPUT] = tagged(OUTPUT, position - 1)
        for extent, found in zip(kernel.nest.arrays[INPUT].shape, shape):
            is_free = isinstance(found, p.Variable) and found.name not in names.values()
            if is_free and isinstance(extent, p.Variable):
                names[extent.name] = found.name
        return _renamed(kernel, *(names | self._renamed[position]).items())


@memoized
def _renamed(kernel: Kernel, *names: tuple[str, str]) -> Kernel:
    return renamed(kernel, dict(names))


@memoized
@always_checked()
def _joined(writer: Kernel, reader: Kernel, link: str, recompute: bool) -> Kernel:
    if recompute:
        with suppress(TransformError, LimitError):
            parts = [with_cast(_without_scalars(writer, link), link), reader]
            joint, _ = concatenate(parts, [link], reader.name)
            return assignment_to_subst(_of_equal_shapes(joint, writer, reader, link), link)
    fused = fuse_kernels([writer, reader], temporaries=[link], name=reader.name)
    return _of_equal_shapes(fused, writer, reader, link)


def _of_equal_shapes(joint: Kernel, writer: Kernel, reader: Kernel, link: str) -> Kernel:
    """`fuse_kernels` lets a kernel read a part of an array, which the operator alone would not."""
    pairs = zip(writer.nest.arrays[link].shape, reader.nest.arrays[link].shape)
    equalities = [f"{show(ours)} = {show(theirs)}" for ours, theirs in pairs if ours != theirs]
    return assume(joint, " and ".join(equalities)) if equalities else joint


def _without_scalars(kernel: Kernel, output: str) -> Kernel:
    """The kernel with the temporaries inside the output's loops replaced by their values."""
    nest = kernel.nest
    loops = nest.users[output][0].loops
    for statement in reversed(nest.statements):
        name = statement.writes
        if name and name in kernel.entry.temporary_variables and statement.loops == loops:
            kernel = assignment_to_subst(with_cast(kernel, name), name)
    return kernel


def with_neighbours_fused(ops: Sequence[Operator]) -> list[Operator]:
    """A function has no kernel to fuse, so it parts the list."""
    runs = groupby(ops, key=lambda op: isinstance(op, FunctionOperator))
    return [op for is_function, run in runs for op in (run if is_function else _fused(list(run)))]


def _fused(ops: Sequence[Operator]) -> list[Operator]:
    """An elementwise operator joins the next one, or at the end of the list the one before."""
    groups: list[list[Operator]] = [[]]
    for op in ops:
        groups[-1].append(op)
        if not _is_elementwise(op):
            groups.append([])
    last = groups.pop()
    # The shape after the other operator is not known in time to choose a variant by it.
    if last and groups and not any(map(_has_variants, last)) and _fills_output(groups[-1][-1]):
        groups[-1] += last
    elif last:
        groups.append(last)
    return [FusedKernels(group) if group[1:] else group[0] for group in groups]


def _is_elementwise(op: Operator) -> bool:
    """Whether its last loop nest makes each element of `y` from the same element of `x`."""
    if _has_variants(op):
        return op._is_elementwise
    nest = lowered(op).nest
    last = nest.users[OUTPUT][-1]
    here = indices(last.target)
    own = [s for s in nest.statements if not set(last.loops).isdisjoint(s.loops)]
    return (
        nest.arrays[INPUT].shape == nest.arrays[OUTPUT].shape
        and Counter(here) == Counter(map(p.Variable, last.loops))
        and set(nest.users[OUTPUT]) <= set(own)
        and all(statement.loops == last.loops for statement in own)
        and all(
            reference.index == here
            for statement in own
            for reference in references(nest, statement)
            if reference.array in (INPUT, OUTPUT)
        )
        and _is_filled(nest)
    )


def _fills_output(op: Operator) -> bool:
    return op._is_dense if _has_variants(op) else _is_filled(lowered(op).nest)


def _is_filled(nest: Nest) -> bool:
    """A result with zeros where nothing is written can't be replaced by its value."""
    return writes_every_element(nest, OUTPUT) and not reads_initial_value(nest, OUTPUT)


def _has_variants(op: Operator) -> bool:
    return type(op).variant is not Operator.variant
