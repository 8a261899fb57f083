import islpy as isl
import pytest

import polyfuse as pf
from polyfuse.runtime.devices import get_device
from polyfuse.schedule.cpu.rules import Elementwise
from polyfuse.target import Target

TWO_NESTS = "y[i] = 2*x[i]\na[j+1] = a[j] + 1"


@pytest.fixture
def kernel():
    return pf.make_kernel("{[i,j]: 0<=i,j<n}", TWO_NESTS)


@pf.schedule_rule(kind="cpu", size=[8, 16])
def blocks(kernel, target, nest, size):
    return pf.split_iname(kernel, nest.inames[0], size, outer_tag="g.0")


def test_the_first_rule_that_applies_takes_each_nest(kernel):
    @pf.schedule_rule
    def pairs(kernel, target, nest):
        return pf.split_iname(kernel, nest.inames[0], 2, inner_tag="unr")

    scheduled = pf.autoschedule(kernel, "cpu", [blocks(size=16), pairs])
    assert [step.args[:2] for step in scheduled.steps] == [("i", 16), ("j", 2)]
    report = pf.explain(scheduled)
    assert "blocks(size=16) applied" in report
    assert "blocks declined: split_iname" in report
    assert "for j_inner in" in report


def test_the_driver_skips_rules_for_other_targets(kernel):
    scheduled = pf.autoschedule(kernel, Target(kind="gpu"), [blocks])
    assert scheduled == kernel
    assert "Not for this gpu: blocks" in pf.explain(scheduled)


def test_a_rule_on_the_whole_kernel_runs_once(kernel):
    calls = []

    class Unroll(pf.CPUScheduleRule):
        def apply(self, kernel, target):
            calls.append(target)
            return pf.split_iname(kernel, "j", 2, inner_tag="unr")

    scheduled = pf.autoschedule(kernel, "cpu", [Unroll(), blocks])
    assert len(calls) == 1
    assert scheduled.inames == ("i_outer", "i_inner", "j_outer", "j_inner")


def test_a_rule_declines_with_its_reason(kernel):
    never = pf.schedule_rule(lambda kernel, target: "the moon is full")
    assert "declined: the moon is full" in pf.explain(pf.autoschedule(kernel, "cpu", [never]))


def test_tagged_nests_are_left_alone():
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<n}", "y[i] = x[i]\nz[j] = x[j]")
    scheduled = pf.autoschedule(pf.tag_inames(kernel, {"i": "g.0"}), "cpu")
    assert scheduled.inames == ("i", "j_outer", "j_inner")
    assert "Loops i: left alone" in pf.explain(scheduled)
    assert pf.autoschedule(scheduled, "cpu") == scheduled


def test_a_rule_can_be_called_directly(kernel):
    assert blocks().apply(kernel, Target()).inames == ("i_outer", "i_inner", "j")
    assert blocks.parameters == {"size": (8, 16)}


def test_a_device_gives_the_target(kernel):
    seen = []
    spy = pf.schedule_rule(lambda kernel, target: seen.append(target))
    for target in (None, get_device("cpu").queue):
        pf.autoschedule(kernel, target, [spy])
    assert seen == [get_device().target, get_device("cpu").target]


def test_explain_without_a_schedule(kernel):
    assert pf.explain(kernel).startswith("Rules:\n  none were tried\n\nSteps:\n  none\n")


def test_mistakes_are_named(kernel):
    with pytest.raises(pf.TransformError, match="no parameter 'sise'. Did you mean 'size'"):
        blocks(sise=3)
    with pytest.raises(pf.TransformError, match="'size' needs a list"):
        pf.schedule_rule(size=8)
    with pytest.raises(pf.TransformError, match="is not a rule"):
        pf.autoschedule(kernel, "cpu", [print])
    with pytest.raises(pf.TransformError, match="returned a TranslationUnit"):
        pf.autoschedule(kernel, "cpu", [pf.schedule_rule(lambda kernel, target: kernel.unit)])
    with pytest.raises(pf.DeviceError):
        pf.autoschedule(kernel, "no such device")


def test_built_in_rules_prove_their_steps_even_where_the_user_does_not():
    scan = pf.make_kernel("{[i,j]: 1<=i<n and 0<=j<m}", "y[i,j] = y[i-1,j] + x[i,j]")
    with pf.unchecked():
        scheduled = pf.autoschedule(scan, "cpu")
    assert {step.evidence for step in scheduled.steps} == {"proved"}


def test_a_built_in_rule_declines_where_isl_fails(monkeypatch):
    monkeypatch.setattr(Elementwise, "schedule", lambda *_: isl.Set("{"))
    scheduled = pf.autoschedule(pf.make_kernel("{[i]: 0<=i<n}", "y[i] = 2*x[i]"), "cpu")
    assert "Elementwise declined: isl failed" in pf.explain(scheduled)
    assert scheduled.steps


def test_one_rule_needs_no_list_and_mistaken_arguments_are_named(kernel):
    assert "blocks(size=8) applied" in pf.explain(pf.autoschedule(kernel, "cpu", blocks))
    with pytest.raises(pf.TransformError, match="layout of 'x' must be"):
        pf.autoschedule(kernel, "cpu", layouts={"x": 0})
    with pytest.raises(pf.TransformError, match="takes a function"):
        pf.schedule_rule("cpu")
    with pytest.raises(pf.TransformError, match="needs a list of values"):
        type("Rule", (pf.ScheduleRule,), {"parameters": {"size": 8}})()
