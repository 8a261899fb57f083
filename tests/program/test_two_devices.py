"""Programs on two real OpenCL devices, which a process must be started with."""

import shutil
from pathlib import Path

SYSTEM_DRIVERS = Path("/etc/OpenCL/vendors")
SCRIPT = """
    import numpy as np, polyfuse as pf
    from polyfuse.runtime.devices import get_device
    from tests.program.kernels import DOUBLE, chain, kinds

    first, second = {devices}
    assert get_device(first).cl_device != get_device(second).cl_device
    pf.register_resolver(first, lambda *_: "{{[i,j] -> [floor(j/4), i, j mod 4]}}")
    pf.register_resolver(second, lambda *_: "{{[i,j] -> [j, i]}}")
    x = np.arange(35, dtype=np.float32).reshape(5, 7)
    program = pf.Program(chain(DOUBLE, 3, [first, second, second]), roles={{"t1": "left"}})
    assert kinds(program.plan(x=x)) == "call transfer repack call call"
    np.testing.assert_array_equal(program(x=x), 8 * x)

    program = pf.Program(chain(DOUBLE, 2, [second, first]), constants={{"x": x}})
    for _ in range(2):
        np.testing.assert_array_equal(program(), 4 * x)
    print(kinds(program.plan()))
"""


def test_two_pocl_devices(run_python):
    script = SCRIPT.format(devices=("pocl:0", "pocl:1"))
    assert run_python(script, POCL_DEVICES="pthread pthread").stdout == "call transfer call\n"


def test_pocl_and_oclgrind(run_python, oclgrind, tmp_path):
    # OCL_ICD_VENDORS hides the system's drivers, though not one that came with PyOpenCL.
    for driver in (*Path(oclgrind["OCL_ICD_VENDORS"]).iterdir(), *SYSTEM_DRIVERS.glob("pocl*")):
        shutil.copy(driver, tmp_path)
    environment = oclgrind | {"OCL_ICD_VENDORS": tmp_path}
    result = run_python(SCRIPT.format(devices=("pocl", "oclgrind")), **environment)
    assert (result.stdout, result.stderr) == ("constant call transfer call\n", "")
