"""`reschedule` and `separate_temporaries`."""

import islpy as isl
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.transform import reschedule, separate_temporaries

GRID = "{[i,j]: 1<=i<n and 1<=j<n-1}"
SWEEP = "a[i,j] = a[i-1,j+1]*a[i,j-1] {id=s}"
PAIR = "b[i] = 2*x[i] {id=first} \n y[j] = b[j] + b[j+1] {id=second}"
SKEWED = "{[i,j] -> [w,r]: w = 2i + j and r = i}"


def sweep():
    return pf.make_kernel(GRID, SWEEP)


def pair():
    return pf.make_kernel("{[i,j]: 0<=i<=n and 0<=j<n}", PAIR)


def require_same(plain, changed, **shapes):
    arguments = {name: np.random.default_rng(0).random(shape) for name, shape in shapes.items()}
    expected = interpret(plain, **{name: array.copy() for name, array in arguments.items()})
    np.testing.assert_equal(interpret(changed, **arguments), expected)


def test_a_wavefront_is_one_step_that_replays(tmp_path):
    front = reschedule(sweep(), [("s", SKEWED)], {"r": "vec"})
    assert front.inames == ("w", "r") and front.nest.tags["r"] == "vec"
    require_same(sweep(), front, a=(7, 7))
    front.steps.save(tmp_path / "steps.json")
    assert pf.replay(sweep(), tmp_path / "steps.json") == front


def test_tiles_may_keep_the_old_names_and_come_as_isl_objects():
    tiles = isl.Map("{[a,b] -> [t = floor(a/2), u = floor((a+b)/4), i = a, j = b]}")
    require_same(sweep(), reschedule(sweep(), [("s", tiles)]), a=(9, 9))


def test_loops_fuse_with_a_shift():
    fused = reschedule(pair(), [("first", "{[i] -> [k = i]}"), ("second", "{[j] -> [k = j+1]}")])
    assert fused.inames == ("k",)
    require_same(pair(), fused, x=(6,))


def test_an_index_may_mix_a_loop_with_data():
    knl = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i + ahead[0]] {id=s}")
    blocks = reschedule(knl, [("s", "{[i] -> [b = floor(i/4), r = i mod 4]}")])
    for changed in (blocks, pf.split_iname(knl, "i", 4)):
        assert changed.steps[-1].evidence == "proved"
        result = interpret(changed, x=np.arange(9.0), ahead=np.array([2]), n=6)
        np.testing.assert_array_equal(result["y"], np.arange(2, 8))


def test_the_parts_of_an_instruction_get_a_private_temporary_each():
    knl = pf.make_kernel("{[i]: 0<=i<n}", "<> t = 2*x[i] {id=a} \n y[i] = t*t {id=b}")
    halves = ["{[i] -> [low = i]: 2i < n}", "{[i] -> [high = i]: 2i >= n}"]
    parts = [(name, half) for half in halves for name in "ab"]
    require_same(knl, reschedule(knl, parts, {"low": "vec", "high": "vec"}), x=(7,))


@pytest.mark.parametrize(
    ("schedule", "tags", "message"),
    [
        ("{[i,j] -> [c = j, r = i]}", {}, r"would read a\[.*before"),
        ("{[i,j] -> [w = i + j, r = i]}", {"r": "vec"}, "run at once"),
        ("{[i,j] -> [r = i, c = j]: j < 5}", {}, "changes the result"),
    ],
)
def test_a_schedule_that_changes_the_result_is_refused(schedule, tags, message):
    with pytest.raises(pf.IllegalTransform, match=message):
        reschedule(sweep(), [("s", schedule)], tags)


def test_an_instance_may_not_run_twice():
    knl = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = y[i] + 1 {id=s}")
    with pytest.raises(pf.IllegalTransform):
        reschedule(knl, [("s", "{[i] -> [a = i]: i <= 3}"), ("s", "{[i] -> [b = i]: i >= 3}")])


@pytest.mark.parametrize(
    ("schedule", "tags", "message"),
    [
        (SKEWED, None, "Write the schedule like"),
        ([], None, "Write the schedule like"),
        ([("s", 3)], None, "Write the schedule like"),
        ([("t", SKEWED)], None, "instruction 't'"),
        ([("s", "{[i,j] -> ")], None, "syntax error"),
        ([("s", "{[i,j] -> [i+j, i]}")], None, "needs a name"),
        ([("s", "{[i] -> [r = i]}")], None, r"must start from \[i, j\]"),
        ([("s", "{[i,j] -> [w = i+j]}")], None, "don't determine"),
        ([("s", "{[i,j] -> [a = i, c = j]}")], None, "'a' is taken"),
        ([("s", "[q] -> {[i,j] -> [r = i+q, c = j]}")], None, "size 'q'"),
        ([("s", SKEWED)], {"x": "vec"}, "new loop 'x'"),
        ([("s", SKEWED)], {"r": "wide"}, "tag 'wide'"),
    ],
)
def test_mistakes_are_named(schedule, tags, message):
    with pytest.raises(pf.TransformError, match=message):
        reschedule(sweep(), schedule, tags)


def test_what_has_to_come_first_is_named():
    total = pf.make_kernel("{[i,j]: 0<=i,j<n}", "y[i] = sum(j, x[i,j]) {id=s}")
    with pytest.raises(pf.TransformError, match="realize_reduction"):
        reschedule(total, [("s", "{[i] -> [r = i]}")])
    with pytest.raises(pf.TransformError, match="have tags"):
        reschedule(pf.tag_inames(pair(), "j:vec"), [("second", "{[j] -> [k = j]}")])
    with pytest.raises(pf.TransformError, match="the schedule lacks"):
        reschedule(pair(), [("second", "{[j] -> [i = j]}")])


def test_a_reused_temporary_is_separated():
    text = "for i \n <> t = x[i] \n y[i] = t \n end \n for j \n t = y[j] \n z[j] = t*t \n end"
    knl = pf.make_kernel("{[i,j]: 0<=i,j<n}", text)
    separate = separate_temporaries(knl, "j")
    assert len(separate.entry.temporary_variables) == 2
    require_same(knl, separate, x=(4,))
