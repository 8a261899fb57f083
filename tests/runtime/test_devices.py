import shutil

import numpy as np
import pyopencl as cl
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device, list_devices


@pytest.fixture(autouse=True)
def _no_device_settings(monkeypatch):
    monkeypatch.delenv("POLYFUSE_DEVICE", raising=False)
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)


def test_every_way_to_name_a_device():
    device = get_device("cpu")
    number = next(n for n, each in list_devices().items() if each == device.cl_device)
    platform = device.cl_device.platform.name
    for spec in ("cpu", number, number[0], device.name.upper(), f"{platform}:{number[2:]}"):
        assert get_device(spec) is device
    assert get_device(device.queue) is get_device(device.cl_device) is device
    own = cl.CommandQueue(device.context)
    assert get_device(own).queue is own


def test_the_argument_wins_over_polyfuse_device_which_wins_over_pyopencl_ctx(monkeypatch):
    monkeypatch.setenv("PYOPENCL_CTX", "9:9")
    with pytest.raises(pf.DeviceError, match="No device matches PYOPENCL_CTX='9:9'.* 0:0"):
        get_device()
    monkeypatch.setenv("POLYFUSE_DEVICE", "abacus")
    with pytest.raises(pf.DeviceError, match="No device matches POLYFUSE_DEVICE='abacus'"):
        get_device()
    assert get_device("cpu").target.kind == "cpu"


def test_without_a_device_code_is_generated_and_a_call_says_what_to_install(run_python):
    result = run_python(
        """
        import numpy as np, polyfuse as pf, pyopencl as cl

        cl.get_platforms = list
        kernel = pf.add_dtypes(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i]"), {"x": float})
        print(pf.generate_code(kernel))
        assert pf.compile(kernel)(x=np.ones(1)) == 1
        pf.compile(pf.split_iname(kernel, "i", 2, inner_tag="l.0"))(x=np.ones(1))
        """,
        check=False,
    )
    assert "__kernel" in result.stdout
    assert "DeviceError: No OpenCL device" in result.stderr
    assert "apt install pocl-opencl-icd" in result.stderr


def test_without_a_linker_a_call_says_what_to_install(monkeypatch, tmp_path):
    if not get_device("cpu").is_pocl:
        pytest.skip("only PoCL runs a linker")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("ld") is None
    with pytest.raises(pf.DeviceError, match="Install binutils"):
        pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "unlinked[i] = i"), "cpu")(n=1)
    assert pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "unlinked[i] = i"))(n=1) == 0


def test_a_build_failure_is_short():
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = i", preambles=[("bad", "#error no luck")])
    with pytest.raises(pf.DeviceError, match="no luck") as caught:
        pf.compile(kernel)(n=1)
    assert len(str(caught.value).splitlines()) <= 4


def test_a_group_that_is_too_large_is_refused():
    kernel = pf.tag_inames(pf.make_kernel("{[i]: 0<=i<100000}", "y[i] = x[i]"), {"i": "l.0"})
    with pytest.raises(pf.PolyfuseError, match="100,?000"):
        pf.compile(kernel)(x=np.ones(100_000))


def test_a_forked_process_gets_an_error_instead_of_hanging(run_python):
    result = run_python(
        """
        import os, polyfuse as pf

        run = pf.compile(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = i"), device="cpu")
        if os.fork() == 0:
            try:
                run(n=3)
            except pf.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
        """
    )
    assert "spawn" in result.stdout


@pytest.mark.parametrize("refusal", ["", "1"])
def test_each_worker_gets_a_core_unless_the_user_declines(run_python, refusal):
    script = """
        import os
        from polyfuse.runtime.devices import get_device
        everywhere, before = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
        is_fit = get_device("cpu").target.cores == len(everywhere)
        masks = [os.sched_getaffinity(int(t)) for t in set(os.listdir("/proc/self/task")) - before]
        if is_fit and not os.environ["POLYFUSE_NO_PINNING"]:
            assert sorted(map(list, masks)) == [[core] for core in sorted(everywhere)]
        else:
            assert all(mask == everywhere for mask in masks)
        assert os.sched_getaffinity(0) == everywhere
    """
    run_python(script, POLYFUSE_NO_PINNING=refusal)
