"""No field of a loopy kernel is dropped without a word."""

import dataclasses
import inspect
import re

import loopy as lp
import numpy as np
import pymbolic.primitives as p
import pyopencl.array as cla
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.frontend.loopy_fields import FIELDS
from polyfuse.runtime.devices import get_device

pytestmark = pytest.mark.filterwarnings("ignore::loopy.LoopyWarning")
# Constants of the array classes, and what their bases keep for themselves.
SHARED = {"allowed_extra_kwargs", "min_target_axes", "max_target_axes"}
SHARED |= {"fields", "__slots__", "_cached_hash"}
FOUR = "{[i]: 0<=i<4}"


def loopy_kernel(*args, **options):
    return lp.make_kernel(*args, lang_version=(2018, 2), **options)


def by_loopy(kernel, **arguments):
    queue = get_device("cpu").queue
    (result,) = kernel.executor(queue.context)(queue, **arguments)[1]
    return (result.get() if isinstance(result, cla.Array) else result).tolist()


def leaves(base):
    below = [leaf for each in base.__subclasses__() for leaf in leaves(each)]
    return [base, *below] if base.__module__.startswith("loopy.") else []


def fields_in_loopy(name):
    if name == "make_kernel":
        return set(inspect.signature(lp.make_kernel).parameters)
    if name == "instruction options":
        source = inspect.getsource(lp.kernel.creation.parse_insn_options)
        return set(re.findall(r'opt_key == "(\w+)"', source))
    modules = (lp, lp.kernel.data, lp.kernel.array)
    kind = next(getattr(module, name) for module in modules if hasattr(module, name))
    if name.endswith("ImplementationTag"):
        return {each.__name__ for each in leaves(kind) if not each.__subclasses__()}
    if issubclass(kind, lp.kernel.array.ArrayBase):
        return {field for base in kind.__mro__ for field in inspect.get_annotations(base)} - SHARED
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    if name == "Options":
        return set(vars(kind())) - {"_cached_hash"}
    parameters = inspect.signature(kind.__init__).parameters.values()
    named = {each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}
    return (named | set(getattr(kind, "fields", ()))) - {"self"}


@pytest.mark.parametrize("name", FIELDS)
def test_the_table_has_every_field(name):
    fields = fields_in_loopy(name)
    assert fields
    assert fields - FIELDS[name].names == set()


def test_the_table_has_every_class():
    bases = (lp.InstructionBase, lp.KernelArgument, lp.kernel.array.ArrayBase)
    kinds = {kind.__name__ for base in bases for kind in leaves(base) if not kind.__subclasses__()}
    assert kinds <= FIELDS.keys()


@pytest.mark.parametrize("make", [loopy_kernel, pf.make_kernel])
@pytest.mark.parametrize(("offset", "scalars"), [(2, {}), ("o", {"o": 2})])
def test_an_offset_counts_from_the_start_of_the_buffer(make, offset, scalars):
    data = [lp.GlobalArg("x", np.float64, shape=6, offset=offset), ...]
    kernel, x = make(FOUR, "y[i] = x[i]", data), np.arange(6.0)
    assert interpret(kernel, x=x, **scalars)["y"].tolist() == [2, 3, 4, 5]
    for run in (pf.compile(kernel), pf.jit(kernel), pf.compile(pf.split_iname(kernel, "i", 2))):
        assert run(x=x, **scalars).tolist() == [2, 3, 4, 5]
    on_device = cla.to_device(get_device("cpu").queue, np.arange(8.0))[2:]
    assert pf.compile(kernel)(x=on_device, **scalars).get().tolist() == [2, 3, 4, 5]
    if make is loopy_kernel and not scalars:
        assert by_loopy(kernel, x=x) == by_loopy(kernel, x=on_device) == [2, 3, 4, 5]


def test_a_named_offset():
    kernel = loopy_kernel(FOUR, "y[i] = x[i]", [lp.GlobalArg("x", float, shape=6, offset="o"), ...])
    run, x = pf.compile(kernel), np.arange(6.0)
    assert [run(x=x, o=o)[0] for o in (1, 0, 2)] == [1, 0, 2]
    assert run(x=x)[0] == 0
    assert run(x=cla.to_device(get_device("cpu").queue, np.arange(9.0))[3:]).get()[0] == 3
    assert pf.compile(pf.fix_parameters(kernel, o=1))(x=x)[0] == 1
    for o in (3, -1):
        with pytest.raises(pf.PolyfuseError, match="x"):
            run(x=x, o=o)


def test_an_offset_of_a_matrix_and_of_an_output():
    data = [lp.GlobalArg("x", float, shape=(3, 3), offset=2), lp.GlobalArg("y", shape=5, offset=1)]
    kernel = loopy_kernel("{[i,j]: 0<=i,j<2}", "y[2*i+j] = x[i,j]", data)
    x = np.arange(9.0).reshape(3, 3)
    assert by_loopy(kernel, x=x, y=np.zeros(5)) == [0, 2, 3, 5, 6]
    assert pf.compile(kernel)(x=x).tolist() == [0, 2, 3, 5, 6]


def test_an_offset_in_programs_and_fused_kernels():
    data = [lp.GlobalArg("t", float, shape=6, offset=2), ...]
    first = pf.make_kernel("{[i]: 0<=i<6}", "t[i] = 2*x[i]", [lp.GlobalArg("x,t", float, (6,))])
    second, x = pf.make_kernel(FOUR, "y[i] = t[i]", data), np.arange(6.0)
    program = pf.Program([pf.Call(first), pf.Call(second)], outputs=["y"])
    assert program(x=x).tolist() == [4, 6, 8, 10]
    with pytest.raises(pf.TransformError, match="offset"):
        pf.fuse_kernels([first, second])


def sharing(text, dtype=np.float64):
    shared = (
        lp.TemporaryVariable(n, dtype, (4,), lp.AddressSpace.PRIVATE, base_storage="s")
        for n in "tu"
    )
    data = [lp.GlobalArg("x,y", np.float64, shape=(4,)), *shared]
    return loopy_kernel("{[i,j,k,l]: 0<=i,j,k,l<4}", text, data, seq_dependencies=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("t[i] = x[i] \n u[j] = 10*x[j] \n y[k] = t[k] + u[k]", [0, 20, 40, 60]),
        ("t[i] = x[i] \n y[j] = t[3-j] \n u[k] = 10*x[k] \n y[l] = y[l] + u[l]", [3, 12, 21, 30]),
    ],
)
def test_base_storage(text, expected):
    kernel, x = sharing(text), np.arange(4.0)
    allocated = lp.allocate_temporaries_for_base_storage(kernel)
    assert by_loopy(allocated, x=x, y=np.zeros(4)) == expected
    assert pf.compile(kernel)(x=x).tolist() == pf.compile(allocated)(x=x).tolist() == expected


def test_shared_storage_needs_a_dtype():
    with pytest.raises(pf.KernelError, match="base_storage"):
        pf.compile(sharing("t[i] = x[i] \n u[j] = 1 \n y[k] = t[k] + u[k]", None))


def test_a_sub_array_starts_where_its_loop_does():
    callee = lp.make_function("{[k]: 0<=k<4}", "b[k] = 2*a[k]", name="f", lang_version=(2018, 2))
    caller = loopy_kernel(
        "{[i,j]: 1<=i<5 and 2<=j<6}",
        "[j]: y[j] = f([i]: x[i])",
        [lp.GlobalArg("x,y", np.float64, shape=(6,))],
    )
    unit, x = lp.merge([caller, callee]), np.arange(6.0)
    assert by_loopy(unit, x=x, y=np.zeros(6)) == [0, 0, 2, 4, 6, 8]
    assert pf.compile(unit)(x=x).tolist() == [0, 0, 2, 4, 6, 8]


def test_an_axis_tagged_sep_is_one_array_for_each_index():
    data = [lp.GlobalArg("x", np.float64, shape=(2, 4), dim_tags="sep,c"), ...]
    arrays = {"x_s0": np.arange(4.0), "x_s1": np.ones(4)}
    kernel = loopy_kernel(FOUR, "y[i] = x[0,i] - x[1,i]", data)
    x = np.stack(list(arrays.values()))
    assert by_loopy(kernel, x=x) == pf.jit(kernel)(x=x).tolist() == [-1, 0, 1, 2]
    assert interpret(kernel, x=list(x))["y"].tolist() == [-1, 0, 1, 2]
    with pytest.raises(pf.ArgumentError, match="the 2 arrays"):
        pf.compile(kernel)(x=np.ones((3, 4)))
    assert pf.compile(kernel)(**arrays).tolist() == [-1, 0, 1, 2]
    looped = pf.make_kernel("{[c,i]: 0<=c<2 and 0<=i<4}", "x[c,i] = x[c,i] + c + 1", data)
    result = pf.compile(looped)(**arrays)
    assert (result.x_s0.tolist(), result.x_s1.tolist()) == ([1, 2, 3, 4], [3] * 4)


def test_an_output_that_nothing_writes():
    data = [lp.GlobalArg("z", np.float64, shape=(2,), is_output=True, is_input=False), ...]
    result = pf.compile(loopy_kernel(FOUR, "y[i] = x[i]", data))(x=np.ones(4))
    assert (result.z.tolist(), result.y.tolist()) == ([0, 0], [1] * 4)


def test_preprocessed_kernels_and_nan_nodes():
    data = [lp.GlobalArg("x", np.float64, shape=(4,)), ...]
    kernel = lp.preprocess_kernel(loopy_kernel(FOUR, "y[0] = sum(i, sqrt(x[i]))", data))
    assert pf.compile(kernel)(x=np.full(4, 4.0)).tolist() == [8]
    nan = lp.Assignment(p.Variable("y")[p.Variable("i")], p.NaN(np.float32))
    assert np.isnan(pf.compile(loopy_kernel(FOUR, [nan]))()).all()


@pytest.mark.parametrize("make", [loopy_kernel, pf.make_kernel])
@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"options": lp.Options(build_options=["-Dc=2"])}, "build_options"),
        ({"options": lp.Options(edit_code=True)}, "edit_code"),
    ],
)
def test_fields_that_are_refused_by_name(make, options, field):
    with pytest.raises(pf.KernelError, match=field):
        pf.compile(make(FOUR, "y[i] = c*x[i]", **options))
