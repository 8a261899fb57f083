"""Scans, extrema and index arrays give what Python gives, however their loops are shared."""

import numpy as np
import pytest

from polyfuse.runtime.host.cpu import host_target
from tests.imperative.agreement import check, source_of

LONG = (1 << 17) + 77
WHOLE = np.random.default_rng(0).integers(-9, 10, LONG) / 4


def running(x, y):
    total = 1.5
    for i in range(2, len(x)):
        y[i] = total
        total += 2 * x[i]
    return total


def recurrence(x, y):
    for i in range(1, len(x)):
        y[i] = y[i - 1] - x[i]


def in_place(x, y):
    for i in range(1, len(x)):
        x[i] += x[i - 1]


def backwards(x, y):
    for i in range(len(x) - 2, -1, -1):
        y[i] = y[i + 1] + x[i]


def accumulated(x, y):
    return np.cumsum(x), np.maximum.accumulate(x), np.cumsum(x > 0), np.cumsum(-abs(0 * x))


def reads_what_it_wrote(x, y):
    total = 0.0
    for i in range(len(x)):
        y[i] = 2 * x[i]
        x[i] = 1.0
        total += x[i]
        y[i] += total


def feeds_on_itself(x, y):
    for i in range(2, len(x)):
        y[i] = y[i - 1] - y[i - 2]


@pytest.mark.parametrize(
    "function",
    [running, recurrence, in_place, backwards, accumulated, reads_what_it_wrote, feeds_on_itself],
)
def test_scans(function):
    jitted = check(function, *((WHOLE[:n].copy(), WHOLE[:n] + 1) for n in (LONG, 40, 1)))
    is_scan = function not in (reads_what_it_wrote, feeds_on_itself)
    assert ("starts_" in source_of(jitted)) == (is_scan and host_target().cores > 1)


def test_a_running_total_may_pick_a_view():
    def function(x, table, y):
        total = x[0]
        for i in range(len(x)):
            y[i] = table[total & 1].reshape(-1)[3]
            total += x[i]

    check(function, (np.arange(LONG), np.arange(16.0).reshape(2, 4, 2), np.zeros(LONG)))


def largest_change(x):
    error = 0.0
    for i in range(len(x)):
        for j in range(1, x.shape[1]):
            error = max(error, x[i, j] - x[i, j - 1])
    return error


def least_from_first(x):
    least = x[0, 0]
    for i in range(len(x)):
        if x[i, 1] < least:
            least = x[i, 1]
    return least


def with_its_place(x):
    best, place = -np.inf, -1
    for i in range(len(x)):
        if x[i, 0] > best:
            best, place = x[i, 0], i
    return best, place


def new_value_first(x):
    best = 0.0
    for i in range(len(x)):
        best = max(x[i, 0], best)
    return best


@pytest.mark.parametrize(
    "function", [largest_change, least_from_first, with_its_place, new_value_first]
)
def test_extrema_treat_nan_and_types_as_python_does(function):
    plain = np.cos(np.arange(3000.0)).reshape(-1, 5)
    first, later = plain.copy(), plain.copy()
    first[0], later[300] = np.nan, np.nan
    check(function, *((x,) for x in (plain, first, later, plain * 0 - 1, plain * np.nan)))


def test_extrema_are_totals():
    x = np.ones((300, 40))
    assert "elementwise_maximum" in source_of(check(largest_change, (x,)))
    assert "elementwise_minimum" in source_of(check(least_from_first, (x,)))


def test_a_nest_is_checked_where_its_index_array_is_not_clean():
    def areas(cells, x, out):
        for e in range(len(out)):
            for a in range(3):
                for b in range(3):
                    out[e] += x[cells[e, a]] * x[cells[e, b]]

    cells, x = np.arange(1200).reshape(-1, 3) % 11, np.arange(11.0)
    cases = [cells, cells - 4, cells.copy(), cells.copy()]
    cases[2][300, 1], cases[3][399, 0] = 11, 10**6
    jitted = check(areas, *((each, x, np.zeros(399)) for each in cases))
    assert "low_" in source_of(jitted)


def test_short_rows_that_lie_end_to_end():
    def function(x, y):
        for _ in range(len(x) // 10):
            y += 2 * x
            y[:, 1:] -= x[:, :-1]
        return (x * y).sum(), (x * y[0]).sum()

    x = np.arange(1400.0).reshape(-1, 7)
    check(function, (x, x + 1), (x[:, :5], x[:, 2:] + 1), (x[::2], x[1::2]))


def test_a_choice_between_two_runs_keeps_its_condition():
    def function(x, steps):
        y = x + 1
        for _ in range(steps):
            chosen = np.where(np.arange(x.shape[1]) < 2, x, y)
            y[3, 2] += 1
        return chosen

    check(function, (np.arange(1000.0).reshape(-1, 5), 300))


@pytest.mark.parametrize("start", [0.0, 0.1])
def test_a_python_float_starts_a_float32_total_in_nested_loops(start):
    def totals(x, restarts):
        total = 0.0
        for i in range(len(x)):
            for j in range(len(x)):
                if 0 <= i - j < 5:
                    total += x[i, j]
            if i == restarts:
                total = start
        return total

    x = WHOLE[:400].reshape(20, 20).astype(np.float32)
    check(totals, (x, 7), (x, 19), (x[:0], 0))
