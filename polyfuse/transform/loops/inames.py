"""Transforms that split, join, renumber and reorder loops."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter.domains import assumptions_of, with_sets
from polyfuse.errors import TransformError
from polyfuse.frontend.parser import parse_expression
from polyfuse.ir import regions, tags
from polyfuse.ir.draft import Draft
from polyfuse.ir.expressions import Expr, add, free_names, is_integer, multiply, subtract
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.ordering import prioritized
from polyfuse.ir.regions import IN, OUT, PARAM, Region
from polyfuse.transform.core import proved, proved_otherwise, transform
from polyfuse.transform.loops.remapping import Remapping, solved_for
from polyfuse.transform.loops.tags import tag_inames
from polyfuse.transform.selection import (
    Names,
    inames_of,
    matching,
    name_list,
    new_name,
    one_iname,
    positive,
    read_map,
)


def _remapped(kernel: Kernel, draft: Draft, remapping: Remapping, within: Any = None) -> Kernel:
    origins = remapping.apply(draft, None if within is None else matching(kernel, within))
    return proved(kernel, _with_sizes(draft.build(), kernel.nest.sizes), origins)


def _with_sizes(kernel: Kernel, sizes: frozenset[str]) -> Kernel:
    """The `k` of `x[i + k]` is a size by its place. In `x[j // 4 + k]`, it has to be named one."""
    assumptions = assumptions_of(kernel.entry)
    for name in sorted(sizes - kernel.nest.sizes):
        count = assumptions.dim(PARAM)
        assumptions = assumptions.add_dims(PARAM, 1).set_dim_name(PARAM, count, name)
    if assumptions is assumptions_of(kernel.entry):
        return kernel
    return kernel.with_entry(with_sets(kernel.entry, assumptions=assumptions))


def _with_tags(kernel: Kernel, wanted: dict[str, Any]) -> Kernel:
    wanted = {i: tag for i, tag in wanted.items() if tag is not None and i in kernel.loop_order}
    return tag_inames(kernel, wanted) if wanted else kernel


def _require_untagged(kernel: Kernel, inames: list[str]) -> None:
    for iname in inames:
        if kernel.nest.tags[iname] is not None:
            raise TransformError(
                f"The loop {iname} is tagged {kernel.nest.tags[iname]}. Do this before tagging it, "
                f'or remove the tag with tag_inames(knl, {{"{iname}": None}}).'
            )


def _without_auto_tags(kernel: Kernel, names: Names) -> Kernel:
    """These loops as they were before `l.auto` tagged them, and perhaps split them."""
    for name in name_list(names):
        marked = [i for i in kernel.loop_order if tags.FromAuto(name) in kernel.entry.iname_tags(i)]
        if len(marked) == 2 or marked == [name]:
            kernel = tag_inames(kernel, dict.fromkeys(marked))
            kernel = join_inames(kernel, marked, name) if len(marked) == 2 else kernel
    return kernel


def _halves(draft: Draft, iname: str, outer: str | None, inner: str | None) -> tuple[str, str]:
    return new_name(draft, outer, f"{iname}_outer"), new_name(draft, inner, f"{iname}_inner")


@transform
def split_iname(
    kernel: Kernel,
    split_iname: str,
    inner_length: int,
    *,
    outer_iname: str | None = None,
    inner_iname: str | None = None,
    outer_tag: Any = None,
    inner_tag: Any = None,
    slabs: tuple[int, int] = (0, 0),
    do_tagged_check: bool = True,
    within: Any = None,
) -> Kernel:
    """Split a loop into blocks of `inner_length`. The two new loops take the old one's place.

    `slabs` is accepted for loopy's sake and changes nothing; see `separate_full_tiles`.

    >>> from polyfuse import make_kernel
    >>> print(split_iname(make_kernel("{[i]: 0<=i<10}", "y[i] = x[i]"), "i", 4))
    for i_outer in range(3):
        for i_inner in range(min(4, 10 - 4*i_outer)):
            y[i_inner + 4*i_outer] = x[i_inner + 4*i_outer]
    """
    kernel = _without_auto_tags(kernel, [split_iname] if isinstance(split_iname, str) else [])
    iname, length = one_iname(kernel, split_iname), positive("The inner length", inner_length)
    _require_untagged(kernel, [iname] if do_tagged_check else [])
    draft = Draft(kernel)
    outer, inner = _halves(draft, iname, outer_iname, inner_iname)
    value = add(p.Variable(inner), multiply(length, p.Variable(outer)))
    block = regions.between(0, p.Variable(inner), length)
    remapping = Remapping({iname: value}, (outer, inner), extra=block)
    result = _remapped(kernel, draft, remapping, within)
    return _with_tags(result, {outer: outer_tag, inner: inner_tag})


@transform
def chunk_iname(
    kernel: Kernel,
    split_iname: str,
    num_chunks: int,
    outer_iname: str | None = None,
    inner_iname: str | None = None,
    outer_tag: Any = None,
    inner_tag: Any = None,
    slabs: tuple[int, int] = (0, 0),
    do_tagged_check: bool = True,
    within: Any = None,
) -> Kernel:
    """Split a loop into `num_chunks` consecutive parts, whose lengths differ by at most one.

    Before: `for i in range(n)`. After: `for i_outer in range(num_chunks)`, and inside it
    `for i_inner` over that chunk.
    """
    iname, count = one_iname(kernel, split_iname), positive("The number of chunks", num_chunks)
    _require_untagged(kernel, [iname] if do_tagged_check else [])
    first = kernel.nest.bound(iname, upper=False)
    length = kernel.nest.extent(iname)
    whole = regions.between(first, p.Variable(iname), add(first, length))
    draft = Draft(kernel)
    outer, inner = _halves(draft, iname, outer_iname, inner_iname)
    chunk, step = p.Variable(outer), p.Variable(inner)
    chunks = regions.between(0, chunk, count).intersect(regions.compare(0, "<=", step))
    chunks = chunks.intersect(regions.compare(add(multiply(count, step), chunk), "<", length))

    def convert(region: Region) -> Region:
        rest = regions.without(region, [iname])
        if not rest.intersect(whole).is_equal(region):
            raise TransformError(
                f"The range of {iname} varies with other loops or conditions, so it can't be cut "
                "into equal chunks. Use split_iname."
            )
        return rest.intersect(chunks)

    longer = p.Min((chunk, add(p.Remainder(length, count))))
    value = add(first, step, multiply(add(p.FloorDiv(length, count)), chunk), longer)
    remapping = Remapping({iname: value}, (outer, inner), convert)
    is_affine = regions.to_affine(value, None, chunks) is not None
    by_proxy = not is_affine and within is None and _may_chunk(kernel, iname, outer_tag, inner_tag)
    with proved_otherwise() if by_proxy else nullcontext():
        result = _remapped(kernel, draft, remapping, within)
        return _with_tags(result, {outer: outer_tag, inner: inner_tag})


def _may_chunk(kernel: Kernel, iname: str, *wanted: Any) -> bool:
    """A proof for many chunks of a symbolic length, whose numbering is not affine.

    Chunks run the same iterations in the same order. They may be spread over a hardware axis that
    is otherwise unused if the loop itself may be. Where it may not, this raises.
    """
    for tag in (tag for tag in wanted if tag is not None):
        axis = tag_inames(kernel, {iname: tag}).nest.tags[iname]
        if tags.is_parallel(axis) and (
            not tags.is_hardware(axis) or axis in kernel.nest.tags.values()
        ):
            return False
    return kernel.nest.tags[iname] is None


@transform
def join_inames(
    kernel: Kernel, inames: Names, new_iname: str | None = None, tag: Any = None, within: Any = None
) -> Kernel:
    """Make one loop of several, listed from the slowest to the fastest.

    >>> from polyfuse import make_kernel
    >>> print(join_inames(make_kernel("{[r,c]: 1<=r<4 and 0<=c<3}", "y[r,c] = 1"), "r,c", "k"))
    for k in range(9):
        y[k // 3 + 1, k % 3] = 1
    """
    kernel = _without_auto_tags(kernel, inames)
    names = inames_of(kernel, inames)
    if len(names) < 2:
        raise TransformError("Name at least two loops to join.")
    _require_untagged(kernel, names)
    draft = Draft(kernel)
    joined = new_name(draft, new_iname, "_and_".join(names))
    values, stride = {}, 1
    for iname in reversed(names):
        first = kernel.nest.bound(iname, upper=False)
        position = p.Variable(joined) if stride == 1 else p.FloorDiv(p.Variable(joined), stride)
        if iname != names[0]:
            length = kernel.nest.extent(iname)
            if not is_integer(length):
                raise TransformError(
                    f"The length of {iname} is not constant, and only the first loop's may vary. "
                    "Fix the size with fix_parameters, or join the parts of split loops."
                )
            position, stride = p.Remainder(position, max(length, 1)), stride * max(length, 1)
        values[iname] = add(position, first)
    result = _remapped(kernel, draft, Remapping(values, [joined]), within)
    return _with_tags(result, {joined: tag})


@transform
def prioritize_loops(kernel: Kernel, loop_priority: Names) -> Kernel:
    """Nest the named loops in this order, outermost first. A later call overrides an earlier one.

    A loop that moves out past statements distributes the loops around them, and scalars that pass
    between the parts become arrays.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[j,k]: 0<=j<n and 0<=k<m}", "y[j] = sum(k, a[k,j])")
    >>> print(prioritize_loops(knl, "k,j"))
    for j in range(n):
        y_sum[j] = 0
    for k in range(m):
        for j in range(n):
            y_sum[j] = y_sum[j] + a[k, j]
    for j in range(n):
        y[j] = y_sum[j]
    """
    order = prioritized(kernel.loop_order, inames_of(kernel, loop_priority))
    return proved(kernel, kernel.with_entry(kernel.entry, order))


@transform
def skew(kernel: Kernel, iname: str, by: str, factor: int = 1) -> Kernel:
    """Renumber `iname` as `iname + factor*by`. The order stays, but may now be interchanged.

    >>> from polyfuse import make_kernel
    >>> print(skew(make_kernel("{[i,j]: 0<=i,j<n}", "y[i,j] = 1"), "j", "i"))
    for i in range(n):
        for j in range(i, i + n):
            y[i, j - i] = 1
    """
    if not is_integer(factor):
        raise TransformError(f"The factor must be an integer, not {factor!r}.")
    inames_of(kernel, [one_iname(kernel, iname), one_iname(kernel, by)])
    return _moved(kernel, iname, multiply(int(factor), p.Variable(by)), None)


@transform
def shift(
    kernel: Kernel, iname: str, amount: int | str, within: Any = None, *, after: Any = None
) -> Kernel:
    """Run the matching statements `amount` iterations later. It may be an expression in sizes.

    Before: `for i in range(n): y[i] = ...`. After: `for i in range(1, n + 1): y[i - 1] = ...`.

    With `after`, a loopy match, they also move to just after the last instruction that matches it.
    That pipelines a loop: a load that is shifted by -1 can follow the use of the value before.
    """
    distance = parse_expression(amount) if isinstance(amount, str) else amount
    if regions.to_affine(distance, kernel.nest.sizes) is None:
        raise TransformError(
            f"The amount must be an integer or affine in the sizes, not {amount!r}."
        )
    return _moved(kernel, one_iname(kernel, iname), distance, within, after)


def _moved(kernel: Kernel, iname: str, distance: Expr, within: Any, after: Any = None) -> Kernel:
    if distance == 0 and after is None:
        return kernel
    draft = Draft(kernel)
    if after is not None:
        chosen, anchors = matching(kernel, within), matching(kernel, after)
        moving = [item for item in draft.items if item.id in chosen and iname in item.all_loops]
        draft.items = [item for item in draft.items if item not in moving]
        places = [position for position, item in enumerate(draft.items) if item.id in anchors]
        if not places:
            raise TransformError(f"No instruction that stays in place matches after={after!r}.")
        draft.items[places[-1] + 1 : places[-1] + 1] = moving
    remapping = Remapping({iname: subtract(p.Variable(iname), distance)}, [iname])
    return _remapped(kernel, draft, remapping, within)


@transform
def map_domain(kernel: Kernel, transform_map: Any) -> Kernel:
    """Replace loops by the images of a one-to-one isl map, given as an object or as text.

    >>> from polyfuse import make_kernel
    >>> print(map_domain(make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]"), "{[i] -> [r]: r = n-1-i}"))
    for r in range(n):
        y[n - r - 1] = x[n - r - 1]
    """
    form = 'Write it like "{[i,j] -> [s,t]: s = i and t = i+j}".'
    relation = read_map(kernel, transform_map, f"The map has a syntax error. {form}")
    if relation is None or not relation.dim(IN) or not relation.dim(OUT):
        raise TransformError("Expected an isl map from inames to new inames.")
    old = inames_of(kernel, relation.get_var_names(IN))
    if any(tags.is_hardware(kernel.nest.tags[iname]) for iname in old):
        _require_untagged(kernel, old)
    draft, new = Draft(kernel), []
    for position, name in enumerate(relation.get_var_names(OUT)):
        default = f"{old[min(position, len(old) - 1)]}_new"
        new.append(name if name in old else new_name(draft, name, default))
        relation = relation.set_dim_name(OUT, position, new[-1])
    if not relation.is_bijective():
        raise TransformError("The map must be one-to-one.")
    for position, name in enumerate(old):
        relation = relation.set_dim_name(IN, position, f"{name}'")
    graph = regions.from_domain(relation.wrap().flatten())
    primed = [f"{name}'" for name in old]
    reached = regions.without(graph, primed)
    values = {}
    for name, unknown in zip(old, primed):
        if (value := solved_for(graph, unknown, primed)) is None:
            raise TransformError(f"The map does not determine {name}.")
        values[name] = value
    used = free_names(tuple(values.values())).union(regions.names_in(reached))
    for name in sorted(used - kernel.nest.integers - set(new)):
        raise TransformError(f"The map uses {name!r}, which is neither a size nor an iname.")
    return _remapped(kernel, draft, Remapping(values, new, extra=reached))
