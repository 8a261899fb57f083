"""Kernels that call kernels. They stay loopy's units until each callee is known and inlined."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from polyfuse.adapter import ScalarCallable, library
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.loopy_io.inlining import is_complete, uncalled_kernels
from polyfuse.loopy_io.to_loopy import to_loopy
from polyfuse.transform.foreign.checked import checked

__all__ = ["inline_callable_kernel", "merge", "register_callable"]


def merge(translation_units: Iterable[Any]) -> Any:
    """Join a kernel with the kernels that it calls."""
    merged = library.merge([to_loopy(u) if isinstance(u, Kernel) else u for u in translation_units])
    # A callee that has been transformed came back as an entrypoint.
    return _inlined(merged.with_entrypoints(merged.entrypoints & uncalled_kernels(merged)))


def register_callable(
    translation_unit: Any, function_identifier: str, callable_: Any, redefining_not_ok: bool = True
) -> Any:
    """Define a function as a `ScalarCallable`, or as a kernel."""
    arguments = (function_identifier, callable_, redefining_not_ok)
    if isinstance(translation_unit, Kernel):
        if isinstance(callable_, ScalarCallable):
            return checked(library.register_callable)(translation_unit, *arguments)
        translation_unit = to_loopy(translation_unit)
    return _inlined(library.register_callable(translation_unit, *arguments))


def inline_callable_kernel(translation_unit: Any, function_name: str) -> Any:
    """A polyfuse kernel has its callees inlined already."""
    if isinstance(translation_unit, Kernel):
        return translation_unit
    return _inlined(library.inline_callable_kernel(translation_unit, function_name))


def _inlined(unit: Any) -> Any:
    return as_kernel(unit) if len(unit.entrypoints) == 1 and is_complete(unit) else unit
