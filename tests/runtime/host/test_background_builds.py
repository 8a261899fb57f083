import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf
from polyfuse.program import planning
from polyfuse.runtime.host.programs import compile_program
from polyfuse.runtime.host.toolchain import BuildError


def test_a_thread_builds_after_the_main_one_has_ended(run_python):
    script = """
    import threading, numpy as np, polyfuse as pf

    def late():
        threading.main_thread().join()
        pair = pf.jit(lambda x: (x + 1, x[0] * 2), strict=True)(np.ones((3, 4)))
        print([float(each.sum()) for each in pair])

    threading.Thread(target=late).start()
    """
    result = run_python(script)
    assert result.stdout == "[24.0, 8.0]\n", result.stderr


def test_ctrl_c_is_not_taken_for_the_failure_of_the_build_that_it_ends(monkeypatch):
    def second_is_killed(generated):
        calls.append(generated)
        if len(calls) == 2:
            raise BuildError("")
        return compile_program(generated)

    def interrupted(planner):
        raise KeyboardInterrupt

    calls, x = [], np.arange(12.0).reshape(3, 4)
    monkeypatch.setenv("POLYFUSE_NO_CACHE", "1")
    monkeypatch.setattr("polyfuse.runtime.host.device.compile_program", second_is_killed)
    jitted = pf.jit(lambda x: (x - 1, x[0] * 3), device="host", strict=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(planning._Planner, "_finished", interrupted)
        jitted(x)
    assert_array_equal(jitted(x)[1], x[0] * 3)
