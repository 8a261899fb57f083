"""The process stays the user's: its threads, its forks, its signals and its cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import polyfuse as pf
from polyfuse.runtime.host import cpu

START = """
    import os, signal, threading, time
    import numpy as np, polyfuse as pf

    run, x = pf.jit(lambda x: np.sqrt(x * x).sum(-1)), np.ones((2000, 2000))
"""


def test_threads_call_at_once():
    run = pf.jit(lambda x: (x - x.min(0)).sum(1))
    arrays = [np.arange(n, n + 200_000.0).reshape(400, 500) % 97 for n in range(8)]

    def agrees(x):
        wanted = (x - x.min(0)).sum(1)
        return all(np.array_equal(run(x), wanted) for _ in range(50))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, arrays))


def test_a_forked_child_calls_and_compiles(run_python):
    script = """
    for _ in range(5):
        run(x)
    if (child := os.fork()) == 0:
        os._exit(int(run(x)[0] != 2000 or pf.jit(lambda x: x + 7)(x)[0, 0] != 8))
    assert os.waitpid(child, 0)[1] == 0 and run(x)[0] == 2000
    """
    run_python(START + script)


def test_no_signal_handler_is_replaced(run_python):
    script = """
    def handled():
        return [line for line in open("/proc/self/status") if line.startswith(("SigCgt", "SigIgn"))]

    # glibc takes two signals of its own when the first thread starts.
    threading.Thread(target=int).start()
    before = handled()
    for _ in range(5):
        run(x)
    assert handled() == before
    """
    run_python(START + script)


def test_ctrl_c_ends_a_launch_that_would_take_years(run_python):
    script = """
    text = "for t \\n y[0] = sqrt(y[0] + t) \\n end"
    endless = pf.compile(pf.make_kernel("{[t]: 0<=t<n}", text))
    endless(y=np.ones(1), n=3)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        endless(y=np.ones(1), n=10**17)
    except KeyboardInterrupt:
        print(run(x)[0])
    """
    assert run_python(START + script).stdout == "2000.0\n"


@pytest.mark.parametrize("count", [1, 3])
def test_the_number_of_threads_can_be_set(run_python, count):
    script = """
    for _ in range(5):
        assert run(x)[-1] == 2000
    time.sleep(0.2)
    names = [open(f"/proc/self/task/{n}/comm").read() for n in os.listdir("/proc/self/task")]
    print(names.count("polyfuse\\n") + 1)
    """
    assert int(run_python(START + script, POLYFUSE_NUM_THREADS=count).stdout) == count


def test_the_count_follows_the_limits_of_the_process(monkeypatch, tmp_path):
    monkeypatch.delenv("POLYFUSE_NUM_THREADS", raising=False)
    monkeypatch.setattr(cpu, "_OPENMP_LIMIT", "")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(cpu, "_control_groups", lambda: [tmp_path])
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert cpu.thread_count() == 16
    (tmp_path / "cpu.max").write_text("250000 100000\n")
    assert cpu.thread_count() == 3
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # As starting a local Dask cluster does.
    assert cpu.thread_count() == 3
    monkeypatch.setattr(cpu, "_OPENMP_LIMIT", "2")
    assert cpu.thread_count() == 2
    monkeypatch.setenv("POLYFUSE_NUM_THREADS", "many")
    with pytest.raises(pf.DeviceError, match="POLYFUSE_NUM_THREADS='many'"):
        cpu.thread_count()


def test_the_groups_above_a_process_limit_it_too(tmp_path):
    (tmp_path / "cgroup").write_text("3:memory:/other\n0::/a/b\n")
    found = list(cpu._control_groups(tmp_path / "cgroup"))
    assert found == [Path("/sys/fs/cgroup", name) for name in ("a/b", "a", "")]


def test_it_needs_no_compiler_no_opencl_and_no_usable_cache(run_python, tmp_path):
    (tmp_path / "file").touch()
    script = START + "    import pyopencl; pyopencl.get_platforms = None; print(run(x)[0])"
    result = run_python(script, PATH=tmp_path, POLYFUSE_CACHE_DIR=tmp_path / "file/cache")
    assert result.stdout == "2000.0\n"


def test_large_outputs_take_no_page_faults(run_python):
    script = """
    import resource
    double = pf.jit(lambda x: 2 * x)
    x = x[:1000]
    for _ in range(5):
        y = double(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(20):
        y = double(x)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    assert int(run_python(START + script).stdout) < 20
