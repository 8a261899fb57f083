"""Finite elements, sparse matrices, particles and lattices: their rules, and their results."""

import copy
import re
from contextlib import nullcontext

import numpy as np
import pytest

import polyfuse as pf
from benchmarks.application_codes import CODES

RULES = {
    "spectral elements": "Elements",
    "conjugate gradients": "Iteration",
    "Lennard-Jones": "RowReduction",
    "lattice Boltzmann": "ColumnReduction",
    "assembly": "Scatter",
    "histogram": "Scatter",
}
CORES = pf.Target(cores=4)


def kernel_of(name):
    return pf.make_kernel(CODES[name].domains, CODES[name].instructions)


def arguments_of(name, size=100_000):
    return CODES[name].arguments(np.random.default_rng(0), size)


@pytest.mark.parametrize("name", CODES)
def test_both_forms_agree_with_python(name):
    expected = arguments_of(name)
    found = [copy.deepcopy(expected) for _ in range(2)]
    CODES[name].loops(**expected)
    pf.jit(kernel_of(name))(**found[0])
    pf.jit(CODES[name].loops, strict=True)(**found[1])
    for arguments in found:
        for key, value in expected.items():
            np.testing.assert_allclose(arguments[key], value, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(("name", "rule"), RULES.items())
def test_the_outer_loop_is_shared_among_the_cores(name, rule):
    text = pf.explain(pf.autoschedule(kernel_of(name), CORES))
    assert re.search(rf"{rule}(\(.*\))? applied", text) and "# g.0" in text


def test_a_solver_takes_three_passes_and_its_sparse_rows_no_vectors():
    listing = str(pf.autoschedule(kernel_of("conjugate gradients"), CORES))
    steps = listing[listing.index("for t in") :]
    assert steps.count("# g.0") == 3 and "ptr_i_1):\n" in steps


def test_elements_of_any_order():
    domains = "{[e,i,j,k,m]: 0<=e<n and 0<=i,j,k,m<p}"
    kernel = pf.make_kernel(domains, CODES["spectral elements"].instructions)
    automatic = pf.autoschedule(kernel, CORES)
    assert "Elements applied" in pf.explain(automatic)
    pf.auto_test_vs_ref(kernel, automatic, parameters={"n": 7, "p": 5}, vary_sizes=False)


def test_long_products_keep_their_tiles():
    text = """
    for e
      <> t[i,j] = sum(k, a[e,i,k] * b[k,j])
      y[e,p,q] = sum(r, t[p,r] * b[r,q])
    end
    """
    kernel = pf.make_kernel("{[e,i,j,k,p,q,r]: 0<=e<m and 0<=i,j,k,p,q,r<n}", text)
    assert "Elements declined: its inner loops may be" in pf.explain(pf.autoschedule(kernel, CORES))


@pytest.mark.parametrize(
    ("text", "ufunc"),
    [("h[ix[i]] += w[i]", np.add), ("h[ix[i]] = max(h[ix[i]], w[i])", np.maximum)],
)
def test_a_scatter_has_copies_only_where_they_pay(text, ufunc):
    kernel = pf.autoschedule(pf.make_kernel("{[i]: 0<=i<n}", text), CORES)
    compiled, rng = pf.compile(kernel), np.random.default_rng(0)
    for n, length in ((70_001, 50), (3, 50), (0, 5), (40_000, 10**6)):
        ix, w = rng.integers(1, length, n), rng.integers(-9, 9, n) / 4
        expected, h = np.full(length, -0.0), np.full(length, -0.0)
        ufunc.at(expected, ix, w)
        compiled(h=h, ix=ix, w=w)
        assert (h == expected).all() and np.signbit(h[0])
        assert compiled.plan(h=h, ix=ix, w=w).scratch_bytes < 10**6
    ix, h = np.arange(70_001) % 51, np.ones(50)
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        compiled(h=h, ix=ix, w=np.ones(len(ix)))
    assert (h == 1).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("h[ix[c,i]] += h[0]", "no array that it only accumulates"),
        ("h[ix[c,i]] += 1\nh[ix[c,i]] *= 2", "no array that it only accumulates"),
        ("h[ix[c,i]] = c", "no array that it only accumulates"),
        ("h[ix[c,i]] += 1\ny[c,i] = h[0]", "no array that it only accumulates"),
    ],
)
def test_only_what_commutes_gets_copies(text, message):
    with pytest.raises(pf.TransformError, match=message):
        pf.privatize_scatter(pf.make_kernel("{[c,i]: 0<=c<2 and 0<=i<n}", text), "c")


def test_copies_need_a_short_loop_and_terms_that_are_not_truncated():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "h[ix[i]] += w[i]")
    with pytest.raises(pf.TransformError, match="constant length"):
        pf.privatize_scatter(kernel, "i")
    copied = pf.compile(pf.privatize_scatter(pf.chunk_iname(kernel, "i", 2), "i_outer"))
    with pytest.raises(pf.ArgumentError, match="privatize_scatter"):
        copied(h=np.zeros(2, int), ix=np.zeros(4, int), w=np.full(4, 0.5))


@pytest.mark.parametrize("tags", [{}, {"j": "vec"}, {"i": "g.0", "j": "vec"}])
def test_the_checks_of_a_sparse_row_are_made_once(tags):
    text = "for i,j\n if v[j] > 0\n <> t = 1 / v[j]\n y[i] += t * x[col[j]]\n end\n end"
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and ptr[i]<=j<ptr[i+1]}", text)
    compiled = pf.compile(pf.tag_inames(kernel, tags) if tags else kernel)
    v, col, x = np.tile([2.0, -1, 4], 10), np.arange(30) % 7, np.arange(7.0)
    terms, y = np.where(v > 0, x[col] / v, 0), np.zeros(3)
    compiled(ptr=np.array([0, 2, 2, 29]), v=v, col=col, x=x, y=y)
    assert list(y) == [terms[:2].sum(), 0, terms[2:29].sum()]
    for ptr, bad in (([0, 2, 2, 31], col), ([-1, 2, 2, 29], col), ([0, 2, 2, 29], col + 1)):
        with pytest.raises(pf.ArgumentError, match="out of bounds"):
            compiled(ptr=np.array(ptr), v=v, col=bad, x=x, y=y)
    # An index that only the condition keeps out of use is no error.
    compiled(ptr=np.array([0, 0, 0, 30]), v=v, col=np.where(v > 0, col, -5), x=x, y=y)


def test_a_periodic_index_is_checked_against_its_array():
    kernel = pf.jit(pf.make_kernel("{[j]: 0<=j<m}", "y[j] = x[(j+1) % m]"))
    assert list(kernel(x=np.arange(50.0), m=40)) == [*range(1, 40), 0]
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        kernel(x=np.arange(39.0), m=40)


@pytest.mark.parametrize(("length", "is_legal"), [("n", True), ("n + 1", False), ("3*n", False)])
def test_periodic_stores_are_parallel_unless_they_overlap(length, is_legal):
    kernel = pf.make_kernel(f"{{[i]: 0<=i<{length} and n > 0}}", "y[(i+1) % n] = x[i]")
    with nullcontext() if is_legal else pytest.raises(pf.IllegalTransform):
        pf.tag_inames(kernel, "i:g.0")


def test_nested_choices_among_loads_stay_short():
    text = "y[i] = x[ix[i]]"
    for n in range(1, 5):
        text = f"y[i] = x[ix[i] + {n}] if x[ix[i] - {n}] > 0 else ({text[7:]})"
    kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<n}", text), {"x": "f8", "ix": "i8"})
    x, ix = np.cos(np.arange(40.0)), np.arange(6, 30)
    assert (
        pf.compile(pf.tag_inames(kernel, "i:vec"))(x=x, ix=ix) == pf.compile(kernel)(x=x, ix=ix)
    ).all()


def test_a_scatter_through_lists_of_any_length():
    text = "for i,k\n <> j = near[i,k]\n f[i] += x[j]\n f[j] -= x[i]\n end"
    kernel = pf.make_kernel("{[i,k]: 0<=i<n and 0<=k<count[i]}", text)
    chunked = pf.compile(pf.chunk_iname(kernel, "i", 3))
    near, count, x = np.arange(21).reshape(7, 3) % 7, np.arange(7) % 4, np.arange(7.0) ** 2
    arguments = {"near": near, "count": count, "x": x}
    expected = pf.compile(kernel)(**arguments, f=np.zeros(7))
    assert expected.any() and (chunked(**arguments, f=np.zeros(7)) == expected).all()


def test_a_periodic_array_has_the_length_of_its_other_accesses():
    kernel = pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[(i+1) % n] - x[i]"))
    assert list(kernel(x=np.array([1.0, 4, 9]))) == [3, 5, -8]


def test_a_large_target_is_shared_among_owners_in_the_written_order():
    kernel = kernel_of("assembly")
    scheduled = pf.autoschedule(kernel, CORES)
    assert "partition_scatter" in str(scheduled.steps)
    rng = np.random.default_rng(0)
    cells, nodes = rng.integers(0, 9000, (3000, 4)) * 7, 63_000
    arguments = {"cells": cells, "K": rng.random((3000, 4, 4)), "u": rng.random(nodes)}
    expected = pf.compile(kernel)(**arguments, out=np.ones(nodes))
    assert (pf.compile(scheduled)(**arguments, out=np.ones(nodes)) == expected).all()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("for i\n h[ix[i]] += 1\n y[i] += 1\n end", "each owner would do again"),
        ("for i\n if i == 0\n <> t = 0\n end\n t = t + 1\n h[ix[i]] += t\n end", "may carry 't'"),
        ("h[ix[i]] = i", "only accumulates"),
    ],
)
def test_owners_repeat_only_what_they_keep_to_themselves(text, message):
    with pytest.raises(pf.TransformError, match=message):
        pf.partition_scatter(pf.make_kernel("{[i]: 0<=i<n}", text), "i", 2)


def test_owners_check_every_index():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "h[ix[i] - 1] += 1")
    owned = pf.compile(pf.tag_inames(pf.partition_scatter(kernel, "i", 3, 2), "i_owner:g.0"))
    assert list(owned(h=np.zeros(9), ix=np.arange(18, dtype="u1") % 9 + 1)) == [2] * 9
    for bad in (0, 10, 255):
        with pytest.raises(pf.ArgumentError, match="out of bounds"):
            owned(h=np.zeros(9), ix=np.array([1, bad], "u1"))


def test_the_copies_of_a_temporary_keep_its_type():
    text = "<> h[b] = 0\n h[ix[c,i]] += 1\n y[a] = h[a]"
    kernel = pf.make_kernel("{[b,c,i,a]: 0<=a,b<3 and 0<=c<2 and 0<=i<n}", text)
    found = pf.compile(pf.privatize_scatter(kernel, "c"))(ix=np.array([[0, 2], [2, 2]]))
    assert list(found) == [1, 0, 3] and found.dtype.kind == "i"
