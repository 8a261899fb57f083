"""Transforms that narrow what a kernel accepts: types, fixed values and assumptions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from polyfuse.adapter import ValueArg, to_loopy_type
from polyfuse.adapter.domains import with_sets
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.types.assumptions import require_assumptions
from polyfuse.analysis.types.inference import infer_types
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.analysis.types.marks import with_marks_resolved
from polyfuse.analysis.types.promotion import constant_type
from polyfuse.errors import TransformError, unknown_name
from polyfuse.frontend.array_layouts import with_declared_layouts, with_fixed_axes_separated
from polyfuse.frontend.creation import read_assumptions
from polyfuse.frontend.records import is_record
from polyfuse.frontend.scalarization import scalarized
from polyfuse.ir import regions
from polyfuse.ir.dtypes import as_dtype, is_supported
from polyfuse.ir.instructions import read_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.parameters import fix_values
from polyfuse.ir.variables import map_variables
from polyfuse.transform.core import transform
from polyfuse.transform.selection import known, matching


@transform
def add_dtypes(kernel: Kernel, dtype_dict: Mapping[str, Any]) -> Kernel:
    """Declare types, as in `{"a,b": np.float32}`. Calls must then use them."""
    variables = dict(kernel.nest.variables)
    if not isinstance(dtype_dict, Mapping):
        raise TransformError('Give the types as a dict, like {"a,b": np.float32}.')
    for names, wanted in dtype_dict.items():
        try:
            dtype = as_dtype(getattr(wanted, "numpy_dtype", wanted)).newbyteorder("=")
        except TypeError:
            raise TransformError(f"{wanted!r} is not a NumPy type.") from None
        if wanted is None or not (is_supported(dtype) or dtype.names):
            raise TransformError(f"Kernels can't hold the type {wanted!r}.")
        for name in known("argument or temporary", names, variables):
            declared = variables[name].dtype
            if declared is not None and declared.numpy_dtype != dtype:
                raise TransformError(f"{name!r} is declared as {declared.numpy_dtype} already.")
            if name in kernel.nest.sizes and dtype.kind not in "iu":
                raise TransformError(f"{name!r} is a size, so its type can't be {dtype}.")
            if declared is None:
                variables[name] = variables[name].copy(dtype=to_loopy_type(dtype))
    typed = kernel.with_entry(map_variables(kernel.entry, lambda each: variables[each.name]))
    if any(is_record(each.dtype) for each in variables.values()):
        return with_declared_layouts(replace(typed, unit=scalarized(typed.unit)), {})
    return with_marks_resolved(typed)


@transform
def add_and_infer_dtypes(
    kernel: Kernel,
    dtype_dict: Mapping[str, Any],
    expect_completion: bool = False,
    kernel_name: str | None = None,
) -> Kernel:
    """`add_dtypes`, and once all inputs have types, the outputs get those of their values."""
    if kernel_name not in (None, kernel.name):
        raise TransformError(unknown_name("kernel", kernel_name, [kernel.name]))
    typed = add_dtypes(kernel, dtype_dict)
    untyped = {arg.name for arg in typed.entry.args if arg.dtype is None} - typed.nest.sizes
    if not expect_completion and not untyped <= set(typed.nest.outputs):
        return typed
    given = with_loopy_arithmetic(typed, {})
    types = infer_types(given.nest, {}) if expect_completion else Model.of(given.nest).types
    if types is None:
        return typed
    return add_dtypes(given, {name: types.storage(name) for name in typed.nest.outputs})


@transform
def fix_parameters(kernel: Kernel, /, **value_dict: Any) -> Kernel:
    """Replace sizes and other scalar arguments by constants.

    Before: `for i in range(n)`. After `fix_parameters(knl, n=8)`: `for i in range(8)`.
    The arguments go away, so loopy's `within` must match every instruction that reads them.
    """
    if "within" in value_dict and "within" not in kernel.entry.arg_dict:
        matched, rules = matching(kernel, value_dict.pop("within")), kernel.entry.substitutions
        for insn in (insn for insn in kernel.entry.instructions if insn.id not in matched):
            for name in sorted(value_dict.keys() & read_names(insn, rules)):
                raise TransformError(f"{insn.id!r} reads {name!r} too, but `within` leaves it out.")
    if not value_dict:
        return kernel
    fixed, types = fix_values(kernel, value_dict), Model.of(kernel.nest).known_types
    # What steps assumed of these arguments goes away with them, so this is its last check.
    given = {name: constant_type(value) for name, value in value_dict.items()}
    require_assumptions(kernel.nest, replace(types, variables=given | types.variables))
    return with_marks_resolved(with_fixed_axes_separated(fixed))


@transform
def assume(kernel: Kernel, assumptions: Any) -> Kernel:
    """Restrict the sizes, as in "n mod 4 = 0". Proofs and code rely on it, and calls check it."""
    added = read_assumptions(assumptions).to_set()
    # No call could check what is assumed of a temporary.
    if ignored := kernel.entry.temporary_variables.keys() & added.get_var_dict():
        added = regions.without(added, ignored)
    scalars = [a.name for a in kernel.entry.args if isinstance(a, ValueArg)]
    for name in known("size", added.get_var_names(regions.PARAM), scalars):
        dtype = kernel.entry.arg_dict[name].dtype
        if dtype is not None and not dtype.is_integral():
            raise TransformError(f"{name!r} is not an integer.")
    if kernel.nest.assumptions.is_subset(added):
        return kernel
    both = kernel.nest.assumptions.intersect(added)
    if both.is_empty():
        raise TransformError("This contradicts the kernel's earlier assumptions.")
    return kernel.with_entry(with_sets(kernel.entry, assumptions=both.get_basic_sets()[0]))
