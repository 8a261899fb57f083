"""Random programs over random shapes, strides and dtypes, against NumPy.

The values are small whole numbers, and each step keeps them so. Results must then be equal to the
last bit, in whatever order a sum runs. POLYFUSE_TEST_GRAPHS sets the number of programs.
"""

import os
import random

import numpy as np
import pytest

import polyfuse as pf
from tests.tracing.agreement import assert_same

DTYPES = ["?", "i1", "u1", "i2", "i4", "u4", "i8", "f2", "f4", "f4", "f8"]
BINARY = """add subtract multiply maximum minimum floor_divide remainder less equal logical_and
    bitwise_xor"""
LARGEST = 40


def random_array(rng, shape):
    """A view with permuted, stepped and reversed axes, or else a contiguous array."""
    is_plain = rng.random() < 0.4
    order = list(range(len(shape))) if is_plain else rng.sample(range(len(shape)), len(shape))
    steps = [1 if is_plain else rng.choice([1, 1, 2, -1]) for _ in shape]
    whole = [shape[axis] * abs(steps[axis]) for axis in order]
    data = np.random.default_rng(rng.getrandbits(32)).integers(0, 7, whole)
    dtype = np.dtype(rng.choice(DTYPES))
    data = np.asarray(data - 3 * (dtype.kind != "u")).astype(dtype)
    return data.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]


def random_slices(rng, shape):
    def one(length):
        if length and rng.random() < 0.15:
            return str(rng.randrange(-length, length))
        return rng.choice([":", ":", "1:", ":-1", "::-1", "::2", "-2::-2", ":100"])

    return ", ".join([*map(one, shape), "..."])


def random_shape_of_size(rng, size):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1]))
        size //= shape[-1]
    return (*shape, size)


def random_line(rng, names, new):
    recent = list(names)[-4:]
    a, b, c = rng.choice(recent), rng.choice(list(names)), rng.choice(list(names))
    shape, rank = names[a].shape, names[a].ndim
    axis = rng.randrange(-rank, rank) if rank else None
    axes = rng.choice([axis, axis, None, tuple(rng.sample(range(rank), min(rank, 2)))])
    keep, part = rng.random() < 0.7, random_slices(rng, shape)
    writes = [f"{a}[{part}] = {b}", f"{a}[{part}] += 1", f"{a}[{part}] = {b}[{part}]"]
    expressions = [
        *[f"np.{rng.choice(BINARY.split())}({a}, {rng.choice([b, b, b, 2, 3.0, 'k'])})"] * 6,
        f"np.where({a} > 0, {b}, {c})",
        f"np.clip({a}, 1, k)",
        f"abs({a}).astype('{rng.choice(DTYPES)}')",
        f"{a}[{part}]",
        f"{a}.transpose({rng.sample(range(rank), rank)})",
        f"{a}.reshape({random_shape_of_size(rng, names[a].size)})",
        f"np.expand_dims({a}, {axis})",
        f"np.array_split({a}, 2, {axis})[{rng.randrange(2)}]",
        f"np.{rng.choice(['concatenate', 'stack'])}([{a}, {b}], {axis})",
        *[f"{a}.{rng.choice(['sum', 'max', 'min', 'any'])}({axes}, keepdims={keep})"] * 2,
        f"{a}.argmax({axis}, keepdims={keep})",
        f"{a} @ {b}.T",
    ]
    return rng.choice(writes) if rng.random() < 0.15 else f"{new} = {rng.choice(expressions)}"


def random_arguments(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 4, 6, 9, 17, 36]) for _ in range(rng.randint(1, 3))]
    others = [[n if rng.random() < 0.8 else 1 for n in shape[rng.randrange(2) :]] for _ in "yz"]
    return dict(zip("xyz", (random_array(rng, each) for each in (shape, *others))))


def run_lines(lines, seed):
    """The arrays afterwards, or None if NumPy refuses or a value leaves the exact range."""
    names = {"np": np, "k": 3, **random_arguments(seed)}
    try:
        with np.errstate(all="raise"):
            exec("\n".join(lines), names)
    except (ValueError, TypeError, IndexError, ArithmeticError):
        return None
    arrays = {n: v for n, v in names.items() if isinstance(v, np.ndarray | np.generic)}
    is_exact = all(
        v.size < 50_000 and np.all(abs(v.astype("f8")) <= LARGEST) for v in arrays.values()
    )
    return arrays if is_exact else None


def random_program(seed):
    rng, lines, names = random.Random(-seed), [], random_arguments(seed)
    while len(lines) < 10:
        line = random_line(rng, names, f"v{len(lines)}")
        if found := run_lines([*lines, line], seed):
            lines, names = [*lines, line], found
    body = "\n    ".join([*lines, f"return {', '.join(list(names)[-3:])}"])
    return f"def program(x, y, z, k):\n    {body}"


@pytest.mark.parametrize("seed", range(int(os.environ.get("POLYFUSE_TEST_GRAPHS", "16"))))
def test_a_random_program_agrees_with_numpy(seed):
    source, scope = random_program(seed), {"np": np}
    print(source)
    exec(source, scope)
    ours, theirs = random_arguments(seed), random_arguments(seed)
    assert_same(pf.jit(scope["program"])(**ours, k=3), scope["program"](**theirs, k=3), ulps=0)
    assert_same(list(ours.values()), list(theirs.values()), ulps=0)
