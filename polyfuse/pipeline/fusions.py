"""A pipeline's stages for a given call. A rule may have used a value that the call replaces."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from polyfuse.pipeline.compiler import Compiler
from polyfuse.pipeline.operators import Operator, parameter_names, parameters_of, unfused
from polyfuse.pipeline.parameters import accept_array
from polyfuse.pipeline.stages import Stage
from polyfuse.pipeline.tracing import traced_argument
from polyfuse.runtime.device_arrays import on_host
from polyfuse.tracing.trace import Trace


class Fusion:
    """The operators as they are fused for calls that give the parameters `late`."""

    def __init__(
        self, compiler: Compiler | None, ops: Sequence[Operator], late: frozenset[str], device: Any
    ) -> None:
        fused, self.rewritten = (ops, set()) if compiler is None else compiler._fuse(ops, late)
        self.stages = [Stage(op, device) for op in fused]
        self._checked = [p for p in parameters_of(ops) if p.name in self.rewritten & late]
        self._arrays = [
            (value, _contents(value))
            for op in unfused(ops)
            for name, value in op.values.items()
            if name in self.rewritten - late and not np.isscalar(value)
        ]

    def is_stale(self) -> bool:
        """Whether an array that a rule may have computed with has been written since."""
        return any(_contents(value) != before for value, before in self._arrays)

    def check(self, given: Mapping[str, Any], trace: Trace | None) -> None:
        """Refuse what the operators that were replaced would have refused."""
        for parameter in self._checked:
            if trace is None:
                parameter.check(given[parameter.name])
            else:
                traced_argument(trace, parameter, given[parameter.name])


def _contents(value: Any) -> bytes:
    return on_host(accept_array("value", value)).tobytes()


class Fusions:
    """Without a compiler, the operators stay as they are."""

    def __init__(self, compiler: Compiler | None, ops: Sequence[Operator], device: Any) -> None:
        self._compiler, self._ops, self._device = compiler, ops, device
        self._names = frozenset(parameter_names(ops))
        self.first = Fusion(compiler, ops, frozenset(), device)
        self._made = {frozenset[str](): self.first}

    def stages(self, given: Mapping[str, Any], trace: Trace | None) -> list[Stage]:
        if not self.first.rewritten:
            return self.first.stages
        late = self._names.intersection(name for name, value in given.items() if value is not None)
        fusion = self._made.get(late)
        if fusion is None or fusion.is_stale():
            fusion = self._made[late] = Fusion(self._compiler, self._ops, late, self._device)
        fusion.check(given, trace)
        return fusion.stages
