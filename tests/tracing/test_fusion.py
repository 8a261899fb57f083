"""What ends up in one kernel, and what is compiled again."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import polyfuse as pf
from polyfuse.ir.expressions import walk
from tests.tracing.agreement import assert_same, check, launches, values


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def lstm_cell(gates, cell):
    remember, forget, new, output = np.split(gates, 4, axis=1)
    cell = sigmoid(forget) * cell + sigmoid(remember) * np.tanh(new)
    return sigmoid(output) * np.tanh(cell), cell


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def layer_norm(x, weight):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * weight


def blur(x):
    rows = (x[:, :-2] + x[:, 1:-1] + x[:, 2:]) / 3
    return (rows[:-2] + rows[1:-1] + rows[2:]) / 3


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lstm_cell, lambda n, m: [(n, 4 * m), (n, m)]),
        (softmax, lambda n, m: [(2, n, m)]),
        (layer_norm, lambda n, m: [(n, m), (m,)]),
        (blur, lambda n, m: [(n + 2, m + 2)]),
        (lambda x: x + x.T, lambda n, m: [(n, n)]),
        (lambda x: x.reshape(x.shape[0], 2, -1).sum(1) / x.shape[1], lambda n, m: [(n, 2 * m)]),
    ],
)
def test_one_launch_and_one_compilation_across_twenty_sizes(function, shapes, monkeypatch):
    monkeypatch.setattr("polyfuse.imperative.function._MOST_TRACED_SHAPES", 20)
    jitted = pf.jit(function)
    for n, m in zip(range(3, 63, 3), [*range(2, 19), 1024, 1025, 3000], strict=True):
        arguments = [values(shape) for shape in shapes(n, m)]
        assert_same(jitted(*arguments), function(*arguments))
        assert launches(jitted) == 1
    assert jitted.cache_info() == (19, 1)
    (variant,) = jitted.variants
    assert all(scratch.per_started_group for scratch in variant.generated.scratch)
    assert variant.generated.notes == ()


def test_softmax_runs_along_its_rows_and_takes_each_exponential_once():
    jitted = check(softmax, values((5, 40)))
    assert str(jitted.kernels[0]).count("exp(") == 1
    assert "RowReduction applied" in pf.explain(jitted.variants[0].kernel)
    assert launches(check(softmax, values((30, 300)), 0)) == 1


def test_contiguous_axes_share_a_loop():
    jitted = pf.jit(lambda x: 2 * x + 1)
    for shape in [(720,), (2, 3, 4, 5, 6), (1,), ()]:
        assert_same(jitted(values(shape)), 2 * values(shape) + 1)
    jitted(values((4, 5, 6)).T)
    assert jitted.cache_info().misses == 1 and len(jitted.kernels[0].inames) == 1
    jitted(values((2, 3, 4, 5, 6))[:, :, :3])
    assert jitted.cache_info().misses == 2 and len(jitted.kernels[0].inames) == 2
    jitted(values((9, 7, 5))[1:, 2:])
    assert jitted.cache_info().misses == 2
    jitted(values(9, "d"))
    assert jitted.cache_info().misses == 3


def test_work_that_fusion_would_repeat_is_stored():
    def attention(q, k, v):
        return softmax(q @ k.T) @ v

    jitted = check(attention, values((6, 8)), values((10, 8)), values((10, 4)))
    assert sum(str(kernel).count("exp(") for kernel in jitted.kernels) <= 2
    assert len(check(lambda x, b: x * np.exp(b), values((5, 9)), values(9)).kernels) == 2
    assert len(check(lambda x: x - x.max(), values((5, 9))).kernels) == 2


def test_sums_along_rows_and_down_columns_get_their_own_loops():
    assert len(check(lambda a, x: a @ x + x @ a, values((200, 200)), values(200)).kernels) == 2
    assert len(check(lambda a, x: x @ a + a.max(0), values((200, 200)), values(200)).kernels) == 1


def test_a_costly_function_under_a_stencil_is_computed_once():
    kernels = check(lambda x: blur(np.tanh(x)), values((7, 21))).kernels
    assert [str(kernel).count("tanh(") for kernel in kernels] == [1, 0]


def test_a_long_stencil_chain_does_not_blow_up():
    def smooth(x):
        for _ in range(12):
            x = (x[:-2] + x[2:]) / 2
        return x

    assert all(len(k.nest.statements) < 100 for k in check(smooth, values(100)).kernels)


def test_a_kernel_grows_linearly_with_the_function():
    def nodes(steps):
        def chain(x):
            for _ in [None] * steps:
                x = x * x * 0.25 + x * 0.5
            return x

        (kernel,) = check(chain, values(20) / 4).kernels
        return sum(1 for statement in kernel.nest.statements for _ in walk(statement.value))

    assert nodes(50) <= 11 * nodes(5)


def test_a_kernel_can_be_taken_out_and_transformed():
    x, weight = values((6, 20)), values(20)
    jitted = check(layer_norm, x, weight)
    (kernel,), (variant,) = jitted.kernels, jitted.variants
    assert isinstance(kernel, pf.Kernel) and "__kernel" in variant.source
    own = pf.compile(pf.split_iname(kernel, "i", 4, outer_tag="g.0"))
    assert_same(own(x=x, weight=weight, constant=20), layer_norm(x, weight))


def test_the_slices_of_a_stencil_are_one_array():
    def laplacian(u):
        return u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1]

    jitted = check(laplacian, values((20, 37)))
    assert sorted(jitted.kernels[0].nest.arrays) == ["result", "u"]
    assert "Stencil(rows=16, block=2048) applied" in pf.explain(jitted.variants[0].kernel)
    large = values((40, 50))
    for u in large[3:, 5:-7], large.T, large[::2, 1::3], large[::-1], large[:4, :4]:
        assert_same(jitted(u), laplacian(u))


def test_a_window_does_not_reach_past_its_array():
    def corner(x):
        rows = sliding_window_view(x, 4)
        return rows[0:13:6] + rows[1:14:6] + rows[6:19:6]

    assert len(check(corner, values(22)).kernels[0].nest.arrays) == 4
    assert len(check(corner, values(23)).kernels[0].nest.arrays) == 2


@pytest.mark.parametrize(
    ("function", "width", "rule"),
    [
        (lambda x: (x - x[0]) / 3, 3, "Elementwise(block="),
        (lambda x: x / np.linalg.norm(x, axis=1, keepdims=True), 3, "ColumnReduction(block="),
        (softmax, 10, "ColumnReduction(block="),
        (lambda x: x.mean(0), 21, "ColumnTotals(lines=4, block="),
    ],
)
def test_a_tall_array_has_its_narrow_axis_compiled_in(function, width, rule):
    jitted = pf.jit(function)
    for rows in 40_001, 5:
        x = values((rows, width))
        assert_same(jitted(x), function(x))
    (variant,) = jitted.variants
    assert f"range({width})" in str(jitted.kernels[0]) and jitted.cache_info().misses == 1
    assert rule in pf.explain(variant.kernel) and variant.generated.notes == ()


def test_a_narrow_axis_that_changes_becomes_an_argument():
    jitted = pf.jit(lambda x: x.max(1))
    for shape in (40_000, 2), (40_000, 3), (40_000, 5), (7, 2):
        assert_same(jitted(values(shape)), values(shape).max(1))
    assert jitted.cache_info().misses == 2


def periodic(u):
    return np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u


def rotary(x, angle):
    first, second = np.split(x, 2, axis=-1)
    return x * np.cos(angle) + np.concatenate([-second, first], -1) * np.sin(angle)


def padded(u):
    u = np.pad(u, 1, constant_values=2)
    return u[:-2, 1:-1] * u[1:-1, 2:] - u[2:, :-2]


@pytest.mark.parametrize(
    ("function", "shapes", "count"),
    [(periodic, [(6, 21)], 4), (rotary, [(5, 8), (5, 8)], 1), (padded, [(6, 21)], 4)],
)
def test_joined_arrays_are_read_from_their_parts(function, shapes, count):
    kernels = check(function, *map(values, shapes)).kernels
    assert len(kernels) == count and not any("stored" in str(kernel) for kernel in kernels)


def test_a_sliding_window_is_one_axis():
    jitted = pf.jit(lambda x, n: sliding_window_view(x, n, axis=-1).std(-1))
    for shape, n in ((3, 90), 7), ((2, 1100), 1030), ((4, 3), 2):
        x = values(shape)
        assert_same(jitted(x, n), sliding_window_view(x, n, axis=-1).std(-1))
    assert "Convolution(totals=8) applied" in pf.explain(jitted.variants[0].kernel)
    assert jitted.cache_info().misses == 1


def test_a_stencil_in_place_copies_its_array_once():
    def relax(u):
        u[1:-1, 1:-1] = blur(u)

    jitted = check(relax, values((9, 21)))
    assert len(jitted.kernels) == 2
    memory = values((12, 24))
    expected = memory.copy()
    jitted(memory[:0:-1, 2:])
    relax(expected[:0:-1, 2:])
    assert_same(memory, expected)
