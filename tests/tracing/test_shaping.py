import numpy as np
import pytest

import polyfuse as pf
from tests.tracing.agreement import assert_same, check, launches, values


def test_views_of_arguments_and_of_results_take_no_copies():
    def function(x, bias):
        y = x * 2 + bias
        return (
            x[::-1, 1:, 0] + y[:, :-1, -1] + np.flip(y, 1)[:, 1:, 2],
            np.swapaxes(y, 0, 2)[3, 1:].T - np.expand_dims(bias, 0)[:, ::-1][:, :5],
            y.reshape(24, 6)[:4, 1:] * np.diagonal(y, 0, 1, 2)[:, :5],
        )

    assert launches(check(function, values((4, 6, 6)), values(6))) == 1


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, b: (x + b).reshape(-1) * 2, 1),
        (lambda x, b: x.T.reshape(-1) + 1, 1),
        (lambda x, b: (x + b).reshape(2, 2, 3, 2).sum((1, 3)), 1),
        (lambda x, b: (x + b).reshape(-1)[1:] * 2, 2),
        (lambda x, b: (x + b).reshape(6, 4, order="F") * 2, 2),
    ],
)
def test_a_reshape_is_stored_only_if_no_loops_can_index_it(function, count):
    assert launches(check(function, values((4, 6)), values(6))) == count


def test_split_and_join_go_straight_from_input_to_output():
    def rotary(x, angle):
        a, b = np.split(x, 2, axis=-1)
        cos, sin = np.cos(angle), np.sin(angle)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1)

    assert launches(check(rotary, values((5, 18)), values((5, 9)))) == 1
    assert launches(check(lambda x: np.stack([x, -x, x > 0], 1), values((5, 7)))) == 1
    check(lambda x: np.hstack([np.diff(x), np.roll(x, 2), [1, 2]]) * 2, values(9, "i"))


def test_a_result_has_numpys_memory_order():
    x = values((3, 4, 5)).transpose(2, 0, 1)
    assert pf.jit(lambda x: x + 1)(x).strides == (x + 1).strides


def test_results_alias_as_in_numpy():
    def function(x):
        y = x + 1
        return x, x[::-1, 1], y, y.T, x + 1

    x = values((3, 4))
    same, column, y, turned, other = results = pf.jit(function)(x)
    assert_same(results, function(x))
    assert same is x and np.shares_memory(column, x)
    assert np.shares_memory(y, turned) and not np.shares_memory(y, other)


def test_empty_and_zero_dimensional_arrays():
    check(lambda x: (x + 1, x.sum(0), x.max(1), x.T @ x, x.all(), x[::2]), values((0, 3)))
    check(lambda x: (x + 1, x[...], x[()], x.sum(), np.where(x, x, 0), x[None] * 2), values(()))


def shift_right(x):
    x[1:] += x[:-1]


def swap_rows(x):
    x[0], x[1] = x[1].copy(), x[0].copy()


def write_through_views(x):
    before, row, flat = x * 1, x[2], x.reshape(-1)
    x[:, 1] = 7
    row *= 2
    return before, flat + 1, row


def write_to_a_result(x):
    y = np.zeros_like(x)
    y[1:-1] = x[2:] - x[:-2]
    copy = y.T.reshape(-1)
    copy += 1
    y[y < 0] = 0
    return y, copy


def scalars_are_values(x):
    first = total = x[0, 0]
    x[0, 0] = 9
    total += 1
    return first, total


def add_the_transpose(x):
    return np.add(x, x.T, out=x, where=x > 0)


def centre(x):
    x -= x.mean(1, keepdims=True)


@pytest.mark.parametrize(
    "function",
    [
        *(shift_right, swap_rows, write_through_views, write_to_a_result, scalars_are_values),
        *(add_the_transpose, centre),
    ],
)
def test_writes_keep_numpys_aliasing(function):
    check(function, values((40, 40)))


def test_an_update_in_place_takes_one_launch_and_leaves_the_gaps():
    def update(x, step):
        x *= 2
        x[...] = x + step
        return x

    whole = values((6, 10))
    expected, part = whole.copy(), whole[::-1, 1::2]
    update(expected[::-1, 1::2], 0.5)
    jitted = pf.jit(update)
    assert jitted(part, 0.5) is part and launches(jitted) == 1
    assert_same(whole, expected)


def test_arguments_that_share_memory():
    double = pf.jit(lambda x, out: np.multiply(x, 2, out=out))
    x = np.arange(5000.0)
    double(x, x)
    double(x[:-1], out=x[1:])
    assert_same(x, np.concatenate([[0], 4 * np.arange(4999.0)]))

    @pf.jit
    def write_then_read(a, b):
        a += 1
        return b * 2

    x = np.zeros(5)
    assert write_then_read(x, np.zeros(5)).tolist() == [0] * 5
    assert write_then_read(x, x).tolist() == [4] * 5
    assert write_then_read(x[1:], x[:-1]).tolist() == [4, 6, 6, 6]
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        write_then_read(x, np.zeros(5))


def test_views_from_einsum_and_real_see_later_writes():
    def function(x):
        z = x * 1j
        transposed, imaginary = np.einsum("ij->ji", x), z.imag
        np.einsum("ii->i", x)[...] = 0
        z *= 2
        return transposed + imaginary

    check(function, values((4, 4)))


def test_an_array_may_be_passed_by_its_name():
    check(lambda x: np.flip(m=np.transpose(a=x)) + 1, values((4, 3)))


@pytest.mark.parametrize("mode", ["constant", "edge", "wrap", "reflect", "symmetric"])
def test_pad(mode):
    options = {"constant_values": [(1, 2), (3, 4.5)]} if mode == "constant" else {}
    check(lambda x: np.pad(x, [(2, 2), (0, 3)], mode, **options), values((3, 4)), ulps=0)
