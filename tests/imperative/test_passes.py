"""What makes a segment fast changes neither its results nor its errors."""

import runpy
import signal
import threading
from contextlib import contextmanager
from itertools import chain, repeat

import numpy as np
import pytest

import polyfuse as pf
from tests.imperative.agreement import check, source_of
from tests.tracing.agreement import values

X = values(9, float)


@contextmanager
def interrupted_after(seconds):
    """Ctrl-C is pressed again and again, since Python drops one that lands in a finalizer."""
    has_ended = threading.Event()

    def press():
        pauses = chain([seconds], repeat(5))
        while not has_ended.wait(next(pauses)):
            signal.raise_signal(signal.SIGINT)

    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=press).start()
            yield
    finally:
        has_ended.set()


def test_the_first_error_of_a_shared_loop_is_the_one_raised():
    @pf.jit
    def gather(x, ix):
        y = np.empty(len(ix))
        for i in range(len(ix)):
            y[i] = np.sin(x[ix[i]])
        return y

    ix = np.zeros(400_000, int)
    ix[[190_000, 200_001]] = 77, 88
    for _ in range(3):
        with pytest.raises(IndexError, match="index 77 "):
            gather(X, ix)
    assert "shared among the cores" in pf.explain(gather)


def test_a_list_is_not_shared_between_paths():
    def function(x, n):
        found = []
        for k in (0, 1, 2):
            if x[k] > 0:
                break
            found.append(k)
        for i in range(n):
            x[i] += len(found)
        return found

    check(function, (np.array([-1.0, 1, 1] * 9), 20), (-np.ones(27), 20), strict=False)


def test_an_endless_loop_can_be_interrupted():
    @pf.jit
    def function(x):
        while x[0] >= 0:
            x[0] = (x[0] + 1) % 7

    function(np.array([-1.0]))
    with interrupted_after(0.05):
        function(np.zeros(1))


def collatz(starts, table):
    steps = np.zeros(len(starts), int)
    for i in range(len(starts)):
        n = table[starts[i]]
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            steps[i] += 1
    return steps


@pytest.mark.parametrize("endless", [10, 60_000])
def test_an_endless_iteration_of_a_shared_loop_can_be_ended(endless):
    function, starts, table = pf.jit(collatz), np.arange(1, 10**5), np.arange(10**5)
    function(starts, table)
    assert "shared among the cores" in pf.explain(function)
    starts[endless] = 0
    with interrupted_after(0.2):
        function(starts, table)
    starts[endless - 5] = 10**6
    with pytest.raises(IndexError):
        function(starts, table)


def test_a_list_keeps_its_items_when_the_loop_is_interrupted():
    @pf.jit(strict=True)
    def train(w, history):
        for step in range(3):
            history.append((step, w + step))
        while w[0] >= 0:
            w[0] = (w[0] + 1) % 7

    train(np.array([-1.0]), [])
    with interrupted_after(0.2):
        train(np.zeros(1), history := [])
    assert [(step, *w) for step, w in history] == [(0, 0), (1, 1), (2, 2)]


def test_one_long_loop_can_be_interrupted():
    @pf.jit
    def logistic(x, steps):
        for _ in range(steps):
            x = 3.9 * x * (1 - x)
        return x

    assert logistic(0.3, 2**21 + 5) == logistic.__wrapped__(0.3, 2**21 + 5)
    with interrupted_after(0.05):
        logistic(0.3, 10**15)


def test_checks_leave_a_loop_whose_indices_are_in_range():
    def forces(x, near, ptr, out):
        for i in range(len(out)):
            total = 0.0
            for k in range(ptr[i], ptr[i + 1]):
                d = x[i] - x[near[k]]
                if d > 0:
                    total += np.exp(d) / (1 + d * d)
            out[i] = total

    nears = ([1, 2, 0, 8, 3], [1, -2, 0, -9, 3], [1, 2, 0, 9, 3])
    ends = ([0, 2, 2, 5], [-3, -1, 2, 4], [0, 2, 6, 6], [3, 0, -9, -20])
    calls = [(X, np.array(a), np.array(b), np.zeros(3)) for a in nears for b in ends]
    assert "is_wrong" in source_of(check(forces, *calls))


def test_rotated_stores_are_shared_only_where_they_differ():
    def stream(f, g, shifts):
        for i in range(f.shape[1]):
            for q in range(len(shifts)):
                g[q, (i + shifts[q]) % g.shape[1]] = np.exp(f[q, i])

    def collide(f, g, shifts):
        for i in range(f.shape[1]):
            for q in range(len(shifts)):
                g[0, (i + shifts[q]) % g.shape[1]] = np.exp(f[q, i])

    f, shifts = values((5, 9000), float), np.array([0, 1, -1, 4500, 20_000])
    for function, n, is_shared in (
        (stream, 9000, True),
        (stream, 4000, False),
        (collide, 9000, False),
    ):
        jitted = check(function, (f, np.zeros((5, n)), shifts))
        line = f"line {function.__code__.co_firstlineno + 1}: shared"
        assert (line in pf.explain(jitted)) == is_shared


def test_scatter_adds_are_shared_and_repeatable():
    def assemble(out, cells, x):
        for e in range(len(cells)):
            for corner in range(3):
                out[cells[e, corner]] += x[e] * (corner + 1)

    rng = np.random.default_rng(0)
    cells, x = rng.integers(-50, 50, (60_000, 3)), rng.integers(0, 9, 60_000) * 1.0
    late, early = cells.copy(), cells.copy()
    late[50_000, 1] = early[7, 2] = 50
    jitted = check(assemble, *[(np.ones(50), each, x) for each in (cells, late, cells, early)])
    assert "shared among the cores" in pf.explain(jitted)
    outs, x = np.zeros((20, 50)), rng.random(60_000)
    for out in outs:
        jitted(out, cells, x)
    assert (outs == outs[0]).all()


def test_independent_recurrences_are_tiled():
    def sweep(x, w):
        for k in range(1, x.shape[-1]):
            old = x[1:, :, k - 1] * w[:, None]
            x[1:, :, k] += old
            x[1:, :, k - 1] = old / 2
        for i in range(1, len(x)):
            x[i] -= x[i - 1] * 0.5

    shapes = [(6, 19, 7), (5, 8, 600), (9, 0, 5)]
    jitted = check(sweep, *[(values(shape, float), np.full(shape[0] - 1, 0.5)) for shape in shapes])
    assert "tile_" in source_of(jitted)


def test_a_product_is_taken_out_of_a_large_nest(monkeypatch):
    def covariance(data):
        result = np.zeros((data.shape[1],) * 2)
        for i in range(data.shape[1]):
            result[i:, i] = result[i, i:] = data[:, i] @ data[:, i:] / len(data)
        return result

    monkeypatch.setattr("polyfuse.imperative.launches._LEAST_PRODUCT_NEST_WORK", 1000)
    jitted = check(covariance, (values((7, 5), float),), (values((50, 37), float),))
    assert "TiledContraction" in pf.explain(jitted)


def test_a_large_time_loop_goes_to_the_polyhedral_rule(monkeypatch):
    def diffuse(a, b, steps):
        for _ in range(steps):
            b[1:-1] = (a[2:] + a[:-2]) / 2
            a[1:-1] = (b[2:] + b[:-2]) / 2

    monkeypatch.setattr("polyfuse.imperative.launches._LEAST_NEST_WORK", 1000)
    jitted = check(diffuse, (values(600_000, float), np.zeros(600_000), 9), ulps=0)
    assert "Polyhedral" in pf.explain(jitted)


def test_rolled_arrays_are_not_copied():
    def diffuse(u, v, steps):
        for _ in range(steps):
            v[:] = np.roll(u, 1, 0) + np.roll(u, (-7, 2), (1, 0))
            u[:] = np.roll(v, -1, 1) / 2

    def in_place(u, steps):
        for _ in range(steps):
            u[:] = np.roll(u, 1 - 2**63, 1) - np.roll(u, steps, 0)

    grids = [values(shape, float) for shape in ((9, 30), (1, 5), (6, 0))]
    jitted = check(diffuse, *((u, u.copy(), 300) for u in grids))
    assert "pf_reallocate" not in source_of(jitted)
    check(in_place, *((u, 301) for u in grids))


def test_a_test_for_the_last_row_proves_the_next_one():
    def outflow(u, out):
        for i in range(len(u)):
            out[i] = 0.0 if i == len(u) - 1 else u[i + 1]
            if i != 0:
                out[i] -= u[i - 1]

    def too_far(u, out):
        for i in range(len(u)):
            out[i] = 0.0 if i == len(u) - 2 else u[i + 1]

    u = values(400, float)
    assert "pf_unlikely(!" not in source_of(check(outflow, (u, u.copy())))
    check(too_far, (u, u.copy()))


def test_a_view_that_moves_with_its_loop_keeps_the_order():
    def one_element(a):
        for i in range(len(a) // 4):
            flat = a[len(a) // 2 - i :].reshape(-1)
            flat[2 * i] = flat[2 * i] / 2 + i

    def windows(a):
        for k in range(300):
            flat = a[k : k + 3000].reshape(-1)
            flat[:] = flat / 2 + k

    assert "shared among the cores" not in pf.explain(check(one_element, (np.ones((4000, 2)),)))
    check(windows, (np.ones((4000, 2)),))


def test_index_arrays_are_checked_before_the_loops_that_leave_them_alone():
    def relax(cells, u, steps):
        while steps:
            out = np.zeros_like(u)
            np.add.at(out, cells, u[cells[:, ::-1]])
            u[:] = out / 2
            steps -= 1

    def drift(cells, u, steps):
        while steps:
            u += u[cells].sum()
            cells += 1
            steps -= 1

    cells = np.arange(40).reshape(8, 5) % 7
    calls = [(each, X, 3) for each in (cells, cells - 9, cells + 2, cells + 3, cells - 10)]
    assert "is_plain" in source_of(check(relax, *calls))
    check(drift, *calls)
    fixed = [lambda each=each: (pf.constant(each), X.copy(), 3) for each, *_ in calls]
    source = source_of(check(relax, *fixed))
    assert "extremes" in source and "is_plain" not in source


def test_a_copy_of_a_constant_may_change_before_its_indices_are_used(monkeypatch):
    def function(indices, same, x, steps):
        same[:], total = steps, 0.0
        for _ in range(steps):
            for i in range(len(indices)):
                total += x[indices[i]]
        return total

    def aliased():
        same = np.asarray(copy := fixed.copy()).view()
        copy.flags.writeable = False
        return copy, same, X, 40

    # The variant that assumes nothing takes arrays that overlap.
    monkeypatch.setattr("polyfuse.imperative.driver.MOST_GUARDED_VARIANTS", 0)
    fixed = pf.constant([0, 1, 2])
    check(function, lambda: (fixed, np.zeros(3, int), X, 2), aliased)


def test_a_long_chain_of_statements_stays_shallow(tmp_path):
    steps = "".join(f"        x = np.maximum(x * 0.5, y) + {n}\n" for n in range(100))
    text = f"import numpy as np\ndef f(x, y):\n    for _ in x:\n{steps}    return x\n"
    (path := tmp_path / "chain.py").write_text(text)
    check(runpy.run_path(str(path))["f"], (X, X))


def test_a_loop_that_trains_is_no_kernel(monkeypatch):
    def train(x, w, steps):
        for _ in range(steps):
            w -= x.T @ (x @ w) / 64

    monkeypatch.setattr("polyfuse.imperative.launches._LEAST_PRODUCT_NEST_WORK", 1)
    (segment,) = check(train, (np.eye(9) + 1, np.eye(9), 2))._segments
    assert {each.line.number for each in segment.kernels} == {train.__code__.co_firstlineno + 2}


def test_a_conditional_update_in_a_recurrence_is_a_late_choice():
    def shift_register(state, taps, steps):
        for _ in range(steps):
            state = (state >> 1) ^ taps if state & 1 else state >> 1
        return state

    assert "pf_late_choice" in source_of(check(shift_register, (0xACE1, 0xB400, 99), (-5, 3, 20)))
