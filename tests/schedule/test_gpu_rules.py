"""The GPU rules: which one fires, and that the results are right, race-free and coalesced."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import polyfuse as pf
from benchmarks.loops.catalogue import PROBLEMS
from polyfuse.analysis.sizes import evaluate, evaluate_shape
from polyfuse.analysis.types.inference import infer_types
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Signature
from polyfuse.ir import regions
from polyfuse.lowering.lowered import Grid
from polyfuse.lowering.passes import lower
from polyfuse.runtime.devices import get_device
from polyfuse.schedule import gpu
from polyfuse.target import MAX_SIDE_GROUPS, NAMED_TARGETS, Strided, Target
from tests.schedule import warps
from tests.schedule.gpu_kernels import CUBE, KERNELS, LINE, scheduled
from tests.scheduled_kernels import ROWS

CUDA = NAMED_TARGETS["cuda"]
TINY_SIZES = dict.fromkeys(["matmul", "dot", "column_sums", "transpose"], (0, 1)) | {
    "softmax": (1,)
}


def applied(kernel):
    lines = (line.split() for note in kernel.notes for line in note.splitlines())
    return [words[0].partition("(")[0] for words in lines if words[-1] == "applied"]


def typed(domain, text, **dtypes):
    kernel = pf.make_kernel(domain, text)
    inputs = kernel.nest.arrays.keys() - kernel.nest.written
    return pf.add_dtypes(kernel, dict.fromkeys(inputs, np.float32) | dtypes)


def launches(schedule):
    for item in schedule:
        yield from launches(item.body) if hasattr(item, "body") else [item]


@pytest.mark.parametrize("name", KERNELS)
def test_the_rule(name):
    kernel = scheduled(name)
    assert applied(kernel)[0] == KERNELS[name].rule
    assert "l.0" in kernel.nest.tags.values()
    assert {step.evidence for step in kernel.steps} == {"proved"}


@pytest.mark.parametrize("name", KERNELS)
def test_results_on_the_default_device(name, monkeypatch):
    # Saving a binary makes PoCL build the kernel a second time.
    monkeypatch.setenv("POLYFUSE_NO_CACHE", "1")
    case, function = KERNELS[name], pf.compile(scheduled(name))
    case.check(function(**case.inputs()))
    for length in TINY_SIZES.get(name, ()):
        tiny = replace(case, shapes={a: (length,) * len(s) for a, s in case.shapes.items()})
        tiny.check(function(**tiny.inputs()))


def test_rows_that_share_a_group_stay_in_registers():
    storage = lower(scheduled("layer_norm_of_short_rows").nest, CUDA).storage
    assert str(storage["x_fetch"]) == "private[8]"


ON_OCLGRIND = """
    import pickle, polyfuse as pf
    from polyfuse.lowering import grids
    from tests.schedule.gpu_kernels import KERNELS
    {sabotage}
    for name, kernel in pickle.load(open({path!r}, "rb")).items():
        KERNELS[name].check(pf.compile(kernel)(**KERNELS[name].inputs()))
"""


@pytest.fixture
def complaints(run_python, oclgrind, tmp_path):
    """What Oclgrind says of these kernels: races, stray accesses and divergent barriers."""

    def run(names, sabotage=""):
        path = tmp_path / "kernels.pickle"
        path.write_bytes(pickle.dumps({name: scheduled(name) for name in names}))
        script = ON_OCLGRIND.format(sabotage=sabotage, path=str(path))
        return run_python(script, check=not sabotage, POLYFUSE_NO_CACHE=1, **oclgrind).stderr

    return run


def test_oclgrind_has_no_complaint(complaints):
    assert complaints(KERNELS) == ""


def test_oclgrind_sees_a_planted_race(complaints):
    sabotage = "grids.with_barriers = lambda nodes, *rest: nodes"
    assert "data race at local memory" in complaints(["transpose"], sabotage)


def test_traced_functions_on_oclgrind(run_python, oclgrind):
    script = """
        import dataclasses, numpy as np, polyfuse as pf
        from polyfuse.runtime.devices import get_device

        device = get_device()
        device.target = dataclasses.replace(device.target, cores=100)
        random = np.random.default_rng(0)

        def softmax(x):
            e = np.exp(x - x.max(-1, keepdims=True))
            return e / e.sum(-1, keepdims=True)

        for rule, launches, function, *shapes in [
            ("GPURowReduction", 1, softmax, (3, 1100)),
            ("GPUFullReduction", 2, lambda x: (x * x).sum(), (9, 1100)),
            ("GPUColumnReduction", 2, lambda x: x.mean(0), (1100, 5)),
            ("GPUGemv", 2, lambda x, a: x @ a, (300,), (300, 5)),
            ("GPUMatmul", 1, lambda a, b: np.tanh(a.T @ b), (17, 9), (17, 10)),
            ("GPUTranspose", 1, lambda a, b: a.T + b, (9, 40), (40, 9)),
            ("GPUElementwise", 1, lambda x, b: np.tanh(x + b), (9, 70), (70,)),
        ]:
            arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
            fused = pf.jit(function)
            np.testing.assert_allclose(fused(*arrays), function(*arrays), rtol=1e-4, atol=1e-5)
            (variant,) = fused.variants
            assert variant.kernel.notes[-2].splitlines()[1].split("(")[0].strip() == rule
            assert len(variant.generated.schedule) == launches, rule
            assert launches > 1 or not variant.generated.scratch, rule
    """
    assert run_python(script, POLYFUSE_NO_CACHE=1, **oclgrind).stderr == ""


@pytest.mark.parametrize(
    "name", ["matmul", "batched_matmul", "transpose", "line", "bias", "half_bias", "triples"]
)
def test_global_accesses_are_coalesced(name):
    shares = warps.sector_use(scheduled(name))
    assert {access.split()[0] for access in shares} == {"read", "write"}
    # The weights of the triples are 12 bytes in all.
    assert {share for access, share in shares.items() if "w[" not in access} == {1}


@pytest.mark.parametrize("name", ["gemv", "transposed_gemv", "dot", "softmax", "column_sums"])
def test_reductions_read_whole_sectors(name):
    shares = warps.sector_use(scheduled(name))
    assert {share for access, share in shares.items() if access.startswith("read")} == {1}


def test_the_analysis_sees_a_transpose_without_a_tile():
    naive = pf.autoschedule(KERNELS["transpose"].plain, "cuda", [gpu.GPUElementwise])
    assert sorted(warps.sector_use(naive).values()) == [1 / 8, 1]


@pytest.mark.parametrize("name", ["matmul", "transpose"])
def test_local_tiles_have_no_bank_conflicts(name):
    assert set(warps.bank_conflicts(scheduled(name)).values()) == {1}


def test_the_analysis_sees_a_tile_without_padding():
    kernel = pf.split_iname(KERNELS["transpose"].plain, "i", 32, outer_tag="g.1", inner_tag="l.1")
    kernel = pf.split_iname(kernel, "j", 32, outer_tag="g.0", inner_tag="l.0")
    kernel = pf.add_prefetch(kernel, "x", "i_inner,j_inner", default_tag="l.auto")
    assert max(warps.bank_conflicts(kernel).values()) == 32


def test_a_product_is_one_launch_with_its_totals_in_registers_and_no_guards_on_them():
    planned = lower(scheduled("matmul").nest, CUDA)
    assert [type(part) for part in planned.schedule] == [Grid]
    spaces = {name: storage.space for name, storage in planned.storage.items()}
    assert spaces == {
        **dict.fromkeys(["a_tile", "b_tile"], "local"),
        **dict.fromkeys(["a_next", "b_next", "c_sum"], "private"),
    }
    (update,) = (s for s in planned.nest.statements if s.part == "update")
    sizes = {"m": 1, "n": 1, "p": 1, "i_tile": 0, "j_tile": 0, "k_tile": 0, "k_in": 0}
    corner = {f"{i}_in_{x}": n for i in "ij" for x, n in (("item", 15), ("step", 1), ("lane", 3))}
    assert evaluate(regions.to_condition(update.region), sizes | corner)


@pytest.mark.parametrize("name", KERNELS)
def test_launches_keep_within_the_limits(name):
    kernel = scheduled(name)
    code = generate(kernel, Signature(), CUDA)
    for size in (3, 100_000_007):
        values = dict.fromkeys([*kernel.nest.sizes, *kernel.inames], size)
        for launch in launches(code.schedule):
            assert max(evaluate_shape(launch.groups, values)[1:], default=1) <= MAX_SIDE_GROUPS
            assert np.prod(evaluate_shape(launch.group_size, values)) <= 256
        assert all(evaluate(each.elements, values) <= size**2 + 256 for each in code.scratch)
    assert not code.notes


@pytest.mark.parametrize("name", ["matmul", "softmax", "laplacian", "transpose", "column_sums"])
def test_a_small_device_gets_small_tiles(name):
    small = Target("gpu", max_group_size=16, local_memory_bytes=2048)
    kernel = pf.autoschedule(KERNELS[name].plain, small)
    assert applied(kernel) == [KERNELS[name].rule]
    planned = lower(kernel.nest, small, infer_types(kernel.nest, {}))
    for grid in planned.schedule:
        assert np.prod([axis.extent for axis in grid.axes if axis.tag[0] == "l"]) <= 16
    copies = [
        storage for name, storage in planned.storage.items() if name.endswith(("fetch", "tile"))
    ]
    assert all(storage.space == "local" for storage in copies)


def test_a_triangular_product_keeps_its_guards():
    kernel = typed("{[i,j,k]: 0<=i<m and 0<=j<n and 0<=k<=i}", "c[i,j] = sum(k, a[i,k]*b[k,j])")
    tiled = pf.autoschedule(kernel, "gpu", [gpu.GPUMatmul(rows=2, columns=2)])
    assert applied(tiled) == ["GPUMatmul"]
    a, b = (np.random.default_rng(0).random(shape, np.float32) for shape in [(37, 37), (37, 5)])
    np.testing.assert_allclose(pf.compile(tiled)(a=a, b=b), np.tril(a) @ b, rtol=1e-5)


def test_sums_along_rows_and_along_columns_get_a_grid_each():
    kernel = typed(ROWS, "s[j] = s[j] + r[i]*a[i,j]\nq[i] = q[i] + a[i,j]*p[j]")
    assert applied(pf.autoschedule(kernel, "gpu")) == ["GPUParts", "GPUGemv", "GPUGemv"]


def test_scans_that_share_their_scalars_are_spread_without_a_warning():
    kernel = pf.autoschedule(PROBLEMS["deriche"].kernel(), "gpu")
    assert "left as written" not in pf.explain(kernel)


def test_layouts_decide_the_rule():
    fortran = {"x": Strided(unit_axis=0)}
    copy, sums = typed(ROWS, "y[i,j] = x[i,j]"), typed(ROWS, "y[i] = sum(j, x[i,j])")
    assert applied(pf.autoschedule(copy, "gpu", layouts=fortran)) == ["GPUTranspose"]
    assert applied(pf.autoschedule(sums, "gpu", layouts=fortran)) == ["GPUColumnReduction"]


def test_known_sizes_shape_the_groups():
    def axes(kernel):
        (grid, *_) = lower(pf.autoschedule(kernel, "cuda").nest, CUDA).schedule
        return {axis.tag: axis.extent for axis in grid.axes if isinstance(axis.extent, int)}

    sums = typed(ROWS, "y[i] = sum(j, x[i,j])")
    assert axes(sums) == {"l.0": 128}
    assert axes(pf.assume(sums, "m <= 64")) == {"l.0": 8, "l.1": 16}
    assert axes(pf.fix_parameters(sums, n=2, m=1 << 20))["g.0"] == 256
    thin = pf.fix_parameters(typed(CUBE, "c[i,j] = sum(k, a[i,k]*b[k,j])"), p=3)
    assert applied(pf.autoschedule(thin, "cuda")) == ["GPUFallback"]
    for name, sizes in (("matmul", {"m": 20, "n": 9, "p": 99}), ("transpose", {"m": 20, "n": 9})):
        small = pf.autoschedule(pf.fix_parameters(KERNELS[name].plain, **sizes), "cuda")
        assert f"{KERNELS[name].rule} declined: all of it is a single tile" in pf.explain(small)


def test_an_array_with_a_declared_type_is_not_inlined():
    kernel = typed("{[i,j]: 0<=i,j<n}", "<int32> t[i] = 10*x[i]\ny[j] = t[j] / 2")
    assert "t" in pf.autoschedule(kernel, "gpu").nest.temporaries
    assert "t" not in scheduled("line").nest.temporaries


def test_an_untyped_kernel_and_a_device_as_the_target():
    kernel = pf.autoschedule(pf.make_kernel(LINE, "y[i] = 2*x[i]"), "gpu")
    np.testing.assert_array_equal(pf.compile(kernel)(x=np.arange(5)), [0, 2, 4, 6, 8])
    on_device = replace(get_device().target, kind="gpu")
    assert applied(pf.autoschedule(KERNELS["gemv"].plain, on_device)) == ["GPUGemv"]


@pytest.mark.parametrize("value", [0, -4, 2.5, "8"])
def test_parameters_are_counts(value):
    with pytest.raises(pf.TransformError, match="GPUMatmul: depth must be a positive integer"):
        gpu.GPUMatmul(depth=value)


def test_a_sum_that_reads_other_elements_of_its_array_has_one_tree():
    statements = lower(scheduled("substitution").nest, CUDA).nest.statements
    assert {statement.loops for statement in statements if statement.barrier} == {("i",)}


def test_a_range_that_starts_anywhere_gets_no_more_groups_than_it_needs():
    kernel = pf.autoschedule(pf.make_kernel("{[i]: k<=i<n}", "y[i] = 1"), "cuda")
    (grid,) = lower(kernel.nest, CUDA).schedule
    assert evaluate(grid.axes[0].extent, {"k": 5000, "n": 6000}) <= 2
