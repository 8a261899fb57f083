"""`pf.jit` of pytato's kernels, against loopy's code for them as they are.

It needs pytato: python -m benchmarks.pytato_kernels [--explain] [pattern]
"""

from __future__ import annotations

import argparse
import re
import statistics
import warnings
from typing import Any

import numpy as np
import pyopencl.array as cl_array

import polyfuse as pf
from benchmarks.harness import in_new_process
from polyfuse.formatting import format_seconds
from polyfuse.runtime.devices import get_device
from polyfuse.testing.timing import time_calls

TARGET = 3


def five_point(xp: Any, u: Any) -> Any:
    return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]


def periodic(xp: Any, u: Any) -> Any:
    return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u


def advection(xp: Any, u: Any, stiffness: Any, lift: Any) -> Any:
    """The right-hand side of a discontinuous Galerkin method with upwind fluxes, in 1-D."""
    flux = xp.stack((xp.roll(u[:, -1], 1, 0), -u[:, -1]), axis=1)
    return xp.einsum("ij,ej->ei", stiffness, u) + xp.einsum("if,ef->ei", lift, flux)


def contraction(spec: str) -> Any:
    return lambda xp, *operands: xp.einsum(spec, *operands)


WORKLOADS: dict[str, tuple[Any, list[tuple[int, ...]]]] = {
    "stencil, five points": (five_point, [(1000, 1000)]),
    "stencil, periodic": (periodic, [(1000, 1000)]),
    "stencil, DG advection": (advection, [(50_000, 8), (8, 8), (8, 2)]),
    "einsum ij,ij->ij": (contraction("ij,ij->ij"), [(1000, 1000)] * 2),
    "einsum ij,j->i": (contraction("ij,j->i"), [(1000, 1000), (1000,)]),
    "einsum ij,jk->ik": (contraction("ij,jk->ik"), [(400, 400)] * 2),
    "einsum bij,bjk->bik": (contraction("bij,bjk->bik"), [(50, 64, 64)] * 2),
    "reduction sum(x)": (lambda xp, x: xp.sum(x), [(1000, 1000)]),
    "reduction amax(x, 0)": (lambda xp, x: xp.amax(x, 0), [(1000, 1000)]),
    "reduction sum(x.T @ x)": (lambda xp, x: xp.sum(x.T @ x), [(600, 300)]),
    "reduction amax(x.T @ x, 1)": (lambda xp, x: xp.amax(x.T @ x, 1), [(600, 300)]),
}


def problem(name: str) -> tuple[Any, dict[str, Any], Any]:
    """Pytato's translation unit, its arguments, and NumPy's result."""
    import pytato as pt

    function, shapes = WORKLOADS[name]
    generator = np.random.default_rng(0)
    arrays = {f"x{n}": generator.random(shape) for n, shape in enumerate(shapes)}
    inputs = (pt.make_placeholder(n, array.shape, array.dtype) for n, array in arrays.items())
    graph = pt.transform.deduplicate(pt.make_dict_of_named_arrays({"y": function(pt, *inputs)}))
    return pt.generate_loopy(graph).program, arrays, function(np, *arrays.values())


def seconds(name: str, runner: str) -> float:
    """Loopy's arrays are on the device already. Neither side allocates its result."""
    warnings.simplefilter("ignore")
    unit, arrays, expected = problem(name)
    arrays["y"] = np.zeros_like(expected)
    if runner == "polyfuse":
        run = pf.jit(unit)
        np.testing.assert_allclose(run(**arrays), expected, atol=1e-9)
        return time_calls(lambda: run(**arrays)).median
    queue = get_device("cpu").queue
    run = unit.executor(queue.context)
    resident = {name: cl_array.to_device(queue, array) for name, array in arrays.items()}
    np.testing.assert_allclose(run(queue, **resident)[1]["y"].get(), expected, atol=1e-9)
    return time_calls(lambda: run(queue, **resident)[0].wait()).median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="picks workloads by name")
    parser.add_argument(
        "--explain", action="store_true", help="show the schedules, and time nothing"
    )
    options, ratios = parser.parse_args(), []
    for name in (name for name in WORKLOADS if re.search(options.pattern, name)):
        if options.explain:
            unit, arrays, expected = problem(name)
            np.testing.assert_allclose((run := pf.jit(unit))(**arrays), expected, atol=1e-9)
            print(f"# {name}\n{run.variant(**arrays).kernel}\n")
            continue
        own, plain = (in_new_process(seconds, name, runner) for runner in ("polyfuse", "loopy"))
        ratios.append(plain / own)
        print(f"{name:28}{format_seconds(own):>10}{format_seconds(plain):>10}{ratios[-1]:8.1f}x")
    if ratios:
        print(f"Geometric mean {statistics.geometric_mean(ratios):.1f}x. The target is {TARGET}x.")


if __name__ == "__main__":
    # Under its own name, so that a new process can import `seconds`.
    from benchmarks import pytato_kernels

    pytato_kernels.main()
