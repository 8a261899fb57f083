"""Traced matrix products: how they are cut into launches, and their constant weights."""

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.program.steps import ConstantStep
from polyfuse.runtime.devices import get_device
from polyfuse.tracing.calls import CallArguments
from polyfuse.tracing.fusion.compiler import TraceCompiler
from polyfuse.tracing.recording import Recording
from polyfuse.tracing.state.guards import History
from polyfuse.tracing.state.walk import make_guards
from tests.tracing.agreement import assert_same, values
from tests.tracing.test_fusion import layer_norm, softmax

X, W, B = values((7, 20)), values((20, 20), seed=1) / 4, values(20)


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.8 * (x + 0.045 * x**3)))


def kernels_of(function, *arguments):
    """Without building them."""
    guards, leaves, registers = make_guards(function, arguments, {}, History())
    call = CallArguments(leaves, registers, False)
    recording = Recording(guards, call, range(len(call.arrays)))
    recording.run()
    return [
        str(each.kernel) for each in TraceCompiler("f").launches(recording, get_device().target)
    ]


@pytest.mark.parametrize("activation", [lambda x: np.maximum(x, 0), np.tanh, gelu])
def test_bias_and_activation_go_with_the_product_before_them(activation):
    first, second = kernels_of(lambda x, w, b: activation(x @ w + b) @ w, X, W, B)
    assert "b[j]" in first and "sum_of + stored[i, r]*w[r, j]" in second


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x, w, b: softmax(x @ w), 1),
        (lambda x, w, b: (x @ w).sum(-1), 1),
        (lambda x, w, b: gelu(x @ w) * (x @ w.T), 2),
        (lambda x, w, b: (x @ w + b, (x @ w).max()), 1),
        (lambda x, w, b: layer_norm(x, b) @ w, 1),
        (lambda x, w, b: (h := x @ w + b) + np.maximum(h, 0) @ w, 2),
    ],
)
def test_a_product_has_a_nest_to_itself_and_runs_once(function, products):
    kernels = [kernel for kernel in kernels_of(function, X, W, B) if "*w[" in kernel]
    assert [kernel.count("for ") for kernel in kernels] == [3] * products


def test_einsum_follows_numpys_path_when_asked_to():
    def triple(optimize):
        return lambda x, w, b: np.einsum("ik,kj,j->i", x, w, b, optimize=optimize)

    assert [len(kernels_of(triple(flag), X, W, B)) for flag in (False, True)] == [1, 2]
    assert_same(pf.jit(triple(True))(X, W, B), triple(True)(X, W, B))


@pytest.fixture
def packed(monkeypatch):
    """The names of the constants, as they are packed."""
    names, make = [], ConstantStep._make
    monkeypatch.setattr(ConstantStep, "_make", lambda s, x: names.append(s.array) or make(s, x))
    return names


def network(x, w, b):
    return np.maximum(x @ w + b, 0) @ w.T


def test_constant_weights_are_packed_once_for_each_way_they_are_read(packed):
    jitted, w = pf.jit(network), pf.constant(W)
    for rows in (7, 2, 5, 6, 7):
        assert_same(jitted(X[:rows], w, B), network(X[:rows], W, B))
    assert packed == ["w", "w"] and jitted.cache_info() == (4, 1)
    assert_same(jitted(X, pf.constant(2 * W), B), network(X, 2 * W, B))
    assert len(packed) == 4 and jitted.cache_info().misses == 1

    program = jitted.program
    assert isinstance(program, pf.Program) and program.inputs == ("x", "w", "b")
    plan = program.plan(x=X, w=w, b=B)
    assert [step.kind for step in plan.steps] == ["constant", "call", "constant", "call"]
    assert "stored{[i, j] -> [" in str(plan)
    assert_same(program(x=X, w=w, b=B), network(X, W, B))
    with pytest.raises(pf.ArgumentError, match="traced for 'x' with shape"):
        program(x=X[:3], w=w, b=B)


def test_other_weights_are_read_at_every_call(packed):
    jitted, memory = pf.jit(lambda x, w: x @ w), W.copy()
    frozen = memory.view()
    frozen.flags.writeable = False
    for _ in range(2):
        assert_same(jitted(X, frozen), X @ memory)
        memory *= 2
    assert packed == []


def test_a_captured_constant_is_not_traced_again_until_it_is_replaced(packed, monkeypatch):
    weights, traces, trace = pf.constant(W), [], Recording.__init__
    monkeypatch.setattr(Recording, "__init__", lambda *args: traces.append(1) or trace(*args))
    jitted = pf.jit(lambda x: x @ weights[:, 2:])
    for _ in range(3):
        assert_same(jitted(X), X @ W[:, 2:])
    assert len(traces) == len(packed) == 1
    weights = pf.constant(-W)
    assert_same(jitted(X), X @ -W[:, 2:])


def test_a_short_batch_inside_the_rows_does_not_get_the_tiles():
    jitted, rng = pf.jit(lambda x, w: x.transpose(1, 0, 2) @ w), np.random.default_rng(0)
    x, w = rng.random((2, 300, 256), np.float32), rng.random((256, 256), np.float32)
    np.testing.assert_allclose(jitted(x, w), x.transpose(1, 0, 2) @ w, rtol=1e-5)
    (kernel,), (variant,) = jitted.kernels, jitted.variants
    tiling = next(step for step in variant.kernel.steps if step.transform == "tile_contraction")
    rows = tiling.args[0].split(",")[0]
    assert kernel.nest.bound(rows, upper=True) != 1 and rows == kernel.inames[0]
