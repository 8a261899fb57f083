"""What can't be compiled runs in Python, between the segments."""

import gc
import importlib.util
import pickle
import traceback
import weakref

import numpy as np
import pytest

import polyfuse as pf
from tests.imperative.agreement import check
from tests.tracing.agreement import assert_same, values

X = values(30, float)
calls = 0


def iterate(x, steps, log):
    global calls
    for step in range(steps):
        for i in range(1, len(x)):
            x[i] += x[i - 1] / 2
        print(step, x[-1].round(3))
        x = np.unique(x)[::-1]
        log.append(x[0])
        calls += 1
        if step == 1:
            continue
        if x[0] > 50:
            break
    else:
        return None
    return x, i


def test_effects_keep_their_order(capsys):
    before = calls
    jitted = check(iterate, (X, 3, []), (abs(X), 9, []), strict=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == lines[3:6] and calls - before == len(lines)
    text, first = pf.explain(jitted), iterate.__code__.co_firstlineno
    assert f"lines {first + 3} to {first + 4}: compiled" in text
    assert f"line {first + 5}: left to Python, because it calls print" in text
    assert f"line {first + 6}: left to Python, because it calls numpy.unique" in text
    assert jitted.cache_info().python_calls == 0


def test_strict_names_the_line_and_does_nothing():
    def function(x):
        x += 1
        return np.fft.fft(x)

    x, line = X.copy(), function.__code__.co_firstlineno + 2
    with pytest.raises(pf.TraceError, match=rf"line {line}: .* numpy\.fft\.fft"):
        pf.jit(strict=True)(function)(x)
    assert_same(x, X)


def test_a_function_of_which_nothing_is_compiled_warns_once():
    jitted = pf.jit(lambda x: np.unique(x))
    with pytest.warns(pf.PolyfuseWarning, match=r"Nothing of .* numpy\.unique") as caught:
        results = [jitted(X[:n]) for n in (30, 7, 7)]
    assert len(caught) == 1 and jitted.cache_info().python_calls == 3
    assert_same(results[0], np.unique(X))


def test_the_loops_of_a_helper_are_compiled_though_it_needs_python():
    def helper(x):
        x = np.unique(x)
        for i in range(1, len(x)):
            x[i] += x[i - 1]
        return x

    def function(x):
        try:
            return helper(x)[len(x) - 1]
        except IndexError:
            return "empty"

    assert "compiled." in pf.explain(check(function, (X[:0],), (X,), strict=False))


def test_python_sees_the_variables_and_the_segments_see_its_changes():
    def function(x, n):
        scale = 1
        scaled = lambda: sorted([scale * each for each in x])  # noqa: E731
        with np.errstate(divide="raise"):
            first = scaled()
        for i in range(n):
            scale += i
        kept: list = scaled()
        del first
        for i in range(n):
            x[i] = kept[-1] + scale
        return scaled()

    check(function, (X, 20), (X, 0), strict=False)


def test_a_traceback_has_the_users_line():
    def function(x):
        for i in range(len(x)):
            x[i] = 0
        return np.linalg.tensorinv(x.reshape(5, 5), 1)

    with pytest.raises(np.linalg.LinAlgError) as caught:
        pf.jit(function)(np.ones(25))
    frames = [(each.name, each.line) for each in traceback.extract_tb(caught.tb)]
    assert ("function", "return np.linalg.tensorinv(x.reshape(5, 5), 1)") in frames


def test_source_that_has_changed_since_the_import_is_not_used(tmp_path):
    text = "def f(x):\n    while x[0] < 9:\n        x[0] += 2\n    return x\n"
    (path := tmp_path / "edited.py").write_text(text)
    spec = importlib.util.spec_from_file_location("edited", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("+= 2", "+= 30"))
    with pytest.warns(pf.PolyfuseWarning, match="plain Python"):
        assert pf.jit(module.f)(np.zeros(1)) == 10
    with pytest.raises(pf.TraceError, match="source can't be found, or has changed"):
        pf.jit(module.f, strict=True)(np.zeros(1))


def test_names_are_not_pasted_into_the_code():
    def function(ü, double, status):
        for goto in range(double):
            message = ü[goto] * status
            ü[goto] = message

    check(function, (X, 20, 2.0))


class Smoother:
    weight = 0.5

    @pf.jit
    def run(self, x, steps=20):
        for _ in range(steps):
            x[1:] += self.weight * x[:-1]
        return x


def test_a_method():
    assert_same(Smoother().run(X.copy()), Smoother.run.__wrapped__(Smoother(), X.copy()))
    assert "1 compiled segment" in pf.explain(Smoother.run)


def test_pickling_keeps_strict():
    with pytest.raises(pf.TraceError):
        pickle.loads(pickle.dumps(pf.jit(iterate, strict=True)))(X.copy(), 2, [])


def test_segments_come_from_the_disk_cache(monkeypatch):
    def function(x):
        for i in range(len(x)):
            x[i] *= 1.25

    check(function, (X,))
    monkeypatch.setenv("POLYFUSE_ABORT_ON_CACHE_MISS", "1")
    check(function, (X[:20],))
    with pytest.raises(pf.CacheMissError):
        pf.jit(function)(X.astype(np.float32))


def test_a_chosen_device_gets_the_affine_nests():
    def function(x, limit):
        while x.max() > limit:
            for i in range(1, len(x)):
                x[i] = (x[i] + x[i - 1]) / 3

    jitted, ours, theirs = pf.jit(function, device="cpu"), X.copy(), X.copy()
    jitted(ours, X[0] + 1e-3), function(theirs, X[0] + 1e-3)
    assert_same(ours, theirs)
    assert "__kernel" in jitted.variants[0].source and "a kernel" in pf.explain(jitted)


def test_a_function_with_loops_can_be_profiled():
    def function(x):
        for i in range(len(x)):
            x[i] += 1

    x = X.copy()
    row = pf.profile(pf.jit(function), {"x": x})
    assert row.seconds > 0 and row.bytes == 2 * x.nbytes
    assert_same(x, X)


def test_recursion_is_left_to_python():
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def function(x):
        for i in range(len(x)):
            x[i] += i
        return fibonacci(int(abs(x[9])))

    assert "calls itself" in pf.explain(check(function, (X,), strict=False))


def test_no_argument_is_kept_alive():
    @pf.jit
    def function(state):
        for i in range(len(state["u"])):
            if state["u"][i] > 100:
                raise ValueError(f"at {i}")
        state["v"] = np.unique(state["u"])

    state = {"u": X.copy()}
    function(state)
    references = [weakref.ref(each) for each in state.values()]
    del state
    gc.collect()
    assert [each() for each in references] == [None, None]


def set_clock(monkeypatch, clock):
    for module in ("driver", "pace"):
        monkeypatch.setattr(f"polyfuse.imperative.{module}.perf_counter", clock)


def odd_part(k):
    while k and k % 2 == 0:
        k //= 2
    return k


def quarters(n):
    total = 0.0
    for i in range(n):
        total += i / 4
    return total


@pytest.mark.parametrize(("helper", "is_left"), [(odd_part, True), (quarters, False)])
def test_brief_helpers_go_back_to_python_unless_they_round_otherwise(helper, is_left, monkeypatch):
    set_clock(monkeypatch, lambda: 0.0)
    jitted = check(lambda n: [helper(i) for i in range(n)], (100,), strict=False)
    assert (jitted._drivers.segments_run < 10) == is_left


def test_brief_iterations_go_back_to_python_until_one_takes_long(monkeypatch):
    def tally(n, clock):
        counts = {}
        for i in range(n):
            k = i
            while k and k % 2 == 0:
                k //= 2
            counts[k] = counts.get(k, 0) + 1
            ticks.extend([1.0] * (i in clock))
            if i == 90:
                break
        return counts

    ticks = []
    set_clock(monkeypatch, lambda: sum(ticks))
    brief = check(tally, (80, ()), (100, ()), strict=False)
    slow = check(tally, (80, range(40, 80)), strict=False)
    assert brief._drivers.segments_run < 10 and 39 <= slow._drivers.segments_run < 50


def test_loops_append_to_lists():
    def orbit(x, steps, numbers, others, same):
        for step in range(steps):
            numbers.append(x[step])
            x = x * 0.5
            others.append((step, x, "halved", 1j if step else 0))
            x[0] = step
            if step == 2:
                same.append(None)

    def squares(x, found):
        for each in x:
            found.append(each * each)
            x[0] = 1 / int(each)

    def aliased():
        return X, 4, (both := [7.0]), [], both

    check(orbit, (X, 4, [1], [], []), (X, 0, [], [], []), (X[:3], 4, [], [], []), aliased)
    check(squares, (np.arange(1.0, 999), []), (np.arange(4.0)[::-1].copy(), []))


def test_python_runs_what_reads_a_growing_list():
    def powers(n):
        found, sums, a = [], [0], 1
        for _ in range(n):
            found.append(a)
            a *= 3
        for each in range(n):
            sums.append(sums[-1] + each)
        for _ in range(n):
            found.append(row := [])
            row.append(n)
        return list(map(str, found)), sums

    check(powers, (300,), strict=False)
