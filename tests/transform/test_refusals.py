"""Transforms that loopy applies without a word, and that change the result."""

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.checker.check import check
from polyfuse.analysis.inputs import random_arguments
from polyfuse.analysis.interpreter import interpret
from polyfuse.analysis.violations import Violation
from tests.kernel_zoo import (
    assert_same_results,
    matmul,
    recurrence,
    skewed,
    sparse_rows,
    stencil_in_place,
)


def in_one_loop(text, *declarations):
    return pf.make_kernel("{[i]: 1<=i<n}", text, [*declarations, ...])


def refusal(function, *args, **kwargs):
    with pytest.raises(pf.IllegalTransform) as caught:
        function(*args, **kwargs)
    return caught.value


def producer_and_consumer():
    return pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<n-1}", "t[i] = 2*x[i] \n y[j] = t[j+1]")


REORDERINGS = {
    "inner loop outermost": (
        lambda: pf.split_iname(recurrence(), "i", 4),
        lambda k: pf.prioritize_loops(k, "i_inner,i_outer"),
    ),
    "reversed": (recurrence, lambda k: pf.map_domain(k, "{[i] -> [r]: r = -i}")),
    "interchange": (skewed, lambda k: pf.prioritize_loops(k, "j,i")),
    "tiled without a skew": (stencil_in_place, lambda k: pf.tile(k, "i,j", 4)),
    "jammed": (skewed, lambda k: pf.unroll_and_jam(k, "i", 2)),
    "joined the wrong way": (
        lambda: pf.fix_parameters(skewed(), n=5),
        lambda k: pf.join_inames(k, "j,i"),
    ),
    "fused": (producer_and_consumer, lambda k: pf.rename_iname(k, "j", "i", existing_ok=True)),
    "fission": (
        lambda: in_one_loop("b[i] = a[i-1] + 1 {id=first, dep=*} \n a[i] = b[i]"),
        lambda k: pf.duplicate_inames(k, "i", within="id:first"),
    ),
    "distributed": (
        lambda: in_one_loop("b[i] = a[i-1] + 1 {dep=*} \n a[i] = b[i]"),
        lambda k: pf.distribute(k, "i"),
    ),
    "substituted past a write": (
        lambda: in_one_loop("<> t = a[i] {dep=*} \n a[i] = 0 \n y[i] = t"),
        lambda k: pf.assignment_to_subst(k, "t"),
    ),
    "prefetched too early": (
        lambda: in_one_loop("a[0] = 0 \n a[i] = a[i-1] + 1"),
        lambda k: pf.add_prefetch(k, "a", "i"),
    ),
    "last write changes": (
        lambda: pf.make_kernel("{[i,j]: 0<=i,j<n}", "y[i+j] = x[i,j]"),
        lambda k: pf.prioritize_loops(k, "j,i"),
    ),
    "partial sums are read": (
        lambda: pf.make_kernel("{[i,j]: 0<=i,j<n}", "s[0] = s[0] + x[i,j] \n y[i,j] = s[0]"),
        lambda k: pf.prioritize_loops(k, "j,i"),
    ),
    "sum and product don't commute": (
        lambda: pf.make_kernel("{[i,j]: 0<=i,j<n}", "s[0] = s[0] + x[i,j] \n s[0] = s[0]*x[j,i]"),
        lambda k: pf.prioritize_loops(k, "j,i"),
    ),
    "iterations dropped": (recurrence, lambda k: pf.map_domain(k, "{[i] -> [r]: r = i and i < 3}")),
}


@pytest.mark.parametrize("case", REORDERINGS)
def test_the_counterexample_is_real(case):
    make, step = REORDERINGS[case]
    kernel = make()
    error = refusal(step, kernel)
    assert "changes the result" in str(error)
    with pf.unchecked():
        wrong = step(kernel)
    assert wrong.steps[-1].evidence == "asserted"
    arguments = random_arguments(kernel, dict(error.counterexample.sizes))
    expected, found = interpret(kernel, **arguments), interpret(wrong, **arguments)
    assert any(not np.allclose(expected[name], found[name]) for name in expected)


@pytest.mark.parametrize("tag", ["g.0", "l.0", "vec", "ilp"])
def test_a_recurrence_is_not_parallel(tag):
    error = refusal(pf.tag_inames, recurrence(), {"i": tag})
    assert "With n=3, iteration (i=2) would read a[1] while (i=1) writes it" in str(error)


def test_the_message_has_the_call_the_example_and_a_remedy():
    error = refusal(pf.prioritize_loops, skewed(), "j,i")
    assert str(error).splitlines() == [
        'prioritize_loops("j,i") changes the result.',
        "  With n=3, iteration (i=2, j=0) would read a[1,1] before (i=1, j=1) writes it.",
        "  Skewing j by i first makes this order legal.",
    ]
    example = error.counterexample
    assert (example.sizes, example.array, example.element) == ({"n": 3}, "a", (1, 1))
    assert example.iterations == ({"i": 2, "j": 0}, {"i": 1, "j": 1})
    assert_same_results(skewed(), pf.prioritize_loops(pf.skew(skewed(), "j", "i"), "j,i"))


def test_a_race_points_to_the_free_loop():
    assert "iterations of j are independent" in str(refusal(pf.tag_inames, skewed(), "i:g.0"))


def test_fusion_points_to_a_shift():
    error = refusal(pf.fuse_loops, producer_and_consumer(), "i", "j")
    assert "Shifting j by 1" in str(error)


def test_a_histogram_races_unless_it_is_atomic():
    text = "h[i//4] = h[i//4] + 1"
    assert "h[0]" in str(refusal(pf.tag_inames, in_one_loop(text), "i:l.0"))
    pf.tag_inames(in_one_loop(text + " {atomic}"), "i:l.0")


def test_a_scalar_that_outlives_its_iteration_races():
    refusal(pf.tag_inames, in_one_loop("for i \n <> t = x[i] \n end \n y = t {inames=}"), "i:g.0")
    carried = in_one_loop(
        "for i \n if i == 1 \n <> t = 0 \n end \n t = 2*t + x[i] \n y[i] = t \n end"
    )
    refusal(pf.tag_inames, carried, "i:vec")


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("y[ix[i]] = x[i]", "is not affine"),
        ("if x[i] > 0 \n y[0] = x[i] \n end", "depends on data"),
    ],
)
def test_what_depends_on_data_is_not_proved(text, why):
    kernel = in_one_loop(text)
    for step in (
        lambda: pf.tag_inames(kernel, "i:g.0"),
        lambda: pf.map_domain(kernel, "{[i] -> [r]: r = -i}"),
    ):
        message = str(refusal(step))
        assert "could not prove" in message
        assert why in message
        assert "pf.unchecked()" in message
    assert_same_results(kernel, pf.split_iname(kernel, "i", 4))


def test_an_asserted_race_does_not_block_later_steps():
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<n}", "y[ix[i],j] = x[i,j]")
    with pf.unchecked():
        kernel = pf.tag_inames(kernel, "i:g.0")
    assert [s.evidence for s in pf.split_iname(kernel, "j", 4).steps] == ["asserted", "proved"]


@pytest.mark.parametrize("moved", ["id:write", "id:read"])
def test_a_private_value_stays_in_its_iteration(moved):
    kernel = pf.tag_inames(in_one_loop("<> t = x[i] {id=write} \n y[i] = t {id=read}"), "i:g.0")
    refusal(pf.shift, kernel, "i", 1, within=moved)


def test_a_loop_stays_inside_its_data_dependent_bound():
    assert "computed from data" in str(refusal(pf.prioritize_loops, sparse_rows(), "j,i"))


def test_a_proof_holds_for_all_sizes_that_the_assumptions_allow():
    kernel = pf.make_kernel(
        "{[i]: 0<=i<n}", "a[i+1000] = a[i] + 1", [lp.GlobalArg("a", shape="n+1000"), ...]
    )
    assert refusal(pf.tag_inames, kernel, "i:g.0").counterexample.sizes == {"n": 1001}
    pf.tag_inames(pf.assume(kernel, "n <= 1000"), "i:g.0")


def test_an_integer_total_of_fractions_keeps_its_order():
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<n}", "s[0] = s[0] + x[i,j]")
    pf.prioritize_loops(pf.add_dtypes(kernel, {"s,x": np.int32}), "j,i")
    refusal(pf.prioritize_loops, pf.add_dtypes(kernel, {"s": np.int32, "x": np.float32}), "j,i")


@pytest.mark.parametrize(
    "step", [lambda k: pf.tag_inames(k, "i:g.0"), lambda k: pf.partial_totals(k, "i")]
)
def test_partial_totals_of_fractions_are_refused_once_a_call_gives_the_types(step):
    run = pf.compile(step(pf.make_kernel("{[i]: 0<=i<n}", "s[0] = s[0] + x[i]")))
    with pytest.raises(pf.ArgumentError, match="'s' is int32, so it is truncated"):
        run(s=np.full(1, 30, np.int32), x=np.full(20, -0.5))


def test_a_layout_that_something_depends_on_stays():
    values, space = np.ones((2, 3)), lp.AddressSpace.GLOBAL
    table = lp.TemporaryVariable("t", initializer=values, read_only=True, address_space=space)
    with pytest.raises(pf.TransformError, match="constant table"):
        pf.tag_array_axes(in_one_loop("y[i] = t[0, i % 3]", table), "t", "f,f")
    with pytest.raises(pf.TransformError, match="depends on the shape of 'a'"):
        pf.to_batched(in_one_loop("y[i] = a[[i]]", lp.GlobalArg("a", shape="n,n")), 2, "a,y")


def test_a_stride_that_meets_an_equality():
    kernel = pf.make_kernel(
        "{[i,j,l,k]: 0<=i<4 and i<j<n and 0<=l<=i and 0<=k<n and k mod 2 = 0}",
        "d[i,j] = 5*d[i,j] + x[j] \n d[i,k] = d[i,k] + 5*d[i,l]",
        assumptions="n >= 0",
    )
    assert refusal(pf.add_prefetch, kernel, "d", "l,k").counterexample.array == "d"


def test_argmax_keeps_its_order():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "v, k = argmax(i, x[i], i)")
    refusal(pf.map_domain, kernel, "{[i] -> [r]: r = -i}")


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda k: pf.split_iname(k, "ii", 4), "no iname 'ii'. Did you mean 'i'"),
        (lambda k: pf.add_prefetch(k, "aa", "k"), "no array 'aa'. Did you mean 'a'"),
        (lambda k: pf.tag_inames(k, "i:vecc"), "Did you mean 'vec'"),
        (lambda k: pf.tag_inames(k, "i"), "Write the tags like"),
        (lambda k: pf.tag_inames(k, "i:g.0,j:g.0"), "can't both be g.0"),
        (lambda k: pf.tag_inames(k, "i:g.3"), "axes 0, 1 and 2"),
        (lambda k: pf.tag_inames(k, "j:ilp"), "length of j is not constant"),
        (lambda k: pf.split_iname(k, "i", 0), "positive integer"),
        (lambda k: pf.split_iname(k, "i", 2.5), "positive integer"),
        (lambda k: pf.split_iname(k, "i"), "missing a required argument"),
        (lambda k: pf.split_iname(k, "i", 4, inner_iname="j"), "'j' is taken"),
        (lambda k: pf.split_iname(k, "i", 4, within="id:nope"), "No instruction matches"),
        (lambda k: pf.split_iname(k, "i", 4, within="::"), "Can't read the match"),
        (lambda k: pf.split_iname(pf.tag_inames(k, "i:g.0"), "i", 4), "is tagged g.0"),
        (lambda k: pf.join_inames(k, "i,j"), "length of j is not constant"),
        (lambda k: pf.map_domain(k, "{[i] -> [r]: r = floor(i/2)}"), "one-to-one"),
        (lambda k: pf.map_domain(k, "nonsense"), "syntax error"),
        (lambda k: pf.map_domain(k, "[q] -> {[i] -> [r]: r = i < q}"), "'q', which is neither"),
        (lambda k: pf.skew(k, "i", ""), "no iname ''"),
        (lambda k: pf.fix_parameters(k, mm=3), "Did you mean 'm'"),
        (lambda k: pf.fix_parameters(k, m=1.5), "must be an integer"),
        (lambda k: pf.fix_parameters(pf.assume(k, "m > 4"), m=3), "breaks the assumption"),
        (lambda k: pf.add_prefetch(k, "a", temporary_address_space=[]), "no address space"),
        (lambda k: pf.add_dtypes(k, {"a": "floaty"}), "not a NumPy type"),
        (lambda k: pf.add_dtypes(k, {"m": np.float32}), "is a size"),
        (lambda k: pf.add_prefetch(k, "a", "k", temporary_address_space="local"), "constant"),
        (lambda k: pf.to_batched(k, 3, "a"), "overwrite the output 'c'"),
    ],
)
def test_bad_arguments_name_their_cause(step, message):
    with pytest.raises(pf.TransformError) as caught:
        step(matmul())
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "step",
    [
        lambda k: pf.prioritize_loops(k, "i,j"),
        lambda k: pf.tag_inames(k, {"i": None}),
        lambda k: pf.shift(k, "i", 0),
        lambda k: pf.distribute(k, "j"),
        lambda k: pf.privatize_temporaries_with_inames(k, "i"),
        lambda k: pf.split_reduction_inward(k, "k"),
        lambda k: pf.tag_array_axes(k, "a", "c,c"),
        lambda k: pf.checked(lp.expand_subst)(k),
    ],
)
def test_no_effect_is_reported(step):
    with pytest.warns(pf.PolyfuseWarning, match="had no effect") as caught:
        step(matmul())
    assert caught[0].filename == __file__


def test_many_chunks_of_a_recurrence_are_not_parallel():
    with pytest.raises(pf.IllegalTransform, match="changes the result"):
        pf.chunk_iname(recurrence(), "i", 300, outer_tag="g.0")


def test_an_origin_that_is_not_affine_is_no_counterexample():
    kernel = pf.make_kernel("{[i,k]: 0<=i,k<n}", "y[i] = sum(k, x[i,k]) {id=s}")
    with pytest.raises(pf.IllegalTransform, match="could not prove"):
        pf.chunk_iname(kernel, "i", 300, within="id:s")


def test_an_asserted_loop_excuses_no_other():
    kernel = pf.make_kernel("{[i,j]: 1<=i,j<n}", "a[ix[i]] = x[i] \n a[j] = a[j-1] + 1")
    with pf.unchecked():
        kernel = pf.tag_inames(kernel, "i:g.0")
    with pytest.raises(pf.IllegalTransform, match="changes the result"):
        pf.tag_inames(kernel, "j:g.0")


@pytest.mark.parametrize(
    "step",
    [
        lambda k: pf.duplicate_inames(k, "i", None, suffix=3),
        lambda k: pf.duplicate_inames(k, "i", None, tags="unr"),
        lambda k: pf.add_prefetch(k, "a", dim_arg_names=3),
        lambda k: pf.tag_array_axes(k, "a", None),
    ],
)
def test_arguments_of_the_wrong_type(step):
    with pytest.raises(pf.TransformError, match=r"not (3|'unr'|None)"):
        step(recurrence())


def test_a_refused_tiling_suggests_a_skew():
    with pytest.raises(pf.IllegalTransform, match="Skewing j by i first"):
        pf.tile(skewed(), "i,j", 4)


def test_a_counterexample_from_a_set_on_which_lexmin_fails():
    kernel = pf.make_kernel(
        ["{[i]: 0<=i<n}", "{[j]: i<=j<n}", "{[r]: 0<=r<j}"],
        "s = s + 7*max(r, 5*s + w[i,j,r]) + v[i,j]",
        [lp.ValueArg("n,m", np.int32), lp.GlobalArg("s", shape=()), ...],
        assumptions="n >= 0 and m >= 0",
    )
    with pytest.raises(pf.IllegalTransform, match="would read s before"):
        pf.prioritize_loops(pf.shift(kernel, "j", -2), "j,i")


def test_a_copy_of_a_finished_array_must_be_of_the_right_elements():
    text = "y[i] = 2*x[i] {id=make}\nfor j\n%s\nend"
    before = pf.make_kernel("{[i,j]: 0<=i,j<n}", text % "z[j] = y[j] {id=use}")

    def through(index):
        body = f"<> t = y[{index}] {{id=copy}}\nz[j] = t {{id=use}}"
        return pf.make_kernel("{[i,j]: 0<=i,j<n}", text % body)

    check(before.nest, through("j").nest, {})
    with pytest.raises(Violation):
        check(before.nest, through("n-1-j").nest, {})
