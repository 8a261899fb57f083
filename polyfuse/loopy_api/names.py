"""What each of loopy's public names is in polyfuse, unless polyfuse has one of its own."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from polyfuse.adapter import LoopKernel
from polyfuse.adapter.library import PUBLIC_NAMES, public
from polyfuse.adapter.linearization import linearized, preprocessed
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_api import callables, generation, transforms
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.loopy_io.to_loopy import to_loopy
from polyfuse.transform.core import BUILT_IN
from polyfuse.transform.foreign.checked import LOOPY_TRANSFORMS, checked

_OF_A_UNIT = """find_instructions find_one_rule_matching find_padding_multiple
    gather_access_footprint_bytes gather_access_footprints get_iname_duplication_options
    get_mem_access_map get_op_map get_synchronization_map has_schedulable_iname_nesting
    get_dot_dependency_graph show_dependency_graph"""
_OF_A_KERNEL = """find_most_recent_global_barrier find_rules_matching find_unused_axis_tag
    get_global_barrier_order get_kennedy_unweighted_fusion_candidates"""
_OF_A_LINEARIZED_KERNEL = "get_subkernel_to_insn_id_map get_subkernels"
_LINEARIZERS = "generate_loop_schedules get_one_linearized_kernel get_one_scheduled_kernel"
_LOWERING = "allocate_temporaries_for_base_storage linearize preprocess_kernel preprocess_program"
"""polyfuse does that work when it generates code."""
_OLD_NAMES = {
    "set_array_dim_names": "set_array_axis_names",
    "split_arg_axis": "split_array_dim",
    "tag_data_axes": "tag_array_axes",
}
_PARSERS = "parse_fortran parse_transformed_fortran"


def public_names() -> list[str]:
    return sorted({*PUBLIC_NAMES, *LOOPY_TRANSFORMS, "set_default_target"})


@cache
def counterpart(name: str) -> Any:
    """None if loopy has no such name either. Classes and submodules are loopy's own."""
    if name in _OLD_NAMES:
        return BUILT_IN.get(_OLD_NAMES[name]) or counterpart(_OLD_NAMES[name])
    for module in (callables, generation, transforms):
        if name in module.__all__:
            return getattr(module, name)
    found = public(name)
    for names, adapt in _ADAPTERS:
        if name in names:
            return adapt(found)
    return found


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    """As in loopy, a bare `LoopKernel` comes back as one."""
    step = checked(function)

    @wraps(function)
    def apply(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = step(kernel, *args, **kwargs)
        is_bare = isinstance(kernel, LoopKernel) and isinstance(result, Kernel)
        return to_loopy(result).default_entrypoint if is_bare else result

    return apply


def _done_later(function: Callable[..., Any]) -> Callable[..., Any]:
    return wraps(function)(lambda kernel, *args, **kwargs: as_kernel(kernel))


def _taking(convert: Callable[[Kernel], Any]) -> Callable[..., Any]:
    def adapt(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def adapted(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            given = convert(kernel) if isinstance(kernel, Kernel) else kernel
            return function(given, *args, **kwargs)

        return adapted

    return adapt


def _linearizer(function: Callable[..., Any]) -> Callable[..., Any]:
    """Loopy's needs a preprocessed kernel, and `kernel[name]` never is one."""

    @wraps(function)
    def linearize(kernel: Any, callables_table: Any, *args: Any, **kwargs: Any) -> Any:
        entry = to_loopy(kernel).default_entrypoint if isinstance(kernel, Kernel) else kernel
        return function(*preprocessed(entry, callables_table), *args, **kwargs)

    return linearize


def _parser(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def parse(*args: Any, **kwargs: Any) -> Any:
        unit = function(*args, **kwargs)
        return as_kernel(unit) if len(unit.callables_table) == 1 else unit

    return parse


_ADAPTERS: tuple[tuple[Any, Callable[..., Any]], ...] = (
    (_LOWERING.split(), _done_later),
    (LOOPY_TRANSFORMS, _checked),
    (_OF_A_UNIT.split(), _taking(to_loopy)),
    (_OF_A_KERNEL.split(), _taking(lambda kernel: to_loopy(kernel).default_entrypoint)),
    (_OF_A_LINEARIZED_KERNEL.split(), _taking(lambda kernel: linearized(to_loopy(kernel)))),
    (_LINEARIZERS.split(), _linearizer),
    (_PARSERS.split(), _parser),
)
