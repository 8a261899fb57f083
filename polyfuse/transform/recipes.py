"""Recipes: functions that apply transforms, with parameters that a tuner can search."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import update_wrapper
from itertools import product
from types import MappingProxyType
from typing import Any

from polyfuse.errors import PolyfuseError, TransformError, first_line, unknown_name
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import Step
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.transform.core import steps_taken

Constraint = Callable[..., bool]


class RecipeFault(TransformError):
    """A recipe's own code failed, as opposed to a transform that refused."""


class Recipe:
    """A function from a kernel and named parameters to a kernel. `@recipe` makes one."""

    def __init__(
        self,
        function: Callable[..., Kernel],
        parameters: Mapping[str, Any],
        constraints: Iterable[Constraint] = (),
    ) -> None:
        if not callable(function):
            raise TransformError(f"A recipe is made from a function, not {function!r}.")
        update_wrapper(self, function)
        self.function, self.constraints = function, tuple(constraints)
        self.name: str = getattr(function, "__name__", "recipe")
        declared = list(inspect.signature(function).parameters.values())[1:]
        self._accepted = {
            p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        }
        takes_any = any(p.kind is p.VAR_KEYWORD for p in declared)
        choices = {}
        for name, values in parameters.items():
            if name not in self._accepted and not takes_any:
                raise TransformError(
                    f"Recipe {self.name}: {unknown_name('parameter', name, self._accepted)}"
                )
            choices[name] = (
                tuple(values)
                if isinstance(values, Iterable) and not isinstance(values, str)
                else ()
            )
            if not choices[name]:
                raise TransformError(
                    f"Recipe {self.name}: {name} needs a list of values, not {values!r}."
                )
        self.parameters: Mapping[str, tuple[Any, ...]] = MappingProxyType(choices)
        """The values of each parameter that are worth trying. A call may use others."""
        self._written = {
            n: p.default for n, p in self._accepted.items() if p.default is not p.empty
        }
        for name in sorted(self._accepted.keys() - choices.keys() - self._written.keys()):
            raise TransformError(
                f"Recipe {self.name}: {name} needs a list of values, or a default."
            )
        for constraint in self.constraints:
            for name in inspect.signature(constraint).parameters:
                if name not in self._names:
                    raise TransformError(
                        f"Recipe {self.name}: {unknown_name('parameter', name, self._names)}"
                    )
        self.defaults: Mapping[str, Any] = MappingProxyType(self._completed({}))
        """The function's own defaults, and for the rest the first values that are allowed."""

    @property
    def _names(self) -> set[str]:
        return {*self.parameters, *self._accepted}

    def allows(self, values: Mapping[str, Any]) -> bool:
        return all(
            constraint(**{name: values[name] for name in inspect.signature(constraint).parameters})
            for constraint in self.constraints
        )

    def _combinations(self, fixed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        free = [name for name in self.parameters if name not in fixed]
        for chosen in product(*(self.parameters[name] for name in free)):
            values = {**self._written, **fixed, **dict(zip(free, chosen))}
            if self.allows(values):
                yield values

    def space(self) -> Iterator[dict[str, Any]]:
        """Every combination of the declared values that the constraints allow."""
        return self._combinations({})

    def _completed(self, given: Mapping[str, Any]) -> dict[str, Any]:
        values = next(self._combinations({**self._written, **given}), None)
        if values is None:
            shown = _show({**self._written, **given}) or "any declared values"
            raise TransformError(f"Recipe {self.name}: the constraints don't allow {shown}.")
        return values

    def __call__(self, kernel: Any, /, **given: Any) -> Kernel:
        for name in sorted(given.keys() - self._names):
            raise TransformError(
                f"Recipe {self.name}: {unknown_name('parameter', name, self._names)}"
            )
        kernel, values = as_kernel(kernel), self._completed(given)
        taken: list[Step] = []
        token = steps_taken.set(taken)
        try:
            result = self.function(kernel, **values)
        except Exception as error:
            place = f"Recipe {self.name}({_show(values)})"
            if isinstance(error, PolyfuseError):
                error.args = (f"{place}, step {len(taken) + 1}: {error}", *error.args[1:])
                raise
            after = (
                f"after step {len(taken)}, {taken[-1].call}" if taken else "before its first step"
            )
            raise RecipeFault(
                f"{place} raised {type(error).__name__} {after}: {first_line(error)}"
            ) from error
        finally:
            steps_taken.reset(token)
            if (enclosing := steps_taken.get()) is not None:
                enclosing += taken
        if not isinstance(result, Kernel):
            raise RecipeFault(
                f"Recipe {self.name} must return a polyfuse kernel, not {type(result).__name__}. "
                "Wrap loopy's transforms in pf.checked."
            )
        return result

    def __repr__(self) -> str:
        return f"<recipe {self.name}({_show(self.parameters)})>"


def _show(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items())


def recipe(
    function: Callable[..., Kernel] | None = None,
    /,
    *,
    constraints: Constraint | Iterable[Constraint] = (),
    **parameters: Iterable[Any],
) -> Any:
    """Make a function a recipe, with the values to try for each of its parameters.

    A constraint is a function of some of the parameters, by name.

    >>> @recipe(rows=[4, 8], columns=[8, 16], constraints=lambda rows, columns: rows*columns > 32)
    ... def blocked(knl, rows, columns): ...
    >>> dict(blocked.defaults)
    {'rows': 4, 'columns': 16}
    """
    rules = [constraints] if callable(constraints) else list(constraints)
    if function is not None:
        return Recipe(function, parameters, rules)
    return lambda decorated: Recipe(decorated, parameters, rules)
