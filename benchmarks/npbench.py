"""NPBench's NumPy programs, unchanged, against its NumPy, Numba and DaCe versions.

`--npbench` takes the path of a checkout of github.com/spcl/npbench. Without it, nothing runs.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import polyfuse as pf
from benchmarks.comparison import Measurement, mean_row, measure
from benchmarks.harness import Options, Row, in_new_process
from benchmarks.npbench_programs import Program, names_in, outcome
from benchmarks.workload import OWN, Workload

_VERSIONS = {
    "NumPy": "numpy",
    "Numba": "numba_n",
    "parallel Numba": "numba_np",
    "Numba with prange": "numba_npr",
}
_MEAN_SPEEDUP, _LEAST_SPEEDUP, _WITHOUT_DACE = 1.3, 0.7, 2
_LEAST_STRICT, _MEDIAN_FIRST_CALL, _LONGEST_FIRST_CALL = 48, 3, 30


def _presets(options: Options) -> str:
    return "S" if options.quick else "SM"


def _prepared(program: Program, version: str | None, *arguments: Any) -> Callable[[], Any]:
    # Numba warns of the loops that stay serial, and polyfuse of a program that it can't compile.
    warnings.simplefilter("ignore")
    function = program.function(version) if version else pf.jit(program.function("numpy"))
    if hasattr(function, "enable_caching"):
        function.enable_caching()
    return partial(outcome, function, arguments)


def workloads(options: Options) -> list[Workload]:
    programs = [
        Program(options.npbench, name) for name in names_in(options.npbench) if options.npbench
    ]
    return [
        Workload(
            f"{program.name}, {preset}",
            partial(program.arguments, preset),
            {OWN: partial(_prepared, program, None)}
            | {n: partial(_prepared, program, x) for n, x in _VERSIONS.items() if program.has(x)},
            program.make_check,
            dtype="float64",
            in_place=True,
        )
        for preset in _presets(options)
        for program in programs
    ]


def _add_dace(found: Measurement, options: Options) -> None:
    name, preset = found.workload.name.split(", ")
    if not options.dace or not Program(options.npbench, name).has("dace"):
        return
    saved = Path(options.output, "npbench-dace", f"{name}-{preset}.json")
    if (options.resume or options.own) and saved.exists():
        answer = saved.read_text()
    else:
        cache = os.path.abspath(f"{options.peer_cache}/dace")
        command = [options.dace, "-m", f"{__name__}_dace", options.npbench, cache, name, preset]
        # It looks for its own CMake.
        path = os.pathsep.join([os.path.dirname(options.dace), os.environ["PATH"]])
        ran = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PATH": path}
        )
        answer = "null" if ran.returncode else ran.stdout
        if options.output:
            saved.parent.mkdir(exist_ok=True)
            saved.write_text(answer)
    if (seconds := json.loads(answer)) is None:
        found.missing["DaCe"] = "it failed"
    else:
        found.seconds["DaCe"] = [seconds]


def refused_when_strict(checkout: str) -> list[str]:
    refused = []
    for program in (Program(checkout, name) for name in names_in(checkout)):
        try:
            pf.jit(program.function("numpy"), strict=True)(*program.arguments("S"))
        except pf.TraceError as error:
            print(error, file=sys.stderr)
            refused.append(program.name)
    return refused


def _first_calls(measurements: list[Measurement]) -> Iterator[Row]:
    cold = {x.workload.name: x.cold_seconds for x in measurements if x.cold_seconds is not None}
    if cold:
        median, worst = statistics.median(cold.values()), max(cold, key=cold.__getitem__)
        yield Row(
            "first call with empty caches",
            f"median {median:.2f} s",
            "",
            f"longest {cold[worst]:.1f} s ({worst})",
            f"{_MEDIAN_FIRST_CALL} s, and at most {_LONGEST_FIRST_CALL} s",
            median <= _MEDIAN_FIRST_CALL and cold[worst] <= _LONGEST_FIRST_CALL,
        )


def rows(options: Options) -> Iterator[Row]:
    if not options.npbench:
        return
    measurements, peers = [], [*_VERSIONS, *["DaCe"] * bool(options.dace)]
    for found in measure(workloads, replace(options, opencl=False)):
        _add_dace(found, options)
        measurements.append(found)
        yield found.row(_LEAST_SPEEDUP, peers)
    for preset in _presets(options):
        own = [each for each in measurements if each.workload.name.endswith(preset)]
        title, names = (
            f"NPBench {preset}",
            "NumPy, Numba and DaCe" if options.dace else "NumPy and Numba",
        )
        baseline = f"the fastest of {names}"
        yield mean_row(title, own, _MEAN_SPEEDUP, baseline=baseline, least=_LEAST_SPEEDUP)
        baseline = "the fastest of NumPy and Numba"
        yield mean_row(title, own, _WITHOUT_DACE, list(_VERSIONS), baseline=baseline)
    yield from _first_calls(measurements)
    if not options.filter:
        total = len(names_in(options.npbench))
        refused = in_new_process(refused_when_strict, options.npbench)
        count, result = total - len(refused), f"all but {', '.join(refused) or 'none'}"
        yield Row(
            "compiled with strict=True",
            f"{count} of {total}",
            "",
            result,
            str(_LEAST_STRICT),
            count >= _LEAST_STRICT,
        )
