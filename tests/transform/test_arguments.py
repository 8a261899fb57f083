"""Each argument of a transform is honoured, or refused by name."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from tests.kernel_zoo import assert_same_results, loops_of

GRID = "{[i,j]: 0<=i<6 and 0<=j<4}"
RULE = pf.make_kernel(GRID, "f(a,b) := 2*x[a,b] \n g(a) := a \n y[i,j] = f(i,j) + g(i) {id=use}")


@pytest.mark.parametrize(
    ("sweep", "names", "loops"),
    [
        ("j", ["p"], ("i", "p")),
        ("j", "p", ("i", "p")),
        ("j", [None, "q"], ("i", "q")),
        ("j", ["p", "q"], ("i", "p", "q")),
        ("i,j", ["p", "q"], ("p", "q")),
        ("i,j", ",q", (..., "q")),
        ("i,j", ["p"], ("p", ...)),
    ],
)
def test_the_names_of_the_copying_loops(sweep, names, loops):
    for result in (
        pf.precompute(RULE, "f", sweep, precompute_inames=names, temporary_name="t"),
        pf.add_prefetch(RULE, "x", sweep, dim_arg_names=names, temporary_name="t"),
    ):
        found = loops_of(result, "t")
        assert tuple(... if w is ... else i for i, w in zip(found, loops, strict=True)) == loops
        assert_same_results(RULE, result)


def test_storage_axes_order_the_temporary():
    for axes in ("b,a", [1, 0], ["j", "i"]):
        result = pf.precompute(RULE, "f", "i,j", storage_axes=axes, temporary_name="t")
        assert result.nest.temporaries["t"].shape == (4, 6)
        assert_same_results(RULE, result)
    tagged = pf.precompute(RULE, "f", "j", precompute_inames="p", storage_axis_to_tag={"b": "unr"})
    assert tagged.nest.tags["p"] == "unr"


def test_every_listed_use_is_served():
    kernel = pf.make_kernel(GRID, "f(a) := x[a] \n y[i] = f$one(i) + f$two(i+1) + f(i+2)")
    result = pf.precompute(kernel, ["f$one", "f$two"], "i", temporary_name="t")
    assert "y[i] = t[i] + t[i + 1] + x[i + 2]" in str(result)
    kernel = pf.make_kernel(GRID, "y[i,j] = x[i] + x[j]")
    assert "+ x[" not in str(pf.add_prefetch(kernel, "x", "i,j", footprint_subscripts=["i", "j"]))


def test_a_batch_starts_with_its_own_zeros():
    kernel = pf.make_kernel(GRID, "<> t[i] = x[i] {if=x[i]>0} \n y[i] = t[i]")
    x = np.array([[1] * 6, [-1] * 6])
    assert interpret(pf.to_batched(kernel, 2, "x,y"), x=x)["y"][1].tolist() == [0] * 6
    assert interpret(pf.to_batched(kernel, 2, "x,y", sequential=True), x=x)["y"].all()


TWO = pf.make_kernel(GRID, "y[i] = x[i] \n z[j] = x[j]")


@pytest.mark.parametrize(
    ("step", "word"),
    [
        (lambda: pf.precompute(RULE, "f", "j", precompute_inames="p,q,r"), "'r'"),
        (lambda: pf.precompute(RULE, "f", "i,j", precompute_inames="p,p"), "'p' is named twice"),
        (lambda: pf.precompute(RULE, "f", "i,j", storage_axes="b"), "lacks 'a'"),
        (lambda: pf.precompute(RULE, "f", "j", storage_axes="b,z"), "storage axis 'z'"),
        (lambda: pf.precompute(RULE, "f", "j", storage_axis_to_tag={"z": "unr"}), "axis 'z'"),
        (lambda: pf.precompute(RULE, ["f", "g"], "j"), "g is another rule"),
        (lambda: pf.precompute(RULE, "f(i)", "j"), "takes 2 indices"),
        (lambda: pf.precompute(RULE, "f", "j", compute_insn_id="use"), "'use' is taken"),
        (lambda: pf.add_prefetch(RULE, "x", "j", dim_arg_names=["p", "q", "r"]), "left for 'r'"),
        (lambda: pf.add_prefetch(RULE, "x[i,jj]", "j"), "variable 'jj'"),
        (lambda: pf.add_prefetch(RULE, "x[i,j]", "j", footprint_subscripts="i,j"), "left out"),
        (lambda: pf.add_prefetch(RULE, "x", "j", padding=[1, 1, 1]), "more axes"),
        (
            lambda: pf.add_prefetch(
                RULE, "x", "j", temporary_scope="local", temporary_address_space="global"
            ),
            "different address spaces",
        ),
        (lambda: pf.buffer_array(RULE, "x", "j", store_expression="0"), "has no use"),
        (lambda: pf.tile(RULE, {"i": 2}, 3), "leave out sizes"),
        (lambda: pf.tag_inames(RULE, "i:g.0, i:unr"), "both g.0 and unr"),
        (lambda: pf.tag_array_axes(RULE, "x", {"row": "N0"}), "axis tags"),
        (lambda: pf.rename_iname(TWO, "j", "i", True, raise_on_domain_mismatch=True), "differ"),
    ],
)
def test_refused_by_name(step, word):
    with pytest.raises(pf.TransformError, match=word):
        step()
