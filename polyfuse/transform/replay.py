"""Applying saved steps again."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from polyfuse.adapter.library import public
from polyfuse.errors import (
    IllegalTransform,
    PolyfuseError,
    PolyfuseWarning,
    StepsError,
    unknown_name,
)
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import Step, Steps
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.transform.core import BUILT_IN
from polyfuse.transform.foreign.checked import (
    CUSTOM_PREFIX,
    LOOPY_PREFIX,
    LOOPY_TRANSFORMS,
    checked,
)


def replay(
    kernel: Any,
    steps: str | os.PathLike[str] | Iterable[Step],
    *,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> Kernel:
    """Apply steps, from a file or from `kernel.steps`, and check each one again.

    The first steps are skipped if they are the ones that made `kernel`. Steps can only name
    polyfuse's and loopy's transforms; pass your own, which were wrapped by `checked`, in
    `functions`.
    """
    kernel = as_kernel(kernel)
    if not isinstance(steps, str | os.PathLike | Iterable):
        raise StepsError(f"replay takes a path or a kernel's .steps, not a {type(steps).__name__}.")
    source = f"{os.fspath(steps)}, step" if isinstance(steps, str | os.PathLike) else "Step"
    steps = Steps.load(steps) if isinstance(steps, str | os.PathLike) else Steps(steps)
    for other in (step for step in steps if not isinstance(step, Step)):
        raise StepsError(f"replay takes a path or a kernel's .steps, and {other!r} is not a step.")
    done = len(kernel.steps)
    if list(map(_identity, steps[:done])) != list(map(_identity, kernel.steps)):
        done = 0
    remaining = list(enumerate(steps, 1))[done:]
    calls = [_function(step, functions or {}, f"{source} {number}") for number, step in remaining]
    for (number, step), function in zip(remaining, calls):
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* had no effect", PolyfuseWarning)
                kernel = function(kernel, *step.args, **step.kwargs)
        except PolyfuseError as error:
            note = ""
            if step.evidence == "asserted" and isinstance(error, IllegalTransform):
                note = (
                    "\n  The step was asserted when it was saved, but a file can't waive the check."
                )
            error.args = (f"{source} {number}: {error}{note}", *error.args[1:])
            raise
        except (TypeError, ValueError, AttributeError) as error:
            raise StepsError(
                f"{source} {number}: {step.call} has a bad argument: {error}"
            ) from error
    return kernel


def _identity(step: Step) -> str:
    """Tools that rewrite JSON may sort its keys."""
    return replace(step, kwargs=dict(sorted(step.kwargs.items()))).call


def _function(
    step: Step, own: Mapping[str, Callable[..., Any]], place: str
) -> Callable[..., Kernel]:
    name = step.transform
    if name.startswith(CUSTOM_PREFIX):
        name = name.removeprefix(CUSTOM_PREFIX)
        if name not in own:
            raise StepsError(
                f"{place} is the function {name!r}, which is not part of polyfuse. Pass it as "
                f'replay(..., functions={{"{name}": {name}}}).'
            )
        return checked(own[name])
    if name == "fuse_kernels":
        raise StepsError(
            f"{place} is {step.call}, which needs the kernels. Fuse them in the same way, and "
            "replay onto the result."
        )
    if name in BUILT_IN:
        return BUILT_IN[name]
    loopy_transforms = {LOOPY_PREFIX + each: public(each) for each in LOOPY_TRANSFORMS}
    if name not in loopy_transforms:
        raise StepsError(
            f"{place}: {unknown_name('transform', name, [*BUILT_IN, *loopy_transforms])}"
        )
    return checked(loopy_transforms[name])
