"""What names a kernel in the database. It is the same in every process and release."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from polyfuse.analysis.inputs import declared_dtypes
from polyfuse.codegen.interface import Signature
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import format_unmarked
from polyfuse.runtime.arguments import Parameters
from polyfuse.target import Strided


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:24]


def kernel_digest(kernel: Kernel, strided: Mapping[str, Strided] | None = None) -> str:
    """Of the loop nest and the arrays' layouts, as text.

    Unlike the fingerprint, it leaves out the dtypes, and it outlasts a new release of loopy.
    `strided` has the arrays that a call lays out otherwise than they are declared.
    """
    layouts = [
        f"{name} {list(map(str, array.shape or ()))} {list(map(str, array.strides or ()))}"
        for name, array in sorted(Parameters(kernel).arrays.items())
    ]
    layouts += [f"{name} along {x.unit_axis}" for name, x in sorted((strided or {}).items())]
    return digest("\n".join([format_unmarked(kernel.nest), *layouts]))


def undeclared_layouts(kernel: Kernel, signature: Signature) -> dict[str, Strided]:
    declared = kernel.entry.arg_dict
    return {name: each for name, each in signature.layouts.items() if declared[name].offset == 0}


def array_dtypes(kernel: Kernel) -> dict[str, str]:
    dtypes = sorted(declared_dtypes(kernel.nest).items())
    return {name: dtype.name for name, dtype in dtypes if name in kernel.nest.arrays}
