"""`auto_test_vs_ref`: kernels against a reference, on random inputs at several sizes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pyopencl as cl

from polyfuse.analysis.sizes import describe
from polyfuse.errors import ArgumentError, MismatchError
from polyfuse.ir.kernel import Kernel
from polyfuse.program.compiled import compile
from polyfuse.testing.reference import Reference
from polyfuse.testing.runners import time_compiled
from polyfuse.testing.timing import Timing

_USAGE = "Call it as auto_test_vs_ref(ref, test, parameters={...})."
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

    @property
    def timing(self) -> Timing:
        """That of the first tested kernel."""
        return self.timings[0]

    def __str__(self) -> str:
        count, last = len(self.sizes), describe(self.sizes[-1]) or "the fixed sizes"
        rows = [("reference", self.reference_timing)] if self.reference_timing else []
        for number, timing in enumerate(self.timings):
            rows.append((f"test {number}" if len(self.timings) > 1 else "test", timing))
        head = f"Results match at {count} set{'s' * (count > 1)} of sizes. Time per call at {last}:"
        lines = [head, *(f"  {label:<9}  {timing}" for label, timing in rows)]
        if self.uncompared:
            lines.append(f"Not compared, as the reference lacks them: {', '.join(self.uncompared)}")
        return "\n".join(lines)


def auto_test_vs_ref(
    ref: Any,
    test: Any,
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
    **loopy_options: Any,
) -> Report:
    """Check that `test` computes what `ref` does, or raise `MismatchError`. Then time both.

    `ref` is a kernel, which runs in its written order, or a NumPy function that takes the inputs
    by name. `test` is a kernel, a compiled kernel or a list of them. `parameters` holds sizes and
    any scalars and arrays that should not be random. Loopy's `(ref, context, test)` works too.
    """
    if isinstance(test, cl.Context | cl.CommandQueue):
        device, test, rest = (
            test,
            rest[0] if rest else loopy_options.pop("test_prog", ref),
            rest[1:],
        )
        if len(rest) > 1:
            op_count, op_label, rest = rest[0], rest[1], rest[2:]
    if len(rest) + (parameters is not None) > 1 or not all(isinstance(r, Mapping) for r in rest):
        raise ArgumentError(_USAGE)
    _require_options(loopy_options, rtol, atol, op_count, op_label)
    tests = [
        _compiled(each, device) for each in (test if isinstance(test, list | tuple) else [test])
    ]
    if not tests:
        raise ArgumentError("There is no kernel to test.")
    kernels = [each.kernel for each in tests]
    reference = Reference(ref, kernels, rest[0] if rest else parameters or {}, device, seed)
    with np.errstate(all="ignore"):
        report = _compare(reference, tests, vary_sizes, rtol, atol)
    if not quiet:
        print(report)
        for count, label in zip(op_count, op_label):
            print(f"  {label}/s:", ", ".join(f"{count / t.median:.3g}" for t in report.timings))
    return report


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
    is_compiled = callable(test) and isinstance(getattr(test, "kernel", None), Kernel)
    return test if is_compiled else compile(test, device)


def _compare(
    reference: Reference, tests: list[Any], vary_sizes: bool, rtol: float | None, atol: float
) -> Report:
    trials = reference.trials
    choices = [*(reference.other_sizes() if vary_sizes else []), trials.main_sizes()]
    for sizes in choices:
        for case in reference.cases(sizes):
            for number, test in enumerate(tests):
                if mismatch := case.mismatch(test, rtol, atol):
                    name = test.kernel.name
                    which = f"Test {number} ({name})" if len(tests) > 1 else name
                    where = ", ".join(filter(None, [describe(sizes), f"seed={trials.seed}"]))
                    raise MismatchError(
                        f"{which} differs from the reference at {where}.\n  {mismatch}"
                    )
    reference.require_numbers()
    timings = [time_compiled(test, case.arguments, trials.inputs) for test in tests]
    outputs = {name for test in tests for name in test.kernel.nest.outputs}
    return Report(
        sizes=tuple(choices),
        seed=trials.seed,
        timings=tuple(timings),
        reference_timing=reference.time(case.arguments),
        uncompared=tuple(sorted(outputs - case.expected.keys())),
    )
