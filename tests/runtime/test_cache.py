import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.runtime import cache, variants
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.opencl.device import OpenCLDevice
from polyfuse.runtime.requirements import Requirements

X = np.arange(3.0)
SCRIPT = """
    import numpy as np, polyfuse as pf

    kernel = pf.make_kernel(
        "{[i,j]: 0<=i<n and 0<=j<m}", ["y[i] = alpha*sum(j, a[i,j]) + b[i]", "z[i] = y[i] + b[i]"]
    )
    print(*pf.jit(kernel)(a=np.ones((2, 3))[::-1], b=np.ones(2), alpha=2))
"""


pytestmark = pytest.mark.usefixtures("launcher")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("POLYFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def twice(text="y[i] = 2*x[i]", **options):
    return pf.make_kernel("{[i]: 0<=i<n}", text, **options)


def test_a_warm_call_analyses_generates_and_builds_nothing(monkeypatch):
    cold = pf.jit(twice())
    cold(x=X)
    monkeypatch.setattr(variants, "schedule_and_generate", None)
    monkeypatch.setattr(Requirements, "of", None)
    monkeypatch.setattr(type(get_device()), "build", None)
    warm = pf.jit(twice())
    assert_array_equal(warm(x=X), 2 * X)
    before, after = cold.variant(x=X), warm.variant(x=X)
    assert (after.source, str(after.kernel)) == (before.source, str(before.kernel))
    assert str(after.kernel.steps) == str(before.kernel.steps) != ""


def test_processes_share_entries_whatever_their_hash_seed(run_python):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda seed: run_python(SCRIPT, PYTHONHASHSEED=seed), [1, 2]))
    results.append(run_python(SCRIPT, PYTHONHASHSEED=3, POLYFUSE_ABORT_ON_CACHE_MISS=1))
    assert {(result.stdout, result.stderr) for result in results} == {("[7. 7.] [8. 8.]\n", "")}
    assert cache.usage()[0] == 1


@pytest.mark.parametrize("switch", ["POLYFUSE_ABORT_ON_CACHE_MISS", "LOOPY_ABORT_ON_CACHE_MISS"])
def test_whatever_changes_the_code_is_a_miss(monkeypatch, switch):
    pf.compile(twice())(x=X)
    monkeypatch.setenv(switch, "1")
    assert_array_equal(pf.compile(twice())(x=np.ones(9)), np.full(9, 2))
    other_driver, narrower = (
        OpenCLDevice(get_device("cpu").queue),
        OpenCLDevice(get_device("cpu").queue),
    )
    other_driver.identity = (*other_driver.identity[:-1], "another driver")
    narrower.target = dataclasses.replace(narrower.target, vector_bytes=8)
    for run, x in [
        (pf.compile(twice("y[i] = 3*x[i]")), X),
        (pf.compile(twice("y[i] = 2.0*x[i]")), X),
        (pf.compile(twice(assumptions="n >= 1")), X),
        (pf.compile(pf.split_iname(twice(), "i", 2)), X),
        (pf.compile(twice()), X.astype(np.float32)),
        (pf.compile(twice()), X[::-1]),
        (pf.compile(twice(), check_bounds=False), X),
        (pf.compile(twice(), other_driver), X),
        (pf.compile(twice(), narrower), X),
        (pf.jit(twice()), X),
    ]:
        with pytest.raises(pf.CacheMissError, match=switch):
            run(x=x)
    monkeypatch.setattr(cache, "_SOFTWARE", ("another version",))
    with pytest.raises(pf.CacheMissError):
        pf.compile(twice())(x=X)


@pytest.mark.parametrize("switch", ["POLYFUSE_NO_CACHE", "LOOPY_NO_CACHE", "CG_NO_CACHE"])
def test_the_environment_turns_it_off(monkeypatch, folder, switch):
    monkeypatch.setenv(switch, "1")
    pf.compile(twice())(x=X)
    assert not folder.exists()
    monkeypatch.setenv(switch, "0")
    assert cache.is_enabled()


def test_code_turns_it_off_and_on(folder):
    with pf.CacheMode(False):
        pf.compile(twice())(x=X)
        assert not folder.exists()
        pf.set_caching_enabled(True)
        assert cache.is_enabled()
        pf.set_caching_enabled(False)
    assert cache.is_enabled()


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:-9] + bytes(9)],
    ids=["emptied", "truncated", "overwritten"],
)
def test_a_damaged_entry_costs_one_warning_and_a_rebuild(folder, damage):
    pf.compile(twice())(x=X)
    (entry,) = folder.glob(f"*{cache._ENTRY}")
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(pf.PolyfuseWarning, match="Rebuilding"):
        assert_array_equal(pf.compile(twice())(x=X), 2 * X)
    assert_array_equal(pf.compile(twice())(x=X), 2 * X)


def test_a_binary_that_the_driver_refuses_is_rebuilt(folder):
    pf.compile(twice())(x=X)
    (entry,) = folder.glob(f"*{cache._ENTRY}")
    cache.store(entry.stem, dataclasses.replace(cache.load(entry.stem), binary=b"no binary" * 9))
    with pytest.warns(pf.PolyfuseWarning, match="refuses a cached binary"):
        assert_array_equal(pf.compile(twice())(x=X), 2 * X)


def test_a_folder_that_cannot_be_written_costs_one_warning(folder):
    folder.write_text("A file blocks even root, which permissions would not.")
    with pytest.warns(pf.PolyfuseWarning, match="Can't write to the cache") as caught:
        assert_array_equal(pf.compile(twice())(x=X), 2 * X)
    assert [each.category for each in caught].count(pf.PolyfuseWarning) == 1


def test_the_least_recently_used_entries_make_room(monkeypatch, folder):
    monkeypatch.setenv("POLYFUSE_CACHE_MAX_MB", "1")
    keys = [cache.key_for(number) for number in range(4)]
    for age, key in enumerate(keys[:3]):
        cache.store(key, bytes(300_000))
        os.utime(folder / f"{key}.kernel", (age, age))
    assert cache.load(keys[0])
    cache.store(keys[3], bytes(300_000))
    assert [cache.load(key) is not None for key in keys] == [True, False, True, True]


def test_clearing_spares_other_files(folder):
    cache.store(cache.key_for(0), "entry")
    (folder / "mine.kernel").write_text("")
    cache.clear()
    assert [path.name for path in folder.iterdir()] == ["mine.kernel"]


def test_a_kernel_whose_source_depends_on_the_users_python_is_not_stored():
    def preamble(info):
        yield "note", "// from a generator"

    run = pf.compile(twice(preamble_generators=[preamble]))
    assert_array_equal(run(x=X), 2 * X)
    assert "// from a generator" in run.variant(x=X).source
    assert cache.usage() == (0, 0)


def test_a_cache_that_small_calls_filled_serves_tall_arrays(monkeypatch):
    def gram(x):
        return x.T @ x, x.sum(1)

    pf.jit(gram)(np.ones((9, 100), np.float32))
    monkeypatch.setenv("POLYFUSE_ABORT_ON_CACHE_MISS", "1")
    for columns in (3, 100):
        x = np.ones((40_000, columns), np.float32)
        for found, expected in zip(pf.jit(gram)(x), gram(x)):
            assert_array_equal(found, expected)
