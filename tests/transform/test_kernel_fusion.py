"""`fuse_kernels` gives the results of running its kernels in order."""

import random

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.ir.nest import loops_in

LINE, GRID = "{[i]: 0<=i<n}", "{[i,j]: 0<=i<n and 0<=j<m}"
K = pf.make_kernel


def in_sequence(kernels, **arguments):
    values = dict(arguments)
    for kernel in kernels:
        values |= interpret(
            kernel, **{n: v for n, v in values.items() if n in kernel.entry.arg_dict}
        )
    return values


def fused_and_right(kernels, arguments, **options):
    fused = pf.fuse_kernels(kernels, **options)
    expected = in_sequence(kernels, **arguments)
    for name, value in interpret(fused, **arguments).items():
        np.testing.assert_allclose(value, expected[name], rtol=1e-12)
    assert [step.evidence for step in fused.steps] == ["proved"]
    return fused


def data(*shape):
    return np.random.default_rng(0).normal(size=shape)


def count_loops(kernel):
    return len(list(loops_in(kernel.nest.body)))


def shape_of(kernel, name):
    return tuple(map(str, kernel.entry.temporary_variables[name].shape))


def blur():
    return [
        K("{[i,j]: 0<=i<n and 0<=j<m-2}", "t[i,j] = x[i,j] + x[i,j+1] + x[i,j+2]"),
        K("{[r,c]: 0<=r<n-2 and 0<=c<m-2}", "y[r,c] = t[r,c] + t[r+1,c] + t[r+2,c]"),
    ]


def test_unequal_domains_are_both_written_in_full():
    fused = pf.fuse_kernels([K("{[r]: 0<=r<8}", "u[r] = 1"), K("{[r]: 0<=r<4}", "v[r] = 2")])
    result = pf.compile(fused)()
    assert (result.u.tolist(), result.v.tolist(), count_loops(fused)) == ([1] * 8, [2] * 4, 1)


def test_reading_ahead_is_fused_with_a_shift():
    kernels = [K(LINE, "t[i] = 2*x[i]"), K("{[i]: 0<=i<n-1}", "y[i] = t[i+1]")]
    fused = fused_and_right(kernels, {"x": data(7)})
    assert count_loops(fused) == 1
    assert "shifted by 1" in pf.explain(fused)
    x = data(100)
    np.testing.assert_array_equal(pf.jit(fused)(x=x).y, 2 * x[1:])


def test_an_elementwise_chain_leaves_scalars():
    kernels = [
        K(GRID, "t[i,j] = x[i,j] + b[j]"),
        K("{[r,c]: 0<=r<rows and 0<=c<cols}", "<> h = t[r,c] \n u[r,c] = h*h"),
        K(GRID, "<> h = u[i,j] \n y[i,j] = h - t[i,j]"),
    ]
    fused = fused_and_right(kernels, {"x": data(3, 4), "b": data(4)}, temporaries="t,u")
    assert (count_loops(fused), shape_of(fused, "t"), shape_of(fused, "u")) == (2, (), ())
    assert fused.nest.outputs == ("y",)


def test_a_softmax_keeps_one_row():
    kernels = [
        K(GRID, "top[i] = max(j, x[i,j])"),
        K(GRID, "e[i,j] = exp(x[i,j] - top[i])"),
        K(GRID, "total[i] = sum(j, e[i,j])"),
        K(GRID, "y[i,j] = e[i,j] / total[i]"),
    ]
    fused = fused_and_right(kernels, {"x": data(3, 5)}, temporaries=["top", "e", "total"])
    assert [shape_of(fused, name) for name in ("top", "e", "total")] == [(), ("m",), ()]
    assert count_loops(fused) == 4
    assert "must be complete first" in pf.explain(fused)
    x = data(70, 33)
    np.testing.assert_allclose(pf.jit(fused)(x=x), np.exp(x) / np.exp(x).sum(1, keepdims=True))


def test_a_stencil_chain_can_roll():
    fused = fused_and_right(blur(), {"x": data(7, 6)}, temporaries="t", recompute=False)
    assert count_loops(fused) == 2
    assert shape_of(fused, "t")[0] == "3"


def test_a_stencil_chain_stays_parallel():
    kernels = [K(GRID, "<> h = v[i,j] \n x[i,j] = h*h"), *blur()]
    fused = fused_and_right(kernels, {"v": data(7, 6)}, temporaries="x,t")
    assert "recomputed for each tile" in pf.explain(fused)
    assert all(extent.isdigit() for name in "xt" for extent in shape_of(fused, name))
    v = data(75, 300)
    t = (v * v)[:, :-2] + (v * v)[:, 1:-1] + (v * v)[:, 2:]
    parallel = pf.tag_inames(fused, {fused.inames[0]: "g.0"})
    np.testing.assert_allclose(pf.compile(parallel)(v=v), t[:-2] + t[1:-1] + t[2:])


def test_an_overwritten_input_is_not_recomputed():
    kernels = [K(LINE, "t[i] = 2*x[i]"), K("{[i]: 1<=i<n}", "x[i] = t[i] + t[i-1]")]
    fused = fused_and_right(kernels, {"x": data(9)}, temporaries="t")
    assert shape_of(fused, "t") == ("2",)
    assert "can't be recomputed" in pf.explain(fused)


@pytest.mark.parametrize(
    ("consumer", "why"),
    [("y[i] = t[n-1-i]", "far later iteration"), ("y[i] = t[i*i % n]", "not affine")],
)
def test_loops_that_cannot_merge_run_in_sequence(consumer, why):
    kernels = [K(LINE, "t[i] = 2*x[i]"), K(LINE, consumer, [lp.GlobalArg("t", shape="n"), ...])]
    fused = fused_and_right(kernels, {"x": data(6)}, temporaries="t")
    assert count_loops(fused) == 2
    assert why in pf.explain(fused)


def test_a_result_feeds_a_scalar_argument():
    kernels = [K(LINE, "s = sum(i, x[i])"), K(LINE, "y[i] = x[i] / s")]
    x = data(5)
    fused = pf.fuse_kernels(kernels, temporaries="s")
    np.testing.assert_allclose(pf.jit(fused)(x=x), x / x.sum())


def test_a_later_kernel_may_use_part_of_an_array():
    fused = pf.fuse_kernels(
        [K(LINE, "t[i] = 2*x[i]"), K("{[k]: 0<=k<p}", "y[k] = t[k]")], temporaries="t"
    )
    run, x = pf.compile(fused), np.arange(5)
    assert (run(x=x).tolist(), run(x=x, p=2).tolist()) == ([0, 2, 4, 6, 8], [0, 2])
    with pytest.raises(pf.ArgumentError):
        run(x=x, p=6)


def test_loopy_kernels_and_tags():
    made = [
        lp.make_kernel(LINE, text, lang_version=(2018, 2))
        for text in ("t[i] = 2*x[i]", "y[i] = t[n-1-i] + t[i]")
    ]
    fused = pf.fuse_kernels([lp.tag_inames(k, "i:g.0") for k in made], data_flow=[("t", 0, 1)])
    assert pf.compile(fused)(x=np.arange(4)).y.tolist() == [6] * 4


@pytest.mark.parametrize(
    ("kernels", "options", "message"),
    [
        ([], {}, "one or more"),
        (["y[i] = x[i]"], {"temporaries": "yy"}, "Did you mean 'y'"),
        (["y[i] = x[i]"], {"temporaries": "y"}, "no result"),
        (["t[i] = x[i]", "y[i] = t[i+1]"], {"temporaries": "t"}, "no earlier statement writes"),
        (["t[i] = x[i]", "y[i] = t[i,i]"], {}, "1 axes in one kernel and 2"),
        (["t[i] = x[i]", "y[i] = t[i]"], {"data_flow": [("t", 1, 1)]}, "cycle"),
    ],
)
def test_bad_input(kernels, options, message):
    with pytest.raises(pf.TransformError, match=message):
        pf.fuse_kernels([K(LINE, text) for text in kernels], **options)


@pytest.mark.parametrize("seed", range(40))
def test_random_chains(seed):
    rng = random.Random(seed)
    arrays, kernels = ["a", "b"], []
    declared = [lp.GlobalArg("a,b,c,d,e,f", shape="n,n"), lp.ValueArg("n")]

    def access(name, reach):
        row, column = rng.choice([("i", "j")] * 5 + [("j", "i"), ("i", "1")])
        return f"{name}[{row}+{rng.randint(-reach, reach)},{column}+{rng.randint(-reach, reach)}]"

    for name in "cdef"[: rng.randint(2, 4)]:
        margin, target = rng.randint(0, 1), rng.choice([name, name, *arrays])
        value = " + 2*".join(access(rng.choice(arrays), margin) for _ in range(rng.randint(1, 3)))
        value = rng.choice([value, value, f"{value} + sum(k, {rng.choice(arrays)}[i,k])"])
        domain = f"{{[i,j,k]: {margin}<=i,j<n-{margin + rng.randint(0, 1)} and 0<=k<n}}"
        kernels.append(K(domain, f"{target}[i,j] = {value}", declared, assumptions="n >= 3"))
        arrays.append(target)
    fused_and_right(kernels, {name: data(6, 6) + number for number, name in enumerate("abcdef")})


def test_a_long_stencil_chain_recomputes_only_its_end(monkeypatch):
    monkeypatch.setattr("polyfuse.transform.fusion.kernels._MAX_RECOMPUTED", 2)
    stages = [
        pf.make_kernel(f"{{[i]: 0<=i<n+{4 - k}}}", f"t{k + 1}[i] = t{k}[i] + t{k}[i+1]")
        for k in range(5)
    ]
    fused = pf.fuse_kernels(stages, temporaries="t1,t2,t3,t4")
    assert sum("is recomputed" in note for note in fused.notes) == 2
    x = np.arange(9.0) ** 2
    wanted = np.convolve(x, [1, 5, 10, 10, 5, 1], "valid")
    np.testing.assert_array_equal(interpret(fused, t0=x)["t5"], wanted)


def test_one_kernel_s_names_hide_nothing_in_another():
    first = K(LINE, "exp(a) := a + 1 \n <> inf = 2 \n z[i] = inf*exp(x[i])")
    fused_and_right([first, K(LINE, "y[i] = min(exp(x[i]), inf)")], {"x": np.arange(4.0)})


def test_preambles_that_share_a_tag_are_all_kept():
    def scaling(output, factor):
        code = f"double times{factor}(double a) {{ return {factor}*a; }}"
        return K(LINE, f"{output}[i] = times{factor}(x[i])", preambles=[("mine", code)])

    fused = pf.fuse_kernels([scaling("u", 2), scaling("v", 3), scaling("w", 3)])
    assert np.ravel(pf.compile(fused)(x=np.ones(1))).tolist() == [2, 3, 3]


def test_recomputing_is_checked_even_where_steps_are_not():
    chain = [
        K(LINE, "t[i] = 2*x[i]"),
        K(LINE, "x[i] = 0"),
        K("{[i]: 0<=i<n-1}", "y[i] = t[i] + t[i+1]"),
    ]
    with pf.unchecked():
        fused = pf.fuse_kernels(chain, temporaries="t")
    assert interpret(fused, x=np.arange(4.0))["y"].tolist() == [2, 6, 10]


def test_a_renamed_temporary_keeps_its_flat_subscript():
    domain, table = "{[i,j,k]: 0<=i,j<2 and 0<=k<4}", [lp.TemporaryVariable("t", shape=(2, 2)), ...]
    kernels = [K(domain, f"t[i,j] = x[i,j] \n {out}[k] = t[[k]]", table) for out in "yz"]
    found = interpret(pf.fuse_kernels(kernels), x=np.arange(4.0).reshape(2, 2))
    assert found["z"].tolist() == [0, 1, 2, 3]
