"""What loopy's users write, with only the import changed."""

import loopy
import numpy as np
import pytest

import polyfuse as lp
from polyfuse.analysis.interpreter import interpret

X = np.arange(12.0).reshape(3, 4)


def test_loopys_errors_catch_a_refusal():
    with pytest.raises(loopy.LoopyError, match="syntax error"):
        lp.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] +")
    with pytest.raises(loopy.LoopyError, match="changes the result"):
        lp.tag_inames(lp.make_kernel("{[i]: 0<=i<n}", "x[i+1] = x[i]"), "i:g.0")


def test_rules_within_rules_are_precomputed_in_two_reductions_over_one_iname():
    kernel = lp.make_kernel(
        "{[i,j,m,o]: 0<=i,j,m,o<3}",
        """
        d(a,b) := sum(o, x[a,o]*x[o,b])
        f(a,b) := 2*d(a,b)
        g(a,b) := 3*d(a,b)
        y[i,j] = sum(m, f(m,j)) + sum(m, g(i,m))
        """,
    )
    for use, sweep in (("d(m,j)", "m,j"), ("f(m,j)", "m,j"), ("g(i,m)", "i,m")):
        kernel = lp.precompute(kernel, use, sweep)
    assert kernel.temporary_variables["g_0"].shape == (3, 3)
    kernel = lp.tag_inames(kernel, "o:unr")
    assert str(kernel).count("# unr") == 2
    d = X[:, :3] @ X[:, :3]
    expected = 2 * d.sum(0) + 3 * d.sum(1)[:, None]
    assert interpret(kernel, x=X[:, :3])["y"].tolist() == expected.tolist()


def test_a_prefetch_from_an_array_whose_shape_is_unrelated_to_the_loops():
    arguments = [lp.GlobalArg("x", None, "rows,4"), ...]
    kernel = lp.make_kernel("{[i,k]: a<=i<b and 0<=k<4}", "y[0] = y[0] + x[i,k]", arguments)
    result = interpret(lp.add_prefetch(kernel, "x", "k"), x=X, y=np.zeros(1), a=1, b=3)
    assert result["y"] == X[1:].sum()


def test_a_second_loop_is_duplicated_by_the_name_in_the_text():
    kernel = lp.make_kernel("{[i]: 0<=i<4}", "<> t[i] = i \n ... gbarrier \n y[i] = t[3-i]")
    kernel = lp.duplicate_inames(kernel, "i", within="writes:y", tags={"i": "vec"})
    assert "for i_0 in range(4):  # vec" in str(kernel)


def test_a_race_between_two_statements_says_how_to_part_them():
    text = "for i \n <> t = x[i] \n ... gbarrier \n x[(i+1) % 4] = t \n end"
    with pytest.raises(lp.IllegalTransform, match="assign t before any assigns x.*`for` block"):
        lp.tag_inames(lp.make_kernel("{[i]: 0<=i<4}", text), "i:g.0")


def test_unrolling_may_come_before_the_sizes():
    with pytest.warns(lp.PolyfuseWarning, match="not constant yet"):
        kernel = lp.tag_inames(lp.make_kernel("{[i]: 0<=i<n}", "y[i] = i"), "i:unr")
    kernel = lp.add_dtypes(lp.fix_parameters(kernel, n=3), {"y": np.int32})
    assert "#pragma unroll" in lp.generate_code(kernel)


def test_a_sep_axis_may_come_before_its_length():
    kernel = lp.fix_parameters(lp.make_copy_kernel("c,sep"), n1=4)
    result = interpret(kernel, input=X)
    assert [result[f"output_s{n}"].tolist() for n in range(4)] == X.T.tolist()


def test_data_flow_orders_the_kernels():
    late, early = (lp.make_kernel("{[i]: 0<=i<4}", s) for s in ("y[i] = t[i]", "t[i] = 2*x[i]"))
    fused = lp.fuse_kernels([late, early], data_flow=[("t", 1, 0)])
    assert interpret(fused, x=X[1])["y"].tolist() == (2 * X[1]).tolist()
    with pytest.raises(lp.TransformError, match="cycle"):
        lp.fuse_kernels([late, early], data_flow=[("t", 1, 0), ("t", 0, 1)])


def test_temporaries_that_loopy_would_make_take_turns_may_be_aliased():
    text = "<> a = 2*x[i] \n <> b = 3*x[i] \n y[i] = a \n z[i] = b"
    kernel = lp.make_kernel("{[i]: 0<=i<4}", text)
    aliased = lp.add_dtypes(lp.alias_temporaries(kernel, ["a", "b"]), {"x": np.float64})
    assert interpret(aliased, x=X[1])["y"].tolist() == (2 * X[1]).tolist()
    assert loopy.generate_code_v2(aliased.to_loopy()).device_code()
    with pytest.raises(lp.IllegalTransform, match="live at once"):
        lp.alias_temporaries(kernel, ["a", "b"], synchronize_for_exclusive_use=False)


def test_a_common_factor_is_found_in_a_long_product():
    updates = "t = t + c[i]*x[i,j]*u[j] \n t = t + c[i]*x[j,i]*v[j]"
    text = f"<> t = 0 {{inames=i}} \n {updates} \n y[i] = t {{inames=i}}"
    kernel = lp.make_kernel("{[i,j]: 0<=i<3 and 0<=j<4}", text)
    assert "y[i] = c[i]*t" in str(lp.collect_common_factors_on_increment(kernel, "t"))


def test_a_sub_array_of_another_rank_is_packed():
    callee = lp.make_function("{[k]: 0<=k<12}", "b[k] = 2*a[k]", name="f", lang_version=(2018, 2))
    caller = lp.make_kernel("{[i,j]: 0<=i<3 and 0<=j<4}", "[i,j]: y[i,j] = f([i,j]: x[i,j])")
    merged = lp.merge([caller, callee])
    with pytest.raises(lp.KernelError, match="has 2 axes"):
        lp.compile(merged)
    packed = lp.pack_and_unpack_args_for_call(merged, "f")
    assert interpret(packed, x=X)["y"].tolist() == (2 * X).tolist()


def test_a_transform_of_the_users_own_is_checked():
    @lp.for_each_kernel
    def spread(kernel, iname):
        assert isinstance(kernel, lp.LoopKernel)
        return loopy.tag_inames(kernel, {iname: "g.0"})

    kernel = lp.make_kernel("{[i,j]: 0<=i,j<n}", "x[i,j+1] = x[i,j]")
    assert str(spread(kernel, "i").steps) == 'custom.spread("i")  # proved'
    with pytest.raises(lp.IllegalTransform):
        spread(kernel, "j")


def test_operations_are_counted_under_an_assumption_that_no_loop_needs():
    kernel = lp.make_kernel("{[i]: 0<=i<n}", "y[i] = m*x[i]", assumptions="m,n >= 1")
    counts = lp.get_op_map(lp.add_dtypes(kernel, {"x": "f8", "m": "i4"}), subgroup_size=1)
    assert counts.filter_by(name=["mul"]).eval_and_sum({"n": 5, "m": 2}) == 5


def test_no_source_is_given_for_an_access_that_is_always_out_of_bounds():
    kernel = lp.make_kernel("{[i]: 0<=i<9}", "y[i] = x[i]", [lp.GlobalArg("x", "f4", (8,)), ...])
    with pytest.raises(lp.KernelError, match="at all sizes"):
        lp.generate_code_v2(kernel)


def test_a_scheduled_kernel_as_a_script():
    text = "y[i] = sum(j, 0.1*float64(x[i,j])) if i > 0 else 0"
    kernel = lp.make_kernel("{[i,j]: 0<=i<n and 0<=j<m}", text, assumptions="n>0")
    kernel = lp.split_iname(lp.add_dtypes(kernel, {"x": "f4"}), "i", 2, inner_tag="l.0")
    exec(lp.t_unit_to_python(kernel.to_loopy(), var_name="made"), names := {})
    assert names["made"] == kernel.to_loopy()


def test_an_output_that_starts_as_integers_warns_when_it_is_fused():
    clear, fill = (lp.make_kernel("{[i]: 0<=i<4}", s) for s in ("y[i] = 0", "y[i] = x[i]"))
    with pytest.warns(lp.PolyfuseWarning, match="'y' gets an integer type from kernel 0"):
        lp.fuse_kernels([clear, fill])


def test_what_is_assumed_of_a_temporary_is_ignored():
    kernel = lp.make_kernel("{[i]: 0<=i<n}", "<> t = x[i] \n y[i] = t")
    assumed = lp.assume(kernel, "t >= 0 and n > 2").assumptions
    assert assumed.get_var_dict().keys() == {"n"} and not assumed.is_universe()


def test_duplicated_loops_have_loopys_names():
    kernel = lp.make_kernel("{[i]: 0<=i<4}", "y[i] = 1 {dup=i} \n z[i] = 2 \n w[i] = 3 {dup=i}")
    assert kernel.inames == ("i_0", "i", "i_1")
