"""CUDA source: NVRTC compiles it for sm_80 and sm_90, and it gives the right numbers."""

import dataclasses
import re

import loopy as lp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pymbolic import parse

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.codegen.memory import DeclaredArray
from polyfuse.codegen.scope import Lanes
from polyfuse.codegen.vector.alignment import Alignment
from polyfuse.ir import functions
from polyfuse.ir.listing import show
from tests.codegen import test_arithmetic as arithmetic
from tests.codegen.test_arithmetic import FLOATS, all_pairs, check, integers
from tests.cuda import nvrtc
from tests.scheduled_kernels import CASES, spread

LINE = "{[i]: 0<=i<n}"


def test_a_maximum_compiles_without_a_header():
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<p}", "m[i] = reduce(max, j, a[i,j])")
    source = pf.generate_code(pf.add_dtypes(kernel, {"a": np.float32}), target="cuda")
    assert "INFINITY" in source and "#include" not in source
    for architecture in ("sm_80", "sm_90"):
        assert f".target {architecture}" in nvrtc.compile_for(architecture, source)[0]


@pytest.mark.parametrize(
    "name",
    [
        "time_steps_across_groups",
        "time_steps_in_a_group",
        "exchange_in_a_loop",
        "empty_two_stage_sum",
        "integer_maximum_over_groups",
        "group_of_unknown_size",
        "update_over_four_axes",
        "barriers_that_end_nested_loops",
        "reduction_loop_outermost",
        "lanes_that_keep_a_value",
    ],
)
def test_barriers_relaunches_and_temporaries(cupy, name):
    case = CASES[name]()
    case.check(pf.compile(case.scheduled)(**case.inputs()))


@pytest.mark.parametrize(
    ("dtype", "tag"), [("i1", None), ("u8", None), ("u2", "vec"), ("i8", "vec")]
)
def test_integers(cupy, dtype, tag):
    expressions = [
        *(f"a {operator} b" for operator in ("+", "*", "^", "<", "//", "<<")),
        *("-a", "~a >> 2", "a % 4", "max(a, b)", "int8(a)", "float32(a)", "a == 2**40"),
        ("a if a < b and a else 3", "np.where((a < b) & (a != 0), a, 3)"),
    ]
    check(expressions, tag, **all_pairs(integers(dtype)))


@pytest.mark.parametrize(("dtype", "tag"), [("f2", "vec"), ("f4", None), ("f8", "vec")])
def test_floats(cupy, dtype, tag):
    expressions = [
        *("a / b", "-a", "a != b", "max(a, b)", "sqrt(a)", "isinf(a)", "float16(a)", "(a > 0)*b"),
        ("float32(bfloat16(a))", "a.astype('bfloat16').astype('f4')"),
        ("signbit(a) and a == a", "signbit(a) & (a == a)"),
        ("a if a > 0 else -INFINITY", "np.where(a > 0, a, -np.inf)"),
    ]
    check(expressions, tag, **all_pairs(np.array(FLOATS, dtype)))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_math_function(cupy, dtype):
    arities = functions.FLOATING | functions.SAME_TYPE
    calls = [f"{name}({', '.join(['x[i]'] * arity)})" for name, arity in arities.items()]
    kernel = pf.make_kernel(LINE, "\n".join(f"y[{n},i] = {call}" for n, call in enumerate(calls)))
    x = np.array([0.25, 0.375, 3.5], dtype)
    tolerance = 16 * np.finfo(dtype).eps
    assert_allclose(pf.compile(kernel)(x=x), interpret(kernel, x=x)["y"], rtol=tolerance)


def test_complex_numbers(cupy):
    arithmetic.test_complex_numbers("c8")
    arithmetic.test_complex_zeros_and_infinities(np.complex128)


def test_subnormal_numbers_are_kept(cupy):
    tiny = np.full(3, 1e-40, np.float32)
    assert_array_equal(pf.compile(pf.make_kernel(LINE, "y[i] = 2*x[i]"))(x=tiny), 2 * tiny)


def test_reductions_masks_and_gathers_across_lanes(cupy):
    text = """
    total = sum(i, x[ix[i]])
    top = reduce(max, j, x[j])
    y[k] = x[n-1-k] {if=ix[k] > 2}
    """
    kernel = pf.make_kernel("{[i,j,k]: 0<=i,j,k<n}", text, [lp.GlobalArg("x", shape="n"), ...])
    run = pf.compile(pf.tag_inames(kernel, dict.fromkeys("ijk", "vec")))
    x, ix = np.arange(23, dtype=np.float32), np.arange(23, dtype=np.int32) % 7
    found = run(x=x, ix=ix)
    assert (found.total, found.top) == (x[ix].sum(), 22)
    assert_array_equal(found.y, np.where(ix > 2, x[::-1], 0))
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        run(x=x, ix=ix - 1)


def test_tables_and_atomics(cupy):
    def table(name, values):
        space = lp.AddressSpace.GLOBAL
        return lp.TemporaryVariable(name, initializer=values, read_only=True, address_space=space)

    # Past the 64 KiB of CUDA's constant memory.
    large, odd = np.arange(9000), np.array([np.inf, 1 + 2j, np.nan], np.complex64)
    declared = [table("large", large), table("odd", odd), lp.GlobalArg("c,s", for_atomic=True), ...]
    text = """
    for i
    c[0] = c[0] + large[8990 + i] {atomic}
    s[0] = s[0] + 0.5 {atomic}
    y[i] = odd[i % 3]
    end
    """
    run = pf.compile(spread(pf.make_kernel("{[i]: 0<=i<6}", text, declared), "i", 4))
    found = run(c=np.zeros(1, np.int64), s=np.zeros(1, np.float32))
    assert (found.c, found.s) == (large[8990:8996].sum(), 3)
    assert_array_equal(found.y, np.tile(odd, 2))


def test_preambles_opencl_functions_and_names_that_cuda_reserves(cupy):
    preamble = """
    inline float step(float a, long k)
    {
      if (k > 1L)
        return clamp(a, 0.0f, 2.0f);
      return as_float(as_int(a) & 0x7fffffff);
    }
    """
    native = "__device__ float mix(float a) { struct { float s0; } b = {a}; return b.s0; }"
    text = """
    <> first = step(new[i], i) + mad(mix(new[i]), threadIdx, native_exp(0.0))
    this[i] = first + popcount(int8(-i))
    """
    kernel = pf.make_kernel(LINE, text, preambles=[("own", preamble), ("native", native)])
    found = pf.compile(spread(kernel, "i", 2))(new=np.array([-1, -3, 5], "f4"), threadIdx=2.0)
    assert_array_equal(found, [1 - 1 + 0, 3 - 5 + 8, 2 + 11 + 7])


def test_a_preamble_may_use_opencls_ids_vectors_and_address_spaces(cupy):
    preamble = """
    __constant char signs[2] = {1, -1};
    int second(__private const int *restrict pair) { return pair[1]; }
    int signed_id(int a)
    {
      const int2 both = (int2)(a, (int)get_local_id(0));
      const int pair[2] = {both.s0, both.s1};
      return signs[get_group_id(0)] * second(pair);
    }
    """
    kernel = pf.make_kernel("{[i]: 0<=i<6}", "y[i] = signed_id(i)", preambles=[("own", preamble)])
    assert_array_equal(pf.compile(spread(kernel, "i", 3))(), [0, 1, 2, 0, -1, -2])


def test_an_unknown_function_is_named(cupy):
    with pytest.raises(pf.KernelError, match="no function 'sqr'. Did you mean 'sqrt'"):
        pf.compile(pf.make_kernel(LINE, "y[i] = sqr(x[i])"))(x=np.ones(2))


def rows_in_vectors(shift=0):
    kernel = pf.make_kernel(
        "{[r,i]: 0<=r<m and 0<=i<n}",
        f"y[r,i] = 2*x[r,i+{shift}]",
        [lp.GlobalArg("x", np.float32, f"m,n+{shift}"), ...],
    )
    kernel = pf.split_iname(kernel, "i", 4, outer_tag="l.0", inner_tag="vec")
    return pf.tag_inames(kernel, {"r": "g.0"})


def test_aligned_vectors_are_single_accesses():
    def wide_accesses(kernel):
        ptx, _ = nvrtc.compile_for("sm_90", pf.generate_code(kernel, target="cuda"))
        return set(re.findall(r"(ld|st)\.global\S*\.v4\.", ptx))

    assert wide_accesses(rows_in_vectors()) == {"ld", "st"}
    assert wide_accesses(rows_in_vectors(shift=1)) == {"st"}


def test_vectors_work_at_any_alignment(cupy):
    run, values = pf.compile(rows_in_vectors()), np.arange(40, dtype=np.float32)
    for start, length in ((0, 8), (1, 8), (0, 9), (2, 10)):
        memory = cupy.asarray(values)[start:].data
        x = cupy.ndarray((3, length), np.float32, memory)
        assert_array_equal(run(x=x).get(), 2 * x.get())
    x = cupy.asarray(values.reshape(4, 10))[:, :8]
    assert_array_equal(run(x=x).get(), 2 * x.get())


@pytest.mark.parametrize(
    ("index", "conditions"),
    [
        ("i + 8*r - 4", []),
        ("i + 2*(2*r + 6)", []),
        ("i + r*n", [("n", 4)]),
        ("i + 2*n*r + m + 1", [("n", 2), ("m + 1", 4)]),
        ("i + (n + 2)*r", [("n + 2", 4)]),
        ("i + 2*r", None),
        ("i + 4*r + 2", None),
        ("i + r*r", None),
        ("i + ix[r]", None),
    ],
)
def test_the_conditions_for_alignment(index, conditions):
    alignment, dtype = Alignment(["n", "m"]), np.dtype(np.float32)
    array, lanes = (
        DeclaredArray("x", None, dtype, "global", (), ()),
        Lanes("i", 4, frozenset(), set(), first=0),
    )
    assert (alignment.of(array, parse(index), lanes) is None) == (conditions is None)
    assert [(show(expr), divisor) for expr, divisor in alignment.multiples] == (conditions or [])


def test_more_groups_than_a_side_axis_takes(cupy):
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and 0<=j<2}", "y[i,j] = 2*i + j")
    found = pf.compile(pf.tag_inames(kernel, {"i": "g.1", "j": "g.0"}))(n=70_000)
    assert_array_equal(found.ravel(), np.arange(140_000))


def test_a_block_that_no_gpu_could_launch_is_refused():
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<64}", "y[i,j] = i + j")
    with pytest.raises(pf.DeviceError, match="64 x 64 x 1 work-items, but CUDA allows 1024"):
        pf.generate_code(pf.tag_inames(kernel, {"i": "l.1", "j": "l.0"}), target="cuda")


def test_shared_memory_stops_at_48_kib():
    def source(length):
        text = (
            "for i\nt[i] = x[i]\nend\nfor j\nu[j % 3] = 1 {if=j < 3}\nend\ny[k] = t[n-1-k] + u[1]"
        )
        local = {"dtype": np.int8, "address_space": lp.AddressSpace.LOCAL}
        declared = [
            lp.TemporaryVariable("t", shape=(length,), **local),
            lp.TemporaryVariable("u", shape=(3,), **local),
            lp.GlobalArg("x", np.int8, "n"),
        ]
        kernel = pf.make_kernel("{[i,j,k]: 0<=i,j,k<n}", text, [*declared, ...])
        return pf.generate_code(pf.fix_parameters(kernel, n=length), target="cuda")

    assert "bytes smem" in nvrtc.compile_for("sm_80", source((48 << 10) - 16))[1]
    with pytest.raises(pf.TransformError, match="local memory"):
        source((48 << 10) - 15)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("n % 4 == 0", "true", "misaligned address"),
        ("const int r =", "if (threadIdx.x) __syncthreads(); const int r =", "divergent barrier"),
    ],
)
def test_the_emulator_finds_planted_faults(machine, monkeypatch, old, new, fault):
    device = type(pf.compile(rows_in_vectors()).device)
    build = device.build

    def build_faulty(self, code):
        return build(self, dataclasses.replace(code, source=code.source.replace(old, new)))

    monkeypatch.setattr(device, "build", build_faulty)
    with pf.CacheMode(False), pytest.raises(pf.DeviceError, match=fault):
        pf.compile(rows_in_vectors())(x=np.ones((3, 9), np.float32))
