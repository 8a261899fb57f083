"""Times DaCe's version of a program in the three forms that NPBench builds, and prints JSON.

DaCe needs an older NumPy, so this runs in an interpreter of its own:

    python -m benchmarks.npbench_dace CHECKOUT CACHE PROGRAM [PRESET]

Without a preset, it only builds.
"""

from __future__ import annotations

import copy
import json
import statistics
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import dace
import numpy as np
from dace.sdfg.utils import load_precompiled_sdfg
from dace.transformation.auto.auto_optimize import auto_optimize
from dace.transformation.dataflow import MapCollapse, MapFusion
from dace.transformation.interstate import LoopToMap

from benchmarks.npbench_programs import Program, outcome

_SECONDS = 0.4


def _fused(graph: Any) -> None:
    graph.apply_transformations_repeated([MapFusion])
    graph.simplify()


def _parallel(graph: Any) -> None:
    _fused(graph)
    while graph.apply_transformations_repeated([LoopToMap, MapCollapse]):
        graph.simplify()
    graph.apply_transformations_repeated([MapFusion])


_FORMS = {
    "auto": lambda graph: auto_optimize(graph, dace.DeviceType.CPU),
    "parallel": _parallel,
    "fused": _fused,
}


def _built(program: Program, cache: Path) -> Iterator[Path]:
    """A form that fails to build leaves a folder without a library, and is not tried again."""
    parsed = None
    for form, optimise in _FORMS.items():
        if not (folder := cache / f"{program.name}_{form}").exists():
            folder.mkdir(parents=True)
            try:
                parsed = parsed or program.function("dace").to_sdfg(simplify=True)
                graph = copy.deepcopy(parsed)
                graph.name, graph.build_folder = folder.name, str(folder)
                optimise(graph)
                graph.compile()
            except Exception:
                traceback.print_exc(1)
        if any(folder.glob(f"build/lib{folder.name}.*")):
            yield folder


def _seconds(folder: Path, program: Program, values: dict[str, Any], check: Any) -> float:
    compiled, names = load_precompiled_sdfg(str(folder)), program.parameters
    sizes = {name: value for name, value in values.items() if name in compiled.sdfg.arglist()}
    samples: list[float] = []

    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = compiled(**sizes | dict(zip(names, arguments)))
        samples.append(time.perf_counter() - start)
        return result

    arguments = copy.deepcopy([values[name] for name in names])
    check(outcome(call, arguments))
    deadline = time.perf_counter() + _SECONDS
    while len(samples) < 2 or time.perf_counter() < deadline:
        for name, array in zip(names, arguments):
            if isinstance(array, np.ndarray):
                array[...] = values[name]
        call(*arguments)
    return statistics.median(samples[1:])


def main(checkout: str, cache: str, name: str, preset: str = "") -> None:
    dace.Config.set("library", "blas", "default_implementation", value="OpenBLAS")
    program, times = Program(checkout, name), []
    with redirect_stdout(sys.stderr):
        folders = list(_built(program, Path(cache)))
        if preset and folders:
            values = program.values(preset)
            check = program.make_check(*map(values.get, program.parameters))
            for folder in folders:
                try:
                    times.append(_seconds(folder, program, values, check))
                except Exception:
                    traceback.print_exc(1)
    print(json.dumps(min(times, default=None)))


if __name__ == "__main__":
    main(*sys.argv[1:])
