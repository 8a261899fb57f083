"""A copy of an input in the order in which some loops read it."""

from __future__ import annotations

from functools import partial

import pymbolic.primitives as p

from polyfuse.adapter import TemporaryVariable
from polyfuse.errors import TransformError
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft, assignment
from polyfuse.ir.expressions import Expr, element, free_names, name_of, rewrite, substitute
from polyfuse.ir.kernel import Kernel
from polyfuse.transform.core import proved, transform
from polyfuse.transform.selection import Names, inames_of, one_array


@transform
def pack_input(kernel: Kernel, name: str, inames: Names) -> Kernel:
    """Copy an input, ahead of all loops, to an array with an axis for each of `inames`.

    It serves the reads whose indices have exactly those loops, which need constant bounds. Unlike
    `add_prefetch`, it can take apart what one axis interleaves.

    >>> import polyfuse as pf
    >>> knl = pf.make_kernel("{[k,h]: 0<=k<8 and 0<=h<2}", "y[h,k] = x[2*k + h]")
    >>> print(pack_input(knl, "x", "h,k"))
    for h_pack in range(2):
        for k_pack in range(8):
            x_packed[h_pack, k_pack] = x[2*k_pack + h_pack]
    for k in range(8):
        for h in range(2):
            y[h, k] = x_packed[h, k]
    """
    nest, loops, draft = kernel.nest, inames_of(kernel, inames), Draft(kernel)
    if one_array(kernel, name).name in nest.written:
        raise TransformError(f"The kernel writes {name!r}. Use buffer_array for it.")
    spans = [nest.span(iname) or range(0) for iname in loops]
    if not loops or any(not span or span.start for span in spans):
        raise TransformError("Name loops that run from 0 to a constant.")
    copies: dict[Expr, str] = {}

    def packed(node: Expr) -> Expr | None:
        is_read = isinstance(node, p.Subscript) and name_of(node) == name
        if not is_read or free_names(node).intersection(kernel.inames) != set(loops):
            return None
        if node not in copies:
            copies[node] = draft.fresh_name(f"{name}_packed")
        return element(copies[node], list(map(p.Variable, loops)))

    draft.update(lambda item: item.mapped(partial(rewrite, rule=packed)))
    if not copies:
        raise TransformError(f"No read of {name!r} has exactly the loops {', '.join(loops)}.")
    new = {iname: p.Variable(draft.fresh_name(f"{iname}_pack")) for iname in loops}
    draft.loop_order[:0] = own = list(map(str, new.values()))
    box = regions.box(new.values(), map(len, spans))
    for read, copy in copies.items():
        draft.temporaries[copy] = TemporaryVariable(copy, shape=tuple(map(len, spans)))
        target, value = element(copy, list(new.values())), substitute(read, new)
        draft.items.insert(0, assignment(draft.fresh_id(f"pack_{name}"), target, value, own, box))
    return proved(kernel, draft.build())
