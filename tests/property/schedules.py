"""Random kernels under the automatic rules, against the interpreter."""

import random
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import polyfuse as pf
from polyfuse.analysis.inputs import random_arguments
from polyfuse.analysis.interpreter import interpret
from polyfuse.schedule import DEFAULT_RULES
from tests.property.kernels import random_program
from tests.property.sequences import Sequence, sizes_for

LARGER_SIZES = [(11, 9), (19, 21)]


def with_small_tiles(rule):
    """Each parameter at its least, so that small sizes have several tiles."""
    numeric = {n: v for n, v in rule.parameters.items() if all(type(x) is int for x in v)}
    return type(rule)(**{name: min(values) for name, values in numeric.items()})


def check_schedule(seed, target):
    """Returns the lines that say which rules applied. Unsigned numbers wrap, and so stay exact."""
    rng = random.Random(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pf.PolyfuseWarning)
        program = random_program(rng)
        while not Sequence(program, Counter()).is_well_defined():
            program = random_program(rng)
        kernel, dtype = program.kernel(), np.uint64 if "sum" in program.source() else np.uint32
        rules = list(map(with_small_tiles, DEFAULT_RULES)) if seed % 2 else None
        scheduled = pf.autoschedule(kernel, target, rules)
        function, names = pf.compile(scheduled), [arg.name for arg in kernel.entry.args]
        for sizes in sizes_for(kernel.nest, LARGER_SIZES):
            arguments = random_arguments(kernel, sizes, placeholder=dtype, names=names)
            wanted = interpret(kernel, **arguments)
            function(**arguments)
            for name, values in wanted.items():
                assert np.array_equal(arguments[name], values), f"{name} at {sizes}\n{scheduled}"
        with tempfile.TemporaryDirectory() as folder:
            scheduled.steps.save(Path(folder, "steps.json"))
            assert pf.replay(kernel, Path(folder, "steps.json")) == scheduled
    return [line.strip() for line in pf.explain(scheduled).splitlines() if " applied" in line]
