"""Loopy's own functions, which polyfuse calls on whole translation units."""

import sys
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
from pytools.persistent_dict import KeyBuilder

PUBLIC_NAMES: list[str] = loopy.__all__


def public(name: str) -> Any:
    """What `loopy.<name>` is, or None."""
    return None if name.startswith("_") else getattr(loopy, name, None)


def allow_hashing_bfloat16() -> None:
    """pytools doesn't take it for a dtype, so loopy can't hash or pickle a kernel that has it.

    Loopy makes its own key builders, so a subclass would not do. Nothing is replaced, and a
    program without `ml_dtypes` leaves pytools as it is.
    """
    if "ml_dtypes" in sys.modules and not hasattr(KeyBuilder, "update_for_bfloat16"):
        KeyBuilder.update_for_bfloat16 = _update_for_bfloat16


def _update_for_bfloat16(builder: KeyBuilder, key_hash: Any, key: Any) -> None:
    builder.rec(key_hash, ("bfloat16", repr(key)))
