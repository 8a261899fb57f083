"""What an operator is."""

from __future__ import annotations

import copy
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from polyfuse.errors import ArgumentError, CompileError, unknown_name
from polyfuse.pipeline.parameters import Parameter
from polyfuse.runtime.variants import Scheduler

INPUT, OUTPUT, STATUS = "x", "y", "status"
"""The arrays through which an operator's kernels talk to the pipeline."""


class Operator:
    """A step of a pipeline. A subclass sets the types and `parameters`, and defines `lower`.

    Parameters may be given here by name. A call's values override them.
    """

    input_type: Hashable = None
    """The type that it takes, or a tuple of those that it accepts."""
    output_type: Hashable = None
    """None for the type of its input."""
    parameters: Sequence[Parameter | str] = ()
    family: Any = None
    """A `Compiler` whose rules and checks apply to every pipeline that holds this operator."""

    _values: Mapping[str, Any] = {}
    _scheduler: Scheduler | None = None
    _positions: tuple[int, ...] = ()
    """Those of the pipeline's written operators that it stands for."""
    _is_elementwise = _is_dense = False
    """What is known of an operator with variants, whose kernels can't be looked at before a call.
    A dense one writes all of `y`."""
    _output_is_status = False
    """Whether `y` is negative where the input is refused, which saves a call an array."""
    _recomputes_input = False
    """Whether to compute an elementwise input at each read, rather than keep it in memory."""

    def __init__(self, **values: Any) -> None:
        known = self._declared()
        for name in sorted(values.keys() - known.keys()):
            raise ArgumentError(f"{self.name}: {unknown_name('parameter', name, known)}")
        self._values = {n: known[n].check(v) for n, v in values.items() if v is not None}

    def lower(self, *variant: Any) -> Any:
        """A kernel that reads `x` and writes `y`, or a list of kernels to run in order."""
        raise CompileError(f"{self.name} must define lower(), which returns its kernel.")

    def variant(self, shape: tuple[int, ...], ranks: Mapping[str, int]) -> tuple[Hashable, ...]:
        """The arguments of `lower`, for an input's shape and each given argument's rank."""
        return ()

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def values(self) -> Mapping[str, Any]:
        """The parameters that were given at construction."""
        return dict(self._values)

    @property
    def arguments(self) -> Mapping[str, Parameter]:
        """Each parameter by its name in the kernels, with the constructor's value as default."""
        return {
            name: replace(parameter, default=self._values.get(name, parameter.default))
            for name, parameter in self._declared().items()
        }

    def _variant(self, shape: tuple[int, ...], ranks: Mapping[str, int]) -> tuple[Hashable, ...]:
        found: object = self.variant(shape, ranks)
        if not isinstance(found, tuple):
            raise CompileError(f"{self.name}.variant must return a tuple, not {found!r}.")
        return found

    def _declared(self) -> dict[str, Parameter]:
        given = (
            [self.parameters] if isinstance(self.parameters, str | Parameter) else self.parameters
        )
        parameters = (p if isinstance(p, Parameter) else Parameter(p) for p in given or ())
        declared = {parameter.name: parameter for parameter in parameters}
        for name in sorted(declared.keys() & {INPUT, OUTPUT, STATUS}):
            raise CompileError(f"{self.name} can't have a parameter {name!r}. Choose another name.")
        return declared

    def _with(self, **attributes: Any) -> Self:
        """A copy with other attributes. The user's own operator may serve several pipelines."""
        result = copy.copy(self)
        vars(result).update(attributes)
        return result

    def _without(self, names: Collection[str]) -> Self:
        """A copy that was not given these parameters at construction."""
        return self._with(_values={n: v for n, v in self._values.items() if n not in names})

    def __repr__(self) -> str:
        values = (f"{name}={_brief(value)}" for name, value in self._values.items())
        return f"{self.name}({', '.join(values)})"


class Fused(Operator):
    """Consecutive operators as one. Each keeps its own parameters."""

    def __init__(self, parts: Iterable[Operator]) -> None:
        self.parts = tuple(parts)
        self.input_type, self.output_type = self.parts[0].input_type, self.parts[-1].output_type
        self._positions = tuple(n for part in self.parts for n in part._positions)
        self._output_is_status = self.parts[-1]._output_is_status
        self._arguments: dict[str, Parameter] = {}
        self._renamed: list[dict[str, str]] = []
        """For each part, what its kernels' arguments are called here."""
        for position, part in enumerate(self.parts):
            names = {name: self._free_name(name, part, position) for name in part.arguments}
            self._arguments |= {names[n]: parameter for n, parameter in part.arguments.items()}
            self._renamed.append(names)

    def _free_name(self, name: str, part: Operator, position: int) -> str:
        free = name
        # A part that is fused itself has tagged names too.
        while free in self._arguments or (free != name and free in part.arguments):
            free = tagged(free, position)
        return free

    @property
    def arguments(self) -> Mapping[str, Parameter]:
        return self._arguments

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.parts))})"


def unfused(ops: Iterable[Operator]) -> list[Operator]:
    """The operators, with each fused one's parts in its place."""
    return [part for op in ops for part in (unfused(op.parts) if isinstance(op, Fused) else [op])]


def parameters_of(ops: Iterable[Operator]) -> list[Parameter]:
    return [parameter for op in ops for parameter in op.arguments.values()]


def parameter_names(ops: Iterable[Operator]) -> set[str]:
    """The names by which a call gives values to these operators."""
    return {parameter.name for parameter in parameters_of(ops)}


def tagged(name: str, position: int) -> str:
    """A name that one part of a fused operator has to itself."""
    return f"{name}_of_part{position}"


def type_name(type_: Hashable) -> str:
    if isinstance(type_, tuple | list):
        return " or ".join(map(type_name, type_))
    return getattr(type_, "name", None) or getattr(type_, "__name__", None) or str(type_)


def _brief(value: Any) -> str:
    shape = getattr(value, "shape", ())
    if shape:
        return f"<array of shape {tuple(shape)}>"
    return str(value) if isinstance(value, np.generic) else repr(value)
