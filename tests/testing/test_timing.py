from polyfuse.formatting import format_seconds
from polyfuse.testing.timing import Timing, time_calls


def test_neither_the_first_call_nor_the_preparation_counts():
    now, costs = [0.0], iter([100.0, 3.0, 1.0, 2.0])

    def spend(seconds):
        now[0] += seconds

    timing = time_calls(lambda: spend(next(costs)), prepare=lambda: spend(50), clock=lambda: now[0])
    assert (timing.samples, timing.median, timing.quartiles) == ((3, 1, 2), 2, (1.5, 2.5))


def test_prints_the_median_and_the_spread():
    assert str(Timing((4e-4, 1.2e-3, 2e-3))) == "1.2 ms (quartiles 800 us to 1.6 ms, 3 calls)"


def test_a_time_that_rounds_up_gets_the_next_unit():
    times = [999.4e-6, 999.7e-6, 0.9999, 1234.0]
    assert list(map(format_seconds, times)) == ["999 us", "1 ms", "1 s", "1230 s"]
