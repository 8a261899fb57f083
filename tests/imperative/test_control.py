"""Loops, branches and variables mean what they mean in Python."""

import dataclasses
import math
import threading
import types
from typing import NamedTuple

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.imperative.ir.statements import Check
from polyfuse.imperative.python.recording import SegmentRecording
from tests.imperative.agreement import check, source_of
from tests.tracing.agreement import assert_same, values

X = values(9, float)
SCALE = 2.0


def test_a_convergence_test_with_swapped_arrays():
    def relax(u, f, tolerance):
        v, steps = u.copy(), 0
        while True:
            v[1:-1] = 0.5 * (u[:-2] + u[2:] - f[1:-1])
            u, v = v, u
            steps += 1
            if abs(u - v).max() < tolerance:
                return u, steps

    check(relax, (X, X[::-1], 1e-3), (values(30, float), np.ones(30), 0.1))


def test_break_continue_else_and_the_counter_afterwards():
    def search(x, n, limit):
        for i in range(n - 1, -1, -2):
            if x[i] < 0:
                continue
            if x[i] > limit:
                break
        else:
            limit = -1
        return i, limit

    check(search, (X, 9, 0.3), (X, 8, 9.0), (X, 0, 0.3))


@pytest.mark.parametrize("dtype", ["f4", "i4", "c16"])
def test_a_scalar_whose_type_changes(dtype):
    def totals(x):
        total, best, half = 0, 0, 5
        for item in x:
            total += item
            best = max(best, item.real)
            half = half / 2
        return total, best, half

    x = values(9, dtype)
    check(totals, (x,), (x[:0],), (-abs(x).astype(dtype),))


@pytest.mark.filterwarnings("ignore:Nothing of")
def test_a_variable_that_starts_as_a_number_or_as_none():
    def function(x):
        total, previous = 0, None
        for row in x:
            total = total + (row if previous is None else row * previous)
            previous = row
        return total

    check(function, (values((6, 5), float),))
    check(function, (np.ones((0, 5)),), (np.ones((7, 5)),), strict=False)


def test_an_array_that_changes_its_shape():
    def shrink(x):
        while len(x) > 1:
            x = x[x > x.min()][::-1] + 1
        return x

    check(shrink, (X,), (X[:0],))


def test_integers_are_pythons():
    def function(n, m):
        product = 1
        for k in range(1, n):
            product *= k
        return product, -n // m, -n % m, n / m, n >> 1, m << n, m**n, (n > m) + True

    check(function, (7, 2), (7, -3), (30, 5), (0, 1), (7, 0))


def test_an_integer_overflow_after_a_write_is_an_error():
    @pf.jit
    def function(x):
        power = 1
        for i in range(len(x)):
            power *= 1000
            x[i] = power

    with pytest.raises(OverflowError, match=r"line \d+: .* more than 64 bits"):
        function(np.zeros(9))


def test_an_index_error_leaves_the_arrays_as_python_would():
    def function(x, y, ix):
        for i in range(len(ix)):
            y[i] = x[ix[i]] + x[i + 1]

    ix, many = np.array([0, -9, 8, 9, 1]), np.append(np.zeros(99_999, int), 10**6)
    calls = [(X, np.zeros(5), ix), (X, np.zeros(2), ix), (X, X, ix[:3]), (X[:3], X, ix[:3] * 0)]
    jitted = check(function, *calls, (np.ones(10**6), np.zeros(10**6), np.roll(many, 30_000)))
    with pytest.raises(IndexError, match="index 9 is out of bounds for axis 0 with size 9"):
        jitted(X, np.zeros(5), ix)


def test_overlapping_slices_and_aliased_arguments():
    def function(a, b, steps):
        for _ in range(steps):
            a[1:] += b[:-1]
            b[::-1] = b
            for i in range(1, len(a)):
                a[i] = b[i - 1] * 0.5

    def overlapping(shift):
        x = values(40, float)
        return x[3:33], x[3 + shift : 33 + shift], 3

    check(function, (X, X + 1, 2), *(lambda n=n: overlapping(n) for n in (0, 1, -2)))


def test_results_share_memory_as_in_python():
    @pf.jit(strict=True)
    def function(a, b, steps):
        c = a + 1
        for _ in range(steps):
            a, b = b, a
        return a, b[1:], c, c, c[::2]

    x, y = X.copy(), X.copy()
    first, part, c, again, every_other = function(x, y, 21)
    assert first is y and np.shares_memory(part, x) and c is again
    del again
    c[0] = 7
    del c
    assert every_other[0] == 7 and function(x, y, 20)[0] is x


def test_a_read_only_array_is_not_written():
    def function(x):
        for i in range(len(x)):
            x[i] = 0

    with pytest.raises(ValueError, match="read-only"):
        pf.jit(function)(pf.constant(X))


def test_a_reshape_is_a_view_where_numpys_is():
    def function(x, steps):
        flat, pairs = x[:, ::2].reshape(-1), x[::2].reshape(3, 1, -1, 1)
        halves = x[:, 1:].reshape(2, 3, -1)
        for i in range(steps):
            flat[i % 3] += 1
            pairs[1] += halves.sum() % 5
            halves[0] += 1

    check(function, (np.ones((6, 6)), 40), (np.ones((6, 5)), 40), strict=False)


def test_helpers_closures_and_iterators():
    @pf.jit
    def scaled(x, by=3, *, shift=0):
        return x * by * SCALE + shift

    def function(x, y):
        count = 0

        def note(value):
            nonlocal count
            count += value > 0

        for n, (a, b) in enumerate(zip(x, reversed(y)), 1):
            note(scaled(a, shift=n) - b)
            first, *rest = [a * k for k in (1, 2, 3)]
            y[n - 1] = sum(rest) + first + (5, 6, 7)[n % 3]
        return count, sum(x[i] ** 2 for i in range(len(x))), max(y), 0 < count <= 20

    check(function, (X, X + 1), (values(30, float), values(25, float)))


def test_globals_and_code_are_guarded(monkeypatch):
    def helper(x):
        return x * SCALE

    @pf.jit(strict=True)
    def function(x):
        for i in range(len(x)):
            x[i] = helper(x[i])
        return x

    for scale in (2.0, 3.0, 5.0, 7.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_same(function(X.copy()), X * scale)
    assert function.cache_info().misses == 2
    helper.__code__ = (lambda x: -x).__code__
    assert_same(function(X.copy()), -X)


@dataclasses.dataclass
class Model:
    u: np.ndarray
    time: float = 0

    @property
    def energy(self):
        return (self.u**2).sum()

    def step(self, dt):
        self.u = self.u - dt * self.u
        self.time += dt


class Summary(NamedTuple):
    energy: float
    steps: int


def test_arrays_in_objects_and_containers():
    def function(model, table, parts, steps):
        for _ in range(steps):
            model.step(table["dt"])
            table["old"], table["new"] = table["new"], table["old"] + model.u
            for part in parts:
                part += model.energy
            parts[0], parts[1] = parts[1], parts[0]
        return Summary(model.energy, steps)

    def arguments(steps):
        table = {"dt": 0.25, "old": X.copy(), "new": np.ones(9)}
        return Model(X.copy()), table, [np.zeros(2), np.ones(2)], steps

    check(function, arguments(21), arguments(4), arguments(0))


def test_two_names_for_one_object():
    def function(a, b, steps):
        for _ in range(steps):
            a.n += 1
            b.n *= 2

    def arguments(are_one):
        a = types.SimpleNamespace(n=1)
        return a, a if are_one else types.SimpleNamespace(n=1), 20

    check(function, lambda: arguments(False), lambda: arguments(True), lambda: arguments(False))


def test_the_users_own_exceptions():
    @pf.jit(strict=True)
    def function(x):
        for i in range(len(x)):
            if x[i] > 1:
                raise KeyError(f"{x[i]:.2f} at {i} of {x.shape} is {{large}}")

    function(np.zeros(5))
    with pytest.raises(KeyError, match=r"1\.30 at 6 of \(9,\) is {large}"):
        function(X)


def test_compiled_kernels_can_be_called_in_a_loop():
    smooth = pf.jit(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = c*(x[i] + x[i+1])"))
    both = pf.compile(pf.make_kernel("{[i]: 1<=i<n}", "a[i] = a[i] + x[i]\nb[i] = 2*x[i]"))

    def function(x, steps):
        for _ in range(steps):
            old = x + 1
            x[1:] = smooth(x=x, c=0.5)
            x -= both(a=x, x=old).b / 4 + old
        return x

    check(function, (X, 20), (values(33, np.float32), 3))


def test_new_sizes_and_step_counts_compile_nothing():
    def function(a, b, steps):
        for _ in range(steps):
            b[1:-1] = a[2:] @ a[:-2].T @ a[1:-1] * 1e-3

    shapes = [(8, 8, 20), (30, 11, 3), (5, 70, 0), (6, 6, 1000)]
    jitted = check(function, *((values((n, m), float), np.ones((n, m)), k) for n, m, k in shapes))
    assert jitted.cache_info() == (3, 1)


def test_the_number_of_variants_is_bounded():
    def function(x, a, b, c):
        for _ in range(c + 30):
            x[a:b] += x[c:][::-1][:1].sum() / 64

    rng = np.random.default_rng(0)
    calls = [(values(n, float), *rng.integers(-8, 9, 3).tolist()) for n in list(range(7)) * 9]
    assert check(function, *calls, ulps=4096).cache_info().misses <= 5


def test_the_code_does_not_depend_on_a_trip_count():
    def function(x, steps):
        for _ in range(steps):
            x[1:] = x[:-1] * 0.5

    few, many = (source_of(check(function, (X, steps))) for steps in (2, 5000))
    assert few == many


def test_affine_indices_are_checked_only_on_entry():
    def solve(a, b, x):
        for i in range(len(x) - 1, -1, -1):
            x[i] = (b[i] - a[i, i + 1 :] @ x[i + 1 :]) / a[i, i]

    jitted = check(solve, (values((9, 9), float) + 9 * np.eye(9), X, np.zeros(9)))
    (segment,) = jitted._segments
    assert not any(isinstance(each, Check) for each in segment._endings)


def test_large_loops_give_the_same_result_in_every_run():
    def function(x):
        total = 0.0
        for i in range(len(x)):
            for j in range(x.shape[1]):
                if x[i, j] > 0:
                    total += x[i, j] ** 2
        return total

    x = values((700, 900), float)
    jitted = check(function, (x,), ulps=4096)
    assert "shared among the cores" in pf.explain(jitted)
    assert len({jitted(x) for _ in range(30)}) == 1


def test_a_large_product_in_a_loop_goes_to_the_rules():
    def function(a, x, steps):
        for _ in range(steps):
            x = np.tanh(a @ x)
        return x

    a = values((150, 150), float) / 30
    jitted = check(function, (a[:9, :9].copy(), a[:9, :7].copy(), 20))
    assert not jitted.kernels
    np.testing.assert_allclose(jitted(a, a, 3), function(a, a, 3), atol=1e-14)
    assert "TiledContraction" in pf.explain(jitted) and len(jitted.kernels) == 1


def test_threads_may_call_at_once():
    @pf.jit
    def function(x, steps):
        for _ in range(steps):
            x = np.sqrt(x + 1)
        return x

    x, results = np.arange(50_000.0), []
    threads = [threading.Thread(target=lambda: results.append(function(x, 50))) for _ in range(4)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert_same(results, [function.__wrapped__(x, 50)] * 4)


def test_an_iterator_reads_each_item_in_its_turn():
    def spread(w, d, x, steps):
        for _ in range(steps):
            for k, v in enumerate(w):
                w[(k + 1) % 3] += v / 8
            for v in reversed(w):
                w[0] -= v / 16
            for key, v in d.items():
                d["b"] += v / 4 + len(key)
            for v, c in zip(x, (0.5, 0.25, 0.125)):
                x -= c * v
            for v in (x[k] + w[k] for k in (0, 1, 2)):
                x += v / 32

    check(spread, ([1.0, 2.0, 3.0], {"a": 1.0, "b": 2.0}, values(3, float), 20))


def test_a_filtered_generator_is_no_list():
    def sweep(x, steps):
        for _ in range(steps):
            for v in (x[k] for k in (0, 1, 2) if k):
                x += v / 32

    with pytest.warns(pf.PolyfuseWarning):
        check(sweep, (values(3, float), 20), strict=False)


def test_sum_any_and_all_of_generators_are_loops():
    def count(x):
        for i in range(len(x)):
            if any(x[i + k] > -9 for k in range(3)) and not all(v < x[i] for v in x):
                x[i] += i in {1, 3}
        pairs = sum((a * b for a in x if a > 0 for b in (x[0], 2)), 1)
        return pairs, any(x[k] > 9 for k in range(0)), all(k for k in ())

    check(count, (X,), (values(30, float),))


def test_steps_whose_sign_comes_from_data():
    def stride(x, steps):
        total = 0
        for step in steps:
            x[3::step] += x[3::step] / 4 + len(x[:-2:step])
            for i in range(4, 4 + 3 * step, step):
                total += i
        return total, np.arange(0, 5, steps[0])

    calls = [(values(20, float), np.array(x)) for x in ([2, -3, 1, -1, 50], [-2, 0], [1])]
    check(stride, *calls)


def test_a_sieve_and_a_shell_sort():
    def sieve(n):
        is_prime, p = np.ones(n, bool), 2
        while p * p < n:
            if is_prime[p]:
                is_prime[p * p :: p] = False
            p += 1
        return is_prime

    def visits(n):
        gap, total = n // 2, 0
        while gap > 0:
            for i in range(gap, n, gap):
                total += math.gcd(i, -n)
            gap //= 2
        return total

    check(sieve, (100,), (3,))
    check(visits, (60,), (1,))


def test_nested_loops_over_objects_are_recorded_a_few_times(monkeypatch):
    def attract(bodies, steps):
        for _ in range(steps):
            for p in bodies:
                for q in bodies:
                    p.v += (q.x - p.x) / 64
            for p in bodies:
                p.x += p.v / 64

    runs = []
    monkeypatch.setattr(
        SegmentRecording, "run", lambda self, run=SegmentRecording.run: runs.append(0) or run(self)
    )
    check(attract, ([types.SimpleNamespace(x=n / 2, v=0.0) for n in range(6)], 20))
    assert len(runs) <= 4
    with pytest.raises(pf.TraceError, match="over 256 iterations"):
        check(attract, ([types.SimpleNamespace(x=n / 2, v=0.0) for n in range(20)], 20))


def test_asarray_with_a_dtype_converts():
    def halves(a):
        b = np.asarray(a, dtype=float)
        for t in range(len(a)):
            b[t] /= 2
        return b

    check(halves, *[(values(30, dtype),) for dtype in ("i8", "f4", "f8")])


def test_an_integer_is_compared_with_a_float_exactly():
    def count(n):
        return sum(n + i == float(n + i) for i in range(30)), sum(
            n < 2.0**53 + i for i in range(30)
        )

    check(count, (2**53 + 1,))


def test_a_straight_function_stops_being_traced_for_each_new_length():
    jitted = check(lambda x: x / (x * x).sum(), *[(values(n, float),) for n in range(2, 60)])
    assert jitted.cache_info().misses == 2 and "1 compiled segment" in pf.explain(jitted)
