"""What a scheduling rule is."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from polyfuse.errors import TransformError, unknown_name
from polyfuse.ir.kernel import Kernel
from polyfuse.schedule.nests import LoopNest
from polyfuse.target import Target


class Declined(TransformError):
    """From a helper of a built-in rule: the nest lacks the structure that the rule is for."""


class ScheduleRule:
    """A way to schedule loop nests of some structure. Subclasses define `apply`."""

    parameters: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """The values that a tuner may try for each parameter. The first is the default."""

    def __init__(self, **values: Any) -> None:
        for name in sorted(values.keys() - self.parameters.keys()):
            raise TransformError(f"{self.name}: {unknown_name('parameter', name, self.parameters)}")
        _require_choices(self.parameters)
        self.values = {name: choices[0] for name, choices in self.parameters.items()} | values

    @property
    def name(self) -> str:
        return type(self).__name__

    def is_target_available(self, target: Target) -> bool:
        """Whether the rule suits the device. `autoschedule` skips it otherwise."""
        return True

    def apply(self, kernel: Kernel, target: Target, nest: LoopNest | None = None) -> Kernel | str:
        """The kernel with `nest` scheduled, or a sentence that says why the rule declines.

        A `TransformError` also declines. Leave out the parameter `nest` in a rule that
        looks at the whole kernel.
        """
        raise NotImplementedError(f"{self.name} must define apply(kernel, target).")

    def __repr__(self) -> str:
        values = getattr(self, "values", {})
        settings = ", ".join(f"{name}={value!r}" for name, value in values.items())
        return f"{self.name}({settings})" if settings else self.name


class CPUScheduleRule(ScheduleRule):
    def is_target_available(self, target: Target) -> bool:
        return target.kind == "cpu"


class GPUScheduleRule(ScheduleRule):
    def is_target_available(self, target: Target) -> bool:
        return target.kind == "gpu"


class NestRule(ScheduleRule):
    """The base of the built-in rules. Called without a nest, one takes the first untagged nest."""

    def apply(self, kernel: Kernel, target: Target, nest: LoopNest | None = None) -> Kernel | str:
        nest = nest or LoopNest.first(kernel)
        try:
            return self.schedule(kernel, target, nest) if nest else _NO_NEST
        except Declined as reason:
            return str(reason)

    def schedule(self, kernel: Kernel, target: Target, nest: LoopNest) -> Kernel | str:
        raise NotImplementedError


_NO_NEST = "no loop nest is left to schedule"
_BASES = {None: ScheduleRule, "cpu": CPUScheduleRule, "gpu": GPUScheduleRule}


def takes_nest(function: Callable[..., Any]) -> bool:
    return "nest" in inspect.signature(function).parameters


def _require_choices(parameters: Mapping[str, Any]) -> None:
    for name, choices in parameters.items():
        is_list = isinstance(choices, Sequence | np.ndarray) and not isinstance(choices, str)
        if not is_list or len(choices) == 0:
            raise TransformError(f"The parameter {name!r} needs a list of values, default first.")


def schedule_rule(
    function: Callable[..., Any] | None = None,
    /,
    *,
    kind: str | None = None,
    **parameters: Sequence[Any],
) -> Any:
    """Make a rule class of a function of `kernel`, `target`, optionally `nest`, and parameters.

    >>> import polyfuse as pf
    >>> @schedule_rule(kind="cpu", size=[8, 16])
    ... def blocks(kernel, target, nest, size):
    ...     return pf.split_iname(kernel, nest.inames[0], size, outer_tag="g.0")
    >>> blocks(size=16)
    blocks(size=16)
    """
    if kind not in _BASES:
        raise TransformError(unknown_name("kind of target", kind, ["cpu", "gpu"]))
    if not (function is None or callable(function)):
        raise TransformError(f"schedule_rule takes a function, not {function!r}. Is kind= missing?")
    _require_choices(parameters)

    def make(function: Callable[..., Any]) -> type:
        def on_nest(self: Any, kernel: Kernel, target: Target, nest: Any = None) -> Any:
            nest = nest or LoopNest.first(kernel)
            return function(kernel, target, nest=nest, **self.values) if nest else _NO_NEST

        def on_kernel(self: Any, kernel: Kernel, target: Target) -> Any:
            return function(kernel, target, **self.values)

        members = {
            "apply": on_nest if takes_nest(function) else on_kernel,
            "parameters": {name: tuple(choices) for name, choices in parameters.items()},
            "__doc__": function.__doc__,
            "__module__": function.__module__,
        }
        return type(function.__name__, (_BASES[kind],), members)

    return make if function is None else make(function)
