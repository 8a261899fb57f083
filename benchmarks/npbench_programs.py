"""The programs of a checkout of NPBench, their arguments, and the check of their results.

DaCe's interpreter imports this too, so it needs only NumPy.
"""

from __future__ import annotations

import copy
import importlib
import json
import sys
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

_RELATIVE, _ABSOLUTE = 1e-5, 1e-8
"""NPBench's own default tolerances."""
_SENSITIVITY = 100
_LARGE_BYTES = 16 << 20


class Program:
    def __init__(self, checkout: str, name: str) -> None:
        self.name = name
        self._info = json.loads(Path(checkout, "bench_info", f"{name}.json").read_text())[
            "benchmark"
        ]
        folder = Path("npbench", "benchmarks", self._info["relative_path"])
        self._path = Path(checkout, folder, self._info["module_name"])
        self._module = ".".join([*folder.parts, self._info["module_name"]])
        if checkout not in sys.path:
            sys.path.append(checkout)

    def has(self, version: str) -> bool:
        return Path(f"{self._path}_{version}.py").exists()

    def function(self, version: str) -> Any:
        members = vars(importlib.import_module(f"{self._module}_{version}"))
        # One of Numba's versions has kept an older name.
        return members.get(self._info["func_name"]) or members["nopython_mode"]

    def values(self, preset: str) -> dict[str, Any]:
        """The preset's sizes, and all that is initialised from them."""
        values = dict(self._info["parameters"][preset])
        if start := self._info.get("init"):
            initialise = getattr(importlib.import_module(self._module), start["func_name"])
            made, names = (
                initialise(*(values[x] for x in start["input_args"])),
                start["output_args"],
            )
            values.update(zip(names, made if len(names) > 1 else [made]))
        return values

    @property
    def parameters(self) -> list[str]:
        return list(self._info["input_args"])

    def arguments(self, preset: str) -> list[Any]:
        return list(map(self.values(preset).get, self.parameters))

    def make_check(self, *arguments: Any) -> Callable[[Any], None]:
        """It takes what `outcome` gives.

        A chaotic program may differ by a multiple of what one ulp in its inputs does to NumPy's.
        """
        function = self.function("numpy")
        expected = outcome(function, copy.deepcopy(arguments))
        nudged = outcome(function, [_nudged(each) for each in arguments])
        inputs = {_checksum(each) for each in arguments if isinstance(each, np.ndarray)}
        return partial(_check_all, [_expectation(*pair, inputs) for pair in zip(expected, nudged)])


def names_in(checkout: str) -> list[str]:
    return sorted(path.stem for path in Path(checkout, "bench_info").glob("*.json"))


def outcome(function: Callable[..., Any], arguments: Sequence[Any]) -> list[Any]:
    """Every result, and every array argument afterwards."""
    result = function(*arguments)
    results = [] if result is None else result if isinstance(result, tuple) else [result]
    arrays = [each for each in arguments if isinstance(each, np.ndarray)]
    # Some versions return an argument where others don't.
    return [*(x for x in results if not any(x is each for each in arrays)), *arrays]


def _nudged(value: Any) -> Any:
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return copy.deepcopy(value)
    signs = np.resize(np.array([1, -1, 0, 1, 0, -1, -1], value.dtype), value.shape)
    return value + value * np.finfo(value.dtype).eps * signs


def _largest(values: Any) -> float:
    return float(np.max(np.abs(values), initial=0, where=np.isfinite(values)))


def _checksum(value: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(value))


def _expectation(wanted: Any, nudged: Any, inputs: set[int]) -> Callable[[Any], bool]:
    """An argument that is only read may take gigabytes, so no copy of it is kept."""
    if np.asarray(wanted).nbytes > _LARGE_BYTES and (checksum := _checksum(wanted)) in inputs:
        return partial(_has_checksum, checksum)
    spread = _largest(wanted - nudged) if np.asarray(wanted).dtype.kind in "fc" else 0
    return partial(_is_close, wanted, _ABSOLUTE * _largest(wanted) + _SENSITIVITY * spread)


def _has_checksum(checksum: int, value: Any) -> bool:
    return _checksum(value) == checksum


def _is_close(wanted: Any, absolute: float, value: Any) -> bool:
    return np.allclose(np.reshape(value, np.shape(wanted)), wanted, _RELATIVE, absolute, True)


def _check_all(expectations: Sequence[Callable[[Any], bool]], found: Sequence[Any]) -> None:
    assert len(found) == len(expectations)
    assert all(is_met(value) for is_met, value in zip(expectations, found))
