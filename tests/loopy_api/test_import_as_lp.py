"""`import polyfuse as lp` runs a loopy script."""

import pickle

import loopy
import numpy as np
import pyopencl.array as cla
import pytest

import polyfuse as lp
from polyfuse.runtime.devices import get_device

pytestmark = pytest.mark.filterwarnings("ignore::loopy.LoopyWarning")
X = np.arange(5, dtype=np.float32)


@pytest.fixture
def queue():
    return get_device("cpu").queue


def line(text="y[i] = 2*x[i] + 1", *data, **options):
    return lp.make_kernel("{[i]: 0<=i<n}", text, *data, **options)


def typed(kernel):
    return lp.add_and_infer_dtypes(kernel, {"x": np.float32})


def test_every_public_name_of_loopy_exists():
    names = [*loopy.__all__, "set_options"]
    assert [name for name in names if not hasattr(lp, name) or name not in dir(lp)] == []
    assert lp.GlobalArg is loopy.GlobalArg and lp.symbolic is loopy.symbolic


def test_outputs_come_back_where_the_inputs_are(queue):
    kernel = lp.split_iname(line(), "i", 2, outer_tag="g.0", inner_tag="l.0")
    event, (on_host,) = kernel(queue, x=X)
    run = kernel.executor(queue.context)
    _, (on_device,) = run(queue, x=cla.to_device(queue, X), wait_for=[event])
    _, (fetched,) = run(queue, x=cla.to_device(queue, X), out_host=True)
    _, (sent,) = run(queue, x=X, out_host=False)
    _, (supplied,) = run(queue, x=X, y=on_device)
    assert type(on_host) is type(fetched) is np.ndarray and supplied is on_device
    for result in (on_host, on_device.get(), fetched, sent.get()):
        assert result.tolist() == [1, 3, 5, 7, 9]
    assert pickle.loads(pickle.dumps(kernel)) == kernel


def test_options_and_a_call_without_a_queue(capsys):
    kernel = lp.set_options(line("z[i] = x[i] \n a[i] = -x[i]"), return_dict=True, write_code=True)
    event, outputs = kernel(x=X)
    assert event is None and list(outputs) == ["a", "z"] and outputs["a"][4] == -4
    assert "loopy_kernel" in capsys.readouterr().out


def test_loopys_transforms_are_checked_and_recorded():
    kernel = lp.extract_subst(line(), "twice", "2*x[e]", "e")
    kernel = lp.rename_argument(kernel, "y", "out")
    assert [step.evidence for step in kernel.steps] == ["proved"] * 2
    assert lp.replay(line(), kernel.steps) == kernel
    with pytest.raises(lp.IllegalTransform):
        lp.remove_instructions(line("y[i] = x[i] \n y[i] += 1 {id=more}"), {"more"})


def test_a_kernel_is_looked_into_like_a_translation_unit():
    kernel = typed(line(name="affine"))
    assert kernel["affine"].arg_dict["y"].dtype.numpy_dtype == np.float32
    assert kernel.default_entrypoint.all_inames() == {"i"} and kernel.entrypoints == {"affine"}
    linear = lp.get_one_linearized_kernel(kernel["affine"], kernel.callables_table)
    assert kernel.with_kernel(linear)(x=X)[1][0].tolist() == [1, 3, 5, 7, 9]
    assert loopy.preprocess_kernel(kernel).state == loopy.KernelState.PREPROCESSED
    with pytest.raises(lp.KernelError, match="Did you mean 'affine'"):
        kernel["afine"]


def test_counts():
    kernel, sizes = typed(line()), {"n": 10}
    operations = lp.get_op_map(kernel, subgroup_size=32).filter_by(dtype=[np.float32])
    assert operations.eval_and_sum(sizes) == 20
    assert lp.get_mem_access_map(kernel, subgroup_size=32).to_bytes().eval_and_sum(sizes) == 80


def test_generated_code_follows_the_target():
    kernel = typed(line())
    code = lp.generate_code_v2(kernel)
    assert code.device_code() == lp.generate_code(kernel)
    assert "clEnqueueNDRangeKernel" in code.host_code()
    (declaration,) = lp.generate_header(kernel)
    assert str(declaration).rstrip(";") + "\n" + lp.generate_body(kernel) in code.device_code()
    for target, language in ((lp.CTarget(), "c"), (lp.CudaTarget(), "cuda")):
        source = lp.generate_code_v2(kernel.copy(target=target)).device_code()
        assert source == lp.generate_code(kernel, language)


def test_a_kernel_as_a_script_keeps_its_order_and_its_arithmetic():
    kernel = lp.make_kernel("{[j,i]: 0<=i,j<n}", "y[0] = x[i] + x[j] + y[0]//2", assumptions="n>1")
    given = {"x": np.array([200, 100], np.uint8), "y": np.zeros(1, np.int32)}
    exec(lp.t_unit_to_python(kernel), names := {})
    assert lp.compile(names["t_unit"])(**given).tolist() == [251]
    assert "2*x[i]" in loopy.t_unit_to_python(line().to_loopy())


def test_calls_of_kernels():
    twice = lp.make_function("{[k]: 0<=k<4}", "b[k] = 2*a[k]", name="f", lang_version=(2018, 2))
    caller = lp.make_kernel(
        "{[i]: 0<=i<2}", "y[i,:] = f(x[i,:])", [lp.GlobalArg("x,y", np.float64, shape=(2, 4))]
    )
    with pytest.raises(lp.KernelError, match="pf.merge"):
        lp.compile(caller)
    merged = lp.inline_callable_kernel(lp.merge([caller, lp.split_iname(twice, "k", 2)]), "f")
    assert merged(x=np.eye(2, 4))[1][0].tolist() == (2 * np.eye(2, 4)).tolist()
    scalar = lp.make_function("{:}", "b = a + 1", name="g", lang_version=(2018, 2))
    assert lp.merge([line("y[i] = g(x[i])"), scalar])(x=X)[1][0].tolist() == [1, 2, 3, 4, 5]


def test_the_options_of_auto_test_vs_ref(queue):
    kernel, quickly = typed(line()), {"vary_sizes": False, "quiet": True}
    given = {"x": np.arange(6.0), "unused": 1}
    report = lp.auto_test_vs_ref(kernel, queue.context, kernel, [], [], given, **quickly)
    assert report["elapsed_wall"] == report.timing.median and report.sizes == ({"n": 6},)
    other = typed(line("y[i] = 2*x[i]"))
    named = {"ref_prog": kernel, "ctx": queue.context, "test_prog": other, **quickly}
    with pytest.raises(loopy.diagnostic.AutomaticTestFailure, match="too far"):
        lp.auto_test_vs_ref(**named, check_result=lambda a, b: (abs(a - b).max() < 0.5, "too far"))
    lp.auto_test_vs_ref(**named, check_result=lambda a, b: (abs(a - b).max() < 1.5, None))
    assert "Not compared" in str(lp.auto_test_vs_ref(**named, do_check=False))


@pytest.mark.parametrize("order", "CF")
def test_auto_test_vs_ref_follows_a_split_axis(order):
    def matrix(value):
        return lp.make_kernel("{[i,j]: 0<=i<n and 0<=j<3}", f"y[i,j] = x[i,j] + {value}")

    options = {"parameters": {"n": 10}, "vary_sizes": False, "quiet": True}
    split = lp.split_array_axis(matrix("i"), "x,y", 0, 4, order)
    lp.auto_test_vs_ref(matrix("i"), split, **options)
    with pytest.raises(lp.MismatchError, match=r"y\[9,0\]"):
        lp.auto_test_vs_ref(matrix("i % 9"), split, **options)


def test_a_caller_is_transformed_before_its_callee_is_known():
    twice = lp.make_function("{[k]: 0<=k<2}", "b[k] = 2*a[k]", name="f", lang_version=(2018, 2))
    caller = line("y[i,:] = f(x[i,:])", [lp.GlobalArg("x,y", np.float64, shape="n,2"), ...])
    merged = lp.merge([lp.split_iname(caller, "i", 2, outer_tag="g.0"), twice])
    assert merged(x=np.ones((3, 2)))[1][0].tolist() == [[2, 2]] * 3


def test_scans():
    kernel = typed(lp.make_kernel("{[i,j]: 0<=i<n and 0<=j<=i}", "y[i] = sum(j, x[j])"))
    scan = lp.realize_reduction(kernel, force_scan=True)
    assert "j" not in scan.inames and scan(x=X)[1][0].tolist() == [0, 1, 3, 6, 10]
    kernel = typed(lp.make_kernel("{[i,j]: 0<=i,j<n}", "y[i] = sum(j, x[j])"))
    with pytest.warns(lp.PolyfuseWarning, match="not as a scan"):
        assert lp.realize_reduction(kernel, force_scan=True)(x=X)[1][0].tolist() == [10] * 5


def test_older_names_and_bare_kernels():
    kernel = lp.tag_data_axes(lp.make_einsum("ij->ij", "x"), "out", "f,f")
    assert kernel(x=np.ones((2, 3)))[1][0].flags.f_contiguous
    bare = lp.tag_instructions(kernel.default_entrypoint, "mine")
    assert isinstance(bare, loopy.LoopKernel) and lp.find_instructions(bare, "tag:mine")
