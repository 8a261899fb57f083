"""Runs one seed of one generator, and reduces its script if it fails."""

import random
import traceback
import warnings
from collections import Counter

import numpy as np

from tests.property.generators import arithmetic, control, foreign, large, state, values
from tests.property.harness import TALLY, Fault, Refused
from tests.property.paths import counting_paths

HEADER = "from tests.property.harness import *"


def sequences(rng, compiled=False):
    """Transforms of affine kernels, with each verdict against brute force."""
    return [
        "from tests.property.sequences import run_sequence\n"
        f"script = run_sequence({rng.randrange(10**9)}, verdicts := Counter(), {compiled=})\n"
        "TALLY.update(verdict for _, verdict in verdicts.elements())\n"
        "require(script is None, 'disagreement', script)"
    ]


def built_sequences(rng):
    """The same, and the last kernel runs on the device."""
    return sequences(rng, compiled=True)


def schedules(rng):
    """The same kernels under the automatic rules, on the device."""
    return [
        "from tests.property.schedules import check_schedule\n"
        f"lines = check_schedule({rng.randrange(10**9)}, {rng.choice(['cpu', 'cpu', 'gpu'])!r})\n"
        "TALLY.update(line.split('(')[0] for line in lines)"
    ]


MIX = {
    values.moves: 7600,
    values.totals: 5000,
    values.options: 200,
    foreign.typos: 1200,
    foreign.scripts: 800,
    foreign.declarations: 400,
    sequences: 2400,
    state.state: 600,
    control.control: 300,
    control.nests: 300,
    state.tensors: 30,
    values.built_moves: 450,
    values.built_totals: 120,
    arithmetic.arithmetic: 120,
    arithmetic.traced: 60,
    arithmetic.functions: 40,
    arithmetic.scalars: 30,
    large.stencils: 30,
    large.products: 20,
    large.work_item_products: 10,
    large.reductions: 50,
    large.shared_scalars: 15,
    large.partly_written: 20,
    large.atomics: 15,
    large.scans: 40,
    large.scatters: 30,
    large.effort: 20,
    built_sequences: 100,
    schedules: 70,
}
"""Each generator's share of 20,000 seeds. Those that build for the device get few."""
GENERATORS = {generator.__name__: generator for generator in MIX}


def script_for(name, seed):
    """The parts of a script. It raises `Fault` where polyfuse is wrong."""
    return GENERATORS[name](random.Random(f"{name} {seed}"))


def run_script(parts):
    """The fault, if any, and the tally."""
    TALLY.clear()
    with warnings.catch_warnings(), np.errstate(all="ignore"), counting_paths():
        # Random kernels draw every advisory warning, such as that a step had no effect.
        warnings.simplefilter("ignore")
        try:
            exec("\n".join([HEADER, *parts]), {"__name__": "script"})
        except Refused as refusal:
            TALLY[f"{refusal} refused"] += 1
        except Fault as fault:
            return fault, Counter(TALLY)
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1].name
            trace = "".join(traceback.format_exception(error, limit=-3))
            return Fault(f"{type(error).__name__} in {place}", trace[-1200:]), Counter(TALLY)
    return None, Counter(TALLY)


def reduced(parts, fault):
    """The script and its fault, less each run of parts that this kind of fault doesn't need."""
    for length in (8, 4, 2, 1):
        for start in reversed(range(0, len(parts), length)):
            fewer = parts[:start] + parts[start + length :]
            again, _ = run_script(fewer)
            if again is not None and again.kind == fault.kind:
                parts, fault = fewer, again
    return parts, fault


def reproducer(parts, fault):
    return "\n".join([HEADER, *parts, *(f"# {line}" for line in str(fault).splitlines())])
