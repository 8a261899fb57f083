"""The distinct kernels of programs, each with what is known about it and built from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from polyfuse.analysis.index_arrays import IndexArray, index_arrays
from polyfuse.analysis.types.inference import infer_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.frontend.array_layouts import with_shifted_arrays
from polyfuse.ir.expressions import Expr
from polyfuse.ir.kernel import Kernel
from polyfuse.program import rewriting
from polyfuse.program.encodings import Encoding, find_encodings, find_matrices_after_vectors
from polyfuse.program.index_check import index_check
from polyfuse.program.layouts import Layout
from polyfuse.program.variants import AutomaticVariants
from polyfuse.program.winners.lookup import TunedVariants
from polyfuse.runtime.arguments import Parameters
from polyfuse.runtime.requirements import Requirements
from polyfuse.runtime.variants import Variants, remembered, runs_user_code


class Callee:
    """A kernel. Each fact about it is worked out once, however many calls it has."""

    def __init__(self, variants: Variants) -> None:
        self.kernel, self.variants = variants.kernel, variants
        self.tuned = TunedVariants(variants) if variants.schedule else variants
        """The stored winners come before an automatic schedule."""
        self.parameters = Parameters(self.kernel)
        self._dtypes: dict[Any, dict[str, np.dtype[Any]]] = {}

    @cached_property
    def requirements(self) -> Requirements:
        return remembered(
            self.kernel, "requirements", lambda: Requirements.of(self.kernel.nest, self.parameters)
        )

    @cached_property
    def index_arrays(self) -> list[IndexArray] | None:
        return remembered(self.kernel, "index arrays", lambda: index_arrays(self.kernel.nest))

    @cached_property
    def relocatable(self) -> set[str]:
        return rewriting.relocatable(self.kernel.nest)

    @cached_property
    def encodings(self) -> dict[str, Encoding]:
        return self._movable(find_encodings(self.kernel.nest))

    @cached_property
    def constant_encodings(self) -> dict[str, Encoding]:
        """With those that pay only for an array which is packed once."""
        return self._movable(find_matrices_after_vectors(self.kernel.nest)) | self.encodings

    def _movable(self, found: Mapping[str, Encoding]) -> dict[str, Encoding]:
        return {name: encoding for name, encoding in found.items() if name in self.relocatable}

    def output_dtypes(self, given: Mapping[str, Any]) -> dict[str, np.dtype[Any]]:
        """`given` has dtypes, and the types of Python scalars."""
        # Python's `float` equals the dtype float64, but its type differs.
        key = tuple((name, kind, type(kind)) for name, kind in given.items())
        if key not in self._dtypes:
            self._dtypes[key] = remembered(
                self.kernel, repr(key), lambda: self._infer_dtypes(given)
            )
        return self._dtypes[key]

    def _infer_dtypes(self, given: Mapping[str, Any]) -> dict[str, np.dtype[Any]]:
        kernel = with_loopy_arithmetic(self.kernel, given)
        types = infer_types(kernel.nest, given)
        return {name: types.storage(name) for name in self.parameters.outputs}


class Library:
    """Programs that share one share their variants."""

    def __init__(self, variants_of: Callable[[Kernel], Variants] = AutomaticVariants) -> None:
        self._variants_of = variants_of
        self._callees: dict[Any, Callee] = {}

    def _callee(self, key: Any, make: Callable[[], Kernel]) -> Callee:
        found = self._callees.get(key)
        return found or self._callees.setdefault(key, Callee(self._variants_of(make())))

    def callee(self, kernel: Kernel) -> Callee:
        """Equal kernels have one callee, unless they hold code that can't be compared."""
        return self._callee(id(kernel) if runs_user_code(kernel) else kernel, lambda: kernel)

    def with_scalars_in_memory(self, callee: Callee, names: tuple[str, ...]) -> Callee:
        key = (callee, "scalars", names)
        return self._callee(key, lambda: rewriting.with_scalars_in_memory(callee.kernel, names))

    def with_layouts(self, callee: Callee, layouts: Mapping[str, Layout]) -> Callee:
        if not layouts:
            return callee
        key = (callee, *layouts.items())
        return self._callee(key, lambda: rewriting.with_layouts(callee.kernel, layouts))

    def with_shifts(self, callee: Callee, shifts: Mapping[str, Expr]) -> Callee:
        """For arrays that don't lie at the offsets that the kernel declares."""
        key = (callee, "shifts", *shifts.items())
        return self._callee(key, lambda: with_shifted_arrays(callee.kernel, shifts))

    def index_check(self, dtype: np.dtype[Any]) -> Callee:
        return self._callee(("index check", dtype), lambda: index_check(dtype))

    def conversion(
        self, rank: int, dtype: np.dtype[Any], source: Layout | None, target: Layout | None
    ) -> Callee:
        key = (rank, dtype, source, target)
        return self._callee(key, lambda: rewriting.conversion(*key))
