"""Type checks, validity checks and fusion rules, on operators that know nothing of logits."""

import pytest

import polyfuse as pf
from polyfuse.pipeline import (
    CompileError,
    Compiler,
    FusionRule,
    Operator,
    Pipeline,
    compile_pipeline,
)


class Step(Operator):
    """Not elementwise, so that only rules fuse it."""

    input_type, parameters = "signal", ["gain"]

    def lower(self):
        return pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[n-1-i]")


A, B, C, AB, BC, ABC = (type(name, (Step,), {}) for name in ["A", "B", "C", "AB", "BC", "ABC"])


class Spectrum(Step):
    output_type, parameters = "spectrum", []


class ASpectrum(Step):
    output_type = "spectrum"


def rule(pattern, result, guard=None, priority=0):
    return FusionRule(pattern, guard, lambda ops: result(), priority)


def names(ops, *rules):
    return " ".join(op.name for op in compile_pipeline(ops, rules).compiled_ops)


def test_the_scan_goes_from_left_to_right_whatever_the_priorities():
    assert names([A(), B(), C()], rule((B, C), BC, priority=9), rule((A, B), AB)) == "AB C"


def test_at_one_position_the_highest_priority_wins_and_then_the_first_rule():
    ops, pair = [A(), B(), C()], rule((A, B), AB)
    assert names(ops, pair, rule((A, B, C), ABC, priority=1)) == "ABC"
    assert names(ops, pair, rule((A, B, C), ABC)) == "AB C"


def test_the_scan_steps_back_far_enough_for_the_longest_pattern():
    rules = rule((B, C), BC), rule((A, A, A, BC), ABC)
    assert names([C(), A(), A(), A(), B(), C()], *rules) == "C ABC"


def test_a_guard_sees_the_operators():
    equal = rule((A, B), AB, guard=lambda ops: ops[0].values == ops[1].values)
    assert names([A(gain=1), B(gain=2), A(gain=3), B(gain=3)], equal) == "A B AB"


def test_a_rules_operator_inherits_the_values_that_were_given_at_construction():
    pipeline = compile_pipeline([A(gain=3), Spectrum()], [rule((A, Spectrum), ASpectrum)])
    assert pipeline.compiled_ops[0].values == {"gain": 3}


def test_a_compiler_keeps_what_is_registered_on_it():
    compiler = Compiler(input_types=["signal"])
    compiler.register_fusion_rule(rule((A, B), AB))

    @compiler.register_validity_check
    def at_most_two(ops):
        return len(ops) <= 2

    assert [op.name for op in compiler.compile([A(), B()])] == ["AB"]
    assert [op.name for op in Pipeline([A(), B()], compiler=compiler).compiled_ops] == ["AB"]
    with pytest.raises(CompileError, match="at_most_two refuses"):
        compiler.compile([A(), B(), C()])
    with pytest.raises(CompileError, match="input is signal, but input_type is 'image'"):
        compiler.compile([A()], "image")


def test_checks_see_the_typed_operators_before_fusion():
    seen = []
    compile_pipeline([A(), B(), Spectrum()], [rule((A, B), AB)], [seen.extend])
    assert [op.output_type for op in seen] == ["signal", "signal", "spectrum"]


def test_a_pipeline_shows_its_operators_before_and_after_fusion():
    assert compile_pipeline([A(gain=2), B(gain=2), Spectrum()], [rule((A, B), AB)]).explain() == (
        "Operators:\n"
        "  0. A(gain=2): signal -> signal\n"
        "  1. B(gain=2): signal -> signal\n"
        "  2. Spectrum(): signal -> spectrum\n"
        "After fusion:\n"
        "  0. AB(gain=2): signal -> signal\n"
        "  1. Spectrum(): signal -> spectrum"
    )


@pytest.mark.parametrize(
    ("ops", "rules", "message"),
    [
        ([], [], "at least one operator"),
        (A(), [], "a list of operators"),
        ([A], [], r"Operator 0 is a class. Write A\(\)"),
        ([A(), "B"], [], "Operator 1 is 'B', which is not an Operator"),
        ([Operator()], [], "must set input_type"),
        ([A(), Spectrum(), B()], [], r"Operator 2 \(B\) expects signal, but found spectrum"),
        ([A(), Spectrum()], [rule((A, Spectrum), B)], "signal to spectrum is expected"),
        ([A(), B()], [rule((A, B), lambda: None)], "built None"),
        ([A(), B()], [rule((A, B), lambda: 1 / 0)], "raised ZeroDivisionError"),
        ([A(gain=1), B(gain=2)], [rule((A, B), AB)], "different values of 'gain'"),
        ([A()], [rule((A,), A)], "keep rewriting"),
        ([A()], ["rule"], "not a FusionRule"),
    ],
)
def test_what_is_refused(ops, rules, message):
    with pytest.raises(CompileError, match=message) as caught:
        compile_pipeline(ops, rules)
    assert isinstance(caught.value, pf.PolyfuseError)


@pytest.mark.parametrize("pattern", [(), A, (A(),), "AB"])
def test_a_pattern_is_a_tuple_of_classes(pattern):
    with pytest.raises(CompileError, match="tuple of one or more classes"):
        rule(pattern, AB)
