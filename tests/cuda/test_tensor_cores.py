"""Products on tensor cores, in the emulator at ragged sizes, and as the assembler sees them."""

import ctypes
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import polyfuse as pf
from polyfuse.schedule.gpu import GPUSplitSum, GPUTensorCores
from tests.cuda import nvrtc

RNG = np.random.default_rng(0)
BOX = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}"
PRODUCT = "c[i,j] = sum(k, a[i,k]*b[k,j])"
SMALL_TILES = GPUTensorCores(rows=32, columns=32)


def halves(*shape, dtype=np.float16):
    return RNG.normal(size=shape).astype(dtype)


def scheduled(kernel, arrays, rule=SMALL_TILES):
    typed = pf.add_and_infer_dtypes(kernel, {name: x.dtype for name, x in arrays.items()})
    return pf.autoschedule(typed, "cuda", [rule])


@pytest.fixture
def run(machine, ampere_too):
    def run(kernel, arrays, *instructions):
        result = pf.compile(kernel)(**arrays)
        assert len(machine.builds[-1]) == 2
        for ptx, log in machine.builds[-1]:
            assert [name for name in instructions if name not in ptx] == []
            assert set(nvrtc.stack_bytes(log).values()) == {(0, 0, 0)}
        assert ctypes.c_int.in_dll(machine.libraries[-1], "bank_conflicts").value == 0
        return result

    return run


def test_float16_with_an_epilogue(run, run_python, oclgrind, tmp_path):
    arrays = {"a": halves(37, 72), "b": halves(72, 40), "bias": halves(40)}
    text = "c[i,j] = max(sum(k, a[i,k]*b[k,j]) + bias[j], 0)"
    kernel = scheduled(pf.make_kernel(BOX, text), arrays)
    found = run(kernel, arrays, "m16n8k16.row.col.f32.f16.f16", "x4.trans", "cp.async.cg")
    expected = np.maximum(arrays["a"].astype(float) @ arrays["b"] + arrays["bias"], 0)
    assert_allclose(found, expected, rtol=1e-3, atol=1e-3)

    # In OpenCL the same kernel runs as loops.
    (tmp_path / "call").write_bytes(pickle.dumps((kernel, arrays, expected)))
    script = f"""
        import pickle, numpy as np, polyfuse as pf
        kernel, arrays, expected = pickle.load(open({str(tmp_path / "call")!r}, "rb"))
        np.testing.assert_allclose(pf.compile(kernel)(**arrays), expected, rtol=1e-3, atol=1e-3)
    """
    assert run_python(script, POLYFUSE_NO_CACHE=1, **oclgrind).stderr == ""


def test_a_batch_of_bfloat16_with_rows_that_are_not_aligned(run):
    dtype = pytest.importorskip("ml_dtypes").bfloat16
    arrays = {"a": halves(2, 45, 19, dtype=dtype), "b": halves(2, 33, 45, dtype=dtype)}
    kernel = pf.make_kernel([BOX, "{[l]: 0<=l<q}"], "c[l,i,j] = sum(k, a[l,k,i]*b[l,j,k])")
    found = run(scheduled(kernel, arrays), arrays, "f32.bf16.bf16")
    expected = np.einsum("lki,ljk->lij", *(x.astype(float) for x in arrays.values()))
    assert_allclose(found.astype(float), expected, rtol=1e-2, atol=1e-2)


def test_bytes_of_either_sign(run):
    a, b = (RNG.integers(0, 256, (n, 150), np.uint8) for n in (35, 21))
    arrays = {"a": a, "b": b.view(np.int8)}
    kernel = pf.make_kernel(BOX, "c[i,j] = sum(k, int32(a[i,k])*int32(b[j,k]))")
    found = run(scheduled(kernel, arrays), arrays, "m16n8k32.row.col.s32.u8.s8")
    assert_array_equal(found, a.astype(int) @ arrays["b"].T)


def test_weights_of_four_bits_are_decoded_on_their_way_to_the_tile(run):
    arrays = {"a": halves(20, 128), "w": RNG.integers(0, 256, (33, 64), "u1"), "s": halves(33, 2)}
    kernel = pf.make_kernel(
        BOX,
        "c[i,j] = sum(k, a[i,k]*float16((float32((w[j,k//2] >> 4*(k%2)) & 15) - 8)*s[j,k//64]))",
        [pf.GlobalArg("w", shape="n,p//2"), pf.GlobalArg("s", shape="n,p//64"), ...],
        assumptions="p mod 64 = 0",
    )
    found = run(scheduled(kernel, arrays), arrays, "f32.f16.f16")
    fields = np.stack([arrays["w"] & 15, arrays["w"] >> 4], -1).reshape(33, -1).astype("f2") - 8
    expected = arrays["a"].astype(float) @ (fields * np.repeat(arrays["s"], 64, 1)).T
    assert_allclose(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("dtypes", [("f4", "f4"), ("f2", "f4"), ("i2", "i1")])
def test_no_factor_is_rounded_to_fit(dtypes):
    arrays = {name: np.ones(1, dtype) for name, dtype in zip("ab", dtypes)}
    assert "its terms are not" in pf.explain(scheduled(pf.make_kernel(BOX, PRODUCT), arrays))


def test_the_default_tile_spills_nothing():
    arrays = {"a": halves(1), "b": halves(1)}
    kernel = scheduled(pf.make_kernel(BOX, PRODUCT), arrays, GPUTensorCores())
    ptx, log = nvrtc.compile_for("sm_90", pf.generate_code(kernel, target="cuda"))
    assert set(nvrtc.stack_bytes(log).values()) == {(0, 0, 0)}
    assert len(re.findall("mma.sync", ptx)) >= 4 * len(re.findall("ldmatrix", ptx)) > 0


def test_a_long_sum_is_split_among_groups(run, machine):
    arrays = {"a": halves(12, 700), "b": halves(700, 20)}
    kernel = pf.fix_parameters(pf.make_kernel(BOX, PRODUCT), m=12, n=20)
    found = run(scheduled(kernel, arrays, GPUSplitSum()), arrays, "mma.sync")
    assert np.prod(machine.launches[0].grid) == 3
    assert_allclose(found, arrays["a"].astype(float) @ arrays["b"], rtol=1e-3, atol=1e-3)


def test_attention_stores_no_scores(machine):
    @pf.jit
    def attention(q, k, v):
        products = q.astype(np.float32) @ k.astype(np.float32).T
        scores = np.where(np.tri(70, 77, dtype=bool), products / 4, -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        return (weights / weights.sum(1, keepdims=True)).astype(v.dtype) @ v

    dtype = pytest.importorskip("ml_dtypes").bfloat16
    arrays = [halves(n, 24, dtype=dtype) for n in (70, 77, 77)]
    expected = attention.__wrapped__(*(x.astype(np.float32) for x in arrays))
    assert_allclose(attention(*arrays).astype(float), expected, atol=2e-2)
    assert len(machine.launches) == 1 and attention.program.traced_plan.scratch_bytes == 0
    large = np.full_like(arrays[2], 2e38)
    assert_allclose(attention(*arrays[:2], large).astype(float), 2e38, rtol=2e-2)
    ((ptx, log),) = machine.builds[-1]
    assert "mma.sync" in ptx and "shfl" in ptx
    assert set(nvrtc.stack_bytes(log).values()) == {(0, 0, 0)}
