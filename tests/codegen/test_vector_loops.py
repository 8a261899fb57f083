"""`vec` loops give the results of the plain loops, at every trip count, and use vectors."""

import re

import loopy as lp
import numpy as np
import pytest

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from polyfuse.codegen.generate import generate
from polyfuse.codegen.interface import Signature
from polyfuse.target import Target

LINE = "{[i]: 0<=i<n}"
ROWS = "{[i,j]: 0<=i<n and 0<=j<m}"
LENGTHS = [0, 1, 3, 16, 17, 64, 95, 150]
random = np.random.default_rng(0)


def floats(*shape):
    return random.standard_normal(shape, np.float32)


def vectorized(domain, text, inames="i", declarations=()):
    kernel = pf.make_kernel(domain, text, [*declarations, ...])
    return pf.tag_inames(kernel, dict.fromkeys(inames.split(), "vec"))


def check(kernel, make_arguments, lengths=LENGTHS, note=None):
    run = pf.compile(kernel)
    for n in lengths:
        arguments = make_arguments(n)
        wanted = interpret(kernel, **arguments)
        found = run(**arguments)
        for name, value in zip(wanted, found if len(wanted) > 1 else [found], strict=True):
            if wanted[name].dtype.kind in "fc":
                np.testing.assert_allclose(value, wanted[name], 2e-5, 2e-5, err_msg=f"{name}, {n}")
            else:
                np.testing.assert_array_equal(value, wanted[name], err_msg=f"{name}, {n}")
    generated = run.variant(**arguments).generated
    if note is None:
        assert generated.notes == ()
        assert re.search(r"\b(float|double|u?int|u?long|u?char)(2|4|8|16)\b", generated.source)
    else:
        assert note in " ".join(generated.notes)
    return generated.source


def source_for(kernel, vector_bytes=32, **dtypes):
    source = generate(kernel, Signature(dtypes), Target(vector_bytes=vector_bytes)).source
    return source[source.index("__kernel") :]


def test_broadcasts_strides_and_gathers():
    text = """
    for i
        y[i] = x[i] + x[0] + x[n-1-i]*wide[2*i] + table[ix[i]] + square[i,i] + x[i//2] + i
        z[2*i+1] = x[i]
    end
    """
    check(
        vectorized(LINE, text, declarations=[lp.GlobalArg("wide,z", shape="2*n")]),
        lambda n: {
            **{"x": floats(n), "wide": floats(2 * n), "z": floats(2 * n), "square": floats(n, n)},
            **{"table": floats(9), "ix": random.integers(0, 9, n, np.uint8)},
        },
    )


def test_short_strides_in_both_directions():
    steps = {"a": "2*i", "b": "3*i + 1", "c": "4*i + 3", "d": "n-1-i", "e": "3*(n-1-i)"}
    text = "\n".join(f"{y}[i] = x[{index}] + small[{index}]" for y, index in steps.items())
    check(
        vectorized(LINE, text),
        lambda n: {"x": floats(4 * n), "small": random.integers(0, 99, 4 * n, np.uint8)},
    )


def test_arrays_of_any_layout():
    run = pf.compile(vectorized(ROWS, "y[i,j] = 2*x[i,j]", "j"))
    x = floats(6, 75)
    for view in (
        x[:, 1:],
        x[::2, ::2],
        x[:, ::-1],
        x.T.copy().T,
        np.broadcast_to(x[:, :1], (6, 40)),
    ):
        np.testing.assert_array_equal(run(x=view), 2 * view)
    out = np.zeros((6, 150), np.float32)
    run(x=x, y=out[:, ::2])
    np.testing.assert_array_equal(out, np.kron(2 * x, [1, 0]))


def test_conditional_loads_and_stores():
    text = """
    for i
        y[i] = (x[i-1] if i > 0 else 0) + (x[i+1] if i < n-1 else 0) + (1 if i % 3 == 0 else 0)
        <> t = 0
        if x[i] > 0
            t = table[ix[i]] if ix[i] < 9 else table[k]
            z[i] = t
        end
        if i % 2 == 1 and ix[i] < 9 and table[ix[i]] > 0
            z[i] = t + 100
        end
        w[i] = table[k + 50] if x[i] > 1e9 else t
    end
    """
    check(
        vectorized(LINE, text, declarations=[lp.GlobalArg("x,z", shape="n")]),
        lambda n: {
            **{"x": floats(n), "z": floats(n), "table": floats(9), "k": 2},
            "ix": random.choice([0, 3, 8, 2**40], n),
        },
    )


def test_masked_loads_and_stores_of_every_size():
    names = ["i1", "u2", "f4", "f8"]
    stores = "\n".join(f"y_{name}[i] = x_{name}[i+k] if i + k < n else 7" for name in names)
    arrays = {f"{role}_{name}": name for role in "xy" for name in names}
    text = f"for i \n if on[i] > 0 \n {stores} \n end \n end"
    check(
        vectorized(LINE, text, declarations=[lp.GlobalArg(",".join(arrays), shape="n")]),
        lambda n: {
            **{array: random.integers(0, 99, n).astype(name) for array, name in arrays.items()},
            **{"on": floats(n), "k": 5},
        },
    )


def test_the_ends_of_a_stencil_are_peeled():
    text = "y[i] = (x[i-1] if i > 0 else 0) + (x[i+2] if i + 2 < n else 0)"
    kernel = vectorized(LINE, text, declarations=[lp.GlobalArg("x", shape="n")])
    assert "_if_" not in check(kernel, lambda n: {"x": floats(n)})


def test_a_condition_on_the_lane_is_a_select():
    kernel = vectorized(
        "{[r,v]: 0<=r<n and 0<=v<4}",
        "y[r,v] = x[r,v] if v<2 else 0",
        "v",
        [lp.GlobalArg("x", shape="n,4")],
    )
    source = check(kernel, lambda n: {"x": floats(n, 4)}, [5])
    assert re.search(r"pf_store\w+float4\w*\(y, .* \? ", source)
    assert "++v" not in source


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u2", "i4", "i8"])
def test_reductions(dtype):
    text = """
    total = sum(i, x[i])
    top = max(i, x[i])
    least = min(i, x[i])
    positive = sum(i, x[i] > 0)
    some = sum(i, x[i] if x[i] > 3 else 0)
    signs = product(i, -1 if x[i] > 3 else 1)
    every = all(i, x[i] < 38)
    one = any(i, x[i] > 38)
    never = max(i, x[i] > 50)
    """
    kernel = pf.make_kernel(LINE, text)
    kernel = pf.tag_inames(kernel, dict.fromkeys(kernel.inames, "vec"))
    low = 0 if dtype[0] == "u" else -40
    check(kernel, lambda n: {"x": random.integers(low, 40, n).astype(dtype)})


def test_max_and_min_keep_a_nan_from_any_lane():
    run = pf.compile(vectorized(ROWS, "top[i] = max(j, x[i,j])\nlow[i] = min(j, x[i,j])", "j j_1"))
    x = floats(87, 87)
    np.fill_diagonal(x, np.nan)
    assert np.isnan(run(x=x)).all()


def test_a_sum_has_several_accumulators():
    source = source_for(vectorized(LINE, "s = sum(i, x[i])"), x=np.dtype("f4"))
    assert re.search(r"float8 \w+\[4\]", source)


def test_updates_of_an_argument_that_all_lanes_share():
    text = """
    for j
        s[0] = s[0] + x[0,j]
        if x[0,j] > 0
            s[1] = s[1] - 1
        end
        for i
            y[i] = y[i] + x[i,j]
        end
    end
    """
    check(
        vectorized(ROWS, text, "j"), lambda m: {"x": floats(3, m), "s": floats(2), "y": floats(3)}
    )


def test_inner_loops_and_private_arrays_run_in_lanes():
    text = """
    for i
        <> same = scale[0]
        for k
            <> t[k] = same*x[k,i]
        end
        y[i] = sum(j, a[j,i]*t[j % 3]) + t[2]
    end
    """
    kernel = vectorized("{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<3}", text)
    source = check(kernel, lambda n: {"x": floats(3, n), "a": floats(5, n), "scale": floats(1)})
    assert re.search(r"float\d+ t\[3\]", source)
    assert not re.search(r"float\d+ same", source)


def test_rows_whose_bounds_are_data():
    text = "for i\n<> first = starts[i]\n<> stop = starts[i+1]\ny[i] = sum(j, v[j]*x[col[j]])\nend"
    kernel = vectorized([LINE, "{[j]: first<=j<stop}"], text, "j")
    starts = np.cumsum([0, *LENGTHS], dtype=np.int32)
    columns = random.integers(0, 7, starts[-1], np.int32)
    check(
        kernel,
        lambda _: {"starts": starts, "v": floats(starts[-1]), "x": floats(7), "col": columns},
        [0],
    )


def test_triangles_and_split_loops():
    kernel = pf.make_kernel("{[i,j]: 0<=i<n and i<=j<n}", "y[i] = sum(j, x[j])")
    check(pf.tag_inames(kernel, {"j": "vec"}), lambda n: {"x": floats(n)}, [0, 5, 70])
    check(pf.split_iname(kernel, "j", 12, inner_tag="vec"), lambda n: {"x": floats(n)}, [5, 70])


def test_scatter():
    kernel = vectorized(
        "{[i]: 0<=i<n and i<100}",
        "y[i//2 + (i % 2)*50] = x[i]",
        declarations=[lp.GlobalArg("x,y", shape=100)],
    )
    check(kernel, lambda n: {"n": n, "x": floats(100), "y": floats(100)}, [37, 100])


@pytest.mark.parametrize(
    ("domain", "text", "dtype", "note"),
    [
        (LINE, "y[i] = 2*x[i]", "c8", "complex"),
        ("{[i,j]: 0<=i<n and 0<=j<i}", "y[i] = x[i] + sum(j, x[j])", "f4", "range of loop 'j'"),
        (LINE, "<int32> s = 0\nfor i\ns = s + x[i]\nend\ny[0] = s", "f4", "its terms are"),
    ],
)
def test_a_loop_that_stays_scalar_says_why(domain, text, dtype, note):
    with pytest.warns(pf.PolyfuseWarning, match=note):
        check(vectorized(domain, text), lambda n: {"x": (3 * floats(n)).astype(dtype)}, [40], note)


@pytest.mark.parametrize(
    ("vector_bytes", "dtype", "trips", "vector", "has_remainder"),
    [
        (32, "f4", 32, "float8", False),
        (32, "f4", 33, "float8", True),
        (32, "f8", 32, "double4", False),
        (64, "f4", 32, "float16", False),
        (16, "f4", 32, "float4", False),
        (64, "i1", 32, "char16", False),
        (64, "f4", 6, "float4", True),
    ],
)
def test_the_width_comes_from_the_device(vector_bytes, dtype, trips, vector, has_remainder):
    kernel = vectorized(f"{{[i]: 0<=i<{trips}}}", "y[i] = x[i]")
    source = source_for(kernel, vector_bytes, x=np.dtype(dtype))
    assert f"_{vector}(" in source
    assert ("++i" in source) == has_remainder


def register_tile():
    kernel = pf.make_kernel(
        "{[i,j,k]: 0<=i<n and 0<=j<m and 0<=k<p}", "c[i,j] = sum(k, a[i,k]*b[k,j])"
    )
    kernel = pf.split_iname(kernel, "i", 3, outer_tag="g.0", inner_tag="ilp")
    kernel = pf.split_iname(kernel, "j", 32, inner_tag="vec")
    return pf.prioritize_loops(kernel, "i_outer,j_outer,k,i_inner,j_inner")


def test_a_register_tile_at_ragged_sizes():
    check(register_tile(), lambda m: {"a": floats(7, 5), "b": floats(5, m)}, [1, 32, 50, 70])


def test_a_full_tile_has_no_guards_and_an_accumulator_of_its_own():
    source = source_for(register_tile(), a=np.dtype("f4"), b=np.dtype("f4"))
    full = source[source.index("if (") + 2 : source.index("else")]
    assert "if (" not in full
    assert re.search(r"float \w+\[96\]", full)


def test_neighbours_come_from_one_load():
    text = """
    for i, j
        y[i,j] = y[i,j] + x[i,j-2] - 2*x[i,j] + 3*x[i,j+1] + x[0,j]
        z[i,j] = z[i,j] + k[j-1]*k[j] - (k[j+2] if k[j] > 0 else 0)
    end
    """
    kernel = vectorized(
        "{[i,j]: 0<=i<n and 2<=j<m-2}", text, "j", [lp.GlobalArg("x,y,z", shape="n,m")]
    )

    def arguments(m):
        k = random.integers(-9, 9, m, np.int32)
        return {"x": floats(2, m), "y": floats(2, m), "z": np.zeros((2, m), np.int32), "k": k}

    for m in (7, 83, 84, 150):
        given = arguments(m)
        wanted = interpret(kernel, **{name: array.copy() for name, array in given.items()})
        y, z = pf.compile(kernel)(**given)
        np.testing.assert_allclose(y, wanted["y"], atol=1e-5)
        np.testing.assert_array_equal(z, wanted["z"])
    assert "window1_ahead" in source_for(
        kernel, x=given["x"].dtype, y=y.dtype, z=z.dtype, k=z.dtype
    )


def test_indices_that_wrap_or_clamp_need_no_gather():
    text = """
    y[i] = (x[(i-1) % n] + 2*x[(i+1) % n] + 3*x[(i+n-2) % n] + 4*x[max(i-1, 0)]
            + 5*x[min(i+3, n-1)] + 6*x[i+1 if i < n-1 else 0])
    """
    kernel = vectorized(LINE, text, declarations=[lp.GlobalArg("x", shape="n")])
    source = check(kernel, lambda n: {"x": floats(n)}, [0, 1, 2, 19, 20, 21, 95])
    assert "indexed" not in source and "is_inside" not in source


def test_a_remainder_by_another_size_is_still_checked():
    kernel = vectorized(LINE, "y[i] = x[i % p]", declarations=[lp.GlobalArg("x", shape="m")])
    with pytest.raises(pf.ArgumentError, match="out of bounds"):
        pf.compile(kernel)(x=floats(5), n=40, p=6)
