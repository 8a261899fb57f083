"""A temporary that is read before it is written gives an error or zeros, never leftover memory."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.analysis.unset import needing_zeros, unset_reads
from tests.kernel_zoo import matmul, softmax, sparse_rows

BOTH = "{[i,j]: 0<=i<n and 0<=j<n}"


@pytest.mark.parametrize(
    ("domain", "text", "place"),
    [
        ("{[i,j]: 1<=i<n and 0<=j<n}", "<> t[i] = x[i] \n y[j] = t[j]", r"t\[0\]"),
        ("{[i,j]: 1<=i<n and 0<=j<n}", "<> t[i] = x[i] \n y = sum(j, t[j])", r"t\[0\]"),
        (BOTH, "<> t[i] = x[i] {if=i<n-1} \n <> u[j] = t[j] \n y[j] = u[j]", r"t\[4\]"),
        (BOTH, "<> t[2*i] = x[i] \n y[j] = t[j]", r"t\[1\]"),
        (BOTH, "for i \n y[i] = t {dep=*} \n <> t = x[i] \n end", "t"),
        (BOTH, "<> t = t + x[i] \n y[j] = t", "t"),
    ],
)
def test_a_certain_read_names_the_element(domain, text, place):
    kernel = pf.make_kernel(domain, text)
    for run in (pf.compile(kernel), pf.jit(kernel), lambda x: interpret(kernel, x=x)):
        with pytest.raises(pf.PolyfuseError, match=rf"nothing has written {place}[ .]"):
            run(x=np.ones(5))


def test_it_is_refused_only_at_the_sizes_where_it_happens():
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", "<> t[i] = x[i] {if=i<3} \n y[j] = t[j]")
    run, x = pf.compile(kernel), np.arange(9.0)
    assert run(x=x, m=3).tolist() == [0, 1, 2]
    with pytest.raises(pf.ArgumentError, match=r"t\[3\] with"):
        run(x=x, m=4)


DATA_DECIDES = """
    for i
        if x[i] > 0
            <> t[i] = x[i]
            <> last = x[i]
            <> flag[i] = x[i] > 1
        end
        carried[i] = last
        u[ix[i]] = 7
        flat[i*m] = x[i] {if=x[i] > 0}
    end
    y[j] = t[j] + u[j] + flat[j*m]
    flags[j] = flag[j]
"""


@pytest.mark.parametrize("build", [pf.compile, pf.jit])
def test_where_data_decides_it_is_zero(build):
    declared = [lp.TemporaryVariable("u", shape="n"), lp.TemporaryVariable("flat", shape="n*m")]
    kernel, n = pf.make_kernel(BOTH, DATA_DECIDES, [*declared, ...]), 100_000
    run = build(kernel)
    assert (run(x=np.full(n, 5), ix=np.arange(n), m=2).y == 17).all()
    found = run(x=np.full(n, -5), ix=np.zeros(n, int), m=2)
    assert found.y.sum() == found.y[0] == 7
    assert not found.carried.any() and not found.flags.any() and found.flags.dtype == bool
    expected = interpret(kernel, x=np.array([-1, 2, -1]), ix=np.array([1, 1, 2]), m=2)
    assert (expected["y"].tolist(), expected["carried"].tolist()) == ([0, 11, 7], [0, 2, 2])


@pytest.mark.parametrize("tag", ["l.0", "vec"])
def test_each_private_and_shared_copy_starts_as_zeros(tag):
    text = """
        for i
            for k
                if x[k,i] > 0
                    <> own = x[k,i]
                end
                y[k,i] = own
            end
            if x[0,i] > 0
                <> t[i] = x[0,i]
            end
        end
        z[j] = t[n-1-j]
    """
    kernel = pf.make_kernel("{[i,j,k]: 0<=i,j<n and 0<=k<2}", text)
    with pf.unchecked():  # The tags make `own` private, which is another meaning.
        run = pf.compile(pf.split_iname(kernel, "i", 16, outer_tag="g.0", inner_tag=tag))
    run(x=np.ones((2, 5000)))
    x = np.random.default_rng(0).normal(size=(2, 5000))
    y, z = run(x=x)
    np.testing.assert_array_equal(y, [x[0].clip(0), np.where(x[1] > 0, x[1], x[0].clip(0))])
    np.testing.assert_array_equal(z, x[0, ::-1].clip(0))


def test_the_zeros_change_no_type():
    kernel = pf.make_kernel(BOTH, "<> t[i] = 0.1 {if=x[i] > 0} \n y[j] = t[j]*x[j]")
    x = np.float32([3, -1, 7])
    np.testing.assert_array_equal(pf.compile(kernel)(x=x), 0.1 * x.clip(0), strict=True)


def test_writing_first_costs_nothing():
    cases = """
        for i
            if x[i] > 0
                <> a = 1
                <> b = 2
                y[i] = b
            else
                a = 3
            end
            <> h[k] = 0 {inames=i:k}
            h[ix[i]] = h[ix[i]] + a
            z[i] = h[0]
        end
    """
    cross = pf.make_kernel(
        "{[i,j,r,c]: 0<=r,c<6 and 1<=i,j<5}",
        "<> t[r,c] = x[r,c] {if=r+c>0} \n y[i,j] = t[i-1,j] + t[i,j-1] + t[i+1,j+1]",
    )
    for kernel in (
        pf.make_kernel(
            "{[i,k]: 0<=i<n and 0<=k<4}",
            cases.replace("<> h", "h"),
            [lp.TemporaryVariable("h", shape=(4,)), ...],
        ),
        softmax(),
        sparse_rows(),
        pf.add_prefetch(cross, "t", "i,j", fetch_bounding_box=True),
        pf.tile_contraction(matmul(), "i,j,k", (2, 4), (4, 8, 8)),
    ):
        assert (needing_zeros(kernel.nest), unset_reads(kernel.nest)) == ([], [])


def test_a_step_keeps_the_zeros():
    text = "<> t[i] = x[i] \n y[j] = t[j] if c[j] else 1"
    kernel = pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<n}", text)
    fetched = pf.add_prefetch(kernel, "t", "j")
    assert interpret(fetched, x=np.full(2, 5), c=np.ones(2, bool))["y"].tolist() == [0, 5]
    with pytest.raises(pf.IllegalTransform):
        pf.assignment_to_subst(kernel, "t")
