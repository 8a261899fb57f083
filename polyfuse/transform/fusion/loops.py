"""Transforms that move statements between loops: renaming, fusion and distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from polyfuse.analysis.checker.origins import Origin
from polyfuse.analysis.violations import Violation
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Loop, loops_in
from polyfuse.transform.core import proved, transform
from polyfuse.transform.loops.remapping import (
    enclosing_their_statements,
    rename_loops,
    with_loops_gathered,
)
from polyfuse.transform.loops.tags import tag_inames
from polyfuse.transform.memory.live_ranges import with_separate_live_ranges
from polyfuse.transform.memory.privatization import expand_temporary
from polyfuse.transform.selection import (
    Names,
    inames_of,
    known,
    loop_among,
    matching,
    name_list,
    new_name,
    one_iname,
)


def _renamed(kernel: Kernel, draft: Draft, names: dict[str, str], within: Any) -> Kernel:
    """Rename loops in the matching instructions, and bring each loop's statements together."""
    origins = rename_loops(draft, names, None if within is None else matching(kernel, within))
    result = enclosing_their_statements(draft.build(), names.values())
    return proved(kernel, with_loops_gathered(result), origins)


@transform
def rename_iname(
    kernel: Kernel,
    old_iname: str,
    new_iname: str,
    existing_ok: bool = False,
    within: Any = None,
    preserve_tags: bool = True,
    raise_on_domain_mismatch: bool | None = None,
) -> Kernel:
    """Rename a loop. With `existing_ok`, its statements may join another loop, of any range.

    Before: `for i: ...`, `for j: ...`. After renaming j to i: one loop over i with both bodies.
    """
    draft = Draft(kernel)
    if one_iname(kernel, old_iname) == new_iname:
        return kernel
    if new_iname not in kernel.loop_order:
        new_name(draft, new_iname, new_iname)
    elif not existing_ok:
        raise TransformError(f"The loop {new_iname} exists. Pass existing_ok=True to fuse with it.")
    elif raise_on_domain_mismatch:
        old, new = (kernel.nest.values_of(iname) for iname in (old_iname, new_iname))
        if not regions.rename(old, {old_iname: new_iname}).is_equal(new):
            raise TransformError(f"The ranges of {old_iname} and {new_iname} differ.")
    if preserve_tags and not draft.iname_tags.get(new_iname):
        draft.iname_tags[new_iname] = draft.iname_tags[old_iname]
    return _renamed(kernel, draft, {old_iname: new_iname}, within)


@transform
def duplicate_inames(
    kernel: Kernel,
    inames: Names,
    within: Any,
    new_inames: Names | None = None,
    suffix: str | None = None,
    tags: dict[str, Any] | None = None,
) -> Kernel:
    """Give the matching instructions loops of their own.

    Before: `for i: A; B`. After, with `within` matching B: `for i: A`, `for i_0: B`.
    """
    old, draft = inames_of(kernel, inames), Draft(kernel)
    wanted: Sequence[str | None] = [None] * len(old)
    if new_inames is not None:
        wanted = name_list(new_inames) if isinstance(new_inames, str) else list(new_inames)
    if len(wanted) != len(old):
        raise TransformError(f"There are {len(old)} inames, but {len(wanted)} new names.")
    names = {i: new_name(draft, name, i + (suffix or "")) for i, name in zip(old, wanted)}
    ids = matching(kernel, within)
    loops = {iname for item in draft.items if item.id in ids for iname in item.all_loops}
    present = {loop_among(iname, loops): new for iname, new in names.items()}
    result = _renamed(kernel, draft, present, within)
    new_tags = {names.get(iname, iname): tag for iname, tag in (tags or {}).items()}
    known("duplicated iname", new_tags, list(names.values()))
    return tag_inames(result, new_tags) if new_tags else result


@transform
def fuse_loops(kernel: Kernel, first: Names, second: Names) -> Kernel:
    """Merge the loop `second` into `first`, or one nest into another, as in ("i,j", "k,l").

    The ranges may differ. If `second` reads ahead of `first`, `shift` it first.

    >>> from polyfuse import make_kernel
    >>> knl = make_kernel("{[i,j]: 0<=i<n and 0<=j<n}", "t[i] = 2*x[i] \\n y[j] = t[j]")
    >>> print(fuse_loops(knl, "i", "j"))
    for i in range(n):
        t[i] = 2*x[i]
        y[i] = t[i]
    """
    kept, merged = inames_of(kernel, first), inames_of(kernel, second)
    if len(kept) != len(merged) or not set(kept).isdisjoint(merged):
        raise TransformError("Name two different loops, or two nests of the same depth.")
    separate = proved(kernel, with_separate_live_ranges(kernel, [*kept, *merged]))
    result = _renamed(separate, Draft(separate), dict(zip(merged, kept)), None)
    for old, new in zip(merged, kept):
        if _count_loops(result, new) >= _count_loops(kernel, new) + _count_loops(kernel, old):
            raise Violation(
                f"The loops {new} and {old} can't become one: they are inside different loops, or "
                "a statement between them needs the first and feeds the second."
            )
    return result


def _count_loops(kernel: Kernel, iname: str) -> int:
    return sum(loop.iname == iname for loop in loops_in(kernel.nest.body))


@transform
def distribute(kernel: Kernel, iname: str, at: Any = None) -> Kernel:
    """Split a loop into one for each statement or inner nest of its body.

    With `at`, a loopy match, a new loop starts only at each matching instruction. Scalars that
    pass between the loops become arrays. The later loops are named `i_1`, `i_2`, and so on.

    >>> from polyfuse import make_kernel
    >>> print(distribute(make_kernel("{[i]: 0<=i<n}", "<> t = 2*x[i] \\n y[i] = t"), "i"))
    for i in range(n):
        t[i] = 2*x[i]
    for i_1 in range(n):
        y[i_1] = t[i_1]
    """
    nest, draft = kernel.nest, Draft(kernel)
    members = [item.id for item in draft.items if one_iname(kernel, iname) in item.all_loops]
    if at is None:
        heads = [n for loop in loops_in(nest.body) if loop.iname == iname for n in loop.body]
        while len(heads) == 1 and isinstance(heads[0], Loop):
            heads = list(heads[0].body)
        starts = {(n.statements[0] if isinstance(n, Loop) else n).instruction for n in heads}
    else:
        starts = matching(kernel, at)
    part, count = {}, 0
    for member in members:
        count += member in starts and member != members[0]
        part[member] = count
    if not count:
        return kernel

    later = kernel.loop_order[kernel.loop_order.index(iname) + 1 :]
    inside = [iname, *(i for i in later if any({iname, i} <= {*s.loops} for s in nest.statements))]
    for name in draft.temporaries.copy():
        spans = {part.get(user.instruction) for user in nest.users[name]}
        if None not in spans and len(spans) > 1:
            shared = [i for i in nest.loops_around(name) if i in inside]
            expand_temporary(draft, name, shared, only_if_unindexed=True)
    origins: dict[str, Origin] = {}
    for number in range(1, count + 1):
        ids = [member for member in members if part[member] == number]
        earlier = {
            i for item in draft.items if part.get(item.id, count) < number for i in item.all_loops
        }
        own = {i for item in draft.items if item.id in ids for i in item.all_loops}
        names = {i: draft.fresh_name(f"{i}_{number}") for i in inside if i in own and i in earlier}
        draft.iname_tags |= {new: draft.iname_tags[old] for old, new in names.items()}
        origins |= rename_loops(draft, names, ids)
    return proved(kernel, draft.build(), origins)
