"""A list of operators as a function."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from polyfuse.autoschedule import as_target
from polyfuse.codegen.interface import Signature
from polyfuse.display.programs.explanation import explain
from polyfuse.display.programs.reports import CallReport
from polyfuse.errors import ArgumentError, CompileError, unknown_name
from polyfuse.ir.kernel import Kernel
from polyfuse.pipeline.compiler import Check, Compiler, FusionRule, as_operators
from polyfuse.pipeline.functions import FunctionOperator
from polyfuse.pipeline.fusions import Fusions
from polyfuse.pipeline.lowering import typed_for
from polyfuse.pipeline.operators import (
    OUTPUT,
    Operator,
    parameter_names,
    parameters_of,
    type_name,
    unfused,
)
from polyfuse.pipeline.parameters import accept_array
from polyfuse.pipeline.reports import report_of_stages
from polyfuse.pipeline.stages import Calls
from polyfuse.pipeline.tracing import as_input, current_trace, require
from polyfuse.runtime.device_arrays import OpenCLArray, for_caller, on_host
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.tensors import as_tensor, is_tensor, refusing_gradient, tracks_gradient
from polyfuse.tracing.tensors import TensorTracer
from polyfuse.tracing.trace import NeedsPython, Trace


class Pipeline:
    """Operators that run in order: `pipeline(array, **parameters)`.

    `ops` has them as they were checked, and `compiled_ops` as they run, a kernel each. With
    `compile=False` they are checked but not fused.
    """

    _family: Compiler | None = None
    _traced_functions: tuple[Any, ...] = ()

    def __init__(
        self,
        ops: Iterable[Operator],
        input_type: Hashable = None,
        compile: bool = True,
        *,
        custom_fusion_rules: Iterable[FusionRule] | None = None,
        custom_validity_checks: Iterable[Check] | None = None,
        compiler: Compiler | None = None,
        device: Any = None,
    ) -> None:
        custom, written = Compiler(), as_operators(ops)
        rules = _as_list(custom_fusion_rules, "custom_fusion_rules")
        checks = _as_list(custom_validity_checks, "custom_validity_checks")
        for rule in rules:
            custom.register_fusion_rule(rule)
        for check in checks:
            custom.register_validity_check(check)
        if not isinstance(compiler, Compiler | None):
            raise CompileError(f"compiler= takes a Compiler, not {compiler!r}.")
        whole = custom._joined([compiler, self._family, *(op.family for op in written)])
        checked = whole._check(written, input_type)
        self.ops = tuple(op._with(_positions=(n,)) for n, op in enumerate(checked))
        self._fusions = Fusions(whole if compile else None, self.ops, device)
        self.compiled_ops = tuple(stage.op for stage in self._fusions.first.stages)
        self._latest = self._fusions.first.stages
        """The stages of the latest call."""
        if device is not None:
            get_device(device)
        self._device, self._is_fused = device, compile
        options = {"custom_fusion_rules": rules, "custom_validity_checks": checks}
        self._remake = partial(
            type(self), written, input_type, compile, **options, compiler=compiler, device=device
        )
        # A rule may drop a parameter, and calls should not depend on the rules.
        self._names = parameter_names([*self.ops, *self.compiled_ops])
        functions = (op.function for op in self.ops if isinstance(op, FunctionOperator))
        self._traced_functions = tuple(functions)

    @property
    def input_type(self) -> Hashable:
        return self.ops[0].input_type

    @property
    def output_type(self) -> Hashable:
        return self.ops[-1].output_type

    def __call__(self, array: Any, /, **parameters: Any) -> Any:
        trace = current_trace()
        result, statuses = self._run(as_input(trace, array), self._calls(parameters, trace))
        require(trace, _require_accepted, *statuses)
        return as_given(result, array, parameters)

    def _run(self, x: Any, calls: Calls) -> tuple[Any, list[Any]]:
        """The result, and the statuses of all stages."""
        statuses: list[Any] = []
        self._latest = ran = []
        for whole, arguments in calls:
            for stage, own in whole.calls(x.shape, arguments):
                x, more = stage.run(x, own)
                statuses += more
                ran.append(stage)
        return x, statuses

    def _calls(
        self, parameters: Mapping[str, Any], trace: Trace | None = None, complete: bool = True
    ) -> Calls:
        for name in parameters:
            if name not in self._names:
                raise ArgumentError(unknown_name("parameter", name, self._names))
        stages = self._fusions.stages(parameters, trace)
        if trace is not None:
            self._note_unguarded(trace, [*self.ops, *(stage.op for stage in stages)], parameters)
        return [(stage, stage.arguments(parameters, trace, complete=complete)) for stage in stages]

    def _note_unguarded(self, trace: Trace, ops: list[Operator], given: Mapping[str, Any]) -> None:
        """A jitted function's guards see nothing inside a pipeline but its plain functions."""
        for each in parameters_of(ops):
            is_used = each.default is not None and given.get(each.name) is None
            if is_used and not each._is_repeatable(each.default):
                trace.differs(f"a pipeline holds {each.name}, which may change. Pass it instead.")
        for op in (op for op in unfused(ops) if isinstance(op, FunctionOperator)):
            if type(op.function) is not FunctionType or op.function not in self._traced_functions:
                raise trace.stop(NeedsPython(f"a pipeline's {op.name} is not a plain function"))

    def kernels(self, array: Any, /, target: Any = None, **parameters: Any) -> list[Kernel]:
        """The typed and scheduled kernels of a call, in order. Nothing runs.

        `target` is as for `autoschedule`. Each kernel's `x` is the `y` of the one before.
        """
        array, kernels = accept_array("array", array), []
        shape, dtype = tuple(array.shape), array.dtype
        target = as_target(self._device if target is None else target)
        for whole, arguments in self._calls(parameters, complete=False):
            for stage, own in whole.calls(shape, arguments):
                kernel, outputs, _ = typed_for(stage.kernel(shape, own), shape, dtype, own)
                shape, dtype = outputs[OUTPUT]
                kernels.append(stage.scheduler(kernel, Signature(), target))
        return kernels

    def explain(self) -> str:
        """The operators before and after fusion, with their types."""
        return f"Operators:\n{_listing(self.ops)}\nAfter fusion:\n{_listing(self.compiled_ops)}"

    def _report(self) -> CallReport:
        name, listing = type(self).__name__, _listing(self.ops)
        return report_of_stages(name, listing, self._latest, self._is_fused)

    def _repr_html_(self) -> str:
        return explain(self)._repr_html_()

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake, ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.ops)})"

    def __str__(self) -> str:
        return self.explain()


def compile_pipeline(
    ops: Iterable[Operator],
    custom_fusion_rules: Iterable[FusionRule] | None = None,
    custom_validity_checks: Iterable[Check] | None = None,
    *,
    input_type: Hashable = None,
    device: Any = None,
) -> Pipeline:
    """Check and fuse the operators. A custom rule wins over their own of the same priority."""
    return Pipeline(
        ops,
        input_type,
        custom_fusion_rules=custom_fusion_rules,
        custom_validity_checks=custom_validity_checks,
        device=device,
    )


def as_given(result: Any, array: Any, parameters: Mapping[str, Any]) -> Any:
    """A tensor for a tensor."""
    if type(array) is TensorTracer:
        return TensorTracer(result)
    result = for_caller(result)
    if not is_tensor(array) or isinstance(result, OpenCLArray):
        return result
    result = as_tensor(result)
    is_tracked = any(map(tracks_gradient, (array, *parameters.values())))
    return refusing_gradient(result) if is_tracked else result


def _require_accepted(*statuses: Any) -> None:
    for status in map(on_host, statuses):
        if (row := first_refused(status)) is not None:
            raise ArgumentError(
                f"An operator refuses row {row} of its input, with the status "
                f"{np.atleast_1d(status)[row].min()}."
            )


def first_refused(status: Any) -> int | None:
    """The first row with a negative status."""
    if status.size and status.flat[status.argmin()] < 0:
        return int(np.argwhere(np.atleast_1d(status) < 0)[0, 0])
    return None


def _as_list(items: Any, name: str) -> list[Any]:
    if not isinstance(items, Iterable | None):
        raise CompileError(f"{name} must be a list, not {items!r}.")
    return list(items or ())


def _listing(ops: Sequence[Operator]) -> str:
    return "\n".join(
        f"  {position}. {op!r}: {type_name(op.input_type)} -> {type_name(op.output_type)}"
        for position, op in enumerate(ops)
    )
