"""A write under a condition on data is the source of the reads under the same condition."""

import pytest

import polyfuse as pf

DOMAINS = ["{[i,j,k]: 0<=i<n and 0<=j,k<4}", "{[r]: 0<=r<count}", "{[s]: 0<=s<count + 1}"]


def parallel(body):
    kernel = pf.make_kernel(DOMAINS, f"for i \n {body} \n end", seq_dependencies=True)
    return pf.tag_inames(kernel, "i:g.0")


@pytest.mark.parametrize(
    "body",
    [
        "if x[i] > 0 \n <> t = 2*x[i] \n y[i] = t*t \n end",
        "if x[i] > 0 \n <> t = 2*x[i] \n if z[i] > 0 \n y[i] = t \n end \n end",
        "if x[i] > 0 \n <> t[j] = a[i,j] \n y[i] = sum(k, t[k]) \n end",
        "<int32> count = c[i] \n y[i] = 0 \n for r \n <> t = r*x[i] \n y[i] = y[i] + t*t \n end",
    ],
)
def test_a_temporary_that_is_set_whenever_it_is_read_can_be_private(body):
    assert parallel(body).steps[-1].evidence == "proved"


@pytest.mark.parametrize(
    "body",
    [
        "if x[i] > 0 \n <> t = x[i] \n end \n y[i] = t",
        "if x[i] > 0 \n <> t = x[i] \n end \n if z[i] > 0 \n y[i] = t \n end",
        "if x[i] > 0 \n y[i] = t \n <> t = x[i] \n end",
        "<> t = x[i] {if=z[i] > 0} \n z[i] = 1 \n y[i] = t {if=z[i] > 0}",
        "<> t = x[i] {if=z[i] > 0} \n for j \n a[i,j] = t {if=z[i] > 0} \n z[i] = 1 \n end",
        "for j \n <> t[j] = x[i] {if=z[i] > 0} \n z[i] = 1 \n end \n y[i] = t[0] {if=z[i] > 0}",
        "if x[i] > 0 \n <> t[0] = 1 \n t[1] = 2 {if=z[i] > 0} \n y[i] = t[1] \n end",
        "<int32> count = c[i] \n for r \n <> t = x[i] \n end \n for s \n y[i] = t \n end",
    ],
)
def test_a_temporary_that_may_hold_an_earlier_rows_value_cannot(body):
    with pytest.raises(pf.IllegalTransform):
        parallel(body)
