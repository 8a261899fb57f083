"""What a program means, and what it refuses."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl.array
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime.devices import get_device
from tests.program.kernels import ADD, DOUBLE, SCALE, VECTOR, chain, kinds

X = np.arange(1.0, 8.0)


def test_it_is_called_like_a_kernel():
    program = pf.Program([pf.Call(SCALE, y="t"), pf.Call(SCALE, x="t", s=3.0)])
    assert (program.inputs, program.outputs) == (("x", "s"), ("y",))
    assert str(program) == "program(x, s) -> y\n  scale(y=t)\n  scale(x=t, s=3.0)"
    for x in (X, X[:1], X[:0], list(X), X.astype(">f8")):
        assert_array_equal(program(x=x, s=2.0), 6 * np.asarray(x), strict=True)
    y = np.zeros(7)
    assert program(x=X, s=0.5, y=y) is y
    assert_array_equal(y, 1.5 * X)
    assert_array_equal(pickle.loads(pickle.dumps(program))(x=X, s=1.0), 3 * X)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: program(x=X[: n % 7], s=float(n)), range(60)))
    for n, result in enumerate(results):
        assert_array_equal(result, 3 * n * X[: n % 7])


def test_outputs_are_named_or_else_what_nothing_reads():
    calls = [pf.Call(SCALE, y="t"), pf.Call(SCALE, x="t", y="u"), pf.Call(ADD, x="t", y="total")]
    assert pf.Program(calls).outputs == ("u", "total")
    total = np.ones(7)
    result = pf.Program(calls, outputs="total, t")(x=X, s=2.0, total=total)
    assert result._fields == ("total", "t") and result.total is total
    assert_array_equal(result, [1 + 2 * X, 2 * X])


def test_a_long_chain_takes_two_buffers_and_one_variant():
    program = pf.Program(chain(SCALE, 50, s=-1.0))
    plan = program.plan(x=X)
    assert (plan.scratch_bytes, len(plan.variants), len(plan.steps)) == (2 * X.nbytes, 1, 50)
    assert_array_equal(program(x=X), X)


def test_equal_kernels_share_their_variant():
    twin = pf.make_kernel(VECTOR, "y[i] = s*x[i]", name="scale")
    program = pf.Program([pf.Call(SCALE, y="t"), pf.Call(twin, x="t")])
    assert len(program.plan(x=X, s=2.0).variants) == 1


def test_a_reused_buffer_starts_as_zeros_and_sizes_belong_to_a_call():
    spread = pf.make_kernel(VECTOR, "y[2*i] = x[i]")
    calls = [*chain(SCALE, 3, s=2.0), pf.Call(spread, x="y", y="u"), pf.Call(SCALE, x="u", y="z")]
    expected = np.zeros(13)
    expected[::2] = 8 * X
    assert_array_equal(pf.Program(calls)(x=X, s=1.0), expected)


def test_an_input_that_is_also_an_output_is_read_as_it_was():
    reverse = pf.make_kernel(VECTOR, "y[i] = x[n-1-i]")
    x = np.arange(1000.0)
    pf.Program([pf.Call(reverse, y="x")])(x=x)
    assert_array_equal(x, np.arange(1000.0)[::-1])
    pf.Program([reverse, pf.Call(ADD)])(x=x, y=x)
    assert_array_equal(x, np.full(1000, 999.0))


def test_a_computed_scalar_feeds_a_later_call():
    total = pf.make_kernel(VECTOR, "s = sum(i, x[i])")
    assert_array_equal(pf.Program([total, SCALE])(x=X), X.sum() * X)


def test_device_arrays_stay_on_the_device():
    x = pyopencl.array.to_device(get_device("cpu").queue, X)
    assert_array_equal(pf.Program(chain(SCALE, 3, s=2.0))(x=x).get(), 8 * X)


def test_a_late_failure_leaves_a_supplied_output_alone():
    gather = pf.make_kernel(VECTOR, "z[i] = y[ix[i]]")
    y = np.ones(7)
    with pytest.raises(pf.ArgumentError, match="ix"):
        pf.Program([ADD, gather])(x=X, y=y, ix=np.array([0, 7]))
    with pytest.raises(pf.ArgumentError, match="does not fit"):
        pf.Program([ADD, pf.Call(SCALE, y="z")])(x=X, y=y, s=2**70)
    assert_array_equal(y, np.ones(7))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pf.Program([]), "one or more"),
        (lambda: pf.Program(SCALE), "takes a list"),
        (lambda: pf.Call(SCALE, z="x"), "no argument 'z'"),
        (lambda: pf.Call(SCALE, x=X), "Arrays are passed when"),
        (lambda: pf.Call(SCALE, x=2.0), "its name in the program, not a float"),
        (lambda: pf.Program([SCALE], outputs="x"), "no written array 'x'"),
        (lambda: pf.Program([ADD, pf.Call(SCALE, y="z")], outputs="z"), "overwrites its input"),
        (lambda: pf.Program([SCALE, DOUBLE]), "'x' has rank 1 in call 0.* rank 2 in call 1"),
        (lambda: pf.Program([pf.Call(SCALE, n="x")]), "'x' is an array, but a number"),
        (lambda: pf.Program([ADD], constants={"y": X}), "the program writes it"),
        (lambda: pf.Program([ADD], constants={"w": X}), "no input array 'w'"),
        (lambda: pf.Program([ADD], constants=["x"]), "take a dict"),
        (lambda: pf.Program([ADD], roles={"x": "left"}), "fewer than two axes"),
        (lambda: pf.Program([DOUBLE], roles={"x": "lhs"}), "no role 'lhs'"),
        (
            lambda: pf.Program([pf.Call(pf.make_kernel(VECTOR, "a[i] = 1\nb[i] = 2"), b="a")]),
            "Two outputs",
        ),
    ],
)
def test_malformed_programs(make, message):
    with pytest.raises(pf.ProgramError, match=message):
        make()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"s": 1.0, "y": X.copy()}, "'x' is missing"),
        ({"x": X, "y": X.copy()}, "'s' is missing"),
        ({"x": X, "s": 1.0}, "'y' is missing"),
        ({"x": X, "s": 1.0, "y": X.copy(), "t": X}, "no argument 't'"),
        ({"x": X, "s": 1.0, "y": np.ones(3)}, r"In call 1, add\(x=t\): .* has shape"),
        ({"x": X, "s": X, "y": X.copy()}, "must be a number"),
        ({"x": X, "s": 1.0, "y": pf.constant(X)}, "read-only"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(pf.ArgumentError, match=message):
        pf.Program([pf.Call(SCALE, y="t"), pf.Call(ADD, x="t")])(**arguments)


def test_transfers_happen_only_where_affinities_differ(elsewhere):
    program = pf.Program(chain(SCALE, 5, [None, None, elsewhere, elsewhere], s=2.0))
    assert kinds(program.plan(x=X)) == "call call transfer call call transfer call"
    assert_array_equal(program(x=X), 32 * X)
    assert_array_equal(program(x=X[:0]), X[:0])
    x = pyopencl.array.to_device(elsewhere, X)
    pinned = pf.Program(chain(SCALE, 2, [get_device(), elsewhere], s=2.0))
    assert kinds(pinned.plan(x=x)) == "transfer call transfer call"
    assert_array_equal(pinned(x=x).get(), 4 * X)


def test_an_array_travels_once_and_an_input_not_at_all(elsewhere):
    there = [pf.Call(ADD, x=name, device=elsewhere) for name in ("t", "t", "x")]
    program, y = pf.Program([pf.Call(SCALE, y="t", s=2.0), *there]), np.zeros(7)
    assert kinds(program.plan(x=X, y=y)) == "call transfer call call call"
    assert_array_equal(program(x=X, y=y), 5 * X)


def test_a_view_that_two_devices_write_keeps_its_gaps(elsewhere):
    memory = np.full(14, -1.0)
    pf.Program([pf.Call(SCALE, s=2.0), pf.Call(ADD, device=elsewhere)])(x=X, y=memory[::2])
    assert_array_equal(memory.reshape(7, 2).T, [3 * X, np.full(7, -1.0)])
