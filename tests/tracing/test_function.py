"""Arguments, captured values and refusals of a jitted function."""

import collections
import math
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl.array
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device
from tests.tracing.agreement import assert_same, check, values

SCALE = 2.0
X = values(10)


def test_scalars_are_run_time_arguments():
    runs = []

    def mix(x, alpha, *, steps):
        assert isinstance(alpha, float) and isinstance(x, np.ndarray)
        return (1 - alpha) * x + np.sqrt(steps).astype("f") * alpha**2, steps + 1

    jitted = pf.jit(mix)
    for alpha in (0.5, 0.25, -3.0):
        assert_same(jitted(X, alpha, steps=4), mix(X, alpha, steps=4))
        runs.append(jitted._latest)
    assert jitted.cache_info() == (2, 1) and runs[0] is runs[-1]


def test_a_scalar_that_python_looks_at_is_checked_at_every_call():
    def function(x, n, scale):
        return x[:n] * (1 / math.sqrt(scale) if scale > 0 else 0.0)

    jitted = pf.jit(function)
    for n, scale in [(3, 4.0), (5, 4.0), (3, 9.0), (3, 0.0), (3, 4.0), (7, 2.0)]:
        assert_same(jitted(X, n, scale), function(X, n, scale))
    assert jitted.cache_info().misses == 2


def test_structured_arguments_and_results():
    Pair = collections.namedtuple("Pair", "low high")

    def function(parts, options, activation):
        total = activation(parts[0] + parts[1]) * options["gain"]
        return Pair(total, [-total, None, options["name"]])

    check(function, [X, X], {"gain": 2, "name": "a"}, np.tanh)


def scaled(x):
    return x * SCALE


def test_globals_and_closures_never_go_stale(monkeypatch):
    offset = 1.0
    jitted = pf.jit(lambda x: scaled(x) + offset)
    assert_same(jitted(X), X * 2 + 1)
    offset = 5.0
    assert_same(jitted(X), X * 2 + 5)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_same(jitted(X), X * 3 + 5)


def test_captured_arrays_and_objects_never_go_stale():
    weights, settings = np.ones(10, "f"), types.SimpleNamespace(shift=[1])
    module = types.ModuleType("settings")
    module.gain = 1
    functions = [
        lambda x: x * (weights * 2) + weights[0],
        lambda x: x + settings.shift[0],
        lambda x: x + module.gain,
    ]
    jitted = [pf.jit(function) for function in functions]
    for _ in range(2):
        for function, each in zip(functions, jitted):
            assert_same(each(X), function(X))
        weights += 1
        settings.shift[0] += 1
        module.gain += 1


def test_captured_lists_and_dicts_are_watched():
    layers, log = [{"gain": pf.constant(X)}], []
    jitted = pf.jit(lambda x: sum(layer["gain"] * x for layer in layers))
    assert_same(jitted(X), X * X)
    plan = jitted._latest
    assert_same(jitted(X), X * X)
    assert jitted._latest is plan
    layers[0]["gain"] = pf.constant(-X)
    assert_same(jitted(X), -X * X)
    logged = pf.jit(lambda x: log.append("called"))
    for _ in range(3):
        logged(X)
        assert log.pop() == "called"


def test_random_numbers_are_drawn_at_every_call():
    noisy = pf.jit(lambda x: x + np.random.normal(size=x.shape))
    assert not np.array_equal(noisy(X), noisy(X))


@pf.jit
def doubled(x):
    return 2 * x


def test_methods_nested_calls_pickling_and_threads():
    class Layer:
        bias = 1

        @pf.jit(device=get_device("cpu").queue)
        def forward(self, x):
            return doubled(x) + self.bias

    layer = Layer()
    assert_same(layer.forward(X), 2 * X + 1)
    layer.bias = 4
    assert_same(layer.forward(X), 2 * X + 4)
    assert len(layer.forward.kernels) == 1
    assert pickle.loads(pickle.dumps(doubled)) is doubled and doubled.__name__ == "doubled"
    with ThreadPoolExecutor(4) as pool:
        inputs = [values(n % 7 + 1, seed=n) for n in range(100)]
        assert_same(list(pool.map(doubled, inputs)), [2 * x for x in inputs])


def test_device_arrays_stay_on_the_device():
    x = pyopencl.array.to_device(get_device("cpu").queue, X)
    jitted = pf.jit(lambda x: (x[1:] - x.max(), x[2:]))
    result, view = jitted(x[1:])
    assert isinstance(result, pyopencl.array.Array)
    assert_same((result.get(), view.get()), (X[2:] - X[1:].max(), X[3:]))


def test_byte_swapped_arrays_and_tensors():
    class Tensor:
        def __init__(self, array):
            self.__dlpack_device__, self.array = array.__dlpack_device__, array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

    jitted = pf.jit(lambda x: np.negative(x, out=x))
    swapped, tensor = X.astype(X.dtype.newbyteorder()), Tensor(X.copy())
    assert jitted(swapped) is swapped and jitted(tensor) is tensor
    assert swapped.tolist() == tensor.array.tolist() == (-X).tolist()
    with pytest.raises(pf.ArgumentError, match="MaskedArray"):
        jitted(np.ma.array(X))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x if x.sum() > 0 else -x, "a branch on an array's value"),
        (lambda x: np.sort(x), "numpy.sort"),
        (lambda x: x.argsort(), "ndarray.argsort"),
        (lambda x: x.cumsum(), "numpy.cumsum"),
        (lambda x: np.add.accumulate(x), "add.accumulate"),
        (lambda x: np.gcd(x, x), "gcd"),
        (lambda x: x[x > 0], "indexing with"),
        (lambda x: x[[0, 1]], "indexing with"),
        (lambda x: math.exp(x[0]), "Python number"),
        (lambda x: np.asarray(x), "np.asarray"),
        (lambda x: np.zeros(3).__setitem__(0, x[0]), "Python number"),
        (lambda x: np.exp(x, out=np.zeros(10)), "not an argument"),
        (lambda x: x.astype(object), "dtype object"),
        (lambda x: np.floor(x) < 1j, "complex"),
        (lambda x: setattr(x * 1j, "real", 0), "assigning to ndarray.real"),
    ],
)
def test_what_cant_be_traced_on_a_device_is_named_with_its_line(function, named):
    with pytest.raises(pf.TraceError, match=named) as caught:
        pf.jit(function)(pyopencl.array.to_device(get_device("cpu").queue, X))
    assert f"{__file__}, line {function.__code__.co_firstlineno}:" in str(caught.value)


@pytest.mark.parametrize(
    "holder",
    [
        lambda x: collections.OrderedDict(a=x),
        lambda x: collections.deque([x]),
        lambda x: types.SimpleNamespace(parts=[x]),
    ],
)
def test_results_may_lie_inside_other_objects(holder):
    jitted = pf.jit(lambda x: holder(-x))
    for x in (X[:1], X[1:2]):
        assert jitted(x) == holder(-x)
    assert jitted.cache_info() == (1, 1)
