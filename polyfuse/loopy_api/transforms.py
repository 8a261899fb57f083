"""Where loopy's arguments ask for more than polyfuse's transform of that name does."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable
from functools import wraps
from typing import Any

import polyfuse.transform as transform
from polyfuse.adapter import library
from polyfuse.errors import TransformError, first_line, warn
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import loops_in
from polyfuse.loopy_io.to_loopy import to_loopy
from polyfuse.transform.core import speculatively
from polyfuse.transform.loops.tags import tag_pairs
from polyfuse.transform.selection import copies_of

__all__ = ["for_each_kernel", "infer_unknown_types"]


def realize_reduction(
    kernel: Any,
    insn_id_filter: Any = None,
    unknown_types_ok: bool = True,
    automagic_scans_ok: bool = False,
    force_scan: bool = False,
    force_outer_iname_for_scan: str | None = None,
    *,
    within: Any = None,
) -> Kernel:
    """Spell reductions out as statements, which other transforms can then move one by one.

    Before: `y = sum(k, x[k])`. After: `y_sum = 0`, `for k: y_sum = y_sum + x[k]`, `y = y_sum`.
    With the options for scans it is loopy's transform, if its result passes the test.
    """
    scans = {"automagic_scans_ok": automagic_scans_ok, "force_scan": force_scan}
    if within is None and (any(scans.values()) or force_outer_iname_for_scan):
        try:
            return transform.checked(library.realize_reduction)(
                kernel,
                insn_id_filter,
                **scans,
                force_outer_iname_for_scan=force_outer_iname_for_scan,
            )
        except TransformError as error:
            warn(f"It is realized as a plain reduction, not as a scan. {first_line(error)}")
    given = {"insn_id_filter": insn_id_filter, "within": within}
    return transform.realize_reduction(kernel, **{k: v for k, v in given.items() if v is not None})


@wraps(transform.tag_inames)
def tag_inames(kernel: Any, iname_to_tag: Any, *args: Any, **kwargs: Any) -> Kernel:
    if isinstance(kernel, Kernel):
        given = tag_pairs(iname_to_tag)
        pairs = [pair for pattern, tag in given for pair in _as_meant(kernel, pattern, tag)]
        iname_to_tag = iname_to_tag if pairs == given else pairs
    return transform.tag_inames(kernel, iname_to_tag, *args, **kwargs)


def _as_meant(kernel: Kernel, pattern: str, tag: Any) -> list[tuple[str, Any]]:
    """A loopy script may name a loop that has only copies here, or unroll before it fixes sizes."""
    loops = [*dict.fromkeys(loop.iname for loop in loops_in(kernel.nest.body))]
    matches = fnmatch.filter(loops, pattern)
    inames = matches or copies_of(pattern, loops)
    unrolled = inames if tag == "unr" else []
    early = [i for i in unrolled if kernel.nest.span(i) is None]
    for iname in early:
        warn(f"The length of {iname} is not constant yet, so it is tagged unr_hint.")
    if inames == matches and not early:
        return [(pattern, tag)]
    return [(iname, "unr_hint" if iname in early else tag) for iname in inames]


def for_each_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function of a `LoopKernel` a transform. On a polyfuse kernel it is checked."""
    on_units = library.for_each_kernel(
        wraps(function)(lambda *args, **kwargs: _as_entry(function(*args, **kwargs)))
    )
    step = transform.checked(on_units)

    @wraps(function)
    def apply(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (step if isinstance(kernel, Kernel) else on_units)(kernel, *args, **kwargs)

    return apply


def _as_entry(result: Any) -> Any:
    return to_loopy(result).default_entrypoint if isinstance(result, Kernel) else result


def infer_unknown_types(t_unit: Any, expect_completion: bool = False) -> Kernel:
    """By the kernel's own arithmetic, which may not be loopy's."""
    with speculatively():
        return transform.add_and_infer_dtypes(t_unit, {}, expect_completion)
