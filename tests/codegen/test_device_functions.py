"""The type of a function that polyfuse leaves to the device is looked up, and never guessed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import polyfuse as pf

PREAMBLE = """
/* int halved(int a) would truncate. */
typedef float real;
static inline real halved(const int a) { return a / 2.0f; }
int doubled(float a) { return 2 * a; }
#define SCALED(a) (0.25f * (a))
#define HIDDEN(a) halved(a)
"""


def line(text):
    return pf.make_kernel("{[i]: 0<=i<n}", text, preambles=[("own", PREAMBLE)])


def test_each_result_has_its_functions_type():
    x = np.array([0x3F80, 0xC001], np.uint16)
    wanted = {
        "as_float(uint32(x[i]) << 16)": (x.astype("u4") << 16).view("f4"),
        "convert_char_sat(x[i])": np.array([127, 127], "i1"),
        "popcount(x[i])": np.array([7, 3], "u2"),
        "ilogb(float32(x[i]))": np.array([13, 15], "i4"),
        "halved(x[i])": (x / 2).astype("f4"),
        "doubled(x[i]/4)": (x // 2).astype("i4"),
        "SCALED(x[i])": x / 4,
    }
    kernel = line("\n".join(f"y{n}[i] = {text}" for n, text in enumerate(wanted)))
    found = pf.compile(kernel)(x=x)
    for n, (text, values) in enumerate(wanted.items()):
        assert_array_equal(getattr(found, f"y{n}"), values, text, strict=True)


@pytest.mark.parametrize(
    ("text", "message"), [("HIDDEN(x[i])", "Declare it"), ("as_float(x[i])", "32 bits, not int64")]
)
def test_what_has_no_known_type_is_refused(text, message):
    with pytest.raises(pf.KernelError, match=message):
        pf.compile(line(f"y[i] = {text}"))(x=np.arange(2))
