"""`LogitsPipe`: a pipeline over (batch, vocabulary) arrays, which names its bad rows."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.ir.dtypes import widened
from polyfuse.logits.operators import SAMPLING, SelectRows, require_rows
from polyfuse.logits.types import INDICES, LOGITS, TensorType
from polyfuse.pipeline import Operator, Pipeline
from polyfuse.pipeline.pipelines import as_given, first_refused
from polyfuse.pipeline.stages import Stage
from polyfuse.pipeline.tracing import as_input, current_trace, require
from polyfuse.runtime.device_arrays import on_host


class LogitsPipe(Pipeline):
    """Sampling operators that run in order on rows of float32, float16 or bfloat16.

    >>> from polyfuse.logits import Sample, Softmax, Temperature, TopP
    >>> pipe = LogitsPipe([Temperature(), Softmax(), TopP(), Sample()])
    >>> pipe(np.float32([[0, 9, 1], [9, 0, 1]]), temperature=0.8, top_p=0.9, seed=1)
    array([1, 0], dtype=int32)
    """

    _family = SAMPLING
    _traced_functions = ()

    def __init__(
        self,
        ops: Iterable[Operator],
        input_type: TensorType | None = None,
        compile: bool = True,
        **options: Any,
    ) -> None:
        """The options are those of `Pipeline`."""
        super().__init__(ops, input_type, compile, **options)
        self._draws = self.output_type is INDICES
        if not self._draws:
            self._select = Stage(SelectRows(), self._device)
            self._names.add("indices")

    def __call__(
        self,
        array: Any,
        /,
        *,
        generator: Any = None,
        return_status: bool = False,
        **parameters: Any,
    ) -> Any:
        """Ids as int32, or else a float32 array. `generator=` is another name for `seed=`.

        With `return_status` a bad row raises nothing, and each row of the result has a status too.
        """
        trace = current_trace()
        x = as_input(trace, array)
        require_rows(tuple(x.shape))
        if widened(x.dtype).char != "f":
            raise ArgumentError(
                f"The input must be float32, float16 or bfloat16, not {x.dtype}. Convert it."
            )
        if generator is not None:
            if parameters.get("seed") is not None:
                raise ArgumentError("Pass seed= or generator=, not both.")
            parameters["seed"] = generator
        calls = self._calls(parameters, trace)
        last = calls[-1][1] if self._draws else self._select.arguments(parameters, trace)
        if (rows := last.get("indices")) is not None:
            require(trace, partial(_require_inside, x.shape[0]), rows)
        result, statuses = self._run(x, calls)
        if trace is None:
            statuses = list(map(on_host, statuses))
        if rows is not None:
            # A draw's status is by output row. An input row that is left out may hold anything.
            drawn = statuses[-1] if self._draws and statuses else None
            statuses = [status if status is drawn else status[rows] for status in statuses]
            if not self._draws:
                result = self._select.run(result, {"indices": rows})[0]
        given = as_given(result, array, parameters)
        if return_status:
            return given, as_given(_worst(statuses, result.shape[0]), array, {})
        if rows is None:
            require(trace, lambda x, *own: self._require_good(x, None, *own), x, *statuses)
        else:
            require(trace, self._require_good, x, rows, *statuses)
        return given

    def _require_good(self, x: Any, rows: Any, *statuses: Any) -> None:
        for status in statuses:
            if (row := first_refused(on_host(status))) is not None:
                raise self._bad_row(x, row if rows is None else on_host(rows)[row])

    def _bad_row(self, x: Any, number: int) -> ArgumentError:
        row, holds_logits = on_host(x)[number], self.input_type is LOGITS
        faults = {"NaN": np.isnan(row), "+inf": np.isposinf(row)}
        if not holds_logits:
            faults["a negative probability"] = row < 0
        for fault, places in faults.items():
            if places.any():
                return ArgumentError(f"Row {number} has {fault}, at token {places.argmax()}.")
        if not (row > (-np.inf if holds_logits else 0)).any():
            lacking = "finite logit" if holds_logits else "positive probability"
            return ArgumentError(f"Row {number} has no {lacking}, so no token is possible.")
        return ArgumentError(
            f"Row {number} is valid as given, but an operator refuses it, "
            "or leaves it with NaN, +inf or no possible token."
        )


def _require_inside(count: int, indices: Any) -> None:
    rows = on_host(indices)
    for place in np.flatnonzero(rows >= count)[:1]:
        raise ArgumentError(f"indices[{place}] is {rows[place]}, but the input has {count} rows.")


def _worst(statuses: list[Any], rows: int) -> Any:
    """For each row 0, or the lowest status that an operator gave it."""
    lowest = [status.min(tuple(range(1, status.ndim)), initial=0) for status in statuses]
    return reduce(np.minimum, lowest).astype(np.int32) if lowest else np.zeros(rows, np.int32)
