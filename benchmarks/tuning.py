"""40 trials of `pf.tune` beside an exhaustive search of more than 200 points.

The exhaustive search builds every point, which takes minutes. With `--cache`, its ranking is kept,
and later runs time only its best points again. Delete the folder's `tuning` to repeat it.
`python -m benchmarks.tuning DIR` makes just the builds, which need no quiet machine.
"""

from __future__ import annotations

import json
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import polyfuse as pf
from benchmarks.harness import Options, Row
from polyfuse.formatting import format_seconds
from polyfuse.program.winners.digests import digest
from polyfuse.runtime.cache import key_for
from polyfuse.transform import tile_contraction
from polyfuse.tune.digests import code_digest

TRIALS, TARGET = 40, 1.05
_SURVIVORS = (32, 8)
"""The exhaustive search times all the points, and then the best of them again, twice."""


@pf.recipe(
    tile=[(8, 8), (6, 16), (4, 24)],
    rows=[48, 168, 504],
    columns=[48, 96, 192, 384, 768],
    depth=[32, 64, 128, 256, 512],
)
def blocked_matmul(knl, tile, rows, columns, depth):
    return tile_contraction(knl, "i,j,k", tile, (rows, columns, depth), left="in place")


@pf.recipe(
    rows=[32, 4, 8, 16, 64, 128],
    columns=[128, 32, 64, 256, 1024, 4096],
    together=[1, 2, 4],
    order=["i_outer,j_outer", "j_outer,i_outer"],
)
def tiled_stencil(knl, rows, columns, together, order):
    knl = pf.tile(knl, "i,j", (rows, columns), separate=False)
    if together > 1:
        knl = pf.unroll_and_jam(knl, "i_inner", together, separate=False)
    slow, fast = order.split(",")
    return pf.tag_inames(knl, {slow: "g.1", fast: "g.0", "j_inner": "vec"})


def _laplacian(u):
    """Of fourth order."""
    along_i = 16 * (u[1:-3] + u[3:-1]) - u[:-4] - u[4:]
    along_j = 16 * (u[:, 1:-3] + u[:, 3:-1]) - u[:, :-4] - u[:, 4:]
    return along_i[:, 2:-2] + along_j[2:-2] - 60 * u[2:-2, 2:-2]


@dataclass(frozen=True)
class _Case:
    name: str
    kernel: pf.Kernel
    recipe: Any
    reference: Callable[..., np.ndarray]
    inputs: Mapping[str, np.ndarray]
    output: Mapping[str, np.ndarray]

    @property
    def arguments(self) -> dict[str, np.ndarray]:
        return {**self.inputs, **self.output}


def _cases() -> Iterator[_Case]:
    def random(*shape: int) -> np.ndarray:
        return np.random.default_rng(shape).random(shape, np.float32)

    def typed(*source: str, name: str, arrays: str) -> pf.Kernel:
        return pf.add_dtypes(pf.make_kernel(*source, name=name), {arrays: np.float32})

    matmul = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])"
    yield _Case(
        "matmul 700x650x600",
        typed(*matmul, name="matmul", arrays="a,b,c"),
        blocked_matmul,
        lambda a, b: a @ b,
        {"a": random(700, 600), "b": random(600, 650)},
        {"c": random(700, 650)},
    )
    stencil = (
        "{[i,j]: 0<=i<n and 0<=j<m}",
        "y[i,j] = 16*(u[i+1,j+2] + u[i+3,j+2] + u[i+2,j+1] + u[i+2,j+3])"
        " - u[i,j+2] - u[i+4,j+2] - u[i+2,j] - u[i+2,j+4] - 60*u[i+2,j+2]",
    )
    yield _Case(
        "9-point stencil 500x3000",
        typed(*stencil, name="stencil", arrays="u,y"),
        tiled_stencil,
        _laplacian,
        {"u": random(504, 3004)},
        {"y": random(500, 3000)},
    )


def _built(case: _Case, values: Mapping[str, Any], folder: Path) -> Any:
    """The point, compiled. It is checked when it is first made."""
    path = folder / f"{key_for(code_digest(case.kernel, case.recipe, values))}.pickle"
    if path.exists():
        return pf.compile(pickle.loads(path.read_bytes()))
    compiled = pf.compile(case.recipe(case.kernel, **values))
    expected = case.reference(**case.inputs)
    np.testing.assert_allclose(compiled(**case.inputs), expected, rtol=1e-4, atol=1e-4)
    path.write_bytes(pickle.dumps(compiled.kernel))
    return compiled


def _race(case: _Case, contenders: Sequence[Any], rounds: int) -> list[float]:
    """The time of each compiled kernel, from calls in turns, less the machine's drift."""
    arguments, samples = case.arguments, np.zeros((rounds, len(contenders)))
    generator = np.random.default_rng(0)
    for compiled in contenders:
        compiled(**arguments)
    for turn in samples:
        for number in generator.permutation(len(contenders)):
            start = perf_counter()
            contenders[number](**arguments)
            turn[number] = perf_counter() - start
    typical = np.exp(np.log(samples).mean(axis=1, keepdims=True))
    return (np.median(samples / typical, axis=0) * np.median(typical)).tolist()


def _exhaustive(case: _Case, folder: Path) -> list[dict[str, Any]]:
    """The best few points. It shares no code with the search that it is compared to."""
    points = list(case.recipe.space())
    path = folder / f"{case.name} {digest(repr(points))}.json"
    if not path.exists():
        compiled = [_built(case, values, folder) for values in points]
        times = _race(case, compiled, 9)
        ranking = sorted(range(len(points)), key=times.__getitem__)
        for count in _SURVIVORS:
            again = _race(case, [compiled[number] for number in ranking[:count]], 800 // count)
            ranking[:count] = [number for _, number in sorted(zip(again, ranking))]
        path.write_text(json.dumps({"ranking": ranking, "seconds": times}))
    return [points[n] for n in json.loads(path.read_text())["ranking"][: _SURVIVORS[-1]]]


def _row(case: _Case, folder: Path, seeds: int) -> Row:
    leaders = [pf.compile(case.recipe(case.kernel, **v)) for v in _exhaustive(case, folder)]
    search = {"reference": case.reference, "resume": False}
    results = [
        pf.tune(case.kernel, case.recipe, case.arguments, TRIALS, seed=seed, **search)
        for seed in range(seeds)
    ]
    # The least of several noisy times would flatter it, so it is chosen first and then timed.
    best = leaders[int(np.argmin(_race(case, leaders, 60)))]
    default = pf.compile(case.recipe(case.kernel))
    tuned = [default if r.values == case.recipe.defaults else pf.compile(r.best) for r in results]
    contenders = list(dict.fromkeys([best, default, *tuned]))
    times = dict(zip(contenders, _race(case, contenders, 200)))
    worst = max(times[each] for each in tuned)
    gap, gain = worst / times[best], times[default] / worst
    size = len(list(case.recipe.space()))
    return Row(
        f"{case.name}, {TRIALS} trials of {size} points, worst of {seeds} seeds",
        format_seconds(worst),
        f"exhaustive {format_seconds(times[best])}, default {format_seconds(times[default])}",
        f"{gap:.3f}x the exhaustive time, {gain:.2f}x the default's speed",
        f"{TARGET}x or less, and no slower than the default",
        gap <= TARGET and gain >= 1,
        {"gaps": [times[each] / times[best] for each in tuned], "gain": gain},
    )


def rows(options: Options) -> Iterator[Row]:
    if options.quick:
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.cache or scratch, "tuning")
        folder.mkdir(parents=True, exist_ok=True)
        for case in _cases():
            if options.wants(case.name):
                yield _row(case, folder, options.rounds)


def _build_all(cache: str) -> None:
    os.environ["POLYFUSE_CACHE_DIR"] = cache
    folder = Path(cache, "tuning")
    folder.mkdir(parents=True, exist_ok=True)
    for case in _cases():
        for values in case.recipe.space():
            _built(case, values, folder)(**case.arguments)


if __name__ == "__main__":
    _build_all(*sys.argv[1:])
