"""`pf.checked` on each of loopy's transforms, and on whole scripts."""

import re
from pathlib import Path

import islpy as isl
import loopy as lp
import numpy as np
import pymbolic.primitives as p
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from tests.kernel_zoo import assert_same_results, loops_of, matmul, recurrence, skewed, softmax

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::loopy.LoopyWarning")
MANUAL = Path(__file__).parents[2] / "doc" / "loopy-compatibility.md"


def kernel_of(text, domain="{[i,j]: 0<=i<8 and 0<=j<4}", *steps):
    def make():
        kernel = pf.make_kernel(domain, text)
        inputs = [a.name for a in kernel.entry.args if isinstance(a, lp.ArrayArg) and a.is_input]
        kernel = pf.add_dtypes(kernel, dict.fromkeys(inputs, np.float64))
        for step in steps:
            kernel = step(kernel)
        return kernel

    return make


def then(make, step):
    return lambda: step(make())


pair = kernel_of("<> t = 2*x[i,j] {id=first} \n y[i,j] = t + 1 {id=second}")
rule = kernel_of("f(k) := 2*x[k] \n y[i] = f(i) + f(i+1)", "{[i]: 0<=i<8}")
rows = kernel_of("y[i] = sum(j, x[i,j]) {id=total}")
update = kernel_of("y[i] = y[i] + w[i]*x[i,j] {id=update}")
two_loops = kernel_of(
    "<> t[i] = x[i] {id=a} \n <> u[k] = t[k] {id=b} \n y[k] = u[k]", "{[i,k]: 0<=i,k<8}"
)
both_ways = kernel_of("s = sum((i,j), x[i,j])")
calling = kernel_of("y[i] = twice(x[i])")
in_groups = then(pair, lambda k: pf.tag_inames(k, "i:g.0"))
spread = kernel_of(
    "<> t = x[0] {id=lone} \n y[i] = t*x[i]", "{[i]: 0<=i<8}", lambda k: pf.tag_inames(k, "i:g.0")
)


def with_callee(then_apply):
    """A script that hands an instruction's work to a kernel of its own."""

    def script(unit):
        callee = lp.make_function(
            "{[r,c]: 0<=r<8 and 0<=c<4}", "b[r,c] = 2*a[r,c]", name="double", lang_version=(2018, 2)
        )
        caller = lp.make_kernel(
            "{[i,j,h,k]: 0<=i,h<8 and 0<=j,k<4}",
            "[i,j]: y[i,j] = double([h,k]: x[h,k])",
            unit.default_entrypoint.args,
            lang_version=(2018, 2),
        )
        return then_apply(lp.merge([caller, callee]))

    return script


doubling = kernel_of("y[i,j] = 2*x[i,j]")


def symbols(kernel, name):
    return None


def generator(info):
    yield from ()


# Name: the kernel, the arguments (or a script that uses the transform), and the evidence.
CASES = {
    "add_and_infer_dtypes": (matmul, [{"a,b": np.float32}], "proved"),
    "add_barrier": (two_loops, ["id:a", "id:b"], "proved"),
    "add_dependency": (
        kernel_of("y[i] = x[i] {id=a} \n z[i] = x[i] {id=b}"),
        ["id:a", "id:b"],
        "proved",
    ),
    "add_dtypes": (matmul, [{"a,b": np.float32}], "proved"),
    "add_inames_for_unused_hw_axes": (spread, [], "proved"),
    "add_inames_to_insn": (spread, ["i", "id:lone"], "proved"),
    "add_nosync": (pair, ["any", "id:first", "id:second"], "proved"),
    "add_padding": (pair, ["x", 0, 64], "proved"),
    "add_prefetch": (rows, ["x", ["j"]], "proved"),
    "affine_map_inames": (pair, ["i", "r", "r = 7 - i"], "proved"),
    "alias_temporaries": (
        lambda: pf.make_kernel(
            "{[i]: 0<=i<n}", "<float64> t = x[i] \n y[i] = t \n <float64> u = 2*x[i] \n z[i] = u"
        ),
        lambda u: lp.alias_temporaries(u, ["t", "u"], synchronize_for_exclusive_use=False),
        "proved",
    ),
    "allocate_temporaries_for_base_storage": (
        two_loops,
        lambda u: lp.allocate_temporaries_for_base_storage(
            lp.alias_temporaries(
                lp.set_temporary_address_space(lp.infer_unknown_types(u), "t,u", "private"), ["t"]
            )
        ),
        "proved",
    ),
    "assignment_to_subst": (pair, ["t"], "proved"),
    "assume": (matmul, ["m >= 2"], "proved"),
    "buffer_array": (update, lambda u: lp.buffer_array(u, "y", ["i"], default_tag=None), "proved"),
    "change_arg_to_image": (pair, ["x"], "proved"),
    "chunk_iname": (matmul, ["i", 3], "proved"),
    "collect_common_factors_on_increment": (
        kernel_of("<> s = 0 {inames=i} \n s = s + w[i]*x[i,j] \n s = s + w[i]*j \n y[i] = s"),
        ["s"],
        "tested",
    ),
    "concatenate_arrays": (two_loops, [["t", "u"], "both"], "proved"),
    "duplicate_inames": (kernel_of("y[i] = x[i] {id=a} \n z[i] = y[i]"), ["i", "id:a"], "proved"),
    "expand_subst": (rule, [], "proved"),
    "extract_subst": (pair, ["doubled", "2*x[r,c]", "r,c"], "proved"),
    "fix_parameters": (matmul, lambda u: lp.fix_parameters(u, p=3), "proved"),
    "fold_constants": (kernel_of("y[i] = 2*3*x[i] + 1 + 1"), [], "tested"),
    "fuse_kernels": (
        doubling,
        lambda u: lp.fuse_kernels(
            [u, lp.make_kernel("{[i]: 0<=i<8}", "<> unused = i", lang_version=(2018, 2))]
        ),
        "proved",
    ),
    "get_one_linearized_kernel": (
        pair,
        lambda u: (r := lp.preprocess_program(u)).with_kernel(
            lp.get_one_linearized_kernel(r.default_entrypoint, r.callables_table)
        ),
        "proved",
    ),
    "infer_arg_descr": (
        kernel_of("y[i] = sin(x[i])"),
        lambda u: lp.infer_arg_descr(lp.infer_unknown_types(u)),
        "proved",
    ),
    "infer_unknown_types": (pair, [], "proved"),
    "inline_callable_kernel": (
        doubling,
        with_callee(lambda u: lp.inline_callable_kernel(u, "double")),
        "proved",
    ),
    "join_inames": (pair, [["i", "j"]], "proved"),
    "linearize": (pair, lambda u: lp.linearize(lp.preprocess_program(u)), "proved"),
    "make_reduction_inames_unique": (
        kernel_of("f(r) := sum(j, x[r,j]) \n y[i] = f(i) \n z[i] = 2*f(i)"),
        lambda u: lp.make_reduction_inames_unique(lp.expand_subst(u)),
        "proved",
    ),
    "map_domain": (pair, [isl.BasicMap("{[i] -> [r]: r = i + 2}")], "proved"),
    "map_instructions": (pair, ["id:first", lambda insn: insn.copy(priority=2)], "proved"),
    "merge": (doubling, with_callee(lambda u: u), "proved"),
    "pack_and_unpack_args_for_call": (
        doubling,
        with_callee(lambda u: lp.pack_and_unpack_args_for_call(u, "double", ["x"], [])),
        "proved",
    ),
    "precompute": (rule, ["f", "i"], "proved"),
    "preprocess_kernel": (pair, [], "proved"),
    "preprocess_program": (pair, [], "proved"),
    "prioritize_loops": (pair, ["j,i"], "proved"),
    "privatize_temporaries_with_inames": (pair, ["j"], "proved"),
    "realize_reduction": (rows, [], "tested"),
    "register_callable": (calling, ["twice", lp.ScalarCallable("twice")], "proved"),
    "register_preamble_generators": (pair, [[generator]], "proved"),
    "register_symbol_manglers": (pair, [[symbols]], "proved"),
    "remove_inames_from_insn": (
        kernel_of("y[i] = x[i] {id=a, inames=i:j}"),
        [frozenset("j"), "id:a"],
        "proved",
    ),
    "remove_instructions": (
        kernel_of("<> t = x[i] {id=dead} \n y[i] = x[i]"),
        [{"dead"}],
        "proved",
    ),
    "remove_predicates_from_insn": (
        kernel_of("y[i] = x[i] {id=a, if=x[i] == x[i]}"),
        lambda u: lp.remove_predicates_from_insn(
            u, u.default_entrypoint.id_to_insn["a"].predicates, "id:a"
        ),
        "tested",
    ),
    "remove_unused_arguments": (
        kernel_of("y[i] = x[i]", "{[i,j]: 0<=i<n and 0<=j<m}"),
        [],
        "proved",
    ),
    "remove_unused_inames": (
        pair,
        lambda u: lp.remove_unused_inames(lp.split_iname(u, "i", 2)),
        "proved",
    ),
    "rename_argument": (pair, ["x", "source"], "proved"),
    "rename_callable": (
        doubling,
        with_callee(lambda u: lp.rename_callable(u, "double", "twice")),
        "proved",
    ),
    "rename_iname": (pair, ["i", "row"], "proved"),
    "rename_inames": (two_loops, [["i", "k"], "both"], "proved"),
    "rename_inames_in_batch": (two_loops, [{"both": ["i", "k"]}], "proved"),
    "replace_instruction_ids": (
        pair,
        [{"first": ["one"]}],
        "proved",
    ),
    "save_and_reload_temporaries": (
        kernel_of(
            "<> t[i] = x[i] {id=a} \n ... gbarrier {id=b} \n y[k] = t[k]", "{[i,k]: 0<=i,k<8}"
        ),
        lambda u: lp.save_and_reload_temporaries(lp.preprocess_program(u)),
        "proved",
    ),
    "set_argument_order": (pair, ["y,x"], "proved"),
    "set_array_axis_names": (pair, ["x", "row,column"], "proved"),
    "set_array_dim_names": (pair, ["x", "row,column"], "proved"),
    "set_instruction_priority": (pair, ["id:first", 3], "proved"),
    "set_temporary_address_space": (pair, ["t", "private"], "proved"),
    "set_temporary_scope": (pair, ["t", "private"], "proved"),
    "simplify_indices": (kernel_of("y[i] = x[(2*i + 1)//2]"), [], "proved"),
    "split_arg_axis": (pair, [("x", 0), 4], "tested"),
    "split_array_axis": (pair, ["x", 0, 4], "tested"),
    "split_array_dim": (pair, [("x", 0), 4], "tested"),
    "split_iname": (recurrence, ["i", 4], "proved"),
    "split_reduction_inward": (both_ways, ["i"], "proved"),
    "split_reduction_outward": (both_ways, ["i"], "proved"),
    "tag_array_axes": (pair, ["x", "f,f"], "proved"),
    "tag_data_axes": (pair, ["x", "f,f"], "proved"),
    "tag_inames": (pair, ["i:g.0,j:l.0"], "proved"),
    "tag_instructions": (pair, ["marked"], "proved"),
    "to_batched": (pair, ["count", "x,y"], "proved"),
    "unprivatize_temporaries_with_inames": (
        then(pair, lambda k: pf.privatize_temporaries_with_inames(k, "j")),
        ["j", "t"],
        "proved",
    ),
    "untag_inames": (in_groups, ["i", lp.kernel.data.GroupInameTag], "proved"),
}
SAME_INTERFACE = CASES.keys() - {
    "add_and_infer_dtypes",
    "add_dtypes",
    "assume",
    "fix_parameters",
    "register_callable",
    "remove_unused_arguments",
    "rename_argument",
    "split_arg_axis",
    "split_array_axis",
    "split_array_dim",
    "to_batched",
}


@pytest.mark.parametrize("name", CASES)
def test_loopy_transform(name):
    make, arguments, evidence = CASES[name]
    kernel = make()
    if callable(arguments):
        result = pf.checked(arguments)(kernel)
    else:
        result = pf.checked(getattr(lp, name))(kernel, *arguments)
    assert result.steps[-1].evidence == evidence
    if name in SAME_INTERFACE:
        assert_same_results(kernel, result)


def test_every_loopy_transform_has_a_case_and_a_row_in_the_manual():
    modules = ("loopy.transform.", "loopy.preprocess", "loopy.type_inference", "loopy.loop")
    queries = ("find_", "get_", "has_")
    transforms = {
        name
        for name in lp.__all__
        if getattr(getattr(lp, name), "__module__", "").startswith(modules)
        and not name.startswith(queries)
    }
    assert transforms <= CASES.keys()
    page = MANUAL.read_text()
    plain = re.findall(r"`(\w+)`", re.search(r"(?s)Proved, with nothing to add:.*?\.", page)[0])
    rows = re.findall(r"^\| `(\w+)` \| (\w+) \|", page, re.MULTILINE)
    rows += [(name, "proved") for name in plain]
    assert dict(rows) == {name: evidence for name, (_, _, evidence) in CASES.items()}


def gpu_script(unit):
    unit = lp.add_dtypes(unit, {"a,b": np.float32})
    unit = lp.split_iname(unit, "i", 4, outer_tag="g.0", inner_tag="l.1")
    unit = lp.split_iname(unit, "j", 4, outer_tag="g.1", inner_tag="l.0")
    unit = lp.split_iname(unit, "k", 4)
    unit = lp.add_prefetch(unit, "a", ["k_inner", "i_inner"], default_tag="l.auto")
    unit = lp.add_prefetch(unit, "b", ["j_inner", "k_inner"], default_tag="l.auto")
    return lp.add_inames_for_unused_hw_axes(unit)


def tiling_script(unit):
    unit = lp.split_iname(lp.split_iname(unit, "i", 4), "j", 4)
    return lp.prioritize_loops(unit, "i_outer,j_outer,i_inner,j_inner")


def test_a_whole_script_is_proved():
    result = pf.checked(gpu_script)(matmul())
    assert str(result.steps) == "custom.gpu_script()  # proved"
    pf.auto_test_vs_ref(matmul(), result, parameters={"m": 9, "n": 14, "p": 6})
    tiled = pf.checked(tiling_script)(matmul())
    assert loops_of(tiled, "c") == ("i_outer", "j_outer", "i_inner", "j_inner")
    assert_same_results(matmul(), pf.checked(tiling_script)(matmul()))


def test_empty_inner_loops_keep_their_meaning():
    triangle = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = 5 + sum(j, x[j])")
    result = pf.checked(lambda u: lp.add_prefetch(lp.split_iname(u, "i", 2), "x", "j"))(triangle)
    assert interpret(result, x=np.ones(2))["y"].tolist() == [5, 6, 7]
    clipped = pf.make_kernel("{[i]: 0<=i<8}", "y[i] = max(x[i], 0)")
    assert pf.checked(lp.add_prefetch)(clipped, "x", "i").steps[0].evidence == "proved"
    assert_same_results(softmax(), pf.checked(lp.split_iname)(softmax(), "j_1", 4))


def scaled(unit):
    def triple(insn):
        return insn.copy(expression=p.Product((3, insn.expression)))

    return lp.map_instructions(unit.default_entrypoint, None, triple)


@pytest.mark.parametrize(
    ("make", "script"),
    [
        (recurrence, lambda u: lp.tag_inames(u, "i:g.0")),
        (recurrence, lambda u: lp.prioritize_loops(lp.split_iname(u, "i", 4), "i_inner,i_outer")),
        (recurrence, lambda u: lp.map_domain(u, isl.BasicMap("{[i] -> [r]: r = -i}"))),
        (recurrence, lambda u: lp.add_prefetch(u, "a", "i")),
        (recurrence, scaled),
        (skewed, tiling_script),
        (skewed, lambda u: tiling_script(lp.fold_constants(u))),
        (
            kernel_of("y[r,c] = x[r,c]", "{[r,c]: 1<=r<4 and 0<=c<3}"),
            lambda u: lp.join_inames(u, ["r", "c"]),
        ),
        (pair, lambda u: lp.remove_instructions(u, {"first"})),
        (update, lambda u: lp.buffer_array(u, "y", ["i"], init_expression="0", default_tag=None)),
    ],
)
def test_a_wrong_script_is_refused(make, script):
    with pytest.raises(pf.IllegalTransform, match="changes the result"):
        pf.checked(script)(make())


def rewriting(old, new):
    """A script that gives the statement `old` the value of `new`."""
    kernels = [pf.make_kernel("{[i,j]: 0<=i,j<n}", text) for text in (old, new)]

    def script(unit):
        value = kernels[1].entry.instructions[0].expression
        return lp.map_instructions(
            unit.default_entrypoint, None, lambda i: i.copy(expression=value)
        )

    return pf.checked(script)(kernels[0])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x[i]", "x[i % 64]"),
        ("x[i]", "x[i % 1000000]"),
        ("x[i]", "x[i & 255]"),
        ("x[i]", "x[min(i, 500)]"),
        ("x[i]", "x[i] if i < 100000 else 0"),
        ("x[i]", "x[i if i < 64 else n + 63 - i]"),
        ("2*x[i]", "x[i] + x[i % 64]"),
        ("x[i] + i", "x[i] + i % 100"),
        ("x[i] + i // 100", "x[i]"),
        ("x[i] + i", "x[i] + uint8(i)"),
        ("x[i] > 1.999", "x[i % 64] > 1.999"),
        ("max(j, x[j])", "max(j, x[j % 32])"),
    ],
)
def test_small_sizes_never_overrule_isl(old, new):
    with pytest.raises(pf.IllegalTransform):
        rewriting(f"y[i] = {old}", f"y[i] = {new}")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x[i] + x[n-1-i]", "x[n-1-i] + x[i]"),
        ("sum(j, x[j])", "sum(j, x[n-1-j])"),
        ("2*x[i] + i % 1000000", "x[i] + x[i] + i % 1000000"),
        ("2*x[i] + i", "x[i] + x[i] + 64*(i // 64) + i % 64"),
    ],
)
def test_a_right_rewrite_is_still_tested(old, new):
    assert rewriting(f"y[i] = {old}", f"y[i] = {new}").steps[-1].evidence == "tested"


@pytest.mark.parametrize("distance", [100, 100_000])
def test_a_rewrite_hides_no_wrong_order(distance):
    def script(unit):
        return lp.map_domain(lp.fold_constants(unit), isl.BasicMap("{[i] -> [r]: r = -i}"))

    kernel = pf.make_kernel("{[i]: 0<=i<n}", f"a[i + {distance}] = 2*3*a[i]")
    with pytest.raises(pf.IllegalTransform):
        pf.checked(script)(kernel)


def test_an_unused_write_still_sets_the_type():
    kernel = pf.make_kernel(
        "{[i]: 0<=i<n}",
        "<> t = a[i] {dep=*} \n y[i] = t*t {dep=*} \n t = b[i] {id=unused} \n z[i] = b[i]",
    )
    drop = pf.checked(lambda unit: lp.remove_instructions(unit, {"unused"}))
    assert drop(kernel).steps[-1].evidence == "tested"
    assert drop(pf.add_dtypes(kernel, {"a,b": np.float32})).steps[-1].evidence == "proved"
    with pytest.raises(pf.IllegalTransform, match="changes the result"):
        drop(pf.add_dtypes(kernel, {"a": np.int8, "b": np.float32}))


def test_an_opaque_call_needs_a_python_version():
    def call_twice(unit):
        (insn,) = unit.default_entrypoint.instructions
        value = p.Variable("twice")(insn.expression.children[1])
        return unit.with_kernel(
            unit.default_entrypoint.copy(instructions=[insn.copy(expression=value)])
        )

    with pytest.raises(pf.IllegalTransform, match="Nor could it be tested|twice"):
        pf.checked(call_twice)(doubling())
    result = pf.checked(call_twice, functions={"twice": lambda x: x + x})(doubling())
    assert result.steps[-1].evidence == "tested"


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda u: None, "must return a loopy kernel"),
        (lambda u: lp.split_iname(u, "q", 2), "It raised"),
    ],
)
def test_a_broken_function(function, message):
    with pytest.raises(pf.TransformError, match=message):
        pf.checked(function)(matmul())


def test_temporaries_that_are_live_at_once_may_not_share_storage():
    text = "<float64> t = x[i] \n <float64> u = 2*x[i] \n y[i] = t + u"
    alias = pf.checked(lp.alias_temporaries)
    with pytest.raises(pf.IllegalTransform, match="'t' and 'u' would share storage"):
        alias(
            pf.make_kernel("{[i]: 0<=i<n}", text), ["t", "u"], synchronize_for_exclusive_use=False
        )
