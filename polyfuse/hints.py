"""What to write in place of a name that polyfuse lacks, which is often one of loopy's."""

from __future__ import annotations

from collections.abc import Collection
from difflib import get_close_matches

import loopy as lp

_COUNTERPARTS = {
    "add_and_infer_dtypes": "add_dtypes",
    "generate_code_v2": "generate_code",
    "get_op_map": "profile",
    "get_mem_access_map": "profile",
}


def advice_for(name: str, public: Collection[str]) -> str:
    if name in _COUNTERPARTS:
        return f"Use pf.{_COUNTERPARTS[name]} in place of loopy's."
    if name == "set_options":
        return "pf.generate_code gives the source, and pf.checked(lp.set_options) sets the rest."
    if name in lp.__all__:
        if getattr(getattr(lp, name), "__module__", "").startswith("loopy.transform."):
            return f"Loopy's transform can be checked: pf.checked(lp.{name})(kernel, ...)."
        return f"Keep loopy's lp.{name}. If it takes a kernel, pass kernel.to_loopy()."
    near = get_close_matches(name, public, n=1)
    return f"Did you mean pf.{near[0]}?" if near else ""
