"""A jitted function does to the Python state around it what Python would."""

import collections
import copy
import dataclasses
import functools
import types
from typing import NamedTuple

import numpy as np
import pytest

import polyfuse as pf
from tests.tracing.agreement import assert_same, values

X = values(10, np.float64)
GAIN, LOG, TOTAL = 2.0, [], None


def plain(value):
    """Nested lists of the arrays and numbers in a value."""
    if isinstance(value, dict):
        return [type(value), *map(plain, value.items())]
    if isinstance(value, list | tuple | collections.deque):
        return [type(value), *map(plain, value)]
    return plain(vars(value)) if hasattr(value, "__dict__") else value


def assert_like_python(function, make_arguments, *, is_compiled=True, calls=4):
    jitted, ours, pythons = pf.jit(function), make_arguments(), make_arguments()
    for _ in range(calls):
        assert_same(plain((jitted(*ours), ours)), plain((function(*pythons), pythons)))
    assert jitted.cache_info().python_calls == (0 if is_compiled else calls), pf.explain(jitted)
    return jitted


@dataclasses.dataclass
class Body:
    u: np.ndarray
    steps: int = 0

    @property
    def doubled(self):
        return self.u * GAIN


def clock(s, dt):
    s["u"] += dt * np.cos(s["t"])
    s["t"] += dt


def leapfrog(levels):
    levels[0], levels[1] = levels[1], 2 * levels[1] - levels[0]


def logged(u, log):
    log.append(u.sum())


def logged_and_read(u, log):
    log.append(u * len(log))


def advance(body, x):
    body.u = body.u + x
    body.steps += 1


def moved(s):
    s["new"] = -s.pop("old", s.get("new"))


def descend(self, w, g):
    w -= 0.1 * g
    self.g.fill(0)


def with_own_gradient():
    self = types.SimpleNamespace(g=X.copy())
    return self, X + 1, self.g


def twice_the_same_list():
    shared = [X.copy()]
    return shared, shared


def through_both(a, b):
    a[0] = -a[0]
    return -b[0]


@pytest.mark.parametrize(
    ("function", "make_arguments"),
    [
        (clock, lambda: ({"u": X.copy(), "t": 0}, 0.5)),
        (leapfrog, lambda: ([X.copy(), X * 3],)),
        (logged, lambda: (X, [])),
        (logged_and_read, lambda: (X, [])),
        (lambda x, last: last.append(-x), lambda: (X, collections.deque(maxlen=2))),
        (advance, lambda: (Body(X.copy()), X)),
        (moved, lambda: ({"old": X},)),
        (descend, with_own_gradient),
        (through_both, twice_the_same_list),
        (lambda body: Body(body.doubled, body.steps + 1), lambda: (Body(X),)),
        (lambda body: dataclasses.replace(body, u=-body.u), lambda: (Body(X),)),
        (lambda a, b: -a if a is b else b, lambda: (X, X)),
    ],
)
def test_effects_happen_at_every_call(function, make_arguments):
    assert assert_like_python(function, make_arguments).kernels


def test_state_that_keeps_its_form_is_traced_once():
    jitted, body, log = pf.jit(lambda *a: (advance(*a[:2]), logged(*a[1:]))), Body(X.copy()), []
    plans = [(jitted(body, X, log), jitted._latest)[1] for _ in range(4)]
    assert plans[1] is plans[3] and body.steps == len(log) == 4


def test_globals_cells_and_sets_are_written():
    count, seen = 0, set()

    @pf.jit
    def function(x):
        global TOTAL
        nonlocal count
        TOTAL, count = -x, count + 1
        LOG.append(TOTAL)
        seen.add(x.ndim)

    for n in range(1, 4):
        function(X * n)
        assert_same(TOTAL, -X * n)
        assert LOG.pop() is TOTAL and count == n and seen.pop() == 1
    assert not function.cache_info().python_calls


def test_a_captured_array_is_written_and_may_be_an_argument_too():
    total = X.copy()

    @pf.jit
    def add(x):
        total[:] += x
        return -x

    assert_same(add(X), -X)
    assert_same(add(total), -4 * X)
    assert not add.cache_info().python_calls
    assert_same(add(total[::-1]), -4 * (X + X[::-1]))


class Pair(NamedTuple):
    x: np.ndarray

    def scaled(self):
        return self.x * GAIN


def test_what_was_read_never_goes_stale(monkeypatch):
    def helper(x, gain=1.0, *, more=1.0):
        return x * (gain * more)

    class Settings:
        gain = 1.0

    def stale(function):
        return function, pf.jit(function)

    settings, bound = Settings(), functools.partial(helper, gain=2.0)
    pairs = [
        stale(lambda x: helper(x)),
        stale(lambda x: bound(x)),
        stale(lambda x: Pair(x).scaled()),
        stale(lambda x: Body(x).doubled),
        stale(lambda x: x * settings.gain),
        stale(lambda x: x * getattr(helper, "gain", 1.0)),
    ]
    edits = [
        lambda: setattr(helper, "__defaults__", (3.0,)),
        lambda: helper.__kwdefaults__.update(more=5.0),
        lambda: setattr(helper, "__code__", (lambda x, gain, *, more: x * gain).__code__),
        lambda: bound.keywords.update(gain=7.0),
        lambda: monkeypatch.setitem(globals(), "GAIN", 9.0),
        lambda: setattr(Settings, "gain", 4.0),
        lambda: setattr(settings, "gain", 6.0),
        lambda: setattr(helper, "gain", 8.0),
    ]
    for edit in [lambda: None, *edits]:
        edit()
        for function, jitted in pairs:
            assert_same(jitted(X), function(X))
            assert not jitted.cache_info().python_calls, pf.explain(jitted)


def test_an_attribute_of_the_jitted_function():
    @pf.jit
    def f(x):
        return x * f.scale

    for f.scale in (2, 3, 4):
        assert_same(f(X), X * f.scale)
    assert f.kernels


def test_effects_before_an_error_happen_once():
    def function(x, log):
        log.append(-x)
        raise KeyError("mine")

    log = []
    with pytest.raises(KeyError, match="mine"):
        pf.jit(function)(X, log)
    assert_same(log, [-X])


def test_random_numbers_are_drawn_once_however_often_it_is_traced():
    def function(x, rng, log):
        log.append(rng.normal())
        return x * log[-1]

    jitted, ours = pf.jit(function), np.random.default_rng(0)
    pythons = copy.deepcopy(ours)
    for _ in range(2):
        assert_same(jitted(X, ours, []), function(X, pythons, []))
    assert "traced again each time" in pf.explain(jitted)


def test_what_cant_be_replayed_runs_as_python_and_says_so(capsys):
    @pf.jit
    def function(x, verbose):
        return print(x[0]) if verbose else -x

    assert "has not run yet" in pf.explain(function)
    with pytest.warns(pf.PolyfuseWarning, match="Nothing of .* is compiled"):
        function(X, True)
    function(X, True)
    assert capsys.readouterr().out == f"{X[0]}\n" * 2
    assert "plain Python" in pf.explain(function) and "calls print" in pf.explain(function)
    assert function.cache_info() == (0, 0) and function.cache_info().python_calls == 2
    assert_same(function(X, False), -X)
    assert "ran 1 kernel." in pf.explain(function) and " applied" in pf.explain(function)


def test_a_jitted_kernel_may_be_called():
    negate = pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = -x[i]"))
    assert_like_python(lambda x: negate(x=x + 1), lambda: (X,))


def test_indexing_a_captured_table():
    table, ids = pf.constant(X), np.array([3, 1])
    assert_same(pf.jit(lambda x: x * table[2])(X), X * X[2])
    assert_like_python(lambda ids: X[ids], lambda: (ids,))
    assert_same(pf.jit(lambda ids: table[ids])(ids), X[ids])


@pytest.mark.filterwarnings("ignore:Nothing of")
def test_a_python_function_inside_a_ufunc_is_not_taken_to_be_pure():
    gain = [1.0]
    scale = np.frompyfunc(lambda n: n * gain[0], 1, 1)
    jitted = pf.jit(lambda x: x * scale(2))
    for gain[0] in (1.0, 3.0):
        assert_same(jitted(X), X * 2 * gain[0])
