"""Scheduled kernels that need barriers, relaunches or special storage, for several test files."""

from dataclasses import dataclass

import loopy as lp
import numpy as np

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret

ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"
CASES = {}


@dataclass
class Case:
    plain: pf.Kernel
    scheduled: pf.Kernel
    arguments: dict

    def inputs(self):
        return {name: np.copy(a) if np.ndim(a) else a for name, a in self.arguments.items()}

    def check(self, outputs):
        expected = interpret(self.plain, **self.arguments)
        if not isinstance(outputs, dict):
            outputs = outputs._asdict() if len(expected) > 1 else dict.fromkeys(expected, outputs)
        for name, wanted in expected.items():
            np.testing.assert_allclose(outputs[name], wanted, rtol=1e-12, atol=1e-12, err_msg=name)


def case(domain, text, *declarations, **arguments):
    """Registers a function that schedules the kernel. A tuple stands for random data."""
    random = np.random.default_rng(0)
    arguments = {
        n: random.normal(size=a) if isinstance(a, tuple) else a for n, a in arguments.items()
    }
    dtypes = {name: a.dtype for name, a in arguments.items() if isinstance(a, np.ndarray)}

    def register(schedule):
        def make():
            plain = pf.add_dtypes(pf.make_kernel(domain, text, [*declarations, ...]), dtypes)
            return Case(plain, schedule(plain), arguments)

        CASES[schedule.__name__] = make
        return make

    return register


def spread(kernel, iname, size):
    return pf.split_iname(kernel, iname, size, outer_tag="g.0", inner_tag="l.0")


@case(ROWS, "y[i,j] = x[i,j]*sqrt(2.0)", x=(3, 10))
def parallel_inside_sequential(kernel):
    return spread(kernel, "j", 4)


@case("{[t,i]: 0<=t<n and 1<=i<m-1}", "a[t+1,i] = a[t,i-1] - a[t,i+1]", a=(4, 11))
def time_steps_across_groups(kernel):
    return spread(kernel, "i", 4)


@case("{[t,i]: 0<=t<n and 1<=i<10}", "a[t+1,i] = a[t,i-1] - a[t,i+1]", a=(4, 11))
def time_steps_in_a_group(kernel):
    return pf.tag_inames(kernel, {"i": "l.0"})


@case("{[k,i]: 0<=k<n and k<i<n}", "x[i] = x[i] - a[i,k]*x[k]", a=(6, 5), x=(6,))
def shrinking_grid(kernel):
    return pf.tag_inames(kernel, {"i": "g.0"})


@case("{[i,j]: 0<=i,j<n}", "<> t[i] = 2*x[i]\ny[j] = t[n-1-j]", x=(9,))
def producer_then_reversal(kernel):
    return spread(spread(kernel, "i", 4), "j", 4)


@case("{[i,j]: 0<=i,j<n}", "<> t[i] = 2*x[i]\ny[j] = t[j] + 1", x=(9,))
def producer_then_aligned_consumer(kernel):
    return spread(spread(kernel, "i", 4), "j", 4)


@case(
    "{[r,i,j]: 0<=r<n and 0<=i,j<8}",
    "for r\nfor i\n<> t[i] = 2*x[r,i]\nend\nfor j\ny[r,j] = t[7-j]\nend\nend",
    x=(3, 8),
)
def exchange_in_a_loop(kernel):
    return pf.tag_inames(kernel, {"i": "l.0", "j": "l.0"})


@case(
    ROWS,
    "<> c = 2*z[0]\n<> d = c + 1\nfor i\n<> e = d*z[i]\ny[i,j] = e*x[i,j]\nend",
    x=(3, 5),
    z=(3,),
)
def scalars_before_a_nest(kernel):
    return pf.tag_inames(kernel, {"i": "g.1", "j": "l.1"})


@case("{[r]: 0<=r<n}", "s = sum(r, x[r])", x=(101,))
def two_stage_sum(kernel):
    return spread(kernel, "r", 6)


@case("{[r]: 0<=r<n}", "y[0] = 5 + sum(r, x[r])", x=(0,))
def empty_two_stage_sum(kernel):
    return spread(kernel, "r", 6)


@case("{[r]: 0<=r<n}", "s = reduce(max, r, x[r])", x=-np.arange(3, 40) - 2**60)
def integer_maximum_over_groups(kernel):
    return pf.split_iname(kernel, "r", 8, outer_tag="g.0")


@case(ROWS, "y[i] = sum(j, x[i,j])", x=(3, 23))
def group_per_row(kernel):
    return pf.tag_inames(pf.split_iname(kernel, "j", 5, inner_tag="l.0"), {"i": "g.0"})


@case(ROWS, "y[i] = sum(j, x[i,j])", x=(2, 150))
def group_of_unknown_size(kernel):
    return pf.tag_inames(kernel, {"i": "g.0", "j": "l.0"})


@case("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = 5 + sum(j, x[j])", x=(10,))
def triangular_sums(kernel):
    return pf.tag_inames(pf.split_iname(kernel, "j", 4, inner_tag="l.0"), {"i": "g.0"})


@case(ROWS, "s[0] = s[0] + x[i,j]", x=(7, 5), s=(1,))
def update_over_four_axes(kernel):
    kernel = pf.split_iname(kernel, "i", 3, outer_tag="g.1", inner_tag="l.1")
    return spread(kernel, "j", 2)


@case("{[i,j]: 0<=i<n and 0<=j<i}", "x[i] = x[i] - a[i,j]*x[j]", a=(7, 6), x=(7,))
def substitution_in_a_group(kernel):
    return pf.split_iname(kernel, "j", 4, inner_tag="l.0")


@case(ROWS, "y[i] = sum(j, x[i,j])", x=(3, 9))
def rows_over_groups(kernel):
    return pf.tag_inames(pf.split_iname(kernel, "j", 4, outer_tag="g.0"), {"i": "g.1"})


@case(
    "{[i,j,k,z]: 1<=i<n and n<=6 and 1<=j<6 and 0<=k<m and 0<=z<6}",
    """
    for i
        for j
            a[i,j] = sum(k, x[j,i]*b[k])
            a[j,i] = x[i,j]
        end
    end
    w[z] = x[z,0]
    """,
    lp.GlobalArg("a,x", shape=(6, 6)),
    a=(6, 6),
    x=(6, 6),
    b=(4,),
    n=5,
)
def barriers_that_end_nested_loops(kernel):
    """PoCL 3.0 gets this wrong unless the id is volatile."""
    return pf.tag_inames(kernel, {"k": "l.0"})


SOFTMAX = """
for i
    <> top = reduce(max, j, x[i,j])
    for j
        <> e[j] = exp(x[i,j] - top)
    end
    <> total = sum(j, e[j])
    for j
        y[i,j] = e[j]/total
    end
end
"""


@case(ROWS, SOFTMAX, x=(5, 11))
def softmax_with_a_row_temporary(kernel):
    return pf.tag_inames(kernel, {"i": "g.0", **dict.fromkeys(["j", "j_1", "j_2", "j_3"], "vec")})


@case(ROWS, SOFTMAX, x=(3, 11))
def softmax_in_a_group(kernel):
    for iname in ["j", "j_1", "j_2", "j_3"]:
        kernel = pf.split_iname(kernel, iname, 4, inner_tag="l.0")
    return pf.tag_inames(kernel, {"i": "g.0"})


@case(ROWS, "y[i] = sum(j, x[j,i])", x=(5, 11))
def reduction_loop_outermost(kernel):
    return pf.tag_inames(pf.prioritize_loops(kernel, "j,i"), {"i": "vec"})


@case(ROWS, "y[i] = sum(j, x[i,j])", x=(10, 5))
def register_tile(kernel):
    return pf.split_iname(kernel, "i", 4, outer_tag="g.0", inner_tag="ilp")


@case(
    "{[t,i]: 0<=t<n and 0<=i<m}",
    "for i\nfor t\nif t == 0\n<> s = x[0,i]\nend\ns = 2*s + x[t,i]\ny[t,i] = s\nend\nend",
    x=(3, 9),
)
def lanes_that_keep_a_value(kernel):
    return pf.prioritize_loops(pf.tag_inames(kernel, {"i": "vec"}), "t,i")


@case(
    "{[t,i]: 0<=t<n and 0<=i<m}",
    "for t\nfor i\n<> s = a[t,m-1-i] {dep=*}\na[t+1,i] = s*s - 1\nend\nend",
    a=(4, 6),
)
def private_scalar_under_relaunch(kernel):
    return pf.tag_inames(kernel, {"i": "g.0"})


@case(
    "{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])", a=(6, 9), b=(9, 5)
)
def tiled_product(kernel):
    kernel = pf.split_iname(kernel, "i", 4, outer_tag="g.1", inner_tag="l.1")
    kernel = pf.split_iname(spread(kernel, "j", 4), "k", 4)
    for array, sweep in (("a", "i_inner,k_inner"), ("b", "k_inner,j_inner")):
        kernel = pf.add_prefetch(
            kernel, array, sweep, fetch_outer_inames="i_outer,j_outer,k_outer", default_tag="l.auto"
        )
    return kernel


@case(
    ["{[i]: 0<=i<n}", "{[j]: first<=j<stop}"],
    "for i\n<> first = starts[i]\n<> stop = starts[i+1]\ny[i] = sum(j, x[j])\nend",
    lp.GlobalArg("x", shape="count"),
    starts=np.array([0, 3, 3, 12], np.int32),
    x=(12,),
)
def sparse_row_per_group(kernel):
    return pf.tag_inames(pf.split_iname(kernel, "j", 4, inner_tag="l.0"), {"i": "g.0"})


@case(ROWS, "for i\n<> row = sum(j, x[i,j])\ns[0] = s[0] + row*row\nend", x=(9, 6), s=(1,))
def total_of_the_sums_of_groups(kernel):
    return pf.tag_inames(pf.split_iname(kernel, "j", 4, inner_tag="l.0"), {"i": "g.0"})
