"""`auto_test_vs_ref`: kernels against a reference, on random inputs at several sizes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pyopencl as cl

from polyfuse.adapter import library
from polyfuse.analysis.sizes import describe
from polyfuse.errors import ArgumentError, MismatchError
from polyfuse.formatting import counted
from polyfuse.frontend.array_layouts import separate_parts
from polyfuse.frontend.misspellings import slip_of
from polyfuse.loopy_io.from_loopy import (
    as_kernel,
    has_kernel,
    is_kernel,
    unwrapped,
    with_entrypoint,
)
from polyfuse.program.compiled import compile
from polyfuse.testing.inputs import InputGenerator
from polyfuse.testing.reference import Case, Oracle
from polyfuse.testing.runners import time_compiled
from polyfuse.testing.timing import Timing

_USAGE = "Call it as auto_test_vs_ref(ref, test, parameters={...})."
_LOOPY_SIGNATURE = inspect.signature(library.auto_test_vs_ref)
# They choose what loopy prints, and how it runs the kernels. None changes what must match.
_IGNORED_LOOPY_OPTIONS = {
    *("print_code", "print_ref_code", "dump_binary", "warmup_rounds", "fills_entire_output"),
    *("max_test_kernel_count", "blacklist_ref_vendors"),
}


@dataclass(frozen=True)
class Report:
    """What a successful comparison covered, and the times of whole calls at the last sizes."""

    sizes: tuple[Mapping[str, int], ...]
    seed: int
    timings: tuple[Timing, ...]
    """One for each tested kernel."""
    reference_timing: Timing | None
    """None if the reference was only interpreted."""
    uncompared: tuple[str, ...] = ()
    """The outputs that the reference doesn't give."""
    is_compared: bool = True

    @property
    def timing(self) -> Timing:
        """That of the first tested kernel."""
        return self.timings[0]

    def __getitem__(self, key: str) -> Any:
        """The entries of the dict that loopy returns. All its times are those of whole calls."""
        own = ("elapsed_wall", "elapsed_event", "elapsed_event_marker")
        times: dict[str, Timing | None] = dict.fromkeys(own, self.timing)
        times |= dict.fromkeys(("ref_elapsed_wall", "ref_elapsed_event"), self.reference_timing)
        if key == "timing_rounds":
            return len(self.timing.samples)
        return timing.median if (timing := times[key]) else None

    def __str__(self) -> str:
        count, last = len(self.sizes), describe(self.sizes[-1]) or "the fixed sizes"
        rows = [("reference", self.reference_timing)] if self.reference_timing else []
        for number, timing in enumerate(self.timings):
            rows.append((f"test {number}" if len(self.timings) > 1 else "test", timing))
        verdict = f"Results match at {counted(count, 'set')} of sizes."
        head = f"{verdict if self.is_compared else 'Not compared.'} Time per call at {last}:"
        lines = [head, *(f"  {label:<9}  {timing}" for label, timing in rows)]
        if self.uncompared:
            lines.append(f"Not compared, as the reference lacks them: {', '.join(self.uncompared)}")
        return "\n".join(lines)


def auto_test_vs_ref(
    ref: Any = None,
    test: Any = None,
    *rest: Any,
    parameters: Mapping[str, Any] | None = None,
    device: Any = None,
    seed: int = 0,
    vary_sizes: bool = True,
    rtol: float | None = None,
    atol: float = 0.0,
    op_count: Sequence[float] = (),
    op_label: Sequence[str] = (),
    quiet: bool = False,
    check_result: Callable[[Any, Any], tuple[bool, Any]] | None = None,
    do_check: bool = True,
    **loopy_options: Any,
) -> Report:
    """Check that `test` computes what `ref` does, or raise `MismatchError`. Then time both.

    `ref` is a kernel, which runs in its written order, or a NumPy function that takes the inputs
    by name. `test` is a kernel, a compiled kernel or a list of them. `parameters` holds sizes and
    any scalars and arrays that should not be random. Loopy's `(ref, context, test)` works too.
    """
    if isinstance(test, cl.Context | cl.CommandQueue) or "ctx" in loopy_options:
        given = [each for each in (ref, test) if each is not None]
        own: dict[str, Any] = {"parameters": parameters, "seed": seed, "vary_sizes": vary_sizes}
        own |= {"rtol": rtol, "atol": atol, "op_count": op_count, "op_label": op_label}
        own |= {"quiet": quiet, "check_result": check_result, "do_check": do_check}
        own |= _from_loopy_form([*given, *rest], loopy_options)
        own["parameters"] = _used(own)
        return auto_test_vs_ref(**own)
    is_usual = len(rest) + (parameters is not None) < 2 and ref is not None and test is not None
    if not is_usual or not all(isinstance(each, Mapping) for each in rest):
        raise ArgumentError(_USAGE)
    _require_options(loopy_options, rtol, atol, op_count, op_label)

    tests = [
        _compiled(each, device) for each in (test if isinstance(test, list | tuple) else [test])
    ]
    if not tests:
        raise ArgumentError("There is no kernel to test.")
    kernels = [each.kernel for each in tests]
    reference = Oracle(ref, kernels, rest[0] if rest else parameters or {}, device, seed)
    with np.errstate(all="ignore"):
        if do_check:
            judge = partial(Case.mismatch, rtol=rtol, atol=atol, check_result=check_result)
            report = _compare(reference, tests, vary_sizes, judge)
        else:
            report = _only_timed(reference.generator, tests)
    if not quiet:
        print(report)
        for count, label in zip(op_count, op_label):
            print(f"  {label}/s:", ", ".join(f"{count / t.median:.3g}" for t in report.timings))
    return report


def _from_loopy_form(args: Sequence[Any], options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        given: dict[str, Any] = _LOOPY_SIGNATURE.bind(*args, **options).arguments
    except TypeError as error:
        raise ArgumentError(f"auto_test_vs_ref: {error}.") from None
    ref, test = given.pop("ref_prog"), given.pop("test_prog", None)
    ref = with_entrypoint(ref, given.pop("ref_entrypoint", None))
    test = with_entrypoint(ref if test is None else test, given.pop("test_entrypoint", None))
    return {"ref": ref, "test": test, "device": given.pop("ctx"), **given}


def _used(call: Mapping[str, Any]) -> dict[str, Any]:
    """In loopy's scripts one dict serves several kernels, or one whose sizes were since fixed."""
    parameters, tests = call["parameters"] or {}, call["test"]
    given = [call["ref"], *(tests if isinstance(tests, list | tuple) else [tests])]
    entries = [as_kernel(each).entry for each in map(unwrapped, given) if is_kernel(each)]
    names = {name for entry in entries for name in (*entry.arg_dict, *separate_parts(entry))}
    wanted = names - parameters.keys()
    return {k: value for k, value in parameters.items() if k in names or slip_of(k, wanted)}


def _only_timed(generator: InputGenerator, tests: list[Any]) -> Report:
    arguments = generator.arguments(sizes := generator.main_sizes())
    timings = tuple(time_compiled(test, arguments, generator.inputs) for test in tests)
    return Report((sizes,), generator.seed, timings, None, is_compared=False)


def _require_options(
    loopy_options: Mapping[str, Any], rtol: Any, atol: Any, op_count: Any, op_label: Any
) -> None:
    for name in sorted(loopy_options.keys() - _IGNORED_LOOPY_OPTIONS):
        raise ArgumentError(f"There is no option {name!r}. {_USAGE}")
    for name, value in (("rtol", 0 if rtol is None else rtol), ("atol", atol)):
        if not (isinstance(value, Real) and float(value) >= 0):
            raise ArgumentError(f"{name} must be a number of 0 or more, not {value!r}.")
    if not (np.iterable(op_count) and np.iterable(op_label)) or isinstance(op_label, str):
        raise ArgumentError('Give lists, as in op_count=[2e-9 * n**3], op_label=["GFLOP"].')


def _compiled(test: Any, device: Any) -> Any:
    return test if callable(test) and has_kernel(test) else compile(test, device)


def _compare(
    reference: Oracle, tests: list[Any], vary_sizes: bool, judge: Callable[..., str | None]
) -> Report:
    generator = reference.generator
    choices = [*(reference.other_sizes() if vary_sizes else []), generator.main_sizes()]
    for sizes in choices:
        for case in reference.cases(sizes):
            for number, test in enumerate(tests):
                if mismatch := judge(case, test):
                    name = test.kernel.name
                    which = f"Test {number} ({name})" if len(tests) > 1 else name
                    where = ", ".join(filter(None, [describe(sizes), f"seed={generator.seed}"]))
                    raise MismatchError(
                        f"{which} differs from the reference at {where}.\n  {mismatch}"
                    )
    reference.require_numbers()
    timings = [time_compiled(test, case.arguments, generator.inputs) for test in tests]
    outputs = {name for test in tests for name in test.kernel.nest.outputs}
    return Report(
        sizes=tuple(choices),
        seed=generator.seed,
        timings=tuple(timings),
        reference_timing=reference.time(case.arguments),
        uncompared=tuple(sorted(outputs - case.expected.keys())),
    )
