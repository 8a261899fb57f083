"""What every transform shares: the check, the recorded step, and the wording of a refusal."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec

from polyfuse.adapter import TranslationUnit
from polyfuse.adapter.library import public
from polyfuse.analysis.checker.check import check
from polyfuse.analysis.checker.origins import Origin
from polyfuse.analysis.types.assumptions import (
    assume_any_order,
    collecting,
    recorded,
    require_assumptions,
)
from polyfuse.analysis.types.loopy_arithmetic import with_loopy_arithmetic
from polyfuse.analysis.violations import Violation
from polyfuse.errors import ArgumentError, IllegalTransform, KernelError, TransformError, warn
from polyfuse.frontend.wrappers import has_c_code
from polyfuse.ir import limits
from polyfuse.ir.expressions import name_of
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.nest import Nest
from polyfuse.ir.steps import EVIDENCE, Step, Steps
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.loopy_io.inlining import is_complete
from polyfuse.transform.remedies import remedy
from polyfuse.transform.tag_rules import require_distinct_axes, require_unrollable

P = ParamSpec("P")
Origins = Mapping[str, Origin]

BUILT_IN: dict[str, Callable[..., Kernel]] = {}
"""The transforms that saved steps may name."""

_OPTIONAL_KINDS: dict[str, tuple[type, str]] = {
    "str | None": (str, "a name"),
    "Sequence[str] | None": (Sequence, "a list of names"),
    "Mapping[str, Any] | None": (Mapping, "a dict"),
    "dict[str, Any] | None": (Mapping, "a dict"),
}

_is_unchecked: ContextVar[bool] = ContextVar("unchecked", default=False)
_is_speculative: ContextVar[bool] = ContextVar("speculative", default=False)
_evidence: ContextVar[list[str] | None] = ContextVar("evidence", default=None)
steps_taken: ContextVar[list[Step] | None] = ContextVar("steps_taken", default=None)
"""A recipe sets this, to know at which step it failed."""


@contextmanager
def _setting(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def unchecked() -> Iterator[None]:
    """Apply transforms without proof. Their steps record the evidence "asserted"."""
    with _setting(_is_unchecked, True):
        yield


@contextmanager
def always_checked() -> Iterator[None]:
    """For code that finds out what is legal by trying it, even if its caller is `unchecked`."""
    with _setting(_is_unchecked, False):
        yield


@contextmanager
def speculatively() -> Iterator[None]:
    """For steps that a rule tries: one that has no effect is no mistake of the user's."""
    with _setting(_is_speculative, True):
        yield


@contextmanager
def proved_otherwise() -> Iterator[None]:
    """Skip the checker for a change whose proof the caller has made on an equivalent one."""
    with _setting(_evidence, ["proved"]), unchecked():
        yield


def is_unchecked() -> bool:
    return _is_unchecked.get()


def record_evidence(evidence: str) -> None:
    (_evidence.get() or []).append(evidence)


def proved(
    before: Kernel, after: Kernel, origins: Origins | None = None, *, regrouped: bool = False
) -> Kernel:
    """`after`, once the checker has passed it.

    `regrouped` says that reductions were nested or un-nested, so both are read as flat ones.
    """
    old, new = before.nest, after.nest
    require_distinct_axes(new)
    if is_unchecked():
        record_evidence("asserted")
        return after
    if regrouped:
        old, new = (
            replace(Nest.of(k.entry, k.loop_order, flatten=True), callables=k.nest.callables)
            for k in (before, after)
        )
    try:
        check(old, new, origins or {})
    except Violation as violation:
        # A race is between new iterations. A wrong order is told in terms of the old ones.
        if violation.kind == "race":
            _place_example(violation, after)
        else:
            _place_example(violation, before, (after, origins or {}))
        raise
    return after


def _place_example(violation: Violation, kernel: Kernel, refused: Any = None) -> None:
    if violation.example is not None and violation.example.kernel is None:
        violation.example = replace(violation.example, kernel=kernel, refused=refused)


def transform(
    function: Callable[Concatenate[Kernel, P], Kernel],
) -> Callable[Concatenate[Any, P], Kernel]:
    """Make a function from kernel to kernel a built-in transform."""
    BUILT_IN[function.__name__] = wrapper = as_step(function, function.__name__)
    return wrapper


def as_step(
    function: Callable[..., Kernel], name: str, *, may_do_nothing: bool = False
) -> Callable[..., Kernel]:
    """Record each call as one step, however many other transforms it is made of."""
    signature = inspect.signature(function)

    @wraps(function)
    def apply(kernel: Any, *args: Any, **kwargs: Any) -> Kernel:
        if _evidence.get() is not None:
            return function(kernel, *args, **kwargs)
        own = public(name.removeprefix("loopy."))
        if own and isinstance(kernel, TranslationUnit) and not is_complete(kernel):
            # Until its callees are known, it has no meaning to keep.
            return own(kernel, *args, **kwargs)
        kernel = with_loopy_arithmetic(as_kernel(kernel))
        args, kwargs = tuple(map(_reusable, args)), {k: _reusable(v) for k, v in kwargs.items()}
        step = Step(name, tuple(map(_snapshot, args)), {k: _snapshot(v) for k, v in kwargs.items()})
        try:
            _require_types(signature.bind(kernel, *args, **kwargs))
        except TypeError as error:
            raise TransformError(f"{step.call}: {error}.") from None
        evidence = ["proved"]
        token = _evidence.set(evidence)
        try:
            with limits.analysis_budget(step.call), collecting() as assumed:
                result = function(kernel, *args, **kwargs)
                require_unrollable(result.nest)
                if "tested" in evidence:
                    # The test chose types of its own, at which a total may have been regrouped.
                    for update in (s for s in kernel.nest.statements if s.accumulation):
                        assume_any_order(kernel.nest, name_of(update.target))
        except Violation as violation:
            _place_example(violation, kernel)
            advice = remedy(violation, kernel, lambda k: function(k, *args, **kwargs), BUILT_IN)
            raise _refusal(step, violation, advice) from None
        except (TransformError, KernelError) as error:
            if isinstance(error, IllegalTransform):
                raise
            raise TransformError(f"{step.call}: {error}") from error.__cause__
        finally:
            _evidence.reset(token)
        if not (may_do_nothing or _is_speculative.get()) and _is_same(kernel, result):
            warn(f"{step.call} had no effect.")
        result = _with_assumptions(kernel, result, assumed, step)
        step = replace(step, evidence=max(evidence, key=EVIDENCE.index))
        if has_c_code(kernel.unit):
            step = replace(step, premise="if the C code touches only what it declares")
        if (taken := steps_taken.get()) is not None:
            taken.append(step)
        return result.with_history(Steps((*kernel.steps, step)), result.notes)

    return apply


def _with_assumptions(
    before: Kernel, after: Kernel, assumed: set[tuple[str, str]], step: Step
) -> Kernel:
    """Record what the step assumed of types, and check all that its declarations allow."""
    result = recorded(before, after, assumed, step.call)
    try:
        require_assumptions(result.nest)
    except ArgumentError as error:
        raise IllegalTransform(f"{step.call}: {error}", None) from None
    return result


def _require_types(call: inspect.BoundArguments) -> None:
    for name, value in call.arguments.items():
        annotation = str(call.signature.parameters[name].annotation)
        kind, wording = _OPTIONAL_KINDS.get(annotation, (object, ""))
        if value is not None and not isinstance(value, kind):
            raise TypeError(f"{name} must be {wording}, not {value!r}")


def _reusable(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator) else value


def _snapshot(value: Any) -> Any:
    """The caller may go on to change a list or dict. The step must not change with it."""
    return copy(value) if isinstance(value, list | dict | set) else value


def _is_same(before: Kernel, after: Kernel) -> bool:
    old, new = before.nest.statements, after.nest.statements
    same_loops = len(old) == len(new) and all(a.loops == b.loops for a, b in zip(old, new))
    return same_loops and before.unit == after.unit


def _refusal(step: Step, violation: Violation, advice: str | None) -> IllegalTransform:
    if violation.proven:
        verdict = f"{step.call} changes the result."
    else:
        verdict = f"{step.call}: could not prove that this keeps the result."
    lines = [verdict, *violation.detail.splitlines(), *([advice] if advice else [])]
    return IllegalTransform("\n  ".join(lines), violation.example)
