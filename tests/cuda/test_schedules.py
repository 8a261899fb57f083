"""What the GPU rules make, as CUDA."""

import re

import pytest

import polyfuse as pf
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Signature
from polyfuse.target import NAMED_TARGETS
from tests.cuda import nvrtc
from tests.schedule.gpu_kernels import KERNELS, scheduled


@pytest.mark.parametrize("name", KERNELS)
def test_it_compiles_and_gives_the_right_numbers(request, cupy, name):
    if "machine" in request.fixturenames:
        request.getfixturevalue("ampere_too")
    KERNELS[name].check(pf.compile(scheduled(name))(**KERNELS[name].inputs()))


@pytest.mark.parametrize(
    ("architecture", "wide_indices"), [("sm_80", False), ("sm_90", False), ("sm_90", True)]
)
def test_the_matmul_stays_in_registers_and_moves_whole_vectors(architecture, wide_indices):
    signature = Signature(wide_indices=wide_indices)
    source = generate(scheduled("matmul"), signature, NAMED_TARGETS["cuda"]).source
    ptx, log = nvrtc.compile_for(architecture, source)
    assert set(nvrtc.stack_bytes(log).values()) == {(0, 0, 0)}
    assert wide_indices or int(re.search(r"Used (\d+) registers", log)[1]) <= 128
    wide = set(re.findall(r"\b((?:ld|st)\.\S+)\.v4\.", ptx))
    assert wide >= {"ld.global.nc", "ld.shared", "st.global"}


def test_a_spill_would_show():
    source = pf.generate_code(scheduled("matmul"), target="cuda")
    _, log = nvrtc.compile_for(
        "sm_90", re.sub(r"__launch_bounds__\(.*\)", "__maxnreg__(32)", source)
    )
    assert all(stores > 0 for _, stores, _ in nvrtc.stack_bytes(log).values())
