import dataclasses

import loopy as lp
import numpy as np
import pytest
from loopy.types import NumpyType

import polyfuse as pf
from polyfuse.analysis.sizes import evaluate_shape
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Signature
from polyfuse.runtime import variants
from polyfuse.target import Target

LINE = "{[i]: 0<=i<n}"
F4 = np.dtype(np.float32)
X = np.arange(1, 42, dtype=F4)


def source(kernel, target=None, **options):
    return generate(kernel, Signature({"x": F4}, **options), target or Target()).source


def test_any_name_works():
    names = [
        *(
            "dot",
            "half",
            "global",
            "length",
            "float4",
            "size_t",
            "barrier",
            "NULL",
            "FLT_MIN",
            "exp",
        ),
        *("kernel", "double", "double_", "pf_max_float", "status", "copy", "_x", "get_group_id"),
        *("group", "groups0", "local_next", "A", "MAXFLOAT", "cl_khr_fp64", "as_uint", "fabs"),
    ]
    terms = " + ".join(f"{name}[restrict, local]" for name in names)
    text = f"y[restrict] = sum(local, max({terms}, exp(abs(x[ix[local]]))))"
    kernel = pf.make_kernel(
        "{[restrict, local]: 0<=restrict<void and 0<=local<long}", text, name="dot"
    )
    kernel = pf.tag_inames(kernel, {"restrict": "g.0", "local": "vec"})
    arguments = dict.fromkeys(names, np.ones((2, 40), F4))
    y = pf.compile(kernel)(x=np.zeros(1, F4), ix=np.zeros(40, int), **arguments)
    np.testing.assert_array_equal(y, [40 * len(names)] * 2)


def test_the_code_reads_like_the_kernel():
    text = source(pf.make_kernel(LINE, "y[i] = x[i] - 2*(x[i] - 0.5)"))
    assert "y[i] = x[i] - 2.0f * (x[i] - 0.5f);" in text
    assert "for (long i = 0; i < n; ++i)" in text
    assert "if" not in text and "double" not in text


def test_neighbours_share_a_guard():
    kernel = pf.make_kernel(LINE, "for i\ny[i] = x[i]\nif i > 2\nu[i] = 1\nv[i] = 2\nend\nend")
    assert source(kernel).count("if (") == 1


def test_narrow_indices_widen_only_what_may_overflow():
    kernel = pf.make_kernel(LINE, "y[i] = x[i] + x[(i*i) % n]")
    text = source(pf.split_iname(kernel, "i", 4), wide_indices=False, check_bounds=False)
    assert "x[i_inner + 4 * i_outer]" in text or "x[4 * i_outer + i_inner]" in text
    assert "for (int i_outer" in text and "(long)" in text


def test_a_device_without_float64():
    target = Target(has_float64=False)
    assert "double" not in source(pf.make_kernel(LINE, "y[i] = x[i]*sqrt(1.0/n)"), target)
    with pytest.raises(pf.DeviceError, match="float64"):
        source(pf.make_kernel(LINE, "y[i] = float64(x[i])"), target)


@pytest.mark.parametrize("tag", ["unr", "ilp", "unr_hint"])
def test_unrolled_loops_at_a_ragged_size(tag):
    run = pf.compile(pf.split_iname(pf.make_kernel(LINE, "y[i] = 2*x[i]"), "i", 4, inner_tag=tag))
    np.testing.assert_array_equal(run(x=X), 2 * X)
    assert "#pragma unroll" in run.variant(x=X).source


def test_unrolling_needs_a_small_constant_length():
    with pytest.raises(pf.TransformError, match="constant"):
        source(pf.split_iname(pf.make_kernel(LINE, "y[i] = x[i]"), "i", 4, outer_tag="unr"))
    with pytest.raises(pf.LimitError, match="unroll"):
        source(pf.tag_inames(pf.make_kernel("{[i]: 0<=i<100000}", "y[i] = x[i]"), {"i": "unr"}))


def test_strided_and_disjoint_domains():
    kernel = pf.make_kernel(
        "{[i]: -7<=i<n-7 and (i mod 3 = 1 or i > 20)}",
        "y[i+7] = i // 3",
        [lp.GlobalArg("y", shape="n"), ...],
    )
    i = np.arange(-7, 34)
    wanted = np.where((i % 3 == 1) | (i > 20), i // 3, 99)
    np.testing.assert_array_equal(pf.compile(kernel)(y=np.full(41, 99)), wanted)


def test_preambles_and_opaque_functions():
    def generator(info):
        if any(function.name == "thrice" for function in info.seen_functions):
            yield "20_thrice", "float thrice(float a) { return twice(a) + a; }"

    kernel = pf.make_kernel(
        LINE,
        "y[i] = thrice(x[i])",
        preambles=[("10_twice", "float twice(float a) { return 2*a; }")],
        preamble_generators=[generator],
    )
    with pf.CacheMode(False):
        np.testing.assert_array_equal(pf.compile(kernel)(x=X), 3 * X, strict=True)


class CountBits(lp.ScalarCallable):
    def with_types(self, arg_id_to_dtype, context):
        dtypes = {0: NumpyType(np.dtype(np.uint32)), -1: NumpyType(np.dtype(np.int8))}
        return self.copy(arg_id_to_dtype=dtypes, name_in_target="my_bits"), context

    def generate_preambles(self, target):
        yield "bits", "char my_bits(uint a) { return popcount(a); }"


def test_a_registered_callable():
    kernel = pf.make_kernel(LINE, "y[i] = bits(x[i])")
    unit = lp.register_callable(kernel.unit, "bits", CountBits("bits"))
    x = np.arange(20)
    y = pf.compile(dataclasses.replace(kernel, unit=unit))(x=x)
    np.testing.assert_array_equal(y, np.bitwise_count(x).astype(np.int8), strict=True)


@pytest.mark.parametrize("dtype", ["f2", "f4", "i8", "?", "c8"])
def test_a_constant_table(dtype):
    values = np.array([[1, 0, 3], [-4, 5, 6]]).astype(dtype)
    table = lp.TemporaryVariable(
        "step",  # The name of one of OpenCL's functions.
        initializer=values,
        read_only=True,
        address_space=lp.AddressSpace.GLOBAL,
        shape=lp.auto,
    )
    kernel = pf.make_kernel(LINE, "y[i] = step[i % 2, i % 3]", [table, ...])
    i = np.arange(9)
    np.testing.assert_array_equal(pf.compile(kernel)(n=9), values[i % 2, i % 3], strict=True)


def test_linear_subscripts_and_declared_strides():
    declarations = [lp.GlobalArg("x", shape="n,3"), lp.GlobalArg("y", shape="n,3", order="F"), ...]
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<3}", "y[i,j] = x[[3*i + 2 - j]]", declarations)
    x = X[:12].reshape(4, 3)
    for given in (x, np.asfortranarray(x)):
        y = pf.compile(kernel)(x=given)
        np.testing.assert_array_equal(y, x[:, ::-1])
        assert y.flags.f_contiguous


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_atomic_updates(dtype):
    counts = lp.GlobalArg("h", dtype, shape=4, for_atomic=True)
    kernel = pf.make_kernel(LINE, "h[ix[i]] = h[ix[i]] + 1 {atomic}", [counts, ...])
    ix = np.random.default_rng(0).integers(0, 4, 300_000)
    h = pf.compile(pf.split_iname(kernel, "i", 64, outer_tag="g.0"))(ix=ix, h=np.zeros(4, dtype))
    np.testing.assert_array_equal(h, np.bincount(ix))


def test_a_declared_float16_temporary_rounds():
    kernel = pf.make_kernel(LINE, "<float16> t = x[i]/3\ny[i] = float32(t)")
    np.testing.assert_array_equal(pf.compile(kernel)(x=X), (X / 3).astype("f2").astype(F4))


@pytest.mark.parametrize(
    "value",
    ["x[ix[i], 0]", "x[0, ix[i]]", "x[ix[7], i]", "x[0, ix[7] + i]", "x[ix[i], i] if i > 5 else 0"],
)
def test_bad_indices_are_caught_in_vector_code(value):
    kernel = pf.make_kernel(
        LINE,
        f"y[i] = {value}",
        [lp.GlobalArg("x", shape="m,n"), lp.GlobalArg("ix", shape="n"), ...],
    )
    run = pf.compile(pf.tag_inames(kernel, {"i": "vec"}))
    x, ix = np.ones((3, 32), F4), np.zeros(32, np.int64)
    assert run(x=x, ix=ix)[7] == 1
    for bad in (-1, 32, 2**32, 2**63 - 1):
        ix[7] = bad
        with pytest.raises(pf.ArgumentError, match="out of bounds"):
            run(x=x, ix=ix)


def test_a_dry_run_stores_to_no_argument():
    kernel = pf.tag_inames(pf.make_kernel(LINE, "y[i] = x[ix[i]]"), {"i": "vec"})
    y, ix = np.zeros(40, F4), np.arange(40)
    ix[-1] = 41
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        pf.compile(kernel)(x=X, ix=ix, y=y)
    assert not y.any()


@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_a_sum_longer_than_compilers_let_brackets_nest(dtype):
    kernel = pf.make_kernel(LINE, "y[i] = " + " + ".join(f"x[i+{k}]" for k in range(300)))
    np.testing.assert_array_equal(pf.compile(kernel)(x=np.ones(302, dtype)), [300] * 3)


@pytest.mark.parametrize("vector_bytes", [16, 32])
def test_narrow_indices_and_other_widths_give_the_same_results(vector_bytes, monkeypatch):
    def narrow(kernel, signature, target):
        signature = dataclasses.replace(signature, wide_indices=False)
        return generate(kernel, signature, dataclasses.replace(target, vector_bytes=vector_bytes))

    monkeypatch.setattr(variants, "generate", narrow)
    kernel = pf.make_kernel(LINE, "y[i] = x[(i*100000007) % n] + (x[n-1-i] if i*2**30 > n else 0)")
    with pf.CacheMode(False):
        run = pf.compile(pf.tag_inames(kernel, {"i": "vec"}))
        y = run(x=X, n=41)
        assert "const int n" in run.variant(x=X, n=41).source
    i = np.arange(41)
    np.testing.assert_array_equal(y, X[i * 100000007 % 41] + X[::-1] * (i > 0))


def test_a_gpu_launch_keeps_within_the_limits_of_the_side_axes():
    kernel = pf.make_kernel("{[i,j,k]: 0<=i<n and 1<=j<m and 0<=k<3}", "y[i,j,k] = x[i,j,k]")

    def groups(tags, **sizes):
        tagged = pf.tag_inames(kernel, tags)
        (launch,) = generate(tagged, Signature({"x": F4}), Target("gpu")).schedule
        return evaluate_shape(launch.groups, sizes)

    assert groups("i:g.0, k:g.1", n=70_000, m=5) == (70_000, 3)
    assert groups("i:g.2, j:g.1, k:g.0", n=70_000, m=5) == (70_000 * 4 * 3,)
    assert groups("i:g.2, j:g.1, k:g.0", n=-1, m=0) == (0,)


def test_a_target_has_the_defaults_of_its_kind():
    assert (Target().vector_bytes, Target("gpu").vector_bytes) == (32, 16)
    assert Target("gpu", cores=3).cores == 3
    with pytest.raises(pf.DeviceError, match="kind of target 'cuda'"):
        Target("cuda")
