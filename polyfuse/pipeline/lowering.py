"""From an operator to one checked kernel."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from polyfuse.errors import CompileError, KernelError, TransformError
from polyfuse.kernel.from_loopy import as_kernel
from polyfuse.kernel.kernel import Kernel
from polyfuse.pipeline.operators import INPUT, OUTPUT, STATUS, Operator
from polyfuse.transform import add_dtypes, fuse_kernels


def is_status(name: str) -> bool:
    """Whether an array is `status`, or that of a part of a fused operator."""
    return name == STATUS or name.startswith(f"{STATUS}_of_")


def lowered(op: Operator, variant: Sequence[Hashable] = ()) -> Kernel:
    """The operator's kernels as one, whose only outputs are `y` and the statuses."""
    given = op.lower(*variant)
    try:
        parts = [as_kernel(k) for k in (given if isinstance(given, list | tuple) else [given])]
        written = {name for part in parts for name in part.nest.outputs}
        for name in sorted(written & {INPUT, *op.arguments}):
            raise CompileError(
                f"{op.name}'s kernel must not write {name!r}, which is the caller's."
            )
        if OUTPUT not in written or not any(INPUT in part.nest.arrays for part in parts):
            raise CompileError(
                f"{op.name}'s kernel must read the array {INPUT!r} and write the array {OUTPUT!r}."
            )
        internal = sorted(name for name in written if name != OUTPUT and not is_status(name))
        kernel = fuse_kernels(parts, temporaries=internal) if internal or parts[1:] else parts[0]
    except (KernelError, TransformError) as error:
        raise CompileError(f"{op.name} can't be lowered: {error}") from error
    known = {INPUT, *kernel.nest.outputs, *kernel.nest.sizes, *op.arguments}
    for name in sorted(kernel.entry.arg_dict.keys() - known):
        raise CompileError(f"{op.name}'s kernel reads {name!r}. List that in its `parameters`.")
    # Sizes are taken from the first array that has them, so a misfit is blamed on a parameter.
    args = sorted(kernel.entry.args, key=lambda arg: arg.name != INPUT)
    kernel = kernel.with_entry(kernel.entry.copy(args=args))
    dtype = getattr(op.output_type, "dtype", None)
    if dtype is not None and kernel.entry.arg_dict[OUTPUT].dtype is None:
        return add_dtypes(kernel, {OUTPUT: dtype})
    return kernel
