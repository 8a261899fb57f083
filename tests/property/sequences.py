"""Random transform sequences on random kernels: polyfuse's verdicts against brute force."""

import random
import traceback
import warnings
from collections import Counter
from dataclasses import replace

import numpy as np

import polyfuse as pf
from polyfuse.analysis.enumeration import integer_function
from polyfuse.analysis.inputs import random_arguments
from polyfuse.analysis.interpreter import interpret
from polyfuse.ir import regions, tags
from tests.property.brute_force import SymbolicMachine, Terms, difference, with_labelled_copies
from tests.property.kernels import random_program
from tests.property.steps import random_step

SIZES = [(1, 1), (2, 2), (3, 1), (0, 2), (2, 0), (2, 5), (5, 3), (6, 6)]
MAX_STEPS, MAX_LOOP_DEPTH = 5, 6


class Disagreement(Exception):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def sizes_for(nest, extra=()):
    assumed = integer_function(regions.to_condition(nest.assumptions))
    return [{"n": n, "m": m} for n, m in (*extra, *SIZES) if assumed({"n": n, "m": m})]


def fault(before, after, extra=(), *, strict=False):
    """What goes wrong on the second machine, at the first sizes where anything does."""
    for sizes in sizes_for(after.nest, extra):
        old, new = (machine.run(tuple(sizes.items())) for machine in (before, after))
        if found := difference(old, new, strict=strict):
            return f"at {sizes}, {found}"
    return None


class Sequence:
    """A kernel, and the steps that were accepted so far."""

    def __init__(self, program, tally):
        self.original = self.kernel = program.kernel()
        self.steps, self.tally, self._terms = [], tally, Terms()
        self._machine = SymbolicMachine(self.kernel.nest, self._terms)
        self._dtype = np.uint64 if "sum" in program.source() else np.uint32

    def is_well_defined(self):
        runs = (self._machine.run(tuple(sizes.items())) for sizes in sizes_for(self.kernel.nest))
        has_work = self.kernel.nest.outputs and self.kernel.inames
        return has_work and not any(any(run.reads_unset.values()) or run.faults for run in runs)

    def attempt(self, step):
        """Apply the step if it is legal, and compare polyfuse's verdict with brute force."""
        try:
            with pf.unchecked():
                candidate = step(self.kernel)
        except (pf.TransformError, pf.LimitError):
            self.tally[step.name, "inapplicable"] += 1
            return
        try:
            result = step(self.kernel)
        except pf.LimitError:
            self.tally[step.name, "past the limit on effort"] += 1
            return
        except pf.IllegalTransform as refusal:
            self.tally[step.name, self._confirm(refusal, step, candidate)] += 1
            return
        machine = SymbolicMachine(result.nest, self._terms)
        if found := fault(self._machine, machine):
            raise Disagreement("accepted an illegal step", f"{found}\n{result}")
        if result.steps[-1].evidence != "proved":
            raise Disagreement("did not prove an affine step", f"\n{result}")
        self.tally[step.name, "accepted"] += 1
        self.kernel, self._machine = result, machine
        self.steps.append(step)

    def _confirm(self, refusal, step, candidate):
        example = dict(refusal.counterexample.sizes) if refusal.counterexample else {}
        extra = [(example.get("n", k), example.get("m", k)) for k in (1, 4) if example]
        if self._is_wrong(self._machine, candidate, extra):
            return "refused"
        # A copy must be right before its loops are tagged, too.
        step = replace(step, kwargs={k: v for k, v in step.kwargs.items() if k != "default_tag"})
        # The checker keeps the dependences of the copies that earlier steps made, like any others.
        labelled = with_labelled_copies(self.kernel)
        with pf.unchecked():
            if self._is_wrong(SymbolicMachine(labelled.nest, self._terms), step(labelled), extra):
                return "refused for a copy's dependence"
        raise Disagreement("refused a legal step", f"{refusal}\n{candidate}")

    def _is_wrong(self, before, candidate, extra):
        candidates = [candidate]
        if any(map(tags.is_ilp, candidate.nest.tags.values())):
            # An ilp loop must be independent where it stands, before it moves innermost.
            place = {name: number for number, name in enumerate(self.kernel.inames)}

            def old_place(iname):
                return place.get(iname, place.get(iname.rpartition("_")[0], len(place)))

            candidates.append(
                candidate.with_entry(candidate.entry, sorted(candidate.inames, key=old_place))
            )
        machines = (SymbolicMachine(each.nest, self._terms) for each in candidates)
        return any(fault(before, after, extra, strict=True) for after in machines)

    def compare_results(self, *, compiled):
        """Run the first and the last kernel on numbers. Unsigned ones wrap, and so stay exact."""
        function = pf.compile(self.kernel) if compiled else None
        for sizes in sizes_for(self.kernel.nest, [(11, 9)] * compiled)[:: 1 if compiled else 3]:
            names = [arg.name for arg in self.original.entry.args]
            arguments = random_arguments(self.original, sizes, placeholder=self._dtype, names=names)
            wanted = interpret(self.original, **arguments)
            if compiled:
                function(**arguments)
            found = arguments if compiled else interpret(self.kernel, **arguments)
            for name in (name for name in wanted if not np.array_equal(found[name], wanted[name])):
                kind = "wrong compiled result" if compiled else "wrong interpreted result"
                raise Disagreement(kind, f"{name!r} at {sizes}\n{self.kernel}")
        self.tally["results", "compiled" if compiled else "interpreted"] += 1


def as_disagreement(error):
    if isinstance(error, Disagreement):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    trace = "".join(traceback.format_exception(error, limit=-4))
    return Disagreement(f"{type(error).__name__} in {place.name}", trace[-1500:])


def replay(program, steps, compiled):
    """The disagreement that these steps lead to, if any."""
    try:
        sequence = Sequence(program, Counter())
        if sequence.is_well_defined():
            for step in steps:
                sequence.attempt(step)
            sequence.compare_results(compiled=False)
            if compiled:
                sequence.compare_results(compiled=True)
    except Exception as error:
        return as_disagreement(error)
    return None


def reduced(program, steps, compiled, found):
    """A script for a disagreement, less each step and statement that it does not need."""
    while True:
        simpler = [(program, steps[:n] + steps[n + 1 :]) for n in range(len(steps))]
        simpler += [(program.without(n), steps) for n in range(len(program.lines))]
        for case in simpler:
            again = replay(*case, compiled) if case[0].lines else None
            if again is not None and again.kind == found.kind:
                (program, steps), found = case, again
                break
        else:
            return "\n".join([f"k = {program.source()}", *(f"k = {s}" for s in steps), str(found)])


def run_sequence(seed, tally, *, compiled=False):
    """None, or a script that shows a disagreement."""
    rng, steps, is_compiling = random.Random(seed), [], False
    with warnings.catch_warnings():
        # Random kernels draw every advisory warning, such as that a step had no effect.
        warnings.simplefilter("ignore", pf.PolyfuseWarning)
        try:
            sequence = None
            while sequence is None or not sequence.is_well_defined():
                program = random_program(rng)
                sequence = Sequence(program, tally)
            for _ in range(rng.randint(2, MAX_STEPS)):
                depth = max(len(statement.loops) for statement in sequence.kernel.nest.statements)
                if 0 < depth < MAX_LOOP_DEPTH:
                    steps = [*sequence.steps, random_step(rng, sequence.kernel)]
                    sequence.attempt(steps[-1])
            steps = sequence.steps
            sequence.compare_results(compiled=False)
            if is_compiling := compiled:
                sequence.compare_results(compiled=True)
        except Exception as error:
            return reduced(program, steps, is_compiling, as_disagreement(error))
    return None
