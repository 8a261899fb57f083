"""Recipes, and steps that are saved and replayed."""

import json
from pathlib import Path

import islpy as isl
import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from tests.kernel_zoo import assert_same_results, matmul, recurrence, skewed

VERSION_1 = Path(__file__).with_name("steps_version_1.json")


@pf.recipe(rows=[2, 4, 8], columns=[4, 8], constraints=lambda rows, columns: rows >= columns)
def blocked(knl, rows, columns=4):
    knl = pf.split_iname(knl, "i", rows)
    knl = pf.split_iname(knl, "j", columns)
    return pf.prioritize_loops(knl, "j_outer,i_inner")


def test_a_recipe_has_defaults_and_a_space():
    assert blocked.defaults == {"rows": 4, "columns": 4}
    assert [tuple(point[n] for n in ("rows", "columns")) for point in blocked.space()] == [
        (4, 4),
        (8, 4),
        (8, 8),
    ]
    assert blocked(matmul()).steps[0].call == 'split_iname("i", 4)'
    assert blocked(matmul(), rows=5).steps[0].call == 'split_iname("i", 5)'


@pytest.mark.parametrize(
    ("values", "message"), [({"row": 4}, "Did you mean 'rows'"), ({"rows": 2}, "constraints")]
)
def test_bad_values(values, message):
    with pytest.raises(pf.TransformError, match=message):
        blocked(matmul(), **values)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ({"tiles": [4]}, "Did you mean 'tile'"),
        ({"tile": 4}, "list of values"),
        ({}, "or a default"),
        ({"tile": [4], "constraints": lambda size: True}, "no parameter 'size'"),
    ],
)
def test_bad_declarations(declaration, message):
    with pytest.raises(pf.TransformError, match=message):
        pf.recipe(**declaration)(lambda knl, tile: knl)


def test_errors_name_the_recipe_and_the_step():
    with pytest.raises(
        pf.IllegalTransform, match=r"Recipe blocked\(.*\), step 3: prioritize_loops"
    ) as caught:
        blocked(skewed())
    assert caught.value.counterexample.array == "a"

    @pf.recipe
    def careless(knl):
        return pf.split_iname(pf.split_iname(knl, "i", 4), "j", 1 // 0)

    with pytest.raises(pf.TransformError, match="careless.*ZeroDivisionError after step 1"):
        careless(matmul())
    with pytest.raises(pf.TransformError, match="must return a polyfuse kernel"):
        pf.recipe(lambda knl: None)(matmul())


def every_kind_of_argument(knl):
    knl = pf.add_dtypes(knl, {"a,b": np.float32})
    knl = pf.assume(knl, isl.BasicSet("[p] -> { : p >= 1 }"))
    knl = pf.map_domain(knl, isl.BasicMap("[m] -> { [i] -> [r] : r = m - 1 - i }"))
    knl = pf.split_iname(knl, "k", np.int64(4), slabs=(0, 1))
    knl = pf.add_prefetch(
        knl,
        "a",
        ["k_inner"],
        temporary_address_space=lp.AddressSpace.PRIVATE,
        fetch_outer_inames=frozenset(["r", "j", "k_outer"]),
    )
    return pf.checked(lp.split_iname)(knl, "j", 2, inner_tag="unr")


def test_format_version_1_still_loads_and_is_what_is_written():
    expected = every_kind_of_argument(matmul())
    assert pf.replay(matmul(), VERSION_1) == expected
    assert json.loads(expected.steps.to_json()) == json.loads(VERSION_1.read_text())
    assert_same_results(pf.add_dtypes(matmul(), {"a,b": np.float32}), expected)


def test_steps_that_made_the_kernel_are_not_repeated():
    start = pf.split_iname(matmul(), "k", 4)
    assert pf.replay(start, blocked(start).steps) == blocked(start)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(encoding, tmp_path):
    path = tmp_path / "steps.json"
    path.write_bytes(blocked(matmul()).steps.to_json().replace("\n", "\r\n").encode(encoding))
    assert pf.replay(matmul(), path) == blocked(matmul())


def test_replay_checks_again(tmp_path):
    path = tmp_path / "steps.json"
    blocked(matmul()).steps.save(path)
    with pytest.raises(pf.IllegalTransform, match="step 3"):
        pf.replay(skewed(), path)
    with pf.unchecked():
        pf.tag_inames(recurrence(), "i:g.0").steps.save(path)
    with pytest.raises(pf.IllegalTransform, match="can't waive"):
        pf.replay(recurrence(), path)


def test_a_user_s_function_must_be_handed_in(tmp_path):
    def halve(unit):
        return lp.split_iname(unit, "i", 2)

    result = pf.checked(halve)(matmul())
    result.steps.save(tmp_path / "steps.json")
    with pytest.raises(pf.StepsError, match="functions="):
        pf.replay(matmul(), tmp_path / "steps.json")
    assert pf.replay(matmul(), tmp_path / "steps.json", functions={"halve": halve}) == result


def document(*steps, **fields):
    return json.dumps({"format": "polyfuse-steps", "version": 1, "steps": steps, **fields})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        (document()[:-3], "line 1"),
        ("[]", "lacks"),
        (document(version=2), "newer polyfuse"),
        (document(version="1"), "not a positive integer"),
        (document(3), 'step 1 needs "transform"'),
        (document({"transform": "split_iname", "arguments": []}), "unknown field"),
        (document({"transform": "split_inames"}), "Did you mean 'split_iname'"),
        (document({"transform": "os.system", "args": ["true"]}), "no transform 'os.system'"),
        (document({"transform": "loopy.parse_fortran"}), "no transform"),
        (document({"transform": "assume", "args": [{"$pickle": "x"}]}), "can't be read"),
        (document({"transform": "add_dtypes", "args": [{"a": {"$dtype": None}}]}), "null} can't"),
        (document({"transform": "tile", "args": [{"$tuple": "ij"}]}), '"ij"} can'),
        (document({"transform": "split_iname", "args": ["i"]}), "missing a required argument"),
        (document({"transform": "tile", "args": [3, {}]}), "step 1"),
    ],
)
def test_broken_files(text, message, tmp_path):
    (tmp_path / "steps.json").write_text(text)
    with pytest.raises(pf.PolyfuseError, match=message):
        pf.replay(matmul(), tmp_path / "steps.json")


def test_a_failed_save_keeps_the_old_file(tmp_path):
    path = tmp_path / "steps.json"
    path.write_text("before")
    kernel = pf.checked(lp.map_instructions)(matmul(), None, lambda insn: insn.copy(priority=1))
    with pytest.raises(pf.StepsError, match="can't be saved"):
        kernel.steps.save(path)
    with pytest.raises(pf.StepsError, match="Can't write"):
        blocked(matmul()).steps.save(tmp_path / "missing" / "steps.json")
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("steps.json", "before")]


def test_tags_and_matches_are_saved_as_text(tmp_path):
    within = lp.match.All() | lp.match.Tagged("all") | lp.match.InKernel("other")
    tag = lp.kernel.data.GroupInameTag(0)
    split = pf.split_iname(matmul(), "i", np.int64(4), outer_tag=tag, within=within)
    both = pf.split_iname(split, "j", 2)
    both.steps.save(tmp_path / "steps.json")
    assert pf.replay(matmul(), tmp_path / "steps.json") == both
    assert pf.replay(split, tmp_path / "steps.json") == both


def test_a_map_in_pieces_is_saved(tmp_path):
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "y[i] = x[i] {id=a}")
    pieces = isl.Map("{[i] -> [k]: (k = i and i < 3) or (k = i + 5 and i >= 3)}")
    moved = pf.reschedule(kernel, [("a", pieces)])
    moved.steps.save(tmp_path / "steps.json")
    assert str(pf.replay(kernel, tmp_path / "steps.json")) == str(moved)


def test_a_set_prints_in_order():
    kernel = pf.add_prefetch(matmul(), "a", fetch_outer_inames=frozenset("kji"))
    assert kernel.steps[-1].call == 'add_prefetch("a", fetch_outer_inames={"i", "j", "k"})'


def test_replaying_a_fusion_onto_its_part_says_what_to_do():
    with pytest.raises(pf.StepsError, match="replay onto the result"):
        pf.replay(matmul(), pf.fuse_kernels([matmul()]).steps)
