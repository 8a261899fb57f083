"""Where loopy's arguments ask for more than polyfuse's transform of that name does."""

from __future__ import annotations

from typing import Any

import polyfuse.transform as transform
from polyfuse.adapter import library
from polyfuse.errors import TransformError, first_line, warn
from polyfuse.ir.kernel import Kernel
from polyfuse.transform.core import speculatively

__all__ = ["infer_unknown_types"]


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


def infer_unknown_types(t_unit: Any, expect_completion: bool = False) -> Kernel:
    """By the kernel's own arithmetic, which may not be loopy's."""
    with speculatively():
        return transform.add_and_infer_dtypes(t_unit, {}, expect_completion)
