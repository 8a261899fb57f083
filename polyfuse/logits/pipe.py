"""`LogitsPipe`: a pipeline over (batch, vocabulary) arrays, which names its bad rows."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.logits.operators import SAMPLING, SelectRows, require_rows
from polyfuse.logits.types import INDICES, LOGITS, TensorType
from polyfuse.pipeline import Operator, Pipeline
from polyfuse.pipeline.parameters import accept_array, on_host
from polyfuse.pipeline.pipelines import first_refused
from polyfuse.pipeline.stages import Stage


class LogitsPipe(Pipeline):
    """Sampling operators that run in order on float32 or float16 rows.

    >>> from polyfuse.logits import Sample, Softmax, Temperature, TopP
    >>> pipe = LogitsPipe([Temperature(), Softmax(), TopP(), Sample()])
    >>> pipe(np.float32([[0, 9, 1], [9, 0, 1]]), temperature=0.8, top_p=0.9, seed=1)
    array([1, 0], dtype=int32)
    """

    _family = SAMPLING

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

    def __call__(self, array: Any, /, *, generator: Any = None, **parameters: Any) -> Any:
        """Ids as int32, or else a float32 array. `generator=` is another name for `seed=`."""
        x = accept_array("array", array)
        require_rows(tuple(x.shape))
        if x.dtype.char not in "fe":
            raise ArgumentError(f"The input must be float32 or float16, not {x.dtype}. Convert it.")
        if generator is not None:
            if parameters.get("seed") is not None:
                raise ArgumentError("Pass seed= or generator=, not both.")
            parameters["seed"] = generator
        calls = self._calls(parameters)
        rows = (calls[-1][1] if self._draws else self._select.arguments(parameters)).get("indices")
        if rows is not None:
            for place in np.flatnonzero(rows >= x.shape[0])[:1]:
                raise ArgumentError(
                    f"indices[{place}] is {rows[place]}, but the input has {x.shape[0]} rows."
                )
        result, statuses = self._run(x, calls)
        for status in statuses:
            # A draw's status is by output row. An input row that is left out may hold anything.
            is_by_output = rows is None or (self._draws and status is statuses[-1])
            if (row := first_refused(status if is_by_output else status[rows])) is not None:
                raise self._bad_row(x, row if rows is None else rows[row])
        if rows is not None and not self._draws:
            return self._select.run(result, {"indices": rows})[0]
        return result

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
