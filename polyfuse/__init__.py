"""Write the loops. polyfuse proves each transformation safe, and makes the result fast."""

from typing import TYPE_CHECKING, Any

# It must come before loopy is imported.
import polyfuse.foreign_caches

# isort: split
import polyfuse.methods
from polyfuse.autoschedule import autoschedule
from polyfuse.errors import (
    ArgumentError,
    CacheMissError,
    DeviceError,
    IllegalTransform,
    KernelError,
    LimitError,
    MismatchError,
    PolyfuseError,
    PolyfuseWarning,
    ProgramError,
    StepsError,
    TraceError,
    TransformError,
    TuningError,
)
from polyfuse.export.interface import export_code, generate_code
from polyfuse.frontend.creation import make_kernel
from polyfuse.imperative.from_python import from_python
from polyfuse.ir.kernel import Kernel
from polyfuse.jit import jit
from polyfuse.loopy_api.transforms import realize_reduction, tag_inames
from polyfuse.program.calls import Call
from polyfuse.program.compiled import compile
from polyfuse.program.constants import constant
from polyfuse.program.encodings import register_resolver
from polyfuse.program.program import Program
from polyfuse.runtime.cache import CacheMode, set_caching_enabled
from polyfuse.schedule import (
    CPUScheduleRule,
    GPUScheduleRule,
    ScheduleRule,
    schedule_rule,
)
from polyfuse.target import Target
from polyfuse.testing.auto_test import auto_test_vs_ref
from polyfuse.transform import (
    HardwareInstruction,
    add_and_infer_dtypes,
    add_dtypes,
    add_inames_for_unused_hw_axes,
    add_padding,
    add_prefetch,
    assignment_to_subst,
    assume,
    atomic_scatter,
    buffer_array,
    buffer_rows,
    checked,
    chunk_iname,
    distribute,
    duplicate_inames,
    fix_parameters,
    fuse_kernels,
    fuse_loops,
    fuse_reductions,
    join_inames,
    keep_in_registers,
    make_copy_kernel,
    make_einsum,
    map_domain,
    multi_buffer,
    pack_input,
    pad_window,
    partial_totals,
    partition_scatter,
    precompute,
    prioritize_loops,
    privatize_scan,
    privatize_scatter,
    privatize_temporaries_with_inames,
    realize_scan,
    recipe,
    rename_iname,
    replay,
    reschedule,
    reuse_values,
    separate_full_tiles,
    separate_temporaries,
    set_occupancy,
    set_temporary_address_space,
    shift,
    simplify_divisions,
    skew,
    split_array_axis,
    split_iname,
    split_reduction_inward,
    split_reduction_outward,
    stage_operands,
    tag_array_axes,
    tile,
    tile_contraction,
    to_batched,
    unchecked,
    unroll_and_jam,
    use_instruction,
)
from polyfuse.tune import export_winners, import_winners, tune
from polyfuse.version import __version__

if TYPE_CHECKING:
    from polyfuse.display.controls import interact
    from polyfuse.display.differences import diff
    from polyfuse.display.iteration_space import iteration_space
    from polyfuse.display.profiling import profile
    from polyfuse.display.programs.explanation import explain

# A program that only computes should not wait for the views to load.
_VIEWS = {
    "diff": "differences",
    "explain": "programs.explanation",
    "interact": "controls",
    "iteration_space": "iteration_space",
    "profile": "profiling",
}

__all__ = [
    "ArgumentError",
    "CPUScheduleRule",
    "CacheMissError",
    "CacheMode",
    "Call",
    "DeviceError",
    "GPUScheduleRule",
    "HardwareInstruction",
    "IllegalTransform",
    "Kernel",
    "KernelError",
    "LimitError",
    "MismatchError",
    "PolyfuseError",
    "PolyfuseWarning",
    "Program",
    "ProgramError",
    "ScheduleRule",
    "StepsError",
    "Target",
    "TraceError",
    "TransformError",
    "TuningError",
    "__version__",
    "add_and_infer_dtypes",
    "add_dtypes",
    "add_inames_for_unused_hw_axes",
    "add_padding",
    "add_prefetch",
    "assignment_to_subst",
    "assume",
    "atomic_scatter",
    "auto_test_vs_ref",
    "autoschedule",
    "buffer_array",
    "buffer_rows",
    "checked",
    "chunk_iname",
    "compile",
    "constant",
    "diff",
    "distribute",
    "duplicate_inames",
    "explain",
    "export_code",
    "export_winners",
    "fix_parameters",
    "from_python",
    "fuse_kernels",
    "fuse_loops",
    "fuse_reductions",
    "generate_code",
    "import_winners",
    "interact",
    "iteration_space",
    "jit",
    "join_inames",
    "keep_in_registers",
    "make_copy_kernel",
    "make_einsum",
    "make_kernel",
    "map_domain",
    "multi_buffer",
    "pack_input",
    "pad_window",
    "partial_totals",
    "partition_scatter",
    "precompute",
    "prioritize_loops",
    "privatize_scan",
    "privatize_scatter",
    "privatize_temporaries_with_inames",
    "profile",
    "realize_reduction",
    "realize_scan",
    "recipe",
    "register_resolver",
    "rename_iname",
    "replay",
    "reschedule",
    "reuse_values",
    "schedule_rule",
    "separate_full_tiles",
    "separate_temporaries",
    "set_caching_enabled",
    "set_occupancy",
    "set_temporary_address_space",
    "shift",
    "simplify_divisions",
    "skew",
    "split_array_axis",
    "split_iname",
    "split_reduction_inward",
    "split_reduction_outward",
    "stage_operands",
    "tag_array_axes",
    "tag_inames",
    "tile",
    "tile_contraction",
    "to_batched",
    "tune",
    "unchecked",
    "unroll_and_jam",
    "use_instruction",
]

for _problem in polyfuse.foreign_caches.problems:
    polyfuse.errors.warn(_problem)


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext polyfuse` calls. It adds the `%%kernel` magic."""
    from polyfuse.display.magic import KernelMagics

    shell.register_magics(KernelMagics)


# A type checker would take every misspelled name for valid if it saw this function.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """The views, and loopy's other names, so that `import polyfuse as lp` works."""
        from difflib import get_close_matches
        from importlib import import_module

        from polyfuse.loopy_api.names import counterpart

        if name in _VIEWS:
            return getattr(import_module(f"polyfuse.display.{_VIEWS[name]}"), name)
        if name in ("logits", "pipeline"):
            return import_module(f"polyfuse.{name}")
        if (found := counterpart(name)) is not None:
            return found
        near = get_close_matches(name, __dir__(), n=1)
        advice = f" Did you mean pf.{near[0]}?" if near else ""
        raise AttributeError(f"module 'polyfuse' has no attribute {name!r}.{advice}")

    def __dir__() -> list[str]:
        from polyfuse.loopy_api.names import public_names

        return sorted({*globals(), *_VIEWS, *public_names()})
