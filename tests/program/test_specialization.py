"""Where the pass packs, what it builds, and how often it works."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.program import flow, program, rewriting, steps
from polyfuse.runtime.devices import get_device
from polyfuse.schedule.cpu.contraction import register_tile
from tests.program.kernels import DOUBLE, LAYER, MATRIX, TILES, chain, kinds

COLUMNS = "{[i,j] -> [j, i]}"


def integers(*shape):
    """Small ones, so that sums in any order are exact."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(np.float32)


def log_calls(monkeypatch, owner, name, log):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: log.append(name) or original(*args))


def test_one_analysis_and_one_batch_of_queries_before_any_rewriting(resolver, monkeypatch):
    log = []
    log_calls(monkeypatch, flow.Flow, "__init__", log)
    log_calls(monkeypatch, program, "specialize", log)
    log_calls(monkeypatch, rewriting, "with_layouts", log)
    resolver("cpu", lambda role, dtype, target: log.append(role) or TILES)
    calls = chain(DOUBLE, 20)
    roles = {call.arguments["x"]: "left" for call in calls} | {"y": "result"}
    doubling = pf.Program(calls, roles=roles)
    for shape in itertools.product([0, 1, 2, 3, 4], [0, 1, 3, 4, 5]):
        assert_array_equal(doubling(x=integers(*shape)), 2**20 * integers(*shape), strict=True)
    assert log[:2] == ["__init__", "specialize"] and log[4:] == ["with_layouts"]
    assert sorted(log[2:4]) == ["left", "result"]
    plan = doubling.plan(x=integers(5, 5))
    assert kinds(plan) == f"pack {'call ' * 20}unpack" and len(plan.variants) == 3


def test_one_variant_for_each_tuple_of_layouts(resolver):
    resolver("cpu", lambda role, dtype, target: TILES)
    # Plain and plain, plain and tiled, tiled and tiled twice, tiled and plain, plain and plain.
    doubling = pf.Program(chain(DOUBLE, 6), roles={"t2": "left", "t3": "right", "t4": "left"})
    plan = doubling.plan(x=integers(5, 5))
    assert kinds(plan) == "call call call call call call" and len(plan.variants) == 4
    assert_array_equal(doubling(x=integers(5, 5)), 64 * integers(5, 5))
    assert doubling.plan(x=integers(7, 2)).variants == plan.variants


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        (TILES, "pack call transfer call unpack"),
        (COLUMNS, "pack call transfer repack call unpack"),
        (None, "pack call transfer unpack call"),
    ],
)
def test_each_device_has_its_own_layout(resolver, elsewhere, layout, expected):
    resolver("cpu", lambda role, dtype, target: TILES)
    resolver(elsewhere, lambda role, dtype, target: layout)
    roles = dict.fromkeys(["x", "t1", "y"], "left")
    doubling = pf.Program(chain(DOUBLE, 2, [None, elsewhere]), roles=roles)
    assert kinds(doubling.plan(x=integers(4, 5))) == expected
    assert_array_equal(doubling(x=integers(4, 5)), 4 * integers(4, 5))


def test_an_index_from_data_is_still_checked_against_the_unpadded_shape(resolver):
    resolver("cpu", lambda role, dtype, target: TILES)
    gather = pf.Program([pf.make_kernel(MATRIX, "y[i,j] = x[ix[i],j]")], roles={"x": "left"})
    assert kinds(gather.plan(x=integers(4, 5), ix=[3])) == "check call"
    with pytest.raises(pf.ArgumentError, match="ix"):
        gather(x=integers(4, 5), ix=[4])


def layers(count, **options):
    calls = chain(LAYER, count)
    calls = [pf.Call(LAYER, c.arguments, w=f"w{n}", b=f"b{n}") for n, c in enumerate(calls)]
    return pf.Program(calls, **options)


def weights(widths):
    found = {}
    for n, (fan_in, fan_out) in enumerate(itertools.pairwise(widths)):
        found |= {f"w{n}": integers(fan_in, fan_out), f"b{n}": integers(fan_out)}
    return found


def through(x, parameters):
    for n in range(len(parameters) // 2):
        x = np.maximum(x @ parameters[f"w{n}"] + parameters[f"b{n}"], 0)
    return x


def test_a_chain_of_products_stays_packed_at_every_size_around_a_tile():
    network, variants = layers(3), set()
    rows, columns = register_tile(get_device().target, np.float32)
    for m, n in itertools.product(*([0, 1, t - 1, t, t + 1] for t in (rows, columns))):
        parameters = weights([n + 2, n, 2 * n + 1, n])
        arguments = {name: pf.constant(value) for name, value in parameters.items()}
        arguments["x"] = integers(m, n + 2)
        assert_array_equal(network(**arguments), through(arguments["x"], parameters), strict=True)
        plan = network.plan(**arguments)
        variants.update(plan.variants)
    assert kinds(plan) == "constant call constant call constant call"
    assert all(name + "{[i, j] -> [" in str(plan) for name in ("t1", "t2"))
    # One packs weights. The first layer reads a plain array, and the last writes one.
    assert len(variants) == 4
    assert pf.explain(plan.variants[2].kernel).count("in place") == 2


def test_constants_are_packed_once_and_never_stale(monkeypatch):
    log = []
    log_calls(monkeypatch, steps.ConstantStep, "_make", log)
    parameters = weights([5, 17, 3])
    network, expected = layers(2, constants=parameters), through(integers(9, 5), parameters)
    assert network.inputs == ("x",)
    for rows in (9, 4, 9):
        assert_array_equal(network(x=integers(9, 5)[:rows]), expected[:rows])
        parameters["w0"] += 1
    assert len(log) == 2
    with pytest.raises(pf.ArgumentError, match="'w0' is a constant"):
        network(x=integers(9, 5), w0=parameters["w0"])


def test_a_vector_times_a_constant_is_one_launch_on_the_panels_of_a_batch():
    layer = pf.jit(lambda x, w, b: np.maximum(x @ w + b, 0))
    for depth, columns in [(37, 300), (20, 3), (5, 256)]:
        x, w, b = integers(1, depth), integers(depth, columns), integers(columns)
        assert_array_equal(layer(x, pf.constant(w), b), np.maximum(x @ w + b, 0), strict=True)
    width = register_tile(get_device().target, np.float32)[1]
    assert f"w{{[i, j] -> [j // {width}, i, j % {width}]}}" in str(layer.program.traced_plan)
    (variant,) = layer.variants
    assert len(variant.generated.schedule) == 1 and "load_indexed" not in variant.source


def test_a_vector_times_a_constant_with_a_reduction_after_it():
    x, w = integers(37), integers(37, 150)
    assert pf.jit(lambda x, w: (x @ w).max())(x, pf.constant(w)) == (x @ w).max()


def test_a_long_and_narrow_constant_is_not_padded():
    product = pf.jit(lambda x, w: x @ w)
    x, w = integers(200_000), integers(200_000, 2)
    assert_array_equal(product(x, pf.constant(w)), x @ w, strict=True)
    assert "//" not in str(product.program.traced_plan)
