"""Vectors, structs, calls with several results, symbols and C code, from either `make_kernel`."""

import islpy as isl
import loopy as lp
import numpy as np
import pymbolic.primitives as p
import pyopencl.array as cla
import pytest
from constantdict import constantdict
from pyopencl import cltypes

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.runtime.devices import get_device

pytestmark = pytest.mark.filterwarnings("ignore::loopy.LoopyWarning")
LINE = "{[i]: 0<=i<n}"
VECTORS = np.arange(8, dtype=np.float32).view(cltypes.float4)
PAIR = np.dtype([("a", np.float32), ("b", np.int64)], align=True)


def by_loopy(*args, **options):
    return lp.make_kernel(*args, lang_version=(2018, 2), seq_dependencies=True, **options)


@pytest.fixture(params=[by_loopy, pf.make_kernel])
def make(request):
    return request.param


def test_arithmetic_on_vectors(make):
    data = [lp.GlobalArg("x", cltypes.float4, shape="n"), lp.ValueArg("a", cltypes.float4), ...]
    text = "for i \n <> t = x[i] \n t = t*t.y + a \n y[i] = t \n z[i] = dot(t, a) \n end"
    kernel = make(LINE, text, data)
    result = pf.jit(kernel)(x=VECTORS, a=cltypes.make_float4(1, 0, 0, 2))
    assert result.y.dtype == cltypes.float4
    assert result.y.view(np.float32).tolist() == [1, 1, 2, 5, 21, 25, 30, 37]
    assert result.z.tolist() == [11, 95]


def test_vectors_on_a_device_and_declared_later():
    queue = get_device("cpu").queue
    untyped = pf.make_kernel(LINE, "s = sum(i, x[i])")
    with pytest.raises(pf.ArgumentError, match="add_dtypes"):
        pf.compile(untyped)(x=VECTORS)
    kernel = pf.add_dtypes(untyped, {"x": cltypes.float4})
    _, (total,) = kernel(queue, x=cla.to_device(queue, VECTORS))
    assert total.get().tolist() == (4, 6, 8, 10)
    with pytest.raises(pf.ArgumentError, match="must have the fields"):
        kernel(queue, x=np.ones(2))


def test_a_field_as_the_target(make):
    kernel = make(LINE, "r[i].b = r[i].b + i", [lp.GlobalArg("r", PAIR, shape="n"), ...])
    pairs = np.ones(3, PAIR)
    assert pf.compile(kernel)(r=pairs).tolist() == pairs.tolist() == [(1, 1), (1, 2), (1, 3)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y[i] = 1 if x[i] > 0 else 0", "takes no vector"),
        ("y[i] = x[i].q", "the fields are"),
        ("<float32> t = x[i] \n y[i] = t", "is one number"),
        ("y[i] = x[i] + make_float2(1, 2)", "different fields"),
        ("y[i].a = 1", "declare the dtype of 'y'"),
    ],
)
def test_mistakes_with_vectors(text, message):
    with pytest.raises(pf.KernelError, match=message):
        pf.make_kernel(LINE, text, [lp.GlobalArg("x", cltypes.float4, shape="n"), ...])


def test_random123_gives_its_published_answer(make):
    text = """
        <> counter = make_uint4(0, 0, 0, 0) {inames=i}
        y[i], counter = philox4x32(counter, make_uint2(i, 0))
        z[i] = counter.x
    """
    result = pf.compile(make(LINE, text))(n=2)
    assert result.y[0].tolist() == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    assert result.z.tolist() == [1, 1]


class Divide(lp.ScalarCallable):
    def with_types(self, dtypes, table):
        types = constantdict(dict.fromkeys((0, 1, -1, -2), lp.to_loopy_type(np.int32)))
        return self.copy(arg_id_to_dtype=types, name_in_target="divide"), table

    def generate_preambles(self, target):
        yield "divide", "int divide(int a, int b, int *rest) { *rest = a % b; return a / b; }"


class Report(lp.ScalarCallable):
    def with_types(self, dtypes, table):
        types = constantdict({0: lp.to_loopy_type(np.int32)})
        return self.copy(arg_id_to_dtype=types, name_in_target="report"), table

    def generate_preambles(self, target):
        yield "report", 'void report(int a) { printf("<%d>\\n", a); }'


def test_a_function_with_two_results_may_overwrite_its_argument(make):
    kernel = make(LINE, "x[i], y[i] = f(x[i], 3)")
    with pytest.raises(pf.KernelError, match="register_callable"):
        pf.compile(kernel)
    result = pf.compile(pf.register_callable(kernel, "f", Divide("f")))(x=np.int32([7, 11]))
    assert (result.x.tolist(), result.y.tolist()) == ([2, 3], [1, 2])


def test_a_function_without_results(capfd):
    kernel = pf.register_callable(pf.make_kernel(LINE, "f(2*i)"), "f", Report("f"))
    event, outputs = kernel(get_device("cpu").queue, n=2)
    event.wait()
    assert outputs == () and "<0>\n<2>" in capfd.readouterr().out


def test_a_tuple_is_assigned_at_once(make):
    kernel = make(LINE, "a[i], b[i] = make_tuple(b[i], a[i])")
    result = interpret(kernel, a=np.array([1]), b=np.array([2]))
    assert (result["a"].tolist(), result["b"].tolist()) == ([2], [1])


def ten(kernel, name):
    return (lp.to_loopy_type(np.float64), "TEN") if name == "c" else None


def test_a_symbol_from_a_mangler(make):
    options = {"symbol_manglers": [ten], "preambles": [("ten", "#define TEN 10.0")]}
    data = [lp.GlobalArg("x,y", np.float64, shape="n"), lp.ValueArg("n", np.int32)]
    assert pf.jit(make(LINE, "y[i] = c*x[i]", data, **options))(x=np.ones(2)).tolist() == [10, 10]


def test_indexof_follows_the_declared_order(make):
    data = [lp.GlobalArg("y", np.int32, shape=(2, 3), order="F", is_input=False)]
    kernel = make("{[i,j]: 0<=i<2 and 0<=j<3}", "y[i,j] = indexof(y[i,j])", data)
    assert interpret(kernel)["y"].tolist() == [[0, 2, 4], [1, 3, 5]]


def test_an_array_without_a_shape_may_be_longer(make):
    data = [lp.GlobalArg("x,y", np.float64, shape=None), ...]
    run = pf.compile(make(LINE, "y[i] = x[i+1]", data))
    assert run(x=np.arange(6.0), y=np.full(4, 9.0), n=2).tolist() == [1, 2, 9, 9]
    assert run(x=np.arange(3.0)).tolist() == [1, 2]
    with pytest.raises(pf.ArgumentError, match="'x' has shape"):
        run(x=np.arange(2.0), n=2)


def test_what_is_assumed_of_a_temporary_is_not_relied_on():
    kernel = lp.assume(
        by_loopy("{:}", "<int32> t = a \n y = t // 2"), isl.BasicSet("[t] -> {: t >= 0}")
    )
    assert pf.compile(kernel)(a=np.int32(-3)) == -2
    counted = pf.make_kernel("{[j]: 0<=j<t}", "<> t = a \n y = sum(j, 1)", assumptions="t >= 1")
    assert pf.compile(counted)(a=0) == 0


def test_a_nan_node(make):
    assert np.isnan(interpret(make("{:}", [lp.Assignment("y", p.NaN(np.float32))]))["y"])


def test_an_array_of_vectors_is_prefetched_by_its_name():
    kernel = pf.make_kernel(
        LINE, "y[i] = x[i].x + x[i].w", [lp.GlobalArg("x", cltypes.float4, "n"), ...]
    )
    kernel = pf.add_prefetch(pf.split_iname(kernel, "i", 2), "x", "i_inner")
    assert len(kernel.steps) == 2 and str(kernel).count("_fetch[i_inner]") == 2
    assert interpret(kernel, x=VECTORS)["y"].tolist() == [3, 11]


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("argmax(j, x[j], j)", ([3, 3, 3, 4], [0, 0, 2, 3])),
        ("reduce(segmented(sum), j, x[j], x[j] == 1)", ([3, 1, 4, 8], [0, 1, 1, 1])),
    ],
)
def test_scans_that_loopy_has_realized(reduction, expected):
    kernel = by_loopy("{[i,j]: 0<=i<4 and 0<=j<=i}", f"a[i], b[i] = {reduction}")
    kernel = lp.add_and_infer_dtypes(kernel, {"x": np.int32})
    result = interpret(lp.realize_reduction(kernel, force_scan=True), x=np.int32([3, 1, 3, 4]))
    assert (result["a"].tolist(), result["b"].tolist()) == expected


def test_c_code_on_scalars(make):
    code = lp.CInstruction("i", "low = u - i; if (u > 1) high += n;", assignees="low; high")
    data = [lp.TemporaryVariable(name, np.float32, ()) for name in ("low", "high")]
    lines = ["for i", "<float32> u = x[i]", "high = 0", code, "y[i] = 10*high + low", "end"]
    kernel = make(LINE, lines, [*data, ...])
    kernel = pf.split_iname(kernel, "i", 2, outer_tag="g.0")
    assert pf.compile(kernel)(x=np.float32([1, 2, 3])).tolist() == [1, 31, 31]
    assert "proved, if the C code touches only what it declares" in str(kernel.steps)


def test_c_code_keeps_the_order_that_its_accesses_need():
    code = lp.CInstruction("i", "t = 2*t + i;", assignees="t")
    data = [lp.TemporaryVariable("t", np.int32), ...]
    with pytest.raises(pf.IllegalTransform):
        pf.tag_inames(pf.make_kernel(LINE, ["t = 0", code, "y = t"], data), "i:g.0")
    with pytest.raises(pf.KernelError, match="with `break`"):
        pf.make_kernel(LINE, [lp.CInstruction("i", "if (i > 2) break;")])


def test_c_code_on_arrays(make, launcher):
    code = lp.CInstruction("i", "y[i] = x[2*i] + x[2*i + 1];", ["x"], assignees="y[i]")
    data = [lp.GlobalArg("x", np.float32, shape="n,2"), lp.GlobalArg("y", np.float32, shape="n")]
    kernel, x = make(LINE, [code], [*data, ...]), np.arange(6, dtype=np.float32).reshape(3, 2)
    run = pf.compile(pf.split_iname(kernel, "i", 2, outer_tag="g.0"))
    assert run(x=x).tolist() == pf.jit(kernel)(x=x).tolist() == [1, 5, 9]
    with pytest.raises(pf.ArgumentError, match="declared strides"):
        run(x=np.asfortranarray(x))
    with pytest.raises(pf.TransformError, match="C code indexes 'x'"):
        pf.add_prefetch(kernel, "x")


def test_c_code_that_updates_an_array_runs_once_and_in_order():
    code = lp.CInstruction("i", "if (i) y[i] += y[i - 1]*w;", assignees="y[i]")
    data = [lp.GlobalArg("y", np.int64, shape="n"), ...]
    kernel = pf.make_kernel(LINE, ["for i", "<> w = v[ix[i]]", code, "end"], data)
    given = {"y": np.ones(4, np.int64), "v": np.array([2]), "ix": np.zeros(4, int)}
    assert pf.jit(kernel)(**given).tolist() == [1, 3, 7, 15]
    with pytest.raises(pf.IllegalTransform):
        pf.tag_inames(kernel, "i:g.0")


class HornerReductionOperation(lp.library.reduction.ScalarReductionOperation):
    def neutral_element(self, dtype, callables_table, target):
        return 0, callables_table

    def __call__(self, dtype, total, term, callables_table, target):
        return 10 * total + term, callables_table


def test_a_reduction_of_ones_own_keeps_its_order(make):
    value = lp.Reduction(HornerReductionOperation(), ("i",), lp.symbolic.parse("x[i]"))
    kernel = make(LINE, [lp.Assignment("y", value)])
    assert pf.jit(kernel)(x=np.array([1, 2, 3])) == 123
    with pytest.raises(pf.IllegalTransform):
        pf.tag_inames(kernel, "i:l.0")
