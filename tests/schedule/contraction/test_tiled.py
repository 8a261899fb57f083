import itertools

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.schedule.cpu.contraction import TiledContraction, register_tile
from polyfuse.target import Strided

CUBE = "{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<p}"
PRODUCT = "c[i,j] = sum(k, a[i,k]*b[k,j])"


def step_for(body, domain=CUBE, target="cpu", dtypes=None, **options):
    kernel = pf.make_kernel(domain, body)
    inputs = kernel.nest.arrays.keys() & kernel.entry.arg_dict.keys()
    kernel = pf.add_dtypes(kernel, dict.fromkeys(inputs, np.float32) | (dtypes or {}))
    return pf.autoschedule(kernel, target, [TiledContraction], **options).steps[-1]


def around(*lengths):
    return sorted({0, 1, *(length + change for length in lengths for change in (-1, 0, 1))})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_two_builds_are_exact_at_every_size_around_the_tiles_and_blocks(dtype):
    product, random = pf.jit(pf.make_kernel(CUBE, PRODUCT)), np.random.default_rng(0)
    variant = product.variant(a=np.ones((2, 2), dtype), b=np.ones((2, 2), dtype))
    _, tile, block = variant.kernel.steps[-1].args
    lengths = around(tile[0], block[0]), around(tile[1], block[1]), around(block[2])
    # Small integers add up exactly, in any order.
    a, b = (random.integers(-4, 5, (max(block) + 1,) * 2).astype(dtype) for _ in "ab")
    general, builds = pf.compile(variant.kernel), {id(variant)}
    for m, n, p in itertools.product(*lengths):
        left, right = a[:m, :p].copy(), b[:p, :n].copy()
        for run in (product, general):
            np.testing.assert_array_equal(run(a=left, b=right), left @ right, strict=True)
        builds.add(id(product.variant(a=left, b=right)))
    # The second has small blocks, for the sizes at which large ones would leave a core idle.
    assert len(builds) <= 2
    assert len(variant.generated.schedule) == 1
    assert all(scratch.per_started_group for scratch in variant.generated.scratch)


def test_padding_spreads_no_nan_and_a_long_sum_stays_accurate():
    product = pf.jit(pf.make_kernel(CUBE, PRODUCT))
    a, b = np.ones((7, 3), np.float32), np.ones((3, 17), np.float32)
    a[6, 1], b[2, 16] = np.inf, np.nan
    expected = (a[:, :, None] * b).sum(1)
    np.testing.assert_array_equal(product(a=a, b=b), expected)
    tenths = np.full((1, 1 << 17), 0.1, np.float32)
    total = product(a=tenths, b=np.ones((1 << 17, 1), np.float32))
    np.testing.assert_allclose(total, 0.1 * (1 << 17), rtol=1e-4)


def test_transposed_and_sliced_operands_with_a_prologue_and_an_epilogue():
    body = "c[i,j] = max(sum(k, (2*a[i,k])*abs(b[k,j])) + bias[j], 0)"
    random = np.random.default_rng(0)
    a, b = random.normal(size=(150, 37)).T, random.normal(size=(90, 300)).T[::2, ::-2]
    bias = random.normal(size=45)
    result = pf.jit(pf.make_kernel(CUBE, body))(a=a, b=b, bias=bias)
    np.testing.assert_allclose(result, np.maximum(2 * a @ abs(b) + bias, 0), atol=1e-11)


def test_a_triangular_update_leaves_the_other_triangle_and_ignores_it():
    body = "for i, k, j \n c[i,j] = c[i,j] - alpha*a[i,k]*b[k,j] \n end"
    update = pf.jit(pf.make_kernel("{[i,j,k]: 0<=j<=i<n and 0<=k<=i}", body))
    random = np.random.default_rng(0)
    a, b, c = (random.normal(size=(280, 280)) for _ in "abc")
    expected = c - np.tril(0.5 * np.tril(a) @ b)
    a[np.triu_indices(280, 1)] = np.nan
    np.testing.assert_allclose(update(a=a, b=b, c=c, alpha=0.5), expected, atol=1e-11)


def test_the_index_of_the_nearest_point_with_integer_distances():
    body = "<> least, where[i] = argmin(j, sum(k, (a[i,k] - b[j,k])**2), j)"
    nearest, random = pf.jit(pf.make_kernel(CUBE, body)), np.random.default_rng(0)
    a, b = (random.integers(0, 3, (count, 5), np.int32) for count in (150, 600))
    assert "TiledContraction(" in pf.explain(nearest.variant(a=a, b=b).kernel)
    np.testing.assert_array_equal(nearest(a=a, b=b), ((a[:, None] - b) ** 2).sum(-1).argmin(1))


def test_groups_neither_race_nor_leave_their_arrays(run_python, oclgrind):
    script = f"""
        import numpy as np, polyfuse as pf
        kernel = pf.make_kernel({CUBE!r}, {PRODUCT!r})
        tiled = pf.tile_contraction(kernel, "i,j,k", (2, 4), (4, 8, 3), left="in place")
        a, b = np.arange(20.0).reshape(5, 4), np.arange(36.0).reshape(4, 9)
        print(np.array_equal(pf.compile(tiled)(a=a, b=b), a @ b))
    """
    result = run_python(script, **oclgrind)
    assert (result.stdout, result.stderr) == ("True\n", "")


@pytest.mark.parametrize(
    ("body", "layouts", "loops", "left", "right"),
    [
        (PRODUCT, {}, "i,j,k", "in place", "across depth"),
        (PRODUCT, {"a": Strided(0), "b": Strided(0)}, "i,j,k", "across depth", "along depth"),
        (PRODUCT, dict.fromkeys("abc", Strided(0)), "j,i,k", "in place", "across depth"),
        ("c[i,j] = sum(k, exp(a[i,k])*b[k,j])", {}, "i,j,k", "along depth", "across depth"),
        (
            "c[i//6,i%6,j] = sum(k, a[i//6,i%6,k]*b[j//16,k,j%16])",
            *({}, "i,j,k", "in place", "in place"),
        ),
    ],
)
def test_the_layouts_decide_what_is_packed(body, layouts, loops, left, right):
    step = step_for(body, layouts=layouts)
    assert (step.args[0], step.kwargs) == (loops, {"left": left, "right": right})


def test_the_tile_follows_the_vector_width_and_the_type():
    narrow = pf.Target(vector_bytes=16)
    assert step_for(PRODUCT, target=narrow).args[1] == register_tile(narrow, np.float32) == (6, 8)
    roomy = pf.Target(vector_bytes=64, vector_registers=32)
    assert step_for(PRODUCT, target=roomy).args[1] == (6, 64)
    assert step_for(PRODUCT, dtypes={"a": np.float64}).args[1] == (6, 8)


@pytest.mark.parametrize(
    ("domain", "body", "reason"),
    [
        (CUBE, "c[i,j] = sum(k, 1j*a[i,k]*b[k,j])", "complex numbers"),
        ("{[q,i,j,k]: 0<=q<n and 0<=i,j,k<3}", "c[q,i,j] = sum(k, a[q,i,k]*b[q,k,j])", "too short"),
        ("{[k,i,j]: 0<=i,j,k<n}", "d[i,j] = min(d[i,j], d[i,k] + d[k,j])", ""),
    ],
)
def test_it_declines(domain, body, reason):
    kernel = pf.autoschedule(pf.make_kernel(domain, body), "cpu", [TiledContraction])
    assert not kernel.steps and reason in pf.explain(kernel)


def test_the_statements_around_a_product_are_scheduled_too():
    body = """
    for i
        <> norm = sqrt(sum(k, a[i,k]**2))
        for j
            c[i,j] = sum(k, a[i,k]*b[k,j]) / norm
        end
    end
    """
    kernel = pf.autoschedule(pf.make_kernel(CUBE, body), "cpu")
    assert all(any(kernel.nest.tags[i] for i in s.loops) for s in kernel.nest.statements)


def test_a_long_launch_runs_each_block_once_however_the_cores_draw_them():
    update = pf.jit(pf.make_kernel(CUBE, "c[i,j] = c[i,j] + a[i,k]*b[k,j]"))
    a, b, c = np.ones((600, 9)), np.ones((9, 9000)), np.zeros((600, 9000))
    for _ in range(2):
        update(a=a, b=b, c=c)
    assert (c == 18).all()


def test_an_upper_triangle_of_distances_gets_plain_groups_and_fused_squares():
    kernel = pf.make_kernel(
        "{[i,j,k]: 0<=i<=j<n and 0<=k<p}", "c[i,j] = sum(k, (a[i,k]-a[j,k])**2)"
    )
    tiled = pf.autoschedule(pf.add_dtypes(kernel, {"a": np.float32}), "cpu")
    assert tiled.nest.bound("j_block", upper=False) == 0
    assert "pf_square" not in pf.generate_code(tiled).partition("__kernel")[2]
