import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.types.inference import infer_types
from polyfuse.ir.type_tags import TypedLike


def storage(text, name="y", declarations=(), **given):
    kernel = pf.make_kernel("{[i,j]: 0<=i,j<n}", text, [*declarations, ...])
    given = {
        key: np.dtype(value) if isinstance(value, str) else value for key, value in given.items()
    }
    return infer_types(kernel.nest, given).storage(name)


@pytest.mark.parametrize(
    ("value", "x", "result"),
    [
        ("2.5*x[i]", "f4", "f4"),
        ("x[i]*sqrt(2.0)/n", "f4", "f4"),
        ("2.5*x[i]", "i1", "f8"),
        ("x[i] + 1", "u1", "u1"),
        ("x[i] + i", "u1", "i4"),
        ("x[i] + n", "i8", "i8"),
        ("x[i] + 1", "?", "i8"),
        ("x[i]/x[i]", "i2", "f8"),
        ("x[i]**-1", "i4", "f8"),
        ("sqrt(x[i])", "i2", "f4"),
        ("exp(x[i]) + 1", "f2", "f2"),
        ("x[i]*1j", "f4", "c8"),
        ("abs(x[i])", "c8", "f4"),
        ("x[i] > 0", "f8", "?"),
        ("1 if x[i] > 0 else 0", "f4", "i8"),
        ("0.5 if x[i] > 0 else 0", "f4", "f8"),
        ("sum(j, x[j])", "?", "i8"),
        ("sum(j, x[j])", "u1", "u8"),
        ("product(j, x[j])", "i4", "i8"),
        ("sum(j, x[j])", "f4", "f4"),
        ("max(j, x[j])", "i1", "i1"),
        ("any(j, x[j] > 0)", "f4", "?"),
        ("mystery(x[i], 2.0)", "f4", "f4"),
    ],
)
def test_results(value, x, result):
    assert storage(f"y[i] = {value}", x=x) == result


def test_a_python_scalar_is_weak_and_a_numpy_scalar_is_not():
    assert storage("y[i] = a*x[i]", x="f4", a=float) == "f4"
    assert storage("y[i] = a*x[i]", x="f4", a="f8") == "f8"


def test_a_temporary_that_gets_only_weak_values_stays_weak():
    assert storage("<> c = 1.0/n\ny[i] = c*x[i]", x="f4") == "f4"


def test_a_temporary_waits_for_all_writers_of_what_it_reads():
    text = "<> t = 0\nfor i\n<> u = t + (x[i] > 0)\nt = t + x[i]\ny[i] = u\nend"
    assert storage(text, x="f4") == "f4"


def test_float16_temporaries_hold_float32():
    text = "<> t = 2*x[i]\ny[i] = t"
    assert (storage(text, "t", x="f2"), storage(text, "y", x="f2")) == ("f4", "f2")


def test_a_temporary_typed_like_another_variable():
    like = lp.TemporaryVariable("t", shape=(), tags=frozenset([TypedLike("x")]))
    assert storage("t = 0\ny[i] = t + x[i]", "t", [like], x="i2") == "i2"


def test_declared_beats_given_beats_inferred():
    assert storage("y[i] = x[i]", x="f8", y="i2") == "i2"
    declared = [lp.GlobalArg("y", np.float32, "n")]
    assert storage("y[i] = x[i]", "y", declared, x="f8", y="i2") == "f4"


def test_missing_dtypes_are_named():
    with pytest.raises(pf.KernelError, match=r"'a', 'y' is not known.*add_dtypes"):
        storage("y[i] = y[i] + a*x[i]", x="f4")


def test_complex_values_are_not_stored_as_real():
    with pytest.raises(pf.ArgumentError, match="'y' is float32"):
        storage("y[i] = x[i]", x="c8", y="f4")


def test_an_unsupported_dtype_is_named():
    with pytest.raises(pf.ArgumentError, match="'x' has the dtype"):
        storage("y[i] = x[i]", x="M8[s]")
