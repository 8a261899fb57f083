"""Temporaries that share a `base_storage`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import TemporaryVariable
from polyfuse.errors import KernelError
from polyfuse.ir.draft import Draft, redirect
from polyfuse.ir.expressions import Expr, add, element, free_names, is_integer
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest, reach
from polyfuse.ir.variables import flat_index


def with_shared_storage(kernel: Kernel, merge: Callable[..., None] | None = None) -> Kernel:
    """Temporaries with one `base_storage` become one array, unless they take turns anyway."""
    nest, groups = kernel.nest, dict[str, list[Any]]()
    for array in kernel.entry.temporary_variables.values():
        if array.base_storage:
            groups.setdefault(array.base_storage, []).append(array)
    if not groups:
        return kernel
    draft = Draft(kernel)
    for base, members in groups.items():
        for array in members:
            draft.temporaries[array.name] = array.copy(base_storage=None, offset=0)
        if base in nest.temporaries:
            sharing = [[*members, nest.temporaries[base]]]
        else:
            # Loopy allocates the storage once for each dtype, and puts all at its start.
            dtypes = dict.fromkeys(array.dtype for array in members)
            sharing = [
                [a.copy(offset=0) for a in members if a.dtype == dtype or None in dtypes]
                for dtype in dtypes
            ]
        for arrays in ([a for a in each if nest.users[a.name]] for each in sharing):
            if not _take_turns(nest, [array.name for array in arrays]):
                (merge or _merge)(draft, base, arrays)
    return draft.build()


def _take_turns(nest: Nest, names: list[str]) -> bool:
    """Whether each temporary is written afresh, and is done with before the next one is."""
    names = sorted(names, key=lambda name: nest.positions[nest.users[name][0]])
    for before, after in pairwise(names):
        if nest.positions[nest.users[before][-1]] >= nest.positions[nest.users[after][0]]:
            return False
    for name in names if len(names) > 1 else ():
        first, *others = users = nest.users[name]
        theirs = (user for other in names if other != name for user in nest.users[other])
        around = {loop for user in theirs for loop in nest.paths[user]}
        shared = {loop.iname for user in users for loop in nest.paths[user] if loop in around}
        if name in first.reads or first.guards or shared & free_names(first.target):
            return False
        outside = nest.sizes | shared
        if shared and not reach(others, outside).is_subset(reach([first], outside)):
            return False
    return True


def _merge(draft: Draft, base: str, arrays: Sequence[Any]) -> None:
    first = arrays[0]
    if first.dtype is None or len({(a.dtype, a.address_space) for a in arrays}) > 1:
        raise KernelError(
            f"{' and '.join(repr(a.name) for a in arrays)} share the base_storage {base!r}, and "
            "may see each other's values. Declare one dtype and one address space for them."
        )
    name = draft.fresh_name(base)
    ends = [add(a.offset, flat_index(a, tuple(add(n, -1) for n in a.shape)), 1) for a in arrays]
    length = max(ends) if all(map(is_integer, ends)) else p.Max(tuple(ends))
    draft.temporaries[name] = TemporaryVariable(name, first.dtype, (length,), first.address_space)
    for array in arrays:

        def shared(index: Sequence[Expr], array: Any = array) -> Expr:
            return element(name, [add(array.offset, flat_index(array, index))])

        redirect(draft, array.name, shared)
        del draft.temporaries[array.name]
