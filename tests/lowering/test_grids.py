import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.accesses import Model
from polyfuse.analysis.sizes import evaluate
from polyfuse.ir.listing import show
from polyfuse.ir.nest import Loop
from polyfuse.lowering.lowered import Grid
from polyfuse.lowering.passes import lower
from polyfuse.target import Target
from tests.scheduled_kernels import CASES, ROWS, spread

CPU, GPU = Target(), Target(kind="gpu")


def planned(name, target=CPU):
    return lower(CASES[name]().scheduled.nest, target)


def outline(parts):
    """Launches in brackets, loops as `i(...)`, statements by their target, barriers as bars."""

    def text(part):
        if isinstance(part, Grid):
            return f"[{outline(part.body)}]"
        if isinstance(part, Loop) or hasattr(part, "first"):
            return f"{part.iname}({outline(part.body)})"
        return part.writes or "|"

    return " ".join(map(text, parts))


def stored(result, name):
    storage = result.storage[name]
    return storage.space, *map(show, storage.shape)


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    case = CASES[name]()
    case.check(pf.compile(case.scheduled)(**case.inputs()))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("parallel_inside_sequential", "[i(y)]"),
        ("time_steps_across_groups", "t([a])"),
        ("time_steps_in_a_group", "[t(a |)]"),
        ("producer_then_reversal", "[t] [y]"),
        ("producer_then_aligned_consumer", "[t y]"),
        ("exchange_in_a_loop", "[r(t | y |)]"),
        ("scalars_before_a_nest", "[c d e y]"),
        ("private_scalar_under_relaunch", "t([s a])"),
    ],
)
def test_only_the_needed_barriers_and_launches(name, expected):
    assert outline(planned(name).schedule) == expected


def test_a_tiled_product_has_two_barriers_per_tile():
    assert outline(planned("tiled_product").schedule).count("|") == 2


def test_explicit_barriers_are_kept():
    text = "y[i] = 1 {id=a}\n... lbarrier {id=b,dep=a}\nz[j] = 2 {id=c,dep=b}\n"
    text += "... gbarrier {id=d,dep=c}\nw[k] = 3 {dep=d}"
    kernel = pf.make_kernel("{[i,j,k]: 0<=i,j,k<8}", text)
    kernel = pf.tag_inames(kernel, dict.fromkeys("ijk", "l.0"))
    assert outline(lower(kernel.nest, CPU).schedule) == "[y | z] [w]"


def test_a_scalar_is_recomputed_in_every_launch_that_needs_it():
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<n}", "<> c = 2*z[0]\nt[i] = c\ny[j] = c*t[n-1-j]")
    result = lower(pf.tag_inames(kernel, {"i": "g.0", "j": "g.0"}).nest, CPU)
    assert outline(result.schedule) == "[c t] [c y]"
    assert stored(result, "c") == ("private",)


def test_an_asserted_loop_is_not_relaunched():
    kernel = pf.make_kernel(ROWS, "y[rows[i],j] = x[i,j]")
    with pf.unchecked():
        kernel = pf.tag_inames(kernel, {"i": "g.0"})
    assert outline(lower(kernel.nest, CPU).schedule) == "[j(y)]"


def test_a_grid_follows_the_host_loop():
    (repeat,) = planned("shrinking_grid").schedule
    (axis,) = repeat.body[0].axes
    assert evaluate(repeat.last, {"n": 6}) == 4
    assert evaluate(axis.extent, {"n": 6, "k": 0}) == 5


def test_gaps_between_axes_have_one_id():
    (grid,) = planned("scalars_before_a_nest").schedule
    assert [(axis.tag, show(axis.extent)) for axis in grid.axes] == [
        ("g.0", "1"),
        ("g.1", "n"),
        ("l.0", "1"),
        ("l.1", "m"),
    ]
    assert [axis.name for axis in grid.axes[1::2]] == ["i", "j"]


def test_partial_sums_span_the_sequential_loop():
    assert outline(planned("group_per_row").schedule).startswith(
        "[y_sum y_sum_partial j_outer(y_sum_partial) y_sum_tree |"
    )
    assert [type(part) for part in planned("two_stage_sum").schedule] == [Grid, Grid]


def test_storage_by_need():
    softmax = planned("softmax_with_a_row_temporary")
    assert stored(softmax, "top") == ("private",)
    assert stored(softmax, "e") == ("global", "m")
    assert softmax.storage["e"].per_started_group
    assert stored(planned("softmax_with_a_row_temporary", GPU), "e") == ("global", "n", "m")
    assert stored(planned("softmax_in_a_group"), "top") == ("local",)
    assert stored(planned("exchange_in_a_loop"), "t") == ("local", "8")
    assert stored(planned("exchange_in_a_loop", Target(local_memory_bytes=32)), "t")[0] == "global"
    assert stored(planned("producer_then_reversal"), "t") == ("global", "n")
    assert stored(planned("private_scalar_under_relaunch"), "s") == ("private",)
    assert stored(planned("register_tile"), "y_sum") == ("private", "4")
    assert stored(planned("lanes_that_keep_a_value"), "s") == ("global", "m")


def test_a_temporary_inside_one_vector_loop_is_a_lane():
    kernel = pf.make_kernel(ROWS, "<> t = 2*x[i,j]\ny[i,j] = t*t")
    storage = lower(pf.tag_inames(kernel, {"j": "vec"}).nest, CPU).storage["t"]
    assert (storage.space, storage.shape, storage.lane_loop) == ("private", (), "j")


def transposed_through(temporary):
    text = "t[i,j] = x[i,j]\ny[k,l] = t[l,k]"
    kernel = pf.make_kernel("{[i,j,k,l]: 0<=i,l<4 and 0<=j,k<6}", text, [temporary, ...])
    return pf.tag_inames(kernel, {"i": "l.1", "j": "l.0", "k": "l.1", "l": "l.0"})


@pytest.mark.parametrize(
    ("layout", "shape"),
    [
        ({"strides": (7, 1)}, (4, 7)),
        ({"storage_shape": (4, 7)}, (4, 7)),
        ({"strides": (1, 5)}, (6, 5)),
    ],
)
def test_padding_enlarges_the_storage(layout, shape):
    kernel = transposed_through(lp.TemporaryVariable("t", np.float32, (4, 6), **layout))
    assert lower(kernel.nest, CPU).storage["t"].shape == shape
    x = np.arange(24, dtype=np.float32).reshape(4, 6)
    np.testing.assert_array_equal(pf.compile(kernel)(x=x), x.T)


def test_declared_local_memory_must_fit():
    local = lp.TemporaryVariable("t", np.float32, (4, 6), address_space=lp.AddressSpace.LOCAL)
    with pytest.raises(pf.TransformError, match="'t' needs 96 bytes of local memory.*has 64"):
        lower(transposed_through(local).nest, Target(local_memory_bytes=64))


def test_two_loops_on_one_axis():
    kernel = pf.make_kernel(ROWS, "y[i,j] = 1")
    kernel = kernel.with_entry(lp.tag_inames(kernel.entry, "i:g.0,j:g.0"))
    with pytest.raises(
        pf.TransformError, match="'i' and 'j' are nested, but both are tagged 'g.0'"
    ):
        lower(kernel.nest, CPU)


def test_nests_of_one_pattern_are_compared_once(monkeypatch):
    count, calls, conflict = 60, [], Model.conflict
    kernel = pf.make_kernel("{[i]: 0<=i<n}", "for i\ny[i] = y[i]*x[i] + 1\nend\n" * count)
    kernel = pf.tag_inames(kernel, dict.fromkeys(kernel.inames, "g.0"))
    monkeypatch.setattr(Model, "conflict", lambda *args: calls.append(1) or conflict(*args))
    assert len(lower(kernel.nest, CPU).schedule) == 1
    assert 0 < len(calls) < 10


def test_atomic_updates_share_a_launch():
    counts = lp.GlobalArg("h", np.int32, shape=(4,), for_atomic=True)
    kernel = pf.make_kernel(ROWS, "h[b[i,j]] = h[b[i,j]] + 1 {atomic}", [counts, ...])
    assert outline(lower(spread(kernel, "j", 8).nest, CPU).schedule) == "[i(h)]"


ON_OCLGRIND = """
    import polyfuse as pf
    from polyfuse.lowering import grids
    from tests.scheduled_kernels import CASES
    {sabotage}
    for name in {names}:
        case = CASES[name]()
        case.check(pf.compile(case.scheduled)(**case.inputs()))
"""


def test_no_races_on_oclgrind(run_python, oclgrind):
    result = run_python(ON_OCLGRIND.format(sabotage="", names="CASES"), **oclgrind)
    assert not [line for line in result.stderr.splitlines() if "race" in line or "Invalid" in line]
    assert "divergence" not in result.stderr


def test_oclgrind_sees_a_missing_barrier(run_python, oclgrind):
    sabotage = "grids.with_barriers = lambda nodes, *rest: nodes"
    script = ON_OCLGRIND.format(sabotage=sabotage, names=["exchange_in_a_loop"])
    assert "data race" in run_python(script, check=False, POLYFUSE_NO_CACHE=1, **oclgrind).stderr


def test_the_private_arrays_of_a_large_group_do_not_overflow_the_stack(run_python):
    run_python(
        """
        import loopy as lp, numpy as np, polyfuse as pf

        fills = [f"for j\\n{name}[j] = x[j] + i\\nend" for name in "tuvw"]
        total = " + ".join(f"{name}[(7*j) % 250]*x[j]" for name in "tuvw")
        kernel = pf.make_kernel(
            "{[i,j]: 0<=i<4096 and 0<=j<250}",
            ["for i", *fills, f"y[i] = sum(j, {total})", "end"],
            [*(lp.TemporaryVariable(name, np.float32, (250,)) for name in "tuvw"), ...],
        )
        y = pf.compile(pf.tag_inames(kernel, {"i": "l.0"}))(x=np.ones(250, np.float32))
        np.testing.assert_array_equal(y, 1000 * (1 + np.arange(4096)))
        """
    )


def test_a_second_stage_uses_work_items_that_the_update_itself_lacks():
    second = planned("total_of_the_sums_of_groups").schedule[-1]
    assert [(axis.tag, axis.extent) for axis in second.axes] == [("l.0", 4)]
