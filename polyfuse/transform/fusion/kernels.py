"""`fuse_kernels`: a chain of kernels as one, which keeps what passes between them small."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import Assignment, Reduction
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.dataflow import reads_initial_value, sources, unwritten
from polyfuse.analysis.violations import Violation
from polyfuse.errors import LimitError, TransformError
from polyfuse.ir import limits, regions
from polyfuse.ir.draft import Draft, assignment
from polyfuse.ir.expressions import contains, element, free_names, indices
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.ordering import stable_order
from polyfuse.ir.steps import EVIDENCE, Step, Steps
from polyfuse.ir.type_tags import KeepsType, OutputOf
from polyfuse.ir.variables import with_variable_tags
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.transform.core import always_checked, as_step
from polyfuse.transform.fusion.array_contraction import contracted
from polyfuse.transform.fusion.concatenation import concatenate
from polyfuse.transform.fusion.merging import LoopMerger
from polyfuse.transform.loops.tiling import tile
from polyfuse.transform.memory.prefetch import precompute
from polyfuse.transform.memory.substitution import assignment_to_subst
from polyfuse.transform.selection import Names, known

# Tiles whose halo is a few percent of them, and that stay in a core's own cache.
_TILE_SIZES = {1: (2048,), 2: (32, 256), 3: (8, 8, 128)}
# Each one takes two proofs of the whole kernel, and widens the halo of those before it.
_MAX_RECOMPUTED = 16


def fuse_kernels(
    kernels: Iterable[Any],
    suffixes: Any = None,
    data_flow: Any = None,
    *,
    temporaries: Names = (),
    recompute: bool = True,
    name: str | None = None,
) -> Kernel:
    """One kernel that gives the results of running `kernels` in order.

    Arguments of the same name are the same data. Loops merge as deeply as the dependences allow,
    with a shift if need be, and `explain` says why others don't. The arrays in `temporaries` leave
    the interface and shrink. With `recompute`, a stencil's cheap input is computed anew for each
    tile, which keeps the tiles independent; without, it becomes a rolling window.

    Of two kernels' loops, rules or temporaries of one name, the later gets a number. With loopy's
    `suffixes`, such temporaries get their kernel's suffix. `data_flow` lists
    (array, writer, reader) by the kernels' positions, and moves a writer ahead of its reader.

    >>> from polyfuse import make_kernel
    >>> double = make_kernel("{[i]: 0<=i<n}", "t[i] = 2*x[i]")
    >>> ahead = make_kernel("{[j]: 0<=j<n-1}", "y[j] = t[j+1]")
    >>> print(fuse_kernels([double, ahead], temporaries="t"))
    for i in range(n):
        t = 2*x[i]
        if 1 <= i: y[i - 1] = t
    """
    is_list = isinstance(kernels, Iterable) and not isinstance(kernels, str)
    parts = [as_kernel(kernel) for kernel in kernels] if is_list else []
    if not parts:
        raise TransformError("fuse_kernels needs a list of one or more kernels.")
    if suffixes and not (
        isinstance(suffixes, list | tuple)
        and len(suffixes) == len(parts)
        and all(isinstance(suffix, str) and f"_{suffix}".isidentifier() for suffix in suffixes)
    ):
        raise TransformError(f"suffixes needs an ending for each kernel's names, not {suffixes!r}.")
    order = _flow_order(parts, data_flow or ())
    parts, suffixes = [parts[n] for n in order], suffixes and [suffixes[n] for n in order]
    try:
        internal = known("output", temporaries, {n for part in parts for n in part.nest.outputs})
        with limits.analysis_budget("Joining the kernels"):
            joint, source = concatenate(parts, internal, name or "fused", suffixes)
            _require_internal(joint.nest, parts, internal)
            joint = _with_initial_zeros(joint, source, internal)
    except TransformError as error:
        raise TransformError(f"fuse_kernels: {error}") from None
    fuse = as_step(
        lambda kernel: _fuse(kernel, source, internal, recompute),
        "fuse_kernels",
        may_do_nothing=True,
    )
    result = fuse(joint)
    evidence = (step.evidence for kernel in (*parts, result) for step in kernel.steps)
    options = {"temporaries": internal} if internal else {}
    step = Step(
        "fuse_kernels", ([part.name for part in parts],), options, max(evidence, key=EVIDENCE.index)
    )
    return result.with_history(Steps([step]), result.notes)


def _flow_order(parts: Sequence[Kernel], data_flow: Iterable[Any]) -> list[int]:
    needs: list[set[int]] = [set() for _ in parts]
    for flow in data_flow:
        if not isinstance(flow, list | tuple) or len(flow) != 3:
            raise TransformError(f"data_flow lists (array, writer, reader), not {flow!r}.")
        array, writer, reader = flow
        for number in (writer, reader):
            if not isinstance(number, int) or not 0 <= number < len(parts):
                raise TransformError(f"data_flow names kernel {number!r}, of {len(parts)}.")
            if array not in parts[number].entry.arg_dict:
                raise TransformError(f"data_flow names {array!r}, which kernel {number} lacks.")
        needs[reader].add(writer)
    if len(order := stable_order(needs)) < len(parts):
        raise TransformError("data_flow has a cycle, but each kernel runs once, as a whole.")
    return order


def _require_internal(nest: Nest, parts: Sequence[Kernel], names: Collection[str]) -> None:
    if not nest.outputs:
        raise TransformError("Every output is among the temporaries, so there would be no result.")
    model = Model.of(nest)
    for name in names:
        first = next(part for part in parts if name in part.entry.arg_dict)
        is_supplied = first.entry.arg_dict[name].is_input and (
            name not in first.nest.outputs or reads_initial_value(first.nest, name)
        )
        if not is_supplied and first.nest.arrays[name].shape == nest.arrays[name].shape:
            continue
        for read in (read for read in model.reads(name) if read.exact):
            found = sources(model, read)
            if not found.since and found.initial:
                raise TransformError(
                    f"`{read.node}` reads elements that no earlier statement writes, so {name!r} "
                    "can't be a temporary."
                )


def _with_initial_zeros(joint: Kernel, source: dict[str, int], names: Sequence[str]) -> Kernel:
    """An output has zeros where nothing is written. These statements put them in a temporary."""
    nest, draft, model = joint.nest, Draft(joint), Model.of(joint.nest)
    for name in names:
        reads, shape = model.reads(name), nest.arrays[name].shape
        is_affine = all(regions.to_affine(extent, nest.sizes) is not None for extent in shape)
        if not is_affine or all(unwritten(model, read).is_empty() for read in reads):
            continue
        inames = [draft.fresh_name(f"{name}_dim_{axis}") for axis in range(len(shape))]
        index = list(map(p.Variable, inames))
        box = regions.box(index, shape)
        fill = assignment(draft.fresh_id(f"{name}_zero"), element(name, index), 0, inames, box)
        number = source[nest.users[name][0].instruction]
        place = next(n for n, item in enumerate(draft.items) if source[item.id] == number)
        draft.items.insert(place, fill.copy(tags=frozenset([KeepsType()])))
        draft.loop_order[:0] = inames
        source[fill.id] = -len(draft.items)
    return joint if len(draft.items) == len(joint.entry.instructions) else draft.build()


def _fuse(
    joint: Kernel, source: dict[str, int], internal: Sequence[str], recompute: bool
) -> Kernel:
    candidates = _worth_recomputing(joint.nest, internal) if recompute else []
    redone = candidates[:_MAX_RECOMPUTED]
    try:
        # Only the checker's refusal tells that a producer can't be recomputed.
        with always_checked() if redone else nullcontext():
            result, notes = _merged(joint, source, redone)
    except (Violation, TransformError, LimitError) as obstacle:
        if not redone:
            raise
        result, notes = _merged(joint, source, [])
        notes.append(f"{', '.join(redone)} can't be recomputed per tile: {obstacle}")
        redone = []
    if redone and redone != candidates:
        notes.append(f"Only the last {_MAX_RECOMPUTED} producers are recomputed per tile.")
    result, sizes = contracted(result, [name for name in internal if name not in redone])
    return result.with_history(result.steps, tuple(f"Fusion: {note}" for note in notes + sizes))


def _merged(
    joint: Kernel, source: dict[str, int], redone: Sequence[str]
) -> tuple[Kernel, list[str]]:
    producers = {s.instruction for s in joint.nest.statements if s.writes in redone}
    merger = LoopMerger(joint, source, producers)
    result, tiles = merger.result(), set[str]()
    arrays = [name for name in redone if joint.nest.temporaries[name].shape]
    for scalar in (name for name in redone if name not in arrays):
        result = assignment_to_subst(result, scalar)
    for name in arrays:
        result = _recomputed(result, name, tiles)
    untyped = (name for name in arrays if not result.nest.arrays[name].tags_of_type(OutputOf))
    as_before = {name: joint.nest.arrays[name].tags_of_type(OutputOf) for name in untyped}
    result = result.with_entry(with_variable_tags(result.entry, as_before))
    return result, merger.notes + [f"{name} is recomputed for each tile." for name in arrays]


def _worth_recomputing(nest: Nest, internal: Collection[str]) -> list[str]:
    """The stencils' inputs and what they are made from, if it is all cheap; last made first."""
    chosen: list[str] = []
    for statement in reversed(nest.statements):
        name = statement.writes
        if name is None or name not in nest.kernel.temporary_variables:
            continue
        insn = nest.kernel.id_to_insn[statement.instruction]
        readers = [user for user in nest.users[name] if user is not statement]
        is_cheap = (
            isinstance(insn, Assignment)
            and not statement.guards
            and bool(nest.arrays[name].shape or name not in internal)
            and not contains(insn.expression, Reduction)
            and not any(nest.tags[iname] for user in nest.users[name] for iname in user.loops)
            and all(user.writes != name for user in readers)
            and name not in statement.reads
        )
        if not is_cheap:
            continue
        feeds_chosen = any(user.writes in chosen for user in readers)
        if feeds_chosen or (name in internal and _is_stencil_input(nest, name)):
            chosen.append(name)
    return chosen


def _is_stencil_input(nest: Nest, name: str) -> bool:
    """Whether one statement reads several elements that move along with its loops."""
    model = Model.of(nest)
    for user in nest.users[name]:
        reads = [a for a in model.accesses(user) if a.array == name and not a.is_write]
        for axis in range(len(nest.arrays[name].shape)):
            positions = {indices(read.node)[axis] for read in reads}
            moving = [free_names(position).intersection(user.loops) for position in positions]
            is_window = len(positions) > 1 or any(len(loops) > 1 for loops in moving)
            if is_window and all(loops == moving[0] and loops for loops in moving):
                return all(read.affine for read in reads)
    return False


def _recomputed(kernel: Kernel, name: str, tiles: set[str]) -> Kernel:
    """Compute `name` inside the tiles of its readers. `tiles` collects the loops over tiles."""
    nest = kernel.nest
    (writer,) = nest.writers(name)
    readers = [user for user in nest.users[name] if user is not writer]
    shared = [i for i in readers[0].loops if all(i in r.loops for r in readers)]
    insns = [kernel.entry.id_to_insn[reader.instruction] for reader in readers]
    own = [iname for iname in shared if all(iname in insn.within_inames for insn in insns)]
    result = assignment_to_subst(kernel, name)
    (rule,) = result.entry.substitutions.keys() - kernel.entry.substitutions.keys()
    if tiles.isdisjoint(shared):
        band = own[-max(_TILE_SIZES) :]
        if not band:
            raise TransformError("its readers share no loop.")
        result = tile(result, band, _TILE_SIZES[len(band)], separate=False)
        added = [iname for iname in result.loop_order if iname not in kernel.loop_order]
        tiles.update(own[: -len(band)], added[: len(band)])
    ids = {reader.instruction for reader in readers}
    loops = {i for s in result.nest.statements if s.instruction in ids for i in s.loops}
    return precompute(
        result, rule, loops - tiles, temporary_name=name, precompute_outer_inames=loops & tiles
    )
