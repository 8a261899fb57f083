"""Kernels that the tests share, so that each is built once."""

import itertools

import polyfuse as pf

VECTOR, MATRIX = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<m and 0<=j<n}"
SCALE = pf.make_kernel(VECTOR, "y[i] = s*x[i]", name="scale")
ADD = pf.make_kernel(VECTOR, "y[i] = y[i] + x[i]", name="add")
DOUBLE = pf.make_kernel(MATRIX, "y[i,j] = 2*x[i,j]", name="double")
LAYER = pf.make_kernel(
    "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}",
    "y[i,j] = max(sum(k, x[i,k]*w[k,j]) + b[j], 0)",
    name="layer",
)
TILES = "{[i,j] -> [floor(i/3), floor(j/4), i mod 3, j mod 4]}"


def chain(kernel, count, devices=(None,), **numbers):
    """Calls that lead from x to y. They take the devices in turn."""
    names = ["x", *(f"t{n}" for n in range(1, count)), "y"]
    return [
        pf.Call(kernel, x=x, y=y, device=devices[n % len(devices)], **numbers)
        for n, (x, y) in enumerate(itertools.pairwise(names))
    ]


def kinds(plan):
    return " ".join(step.kind for step in plan.steps)
