"""A cache that grows takes one trace for all its lengths, and is not copied."""

import numpy as np
import pytest

import polyfuse as pf
from benchmarks.transformers import gpt2, llama, random_llama
from polyfuse.tracing import recording
from polyfuse.tracing.function import TracedFunction

rng = np.random.default_rng(0)


def as_written(kernel, signature, target):
    return kernel


def unscheduled(function):
    """Its kernels compile quickly."""
    return TracedFunction(function, "host", as_written)


@pytest.fixture
def traces(monkeypatch):
    """It gets an item for each trace."""
    made, run = [], recording.Recording.run
    monkeypatch.setattr(recording.Recording, "run", lambda self: made.append(1) or run(self))
    return made


def random_gpt2(layers, width, words, length):
    shapes = {"wte.weight": (words, width), "wpe.weight": (length, width)}
    parts = {"ln_1": (width,), "ln_2": (width,), "attn.c_attn": (width, 3 * width)}
    parts |= {"attn.c_proj": (width, width), "mlp.c_fc": (width, 70), "mlp.c_proj": (70, width)}
    named = {f"h.{n}.{name}": x for n in range(layers) for name, x in parts.items()}
    for name, shape in (named | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {name: rng.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}


def test_a_cache_that_is_updated_in_place(traces):
    weights, jitted = random_gpt2(2, 32, 50, 300), pf.jit(gpt2, device="host")
    ours, theirs = ([tuple(np.zeros((2, 2, 300, 16), np.float32)) for _ in "ab"] for _ in "ab")
    for position in range(2, 299):
        token = np.array([position % 50 - 20])
        expected = gpt2(weights, token, position, theirs)
        np.testing.assert_allclose(jitted(weights, token, position, ours), expected, atol=1e-4)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert len(traces) == 2 and jitted.cache_info().python_calls == 0
    assert len(set(jitted.variants)) < len(jitted.variants) / 2 + 2
    with pytest.raises(IndexError, match="out of bounds for axis 0 with size 50"):
        jitted(weights, np.array([50]), 7, ours)


def test_a_cache_that_is_concatenated(traces):
    weights, jitted = random_llama(2, 32, 8, 2, 50), unscheduled(llama)
    ours = theirs = [tuple(np.zeros((2, 2, 0, 8), np.float32))] * 2
    for step, tokens in enumerate([[1, 2, 3, 4, 5], *([n % 50] for n in range(140))]):
        logits, ours = jitted(weights, np.array(tokens), ours)
        expected, theirs = llama(weights, np.array(tokens), theirs)
        np.testing.assert_allclose(logits, expected, atol=1e-4)
        assert bool(traces) == (step < 2)
        traces.clear()
    np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_prompts_of_new_lengths_and_at_new_positions(traces):
    weights, jitted = random_gpt2(1, 32, 50, 700), unscheduled(gpt2)
    ours, theirs = ([tuple(np.zeros((2, 2, 700, 16), np.float32))] for _ in "ab")
    calls = [(130, 0), (150, 0), (141, 0), (160, 141), (135, 301), (200, 436)]
    for (count, start), is_new in zip(calls, [1, 1, 0, 1, 0, 0]):
        tokens = rng.integers(50, size=count)
        expected = gpt2(weights, tokens, start, theirs)
        traces.clear()
        np.testing.assert_allclose(jitted(weights, tokens, start, ours), expected, atol=1e-4)
        assert jitted.program.has_bands and bool(traces) == is_new


def attend(cache, x, at):
    cache[0, at], cache[1, at] = x, -x
    weights = np.exp(cache[0, : at + 1] @ x / 20)
    return weights @ cache[1, : at + 1] / weights.sum()


def test_the_cache_is_not_copied(traces):
    cache, jitted = rng.normal(size=(2, 5000, 20)), unscheduled(attend)
    x = rng.normal(size=20)
    np.testing.assert_allclose(jitted(cache, x, np.int32(9)), attend(cache.copy(), x, 9))
    assert jitted.program.traced_plan.scratch_bytes < 1000
    for at in np.arange(10, 5000, 500, np.int32):
        np.testing.assert_allclose(jitted(cache, x, at), attend(cache.copy(), x, at))
    assert len(traces) == 2


def launches(x):
    """Enough of them for symbols to be worth it."""
    return (x - x.mean()) / x.max()


def shifting(x, n):
    old = x[n - 1].copy()
    x[n - 1] = launches(x[0])
    return x[: n + 1].sum(0) + old


SLICINGS = {
    "ends that are clamped": lambda x, n: launches(x[n - 9 : 2 * n] + 1),
    "steps": lambda x, n: launches(x[n // 3 :: 2, ::-1] + x[-n, None]),
    "a branch": lambda x, n: launches(x[:n] if n % 5 else x[n:] * n),
    "a view of the argument": lambda x, n: (launches(x[:n]), x[1:n].T),
    "a reshape": lambda x, n: launches(x[:n].T.reshape(-1, 2)).argmax(0),
    "a plain array of that length": lambda x, n: launches(x[:n].T * np.linspace(1, 2, n)),
    "new arrays": lambda x, n: launches(x[:n] * np.ones((n, 1)) + np.arange(n, 2 * n)[:, None]),
    "a write over what was read": shifting,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", SLICINGS)
def test_each_length_gives_what_numpy_does(name):
    function = SLICINGS[name]
    jitted = unscheduled(function)
    ours = rng.uniform(1, 2, (13, 4))
    theirs = ours.copy()
    for n in (6, 7, 8, 9, 10, 12, 11, 2, 7):
        try:
            expected = function(theirs, n)
        except ValueError:
            with pytest.raises(ValueError, match="zero-size"):
                jitted(ours, n)
            continue
        found = jitted(ours, n)
        for a, b in zip(*(x if type(x) is tuple else [x] for x in (found, expected)), strict=True):
            np.testing.assert_allclose(a, b, atol=1e-12, strict=True)
        np.testing.assert_allclose(ours, theirs)


def test_arrays_of_other_layouts_and_lengths_are_told_apart(traces):
    def function(x, y):
        return launches(x * len(x)) + y

    jitted = unscheduled(function)
    arrays = [(rng.random((n, 6)), rng.random((n, 6))) for n in (4, 5, 9, 30)]
    for count, (x, y) in enumerate([*arrays, (arrays[2][0], arrays[2][1][:1])]):
        np.testing.assert_allclose(jitted(x, y), function(x, y))
        assert len(traces) == min(count + 1, 2) + (count == 4)
        assert count > 3 or jitted.cache_info().misses == 1
    x, y = arrays[3]
    for other in (np.asfortranarray(x), x[::-1], x.astype(np.float32)):
        rounding = 8 * np.finfo(other.dtype).eps
        np.testing.assert_allclose(jitted(other, y), function(other, y), rtol=0, atol=rounding)
    with pytest.raises(ValueError, match="broadcast"):
        jitted(x[:7], y[:8])


def test_rows_are_looked_up():
    table, jitted = rng.random((9, 4, 5)), unscheduled(lambda table, rows: 2 * table[rows])
    for rows in (np.array([[8, -9], [0, 3]], np.int8), [1, 1, -2], np.array(4)):
        np.testing.assert_array_equal(jitted(table, rows), 2 * table[rows], strict=True)
    with pytest.raises(IndexError):
        jitted(table, [1, 9, 2])
