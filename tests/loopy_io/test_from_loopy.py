"""A kernel from loopy means what loopy would make of it."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf

pytestmark = pytest.mark.filterwarnings("ignore::loopy.LoopyWarning")


def loopy_kernel(*args, **options):
    return lp.make_kernel(*args, lang_version=(2018, 2), **options)


def test_loopy_nests_alphabetically_unless_it_has_priorities():
    kernel = loopy_kernel(
        "{[t,i]: 0<=t<2 and 1<=i<4}", "for t \n for i \n a[i] = a[i] + a[i-1] \n end \n end"
    )
    assert pf.compile(kernel)(a=np.ones(4)).tolist() == [1, 3, 7, 15]
    in_order = lp.prioritize_loops(kernel, "t,i")
    assert pf.compile(in_order)(a=np.ones(4)).tolist() == [1, 3, 6, 10]


def test_loopy_runs_the_only_write_first():
    kernel = loopy_kernel("{[i]: 0<=i<n}", "y[i] = a[i] \n a[i] = 7")
    assert pf.compile(kernel)(a=np.zeros(2)).y.tolist() == [7, 7]


def test_loopy_s_local_barriers_order_the_work_items():
    kernel = loopy_kernel("{[i]: 0<=i<16}", "<> t[i] = x[i] \n y[i] = t[15-i]")
    result = pf.compile(lp.tag_inames(kernel, "i:l.0"))(x=np.arange(16))
    assert result.tolist() == list(range(15, -1, -1))


def test_a_global_barrier_inside_a_parallel_loop():
    text = """
    for i
        <> t = a[i] {id=load, dep=*}
        ... gbarrier {id=wait, dep=load}
        a[(i+1) % 8] = t {dep=wait}
    end
    """
    kernel = lp.split_iname(
        loopy_kernel("{[i]: 0<=i<8}", text), "i", 4, outer_tag="g.0", inner_tag="l.0"
    )
    assert pf.compile(kernel)(a=np.arange(8)).tolist() == [7, *range(7)]


def test_a_race_that_loopy_accepted_is_refused():
    kernel = lp.tag_inames(loopy_kernel("{[i]: 1<=i<n}", "a[i] = a[i-1] + 1"), "i:g.0")
    for racy in (kernel, pf.add_dtypes(kernel, {"a": float})):
        with pytest.raises(pf.IllegalTransform, match="undefined"):
            pf.compile(racy)(a=np.zeros(4))


def test_called_kernels_are_inlined():
    callee = lp.make_function(
        "{[k]: 0<=k<3}", "b[k] = 2*a[k]", name="twice", lang_version=(2018, 2)
    )
    caller = loopy_kernel(
        "{[i,j,k]: 0<=i<2 and 0<=j,k<3}",
        "[j]: y[i,j] = twice([k]: x[i,k])",
        [lp.GlobalArg("x,y", np.float64, shape=(2, 3))],
    )
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(pf.compile(lp.merge([caller, callee]))(x=x), 2 * x)


def test_transforms_take_loopy_kernels():
    kernel = loopy_kernel("{[i,k]: 0<=i,k<n}", "v[i], at[i] = argmax(k, sqrt(x[i,k]), k)")
    x = np.array([[1.0, 4.0], [9.0, 1.0]])
    result = pf.compile(pf.split_iname(kernel, "k", 2))(x=x)
    assert (result.v.tolist(), result.at.tolist()) == ([2, 3], [1, 0])


def test_other_objects_are_refused():
    with pytest.raises(pf.KernelError, match="not a str"):
        pf.split_iname("y[i] = 1", "i", 2)
