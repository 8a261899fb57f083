"""Legal transforms are proved, do what they say, and keep the interpreter's results."""

import pickle

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from tests.kernel_zoo import (
    assert_same_results,
    five_point,
    loops_of,
    matmul,
    matmul_update,
    recurrence,
    softmax,
    sparse_rows,
    stencil_in_place,
)


def kernel_of(text, domain="{[i,j]: 0<=i<n and 0<=j<m}"):
    return lambda: pf.make_kernel(domain, text)


def gpu_matmul(k):
    k = pf.split_iname(k, "i", 4, outer_tag="g.0", inner_tag="l.1")
    k = pf.split_iname(k, "j", 4, outer_tag="g.1", inner_tag="l.0")
    k = pf.split_iname(k, "k", 4)
    k = pf.add_prefetch(k, "a", "i_inner,k_inner", default_tag="l.auto", padding=1)
    return pf.add_prefetch(k, "b", "j_inner,k_inner", default_tag="l.auto")


def tagged_last(k):
    for iname in "ijk":
        k = pf.split_iname(k, iname, 4)
    k = pf.add_prefetch(pf.add_prefetch(k, "a", "i_inner,k_inner"), "b", "j_inner,k_inner")
    k = pf.tag_inames(k, "i_outer:g.0, j_outer:g.1, i_inner:l.1, j_inner:l.0")
    return pf.add_inames_for_unused_hw_axes(pf.tag_inames(k, "*_dim_0:l.1, *_dim_1:l.0"))


def halo(k):
    k = pf.split_iname(k, "i", 4, outer_tag="g.1", inner_tag="l.1")
    k = pf.split_iname(k, "j", 4, outer_tag="g.0", inner_tag="l.0")
    return pf.add_prefetch(k, "u", "i_inner,j_inner", default_tag="l.auto")


def buffered(k):
    k = pf.tile(k, "i,j", 4, separate=False)
    return pf.buffer_array(k, "c", "i_inner,j_inner")


def two_stages(k):
    return pf.split_reduction_outward(pf.split_iname(k, "j", 4), "j_outer")


def blocks(k):
    return pf.split_iname(pf.split_iname(k, "i", 4), "j", 4)


nested_rules = kernel_of("f(a) := x[a]**2 \n g(b) := f(b) + f(b+1) \n y[i] = g(i)*g(i+1)")
pairs = kernel_of("y[i] = sum(j, x[i] - x[j])", "{[i,j]: 0<=i,j<n}")
scalar = kernel_of("<> t = 2*x[i,j] \n y[i,j] = t*t")
branches = kernel_of(
    "<> t = 0 \n for i,j \n if x[i,j] > 0 \n t = x[i,j] \n else \n t = 1 \n end \ny[i,j] = t \n end"
)
reused = kernel_of(
    "for i \n <> t = x[i] \n y[i] = t \n end \n for j \n t = u[j] \n z[j] = t \n end"
)
triangle = kernel_of("y[i] = 5 + sum(j, a[i,j]*x[j])", "{[i,j]: 0<=i<n and 0<=j<i}")
with_rule = kernel_of("f(k) := 2*x[k] + 1 \n y[i] = f(i) + f(i+1)", "{[i]: 0<=i<n}")
summing_rule = kernel_of("f(r) := sum(j, x[r,j]) \n y[i] = f(i)*f(i+1)")
chain = kernel_of("<> t[i] = 2*x[i] \n y[j] = t[j] + t[j+1]", "{[i,j]: 0<=i<=n and 0<=j<n}")

CASES = {
    "split a recurrence": (recurrence, lambda k: pf.split_iname(k, "i", 4)),
    "unroll a recurrence": (recurrence, lambda k: pf.split_iname(k, "i", 4, inner_tag="unr")),
    "chunk a recurrence": (recurrence, lambda k: pf.chunk_iname(k, "i", 3)),
    "chunk over groups": (scalar, lambda k: pf.chunk_iname(k, "i", 4, outer_tag="g.0")),
    "skew chunks": (scalar, lambda k: pf.skew(pf.chunk_iname(k, "i", 2), "i_outer", "i_inner")),
    "shift chunks": (recurrence, lambda k: pf.shift(pf.chunk_iname(k, "i", 3), "i_outer", "n")),
    "chunk a reduction": (matmul, lambda k: pf.chunk_iname(k, "k", 3)),
    "split part": (
        scalar,
        lambda k: pf.split_iname(pf.distribute(k, "i"), "i_1", 2, within="writes:y"),
    ),
    "interchange past a scalar": (scalar, lambda k: pf.prioritize_loops(k, "j,i")),
    "interchange past branches": (branches, lambda k: pf.prioritize_loops(k, "j,i")),
    "interchange a triangle": (triangle, lambda k: pf.prioritize_loops(k, "j,i")),
    "reduction outermost": (matmul, lambda k: pf.prioritize_loops(k, "k,i,j")),
    "update outermost": (matmul_update, lambda k: pf.prioritize_loops(k, "k,j,i")),
    "reverse a sum": (matmul, lambda k: pf.map_domain(k, "{[k] -> [r]: r = -k}")),
    "reverse a scatter-add": (
        kernel_of("h[ix[i]] = h[ix[i]] + x[i]"),
        lambda k: pf.map_domain(k, "{[i] -> [r]: r = -i}"),
    ),
    "map two loops": (scalar, lambda k: pf.map_domain(k, "{[i,j] -> [s,u]: s = i+j and u = i}")),
    "map into blocks": (scalar, lambda k: pf.map_domain(k, "{[i] -> [o,r]: i = 3o+r and 0<=r<3}")),
    "join from an offset": (
        kernel_of("y[r,c] = 10*r + c", "{[r,c]: 1<=r<4 and 0<=c<3}"),
        lambda k: pf.join_inames(k, "r,c"),
    ),
    "skew and tile": (stencil_in_place, lambda k: pf.tile(pf.skew(k, "j", "i"), "i,j", 4)),
    "tile a matmul": (matmul, lambda k: pf.tile(k, "i,j,k", (4, 3, 2))),
    "tile an update": (matmul_update, lambda k: pf.tile(k, {"i": 4, "k": 3})),
    "tile, then vectorize": (scalar, lambda k: pf.tag_inames(pf.tile(k, "i,j", 4), "j_inner:vec")),
    "jam a matmul": (matmul, lambda k: pf.unroll_and_jam(k, "i", 4)),
    "jam a softmax": (softmax, lambda k: pf.unroll_and_jam(k, "i", 2)),
    "distribute": (scalar, lambda k: pf.distribute(k, "i")),
    "distribute a softmax": (softmax, lambda k: pf.distribute(k, "i", at="writes:y")),
    "shift and fuse": (chain, lambda k: pf.fuse_loops(pf.shift(k, "j", 1), "i", "j")),
    "fuse unequal loops": (reused, lambda k: pf.fuse_loops(k, "i", "j")),
    "fuse reductions": (
        kernel_of("s[i] = sum(j, x[i,j]) \n q[i] = max(j, x[i,j])"),
        lambda k: pf.fuse_loops(k, "j", "j_1"),
    ),
    "rename": (softmax, lambda k: pf.rename_iname(k, "j_1", "col")),
    "duplicate": (
        kernel_of("y[i] = x[i] \n z[i] = y[i] {id=mid} \n w[i] = 2*x[i]"),
        lambda k: pf.duplicate_inames(k, "i", "id:mid"),
    ),
    "private scalar": (scalar, lambda k: pf.tag_inames(k, "i:g.0,j:vec")),
    "private branches": (
        kernel_of("for i \n if x[i] > 0 \n <> t = x[i] \n else \n t = 1 \n end \n y[i] = t \n end"),
        lambda k: pf.tag_inames(k, "i:vec"),
    ),
    "reused scalar": (reused, lambda k: pf.tag_inames(k, "i:g.0,j:vec")),
    "softmax in parallel": (softmax, lambda k: pf.tag_inames(k, "i:g.0, j*:vec")),
    "ilp": (matmul, lambda k: pf.split_iname(k, "i", 2, inner_tag="ilp")),
    "sparse rows": (sparse_rows, lambda k: pf.split_iname(k, "i", 2, outer_tag="g.0")),
    "sparse blocks": (sparse_rows, lambda k: pf.split_iname(k, "j", 2)),
    "sum over groups": (
        kernel_of("s = sum(i, x[i])"),
        lambda k: pf.split_iname(k, "i", 4, outer_tag="g.0", inner_tag="l.0"),
    ),
    "local prefetch": (matmul, gpu_matmul),
    "prefetch, then tag": (matmul, tagged_last),
    "halo": (five_point, halo),
    "prefetch a row": (softmax, lambda k: pf.add_prefetch(k, "x", "j,j_1,j_2")),
    "prefetch by slice": (matmul, lambda k: pf.add_prefetch(k, "a[i,:]")),
    "prefetch one of two reads": (pairs, lambda k: pf.add_prefetch(blocks(k), "x[j]", "j_inner")),
    "prefetch beside a local axis": (
        kernel_of("y[i,j] = a[i]*b[j]"),
        lambda k: pf.add_prefetch(
            pf.tag_inames(blocks(k), "i_inner:l.0, j_inner:l.1"),
            "b",
            "j_inner",
            default_tag="l.auto",
            fetch_outer_inames="i_outer, j_outer, i_inner",
        ),
    ),
    "prefetch off the diagonal": (
        kernel_of("if i != j \n y[i,j] = x[i,j] + x[j,i] \n end", "{[i,j]: 0<=i<3 and 0<=j<m}"),
        lambda k: pf.add_prefetch(k, "x", "j"),
    ),
    "precompute a sum that is used twice": (
        kernel_of(
            "f(a,b) := sum(k, d[a,k]*u[k,b]) \n y[i,j] = f(i,j) + 2*f(j,i)",
            "{[i,j,k]: 0<=i,j<n and 0<=k<m}",
        ),
        lambda k: pf.prioritize_loops(pf.precompute(k, "f", "i,j"), "b,a"),
    ),
    "precompute from the outside in": (
        nested_rules,
        lambda k: pf.precompute(pf.precompute(k, "g", "i"), "f", "b"),
    ),
    "prefetch, and precompute from the inside out": (
        nested_rules,
        lambda k: pf.precompute(
            pf.precompute(
                pf.add_prefetch(pf.split_iname(k, "i", 4), "x", "i_inner"), "f", "i_inner"
            ),
            "g",
            "i_inner",
        ),
    ),
    "prefetch for one of a rule's callers": (
        kernel_of("f(a) := x[a]**2 \n y[i] = f(i) {id=one} \n z[j] = f(j)"),
        lambda k: pf.add_prefetch(pf.split_iname(k, "i", 4), "x", "i_inner"),
    ),
    "a vec axis": (scalar, lambda k: pf.tag_array_axes(k, "x", "vec,c")),
    "realize by id": (matmul, lambda k: pf.realize_reduction(k, insn_id_filter="insn")),
    "many chunks": (recurrence, lambda k: pf.chunk_iname(k, "i", 64)),
    "many chunks over groups": (
        kernel_of("y[i] = 2*x[i] \n z[i] = y[i] + 1"),
        lambda k: pf.chunk_iname(k, "i", 300, outer_tag="g.0"),
    ),
    "prefetch one element": (matmul, lambda k: pf.add_prefetch(k, "a")),
    "prefetch a triangle": (triangle, lambda k: pf.add_prefetch(k, "x", "j")),
    "prefetch a gather": (
        kernel_of("y[i] = x[ix[i]]"),
        lambda k: pf.add_prefetch(pf.split_iname(k, "i", 4), "x", "i_inner"),
    ),
    "prefetch under a condition": (
        kernel_of("y[i] = x[i-1] if i > 0 else x[i]"),
        lambda k: pf.add_prefetch(pf.split_iname(k, "i", 4), "x", "i_inner"),
    ),
    "prefetch what was written": (chain, lambda k: pf.add_prefetch(k, "t", "j")),
    "precompute": (with_rule, lambda k: pf.precompute(pf.split_iname(k, "i", 4), "f", "i_inner")),
    "precompute a sum": (summing_rule, lambda k: pf.precompute(k, "f", "i")),
    "buffer": (matmul_update, buffered),
    "buffer a scalar": (
        kernel_of("y[i] = y[i] + x[i,j]"),
        lambda k: pf.buffer_array(k, "y", "j"),
    ),
    "privatize": (scalar, lambda k: pf.privatize_temporaries_with_inames(k, "j")),
    "substitute": (chain, lambda k: pf.assignment_to_subst(k, "t")),
    "substitute a sum": (softmax, lambda k: pf.assignment_to_subst(k, "total")),
    "substitute and precompute": (
        chain,
        lambda k: pf.precompute(
            pf.split_iname(pf.assignment_to_subst(k, "t"), "j", 4), "t_subst", "j_inner"
        ),
    ),
    "nested sums": (softmax, two_stages),
    "nested sums, reordered": (
        matmul,
        lambda k: pf.split_reduction_inward(pf.split_iname(k, "k", 4), "k_outer"),
    ),
    "realize": (softmax, pf.realize_reduction),
    "split a temporary": (chain, lambda k: pf.split_array_axis(k, "t", 0, 4)),
    "transpose a temporary": (
        scalar,
        lambda k: pf.tag_array_axes(pf.distribute(k, "i"), "t", "f,f"),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_proved_and_right(case):
    make, steps = CASES[case]
    kernel = make()
    result = steps(kernel)
    assert {step.evidence for step in result.steps} == {"proved"}
    assert result != kernel
    assert_same_results(kernel, result)


@pytest.mark.parametrize("case", CASES)
def test_steps_replay(case, tmp_path):
    make, steps = CASES[case]
    result = steps(make())
    result.steps.save(tmp_path / "steps.json")
    again = pf.replay(make(), tmp_path / "steps.json")
    assert (again, again.steps) == (result, result.steps)


@pytest.mark.parametrize(
    "case",
    [
        "split a recurrence",
        "chunk over groups",
        "many chunks over groups",
        "reduction outermost",
        "skew and tile",
        "tile a matmul",
        "jam a softmax",
        "shift and fuse",
        "ilp",
        "sparse rows",
        "sum over groups",
        "local prefetch",
        "halo",
        "prefetch, then tag",
        "precompute a sum",
        "buffer",
    ],
)
def test_on_the_device(case):
    make, steps = CASES[case]
    pf.auto_test_vs_ref(make(), steps(make()))


@pytest.mark.parametrize("index", ["t + 1 + j", "(j + k) % n", "j + k"])
@pytest.mark.parametrize(
    "step",
    [
        lambda k: pf.tile(k, "i,j", 2),
        lambda k: pf.chunk_iname(k, "j", 2),
        lambda k: pf.shift(k, "j", 1),
        lambda k: pf.fuse_loops(k, "j", "r"),
    ],
    ids=["tile", "chunk", "shift", "fuse"],
)
def test_an_index_may_add_a_scalar(index, step):
    text = f"for i \n <> t = ix[i] \n z[i,r] = 1 \n y[i,j] = x[{index}] \n end"
    kernel = pf.make_kernel("{[i,j,r]: 0<=i,j,r<n}", text, [lp.GlobalArg("x", shape=300), ...])
    # The sum `t + 1` wraps, so the order of the terms matters.
    arguments = {"ix": np.array([255, 0, 7], np.uint8), "x": np.arange(300)}
    arguments |= {"k": 2} if "k" in index else {}
    result = step(kernel)
    assert result.steps[-1].evidence == "proved"
    assert np.array_equal(interpret(result, **arguments)["y"], interpret(kernel, **arguments)["y"])


def test_names_may_come_from_an_iterator():
    assert loops_of(pf.prioritize_loops(scalar(), reversed(["i", "j"])), "y") == ("j", "i")


def test_a_split_recurrence_counts_up():
    kernel = pf.compile(pf.split_iname(recurrence(), "i", 4))
    np.testing.assert_array_equal(kernel(a=np.zeros(11)), np.arange(11))


def test_a_later_order_replaces_an_earlier_one():
    kernel = pf.prioritize_loops(scalar(), "j,i")
    assert loops_of(kernel, "y") == ("j", "i")
    assert loops_of(pf.prioritize_loops(kernel, "i,j"), "y") == ("i", "j")


def test_loops_that_are_not_named_keep_their_place():
    kernel = pf.make_kernel("{[t,i,j]: 0<=t,i,j<n}", "y[i,j] = 2*y[i,j] + t")
    assert loops_of(pf.prioritize_loops(kernel, "j,i"), "y") == ("t", "j", "i")


def test_a_strided_prefetch_is_read():
    kernel = pf.make_kernel("{[r,c]: 0<=r<n and 0<=c<8 and c mod 2 = 0}", "y[r,c] = x[r,c]")
    result = pf.add_prefetch(kernel, "x", "c")
    assert result.nest.statements[-1].reads & {"x", "x_fetch"} == {"x_fetch"}
    assert_same_results(kernel, result)


def test_the_shapes_of_copies():
    temporaries = gpu_matmul(matmul()).entry.temporary_variables
    assert (temporaries["a_fetch"].shape, temporaries["b_fetch"].shape) == ((4, 5), (4, 4))
    assert halo(five_point()).entry.temporary_variables["u_fetch"].shape == (6, 6)


def test_full_tiles_have_constant_bounds():
    listing = str(pf.tile(scalar(), "i,j", 4))
    assert "for i_inner in range(4):" in listing
    assert "for j_inner in range(4):" in listing
    assert "for j_inner_rest in" in listing
    assert "_rest" not in str(pf.tile(pf.fix_parameters(scalar(), n=8, m=12), "i,j", 4))


def test_a_buffer_leaves_a_pure_output_pure():
    result = pf.compile(buffered(matmul_update()))(a=np.ones((5, 3)), b=np.ones((3, 6)))
    np.testing.assert_array_equal(result, np.full((5, 6), 3))


def test_a_buffer_with_its_own_start_is_tested():
    kernel = kernel_of("y[i] = y[i] + x[i,j]")()
    result = pf.buffer_array(
        kernel, "y", "j", init_expression="0", store_expression="base + buffer"
    )
    assert result.steps[-1].evidence == "tested"
    with pytest.raises(pf.IllegalTransform):
        pf.buffer_array(kernel, "y", "j", init_expression="0")


def test_a_narrower_temporary_is_not_proved():
    typed = pf.add_dtypes(with_rule(), {"x": np.float64})
    assert pf.precompute(typed, "f", "i", dtype=np.float64).steps[-1].evidence == "proved"
    with pytest.raises(pf.IllegalTransform):
        pf.precompute(typed, "f", "i", dtype=np.int32)


def test_a_realized_sum_stays_wide():
    kernel = pf.realize_reduction(pf.make_kernel("{[i]: 0<=i<n}", "s = sum(i, x[i])"))
    assert pf.compile(kernel)(x=np.full(9, 100, np.int8)) == 900


def test_fixed_parameters():
    kernel = pf.fix_parameters(kernel_of("y[i,j] = alpha*x[i,j]")(), m=3, alpha=0.5)
    assert [arg.name for arg in kernel.entry.args] == ["n", "x", "y"]
    np.testing.assert_array_equal(interpret(kernel, x=np.ones((2, 3)))["y"], np.full((2, 3), 0.5))


def test_a_fixed_parameter_keeps_its_type():
    kernel = kernel_of("y[i] = n*x[i] \n z[i] = x[i] - s*x[i]", "{[i]: 0<=i<n}")()
    kernel, x = pf.add_dtypes(kernel, {"s": np.int16}), np.arange(20, dtype=np.uint8)
    fixed = pf.fix_parameters(kernel, n=20, s=99)
    for results in (interpret(fixed, x=x), pf.compile(fixed)(x=x)._asdict()):
        for name, wanted in interpret(kernel, x=x, s=99).items():
            np.testing.assert_array_equal(results[name], wanted, strict=True)
    assert pickle.loads(pickle.dumps(fixed)) == fixed
    with pytest.raises(pf.TransformError, match="can't hold 40000"):
        pf.fix_parameters(kernel, s=40_000)


def test_a_size_that_defaults_to_a_fixed_one():
    parts = [
        pf.make_kernel("{[i]: 0<=i<n}", "t[i] = 2*x[i]"),
        pf.make_kernel("{[j]: 0<=j<m}", "s = sum(j, t[j])"),
    ]
    fused = pf.fuse_kernels(parts, temporaries="t")
    assert pf.compile(pf.fix_parameters(fused, n=4))(x=np.ones(4)) == 8


def test_names_may_come_from_a_generator():
    kernel = pf.prioritize_loops(kernel_of("y[i,j] = x[i,j]")(), (name for name in "ji"))
    assert kernel.inames == ("j", "i")
    assert kernel.steps[0].args == (["j", "i"],)


def test_batching():
    a, b = np.arange(24.0).reshape(2, 3, 4), np.arange(20.0).reshape(4, 5)
    np.testing.assert_array_equal(
        pf.compile(pf.to_batched(matmul(), "count", "a,c"))(a=a, b=b), a @ b
    )
    scaled = pf.to_batched(kernel_of("y[i] = s*x[i]")(), 2, "s,y")
    assert interpret(scaled, s=np.array([1, 2]), x=np.array([3, 4]))["y"].tolist() == [
        [3, 4],
        [6, 8],
    ]


@pytest.mark.parametrize("spec", ["ik,kj->ij", "ij,ij", "ab,ba->", "ii,ij->ji", "ji,kj"])
def test_einsum(spec):
    a, b = np.random.default_rng(0).normal(size=(2, 4, 4))
    found = interpret(pf.make_einsum(spec, "a,b"), a=a, b=b)["out"]
    np.testing.assert_allclose(found, np.einsum(spec, a, b))


def test_a_copy_kernel_changes_the_layout():
    source = np.arange(12.0).reshape(3, 4)
    copy = pf.compile(pf.make_copy_kernel("f,f"))(input=source)
    assert copy.flags.f_contiguous
    np.testing.assert_array_equal(copy, source)


def test_padding_widens_every_slower_axis():
    kernel = pf.make_kernel(
        "{[i,j,k]: 0<=i<2 and 0<=j<3 and 0<=k<5}",
        "y[i,j,k] = x[i,j,k]",
        [lp.GlobalArg("x,y", np.float32, shape=(2, 3, 5))],
    )
    x = np.arange(30, dtype=np.float32).reshape(2, 3, 5)
    y = pf.compile(pf.add_padding(kernel, "y", 1, 32))(x=x)
    assert y.strides == (96, 32, 4)
    np.testing.assert_array_equal(y, x)


def test_a_split_argument_takes_its_new_shape():
    kernel = pf.split_array_axis(pf.split_iname(kernel_of("y[i] = x[i]")(), "i", 4), "x", 0, 4)
    assert "x[i_outer, i_inner]" in str(kernel)
    x = np.arange(12).reshape(3, 4)
    assert interpret(kernel, x=x, n=10)["y"].tolist() == list(range(10))


def test_an_index_picks_the_reads_to_prefetch():
    result = pf.add_prefetch(blocks(pairs()), "x[j]", "j_inner")
    assert result.entry.temporary_variables["x_fetch"].shape == (4,)


def test_a_list_of_paddings_lengthens_the_last_axes():
    kernel = pf.make_kernel("{[i,j]: 0<=i<4 and 0<=j<6}", "y[i,j] = x[j,i]")
    fetched = pf.add_prefetch(kernel, "x", "i,j", padding=(2, 0))
    assert fetched.nest.temporaries["x_fetch"].shape == (8, 4)


def test_a_shift_that_moves_a_load_pipelines_its_loop():
    text = "for i\n<> t = x[i] {id=load}\ny[i] = 2*t {id=use}\nend"
    kernel = pf.make_kernel("{[i]: 0<=i<n}", text)
    pipelined = pf.shift(kernel, "i", -1, "id:load", after="id:use")
    assert [statement.id for statement in pipelined.nest.statements] == ["use", "load"]
    np.testing.assert_array_equal(pf.compile(pipelined)(x=np.arange(3.0)), [0, 2, 4])
    for amount, after in ((-1, None), (0, "id:use"), (-2, "id:use")):
        with pytest.raises(pf.IllegalTransform):
            pf.shift(kernel, "i", amount, "id:load", after=after)
    with pytest.raises(pf.TransformError, match="stays in place"):
        pf.shift(kernel, "i", -1, "id:load", after="id:load")


@pytest.mark.parametrize("declaration", ["<uint8> t = i", "<float32> t = x[i]", "<int32> t = x[i]"])
def test_a_substituted_value_is_converted_as_its_variable_was(declaration):
    kernel = pf.make_kernel("{[i]: 0<=i<n}", f"{declaration} \n y[i] = t + x[i]")
    x = np.linspace(0, 7, 300)
    before, after = (interpret(k, x=x)["y"] for k in (kernel, pf.assignment_to_subst(kernel, "t")))
    np.testing.assert_array_equal(after, before)


def test_fixing_a_parameter_within_the_instructions_that_read_it():
    kernel = pf.make_kernel("{[i]: 0<=i<2}", "y[i] = s {id=first} \n z[i] = 1 {id=second}")
    fixed = pf.fix_parameters(kernel, s=3, within="id:first")
    assert interpret(fixed)["y"].tolist() == [3, 3] and "within=" in str(fixed.steps)
    with pytest.raises(pf.TransformError, match="'first' reads 's' too"):
        pf.fix_parameters(kernel, s=3, within="id:second")
