import pytest

import polyfuse as pf
from polyfuse.analysis.contractions import find_contractions, is_rectangular
from polyfuse.ir.listing import show

CUBE = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}"


def found_in(body, domain=CUBE, **options):
    return find_contractions(pf.make_kernel(domain, body).nest, **options)


@pytest.mark.parametrize(
    ("spec", "roles"),
    [
        ("ik,kj->ij", " i j k"),
        ("ki,jk->ji", " j i k"),
        ("bik,bkj->bij", "b i j k"),
        ("aikl,lkjc->aijc", " ai jc kl"),
        ("ik,k->i", " i  k"),
        ("k,kj->j", " j  k"),
        ("bik,bk->bi", "b i  k"),
    ],
)
def test_loops_get_their_roles_from_the_operands_that_use_them(spec, roles):
    (found,) = find_contractions(pf.make_einsum(spec, "x,y").nest)
    assert " ".join(map("".join, (found.batch, found.rows, found.columns, found.depth))) == roles


@pytest.mark.parametrize(
    ("body", "operation", "left", "right"),
    [
        ("c[i,j] = c[i,j] + alpha*a[i,k]*b[k,j]", "sum", ["alpha*a[i, k]"], ["b[k, j]"]),
        ("c[i,j] = min(k, a[i,k] + exp(b[k,j]))", "min", ["a[i, k]"], ["exp(b[k, j])"]),
        ("<> d = a[i,k] - b[j,k] \n c[i,j] = c[i,j] + d*d", "sum", ["a[i, k]"], ["b[j, k]"]),
    ],
)
def test_operands_are_the_largest_parts_on_one_side(body, operation, left, right):
    (found,) = found_in(body)
    assert found.operation.name == operation
    assert [list(map(show, side)) for side in (found.left, found.right)] == [left, right]
    assert show(found.result) == "c[i, j]"
    assert is_rectangular(found)


@pytest.mark.parametrize(
    "body",
    [
        "c[i,j] = sum(k, a[i,j,k]*b[i,j,k])",
        "c[i,j] = sum(k, a[i,j,k])",
        "c[i,j,k] = a[i,k]*b[k,j]",
        "c[i,j] = c[i,j] + a[i,k]*b[k,j] \n d[i,j,k] = c[i,j]",
    ],
)
def test_nests_without_reuse_or_with_visible_partial_sums_are_not_contractions(body):
    assert found_in(body) == []


def test_an_outer_loop_is_only_ever_a_batch_loop():
    (found,) = found_in("c[i,j] = sum(k, a[i,k]*b[k,j])", outer=["i"])
    assert (found.batch, found.rows, found.columns) == (("i",), ("j",), ())


def test_triangular_bounds_are_reported():
    (found,) = found_in("c[i,j] = sum(k, a[i,k]*a[j,k])", "{[i,j,k]: 0<=j<=i<n and 0<=k<p}")
    assert not is_rectangular(found)
