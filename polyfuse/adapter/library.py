"""Loopy's own functions, which polyfuse calls on whole translation units."""

from typing import Any

import loopy
from loopy import (
    CacheMode,
    GeneratedProgram,
    KernelState,
    auto_test_vs_ref,
    for_each_kernel,
    generate_code_v2,
    generate_header,
    inline_callable_kernel,
    make_kernel,
    merge,
    realize_reduction,
    register_callable,
    rename_argument,
    rename_callable,
)
from loopy.diagnostic import AutomaticTestFailure
from loopy.symbolic import pw_aff_to_expr
from loopy.tools import LoopyKeyBuilder
from loopy.version import DATA_MODEL_VERSION

PUBLIC_NAMES: list[str] = loopy.__all__


def public(name: str) -> Any:
    """What `loopy.<name>` is, or None."""
    return None if name.startswith("_") else getattr(loopy, name, None)
