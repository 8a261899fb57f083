"""Transforms as loopy's scripts use them."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.runtime.devices import get_device

pytestmark = pytest.mark.filterwarnings("ignore::loopy.LoopyWarning")


def line(text, *data):
    return pf.make_kernel("{[i]: 0<=i<n}", text, *data)


def in_groups(kernel, module=pf):
    return module.split_iname(kernel, "i", 4, outer_tag="g.0", inner_tag="l.0")


def test_work_items_may_store_the_same_value():
    kernel = in_groups(line("y[ix[i]] = 2*ix[i]", [lp.GlobalArg("y", np.int32, shape=4), ...]))
    assert pf.compile(kernel)(ix=np.array([1, 1, 3, 1, 3, 3])).tolist() == [0, 2, 0, 6]


@pytest.mark.parametrize(
    "text",
    [
        "y[0] = i",
        "y[ix[i]] = x[i]",
        "<> t = x[i] \n y[0] = t",
        "y[0] = 1 {inames=i} \n y[0] = 2 {inames=i}",
        "y[0] = 1 {inames=i} \n z[i] = y[0]",
    ],
)
def test_but_not_values_that_may_differ(text):
    with pytest.raises(pf.IllegalTransform):
        in_groups(line(text))


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("y[0] = x[i]", "Let one iteration store it"),
        ("y[i//2] = y[i//2] + x[i]", "{atomic}"),
        ("y[i] = y[i+1]", "Write to another array"),
        ("t[i] = x[i] \n y[i] = t[0]", "gbarrier` between"),
    ],
)
def test_a_race_in_a_loopy_kernel_says_what_to_write(text, advice):
    kernel = lp.make_kernel("{[i]: 0<=i<8}", text, lang_version=(2018, 2))
    with pytest.raises(pf.PolyfuseError) as caught:
        pf.generate_code(lp.tag_inames(kernel, "i:g.0"))
    assert advice in str(caught.value)


def test_argmax_over_work_items():
    run = pf.compile(in_groups(line("v, at = argmax(i, x[i], i)")))
    for x in ([1.0, 5, 2, 5] * 3, [1, np.nan, 3, np.nan] * 3, [-np.inf] * 5, [0.0] * 9 + [1]):
        result = run(x=np.array(x))
        np.testing.assert_equal((result.v, result.at), (np.max(x), np.argmax(x)))
    assert run(x=np.zeros(0)).at == -1


def test_argmin_over_work_items_keeps_loopys_ties():
    kernel = lp.make_kernel("{[i]: 0<=i<8}", "v, at = argmin(i, x[i], i)", lang_version=(2018, 2))
    result = pf.compile(lp.tag_inames(kernel, "i:l.0"))(x=np.array([2, 1, np.nan, 1] * 2))
    assert (result.v, result.at) == (1, 7)


def test_argmax_over_work_items_in_plain_loopy():
    kernel = pf.split_iname(line("v, at = argmax(i, x[i], i)"), "i", 4, inner_tag="l.0")
    queue = get_device("cpu").queue
    unit = pf.add_dtypes(kernel, {"x": float}).to_loopy()
    assert unit.executor(queue.context)(queue, x=np.array([1.0, 2, 5, 1, 5]))[1] == (2, 5)


def test_a_loop_that_is_swept_and_outside_the_fetch_is_swept():
    kernel = pf.split_iname(line("y[i] = x[i]"), "i", 4)
    both = pf.add_prefetch(kernel, "x", "i_inner", fetch_outer_inames="i_outer,i_inner")
    assert both == pf.add_prefetch(kernel, "x", "i_inner", fetch_outer_inames="i_outer")


def test_a_temporary_name_may_be_given_twice():
    kernel = pf.make_kernel("{[i]: 0<=i<2}", "y[i] = x[i] - w[i]")
    for name in "xw":
        kernel = pf.add_prefetch(kernel, name, "i", temporary_name="t")
    assert interpret(kernel, x=np.array([5, 7]), w=np.array([1, 2]))["y"].tolist() == [4, 5]


@pytest.mark.parametrize(
    ("value", "expected"), [("g(i)", [4, 13, 22]), ("g(i)*g(0)", [16, 52, 88])]
)
def test_precompute_of_a_rule_around_a_precomputed_reduction(value, expected):
    rules = "f(p) := simul_reduce(sum, j, a[p,j]) \n g(p) := f(p) + 1"
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<3}", f"{rules} \n y[i] = {value}")
    kernel = pf.precompute(pf.precompute(kernel, "f", "i"), "g", "i")
    assert interpret(kernel, a=np.arange(9).reshape(3, 3))["y"].tolist() == expected


@pytest.mark.parametrize("halo", [0, 1])
def test_loops_that_were_tagged_automatically_can_be_joined(halo):
    kernel = pf.make_kernel("{[i,j]: 0<=i<2 and 0<=j<4}", f"y[i,j] = x[i,j] + x[i,j+{halo}]")
    kernel = pf.tag_inames(kernel, "i:l.1, j:l.0")
    kernel = pf.add_prefetch(kernel, "x", "i,j", default_tag="l.auto")
    kernel = pf.join_inames(kernel, ["x_dim_0", "x_dim_1"], "k")
    x = np.arange(8 + 2 * halo).reshape(2, -1)
    assert sorted(kernel.inames) == ["i", "j", "k"]
    assert interpret(kernel, x=x)["y"].tolist() == (x[:, :4] + x[:, halo:]).tolist()


@pytest.mark.parametrize("module", [pf, lp])
def test_ilp_over_the_rows_of_a_sparse_matrix(module):
    text = "<> lo = p[i] \n <> hi = p[i+1] \n y[i] = sum(j, v[j])"
    data, domains = [lp.GlobalArg("v", shape=None), ...], ["{[i]: 0<=i<n}", "{[j]: lo<=j<hi}"]
    kernel = module.make_kernel(domains, text, data, lang_version=(2018, 2))
    run = pf.compile(module.split_iname(kernel, "i", 2, inner_tag="ilp"))
    assert run(p=np.array([0, 2, 2, 5]), v=np.arange(5.0)).tolist() == [1, 0, 9]


def test_an_axis_can_be_tagged_sep():
    kernel = pf.make_kernel("{[i,c]: 0<=i<n and 0<=c<2}", "<> t[c] = x[i,c] \n y[i,c] = t[c] + c")
    kernel = pf.tag_array_axes(kernel, "y", "c,sep")
    result = pf.compile(kernel)(x=np.array([[1, 2], [3, 4]]))
    assert (result.y_s0.tolist(), result.y_s1.tolist()) == ([1, 3], [3, 5])
    assert result.y_s0.flags.c_contiguous


def test_groups_cannot_follow_a_range_from_data():
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<count[i]}", "y[i,j] = 1")
    kernel = pf.tag_inames(pf.add_dtypes(kernel, {"count": np.int32}), "i:g.0")
    with pytest.raises(pf.TransformError, match="depends on data"):
        pf.generate_code(pf.split_iname(kernel, "j", 4, outer_tag="g.1", inner_tag="l.0"))


def test_an_array_that_is_only_read_is_an_input_whatever_it_declares():
    kernel = line(
        "y[i] = x[i]", [lp.GlobalArg("x", shape="n", is_input=False, is_output=True), ...]
    )
    assert interpret(kernel.to_loopy(), x=np.ones(2))["y"].tolist() == [1, 1]
