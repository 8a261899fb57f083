"""A quick seeded share of `python -m tests.property`."""

import pytest

from tests.property.seeds import GENERATORS, MIX, reproducer, run_script, script_for

TESTED_ELSEWHERE = {"sequences", "built_sequences", "schedules"}


@pytest.mark.parametrize("name", sorted(GENERATORS.keys() - TESTED_ELSEWHERE))
def test_a_generator_finds_no_fault(name):
    if name == "tensors":
        pytest.importorskip("torch")
    checks = 0
    for seed in range(max(MIX[GENERATORS[name]] // 60, 1)):
        script = script_for(name, seed)
        fault, tally = run_script(script)
        assert fault is None, reproducer(script, fault)
        checks += tally.total()
    assert checks
