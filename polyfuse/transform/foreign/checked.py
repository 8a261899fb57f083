"""`checked`: any function from a loopy kernel to a loopy kernel, as a checked transform."""

from __future__ import annotations

import io
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from functools import update_wrapper
from typing import Any

import islpy as isl
import pymbolic.primitives as p

from polyfuse.adapter import CallInstruction, TranslationUnit, library
from polyfuse.adapter.domains import domains_of
from polyfuse.adapter.library import PUBLIC_NAMES, CacheMode, public
from polyfuse.analysis.checker.rounding import retyping
from polyfuse.analysis.violations import Violation
from polyfuse.errors import KernelError, PolyfuseError, TransformError, first_line
from polyfuse.frontend.shared_storage import with_shared_storage
from polyfuse.ir import limits
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.parameters import fix_values
from polyfuse.loopy_io.from_loopy import single_kernel_unit
from polyfuse.transform.builders import to_batched
from polyfuse.transform.core import Origins, as_step, is_unchecked, proved
from polyfuse.transform.evidence import tested
from polyfuse.transform.foreign.markers import Markers
from polyfuse.transform.foreign.round_trip import for_loopy, from_transformed, with_flat_operators

LOOPY_PREFIX, CUSTOM_PREFIX = "loopy.", "custom."
_TAKE_ONLY_A_KERNEL = ("map_instructions", "replace_instruction_ids", "untag_inames")
_OTHER_TRANSFORMS = """add_dtypes add_and_infer_dtypes infer_unknown_types infer_arg_descr linearize
    preprocess_kernel preprocess_program register_preamble_generators register_symbol_manglers
    set_options"""
LOOPY_TRANSFORMS = frozenset(_OTHER_TRANSFORMS.split()).union(
    name
    for name in PUBLIC_NAMES
    if getattr(public(name), "__module__", "").startswith("loopy.transform.")
    and not name.startswith(("find_", "get_", "has_"))
)
"""Loopy's functions from a kernel to a kernel."""


def checked(
    function: Callable[..., Any], *, functions: Mapping[str, Callable[..., Any]] | None = None
) -> Callable[..., Kernel]:
    """Wrap one of loopy's transforms, or a whole loopy script, so that its result is checked.

    The result is proved if it can be, and else tested on the interpreter, for which `functions`
    gives Python versions of functions that only the device knows. `function` may be called a
    second time, on a copy with markers that show where each statement went.

    >>> import loopy as lp
    >>> from polyfuse import make_kernel
    >>> knl = checked(lp.split_iname)(make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]"), "i", 4)
    >>> print(knl.steps)
    loopy.split_iname("i", 4)  # proved
    """
    if isinstance(function, Kernel | TranslationUnit) or not callable(function):
        raise TransformError(f"checked() takes a function of a loopy kernel, not {function!r}.")
    name = getattr(function, "__name__", type(function).__name__)
    prefix = LOOPY_PREFIX if public(name) is function else CUSTOM_PREFIX

    def apply(kernel: Kernel, /, *args: Any, **kwargs: Any) -> Kernel:
        def run(entry: Any) -> Any:
            if name == "collect_common_factors_on_increment":
                entry = with_flat_operators(entry)
            with CacheMode(False):
                unit = kernel.unit.with_kernel(entry)
                if prefix == CUSTOM_PREFIX or name not in _TAKE_ONLY_A_KERNEL:
                    return function(unit, *args, **kwargs)
                return unit.with_kernel(function(entry, *args, **kwargs))

        return _apply_checked(kernel, run, functions)

    return update_wrapper(
        as_step(apply, prefix + name, may_do_nothing=name in _OTHER_TRANSFORMS.split()),
        function,
        updated=(),
    )


def _as_unit(result: Any) -> Any:
    if isinstance(result, Kernel):
        raise TransformError("It returned a polyfuse kernel, so it needs no pf.checked.")
    try:
        return single_kernel_unit(result)
    except KernelError as error:
        raise TransformError(f"It must return a loopy kernel. {error}") from None


def _apply_checked(kernel: Kernel, run: Callable[[Any], Any], functions: Any) -> Kernel:
    given = for_loopy(kernel)
    try:
        unit = _as_unit(run(given))
    except PolyfuseError:
        raise
    except Exception as error:
        if isinstance(error, isl.Error) and limits.is_spent():
            raise
        raise TransformError(f"It raised {type(error).__name__}: {first_line(error)}") from error
    entry = unit.default_entrypoint
    for insn in (i for i in entry.instructions if isinstance(i, CallInstruction)):
        if isinstance(insn.expression, p.Call):
            raise TransformError(f"It made the call `{insn.expression}`, which can't be checked.")
    if unit == kernel.unit.with_kernel(given):
        return kernel

    before = kernel
    origins: Origins = {}
    kept_loops = domains_of(entry) == domains_of(given) and all(
        insn.within_inames == given.id_to_insn.get(insn.id, insn).within_inames
        for insn in entry.instructions
    )
    if not kept_loops or not given.arg_dict.keys() <= entry.arg_dict.keys():
        origins, fixed = _trace(given, run)
        before = fix_values(kernel, fixed) if fixed else kernel
    before = _batched_like(entry, before)
    given = given if before is kernel else for_loopy(before)
    after = with_shared_storage(from_transformed(before, given, unit, origins), _refuse_sharing)
    before = _with_arguments_of(after, before)
    result = _verified(before, after, origins, functions)
    if not is_unchecked() and (obstacle := retyping(before.nest, after.nest)):
        return tested(before, after, origins, obstacle, functions)
    return result


def _refuse_sharing(draft: Any, base: str, arrays: Any) -> None:
    users = (user for array in arrays for user in draft.base.nest.users[array.name])
    if all(draft.base.entry.id_to_insn[user.instruction].conflicts_with_groups for user in users):
        # Loopy would make them take turns. With storage of their own they need not.
        free = dict.fromkeys(["groups", "conflicts_with_groups"], frozenset[str]())
        draft.update(lambda item: item.copy(**free))
        return
    names = " and ".join(repr(array.name) for array in arrays)
    raise Violation(f"{names} would share storage, and may be live at once.", proven=False)


def _verified(before: Kernel, after: Kernel, origins: Origins, functions: Any) -> Kernel:
    try:
        return proved(before, after, origins)
    except Violation as violation:
        if violation.kind != "expression":
            raise
        obstacle = violation
    try:
        return proved(before, after, origins, regrouped=True)
    except Violation:
        if not after.entry.arg_dict.keys() <= before.entry.arg_dict.keys() or (
            set(before.nest.outputs) != set(after.nest.outputs)
        ):
            raise obstacle from None
        return tested(before, after, origins, obstacle, functions)


def _trace(given: Any, run: Callable[[Any], Any]) -> tuple[Origins, Mapping[str, Any]]:
    """Where the instructions went, and which scalars were fixed. These are claims, not facts."""
    markers = Markers(given)
    try:
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            marked = _as_unit(run(markers.marked)).default_entrypoint
    except Exception:
        # The function looks too closely at its kernel. Its real result can still be tested.
        return {}, {}
    return markers.origins(marked), markers.fixed_scalars(marked)


def _batched_like(entry: Any, before: Kernel) -> Kernel:
    """`before` over batches, if the transform put one new axis in front of some arguments."""
    shapes: dict[str, Any] = {a.name: getattr(a, "shape", None) or () for a in entry.args}
    batched = {
        arg.name: shapes[arg.name][0]
        for arg in before.entry.args
        if shapes.get(arg.name) and shapes[arg.name][1:] == getattr(arg, "shape", ())
    }
    added = entry.all_inames().difference(before.loop_order)
    if len(set(batched.values())) != 1 or len(added) != 1:
        return before
    count = next(iter(batched.values()))
    return to_batched(before, getattr(count, "name", count), list(batched), *added)


def _with_arguments_of(after: Kernel, before: Kernel) -> Kernel:
    """`before` under the names of `after`, if the transform renamed arguments in their places."""
    old, new = ([arg.name for arg in k.entry.args] for k in (before, after))
    renamed = [(a, b) for a, b in zip(old, new) if a not in new and b not in old]
    if len(old) != len(new) or not renamed:
        return before
    unit = before.unit
    for was, now in renamed:
        unit = library.rename_argument(unit, was, now)
    return Kernel(unit, before.loop_order)
