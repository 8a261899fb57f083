"""Small kernels that many tests share, and a comparison through the interpreter."""

import numpy as np

import polyfuse as pf
from polyfuse.analysis.inputs import random_arguments, small_sizes
from polyfuse.analysis.interpreter import interpret


def recurrence():
    return pf.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + 1")


def skewed():
    return pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<n-1}", "a[i,j] = a[i-1,j+1] + 1")


def stencil_in_place():
    return pf.make_kernel("{[i,j]: 1<=i,j<n-1}", "a[i,j] = a[i-1,j+1] + a[i+1,j-1]")


def five_point():
    return pf.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<m}",
        "y[i,j] = u[i,j+1] + u[i+2,j+1] + u[i+1,j] + u[i+1,j+2] - 4*u[i+1,j+1]",
    )


def matmul():
    return pf.make_kernel(
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])"
    )


def matmul_update():
    return pf.make_kernel(
        "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}", "c[i,j] = 0 \n c[i,j] = c[i,j] + a[i,k]*b[k,j]"
    )


def softmax():
    return pf.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<m}",
        """
        <> top = max(j, x[i,j])
        <> total = sum(j, exp(x[i,j] - top))
        y[i,j] = exp(x[i,j] - top) / total
        """,
    )


def sparse_rows():
    return pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: lo<=j<hi}"],
        """
        for i
            <> lo = start[i]
            <> hi = start[i+1]
            y[i] = sum(j, v[j])
        end
        """,
    )


def assert_same_results(original, transformed, extra=11):
    """Interpret both at small sizes, and at one that spans several blocks."""
    choices = small_sizes(original, transformed)
    if original.nest.assumptions.is_equal(transformed.nest.assumptions):
        choices.append({name: extra + number for number, name in enumerate(choices[0])})
    for sizes in choices:
        arguments = random_arguments(original, sizes)
        expected, found = interpret(original, **arguments), interpret(transformed, **arguments)
        assert expected.keys() == found.keys()
        for name, value in expected.items():
            np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-5, err_msg=str(sizes))


def loops_of(kernel, target):
    """The loops around the first of the deepest statements that write `target`."""
    return max((s.loops for s in kernel.nest.statements if s.writes == target), key=len)
