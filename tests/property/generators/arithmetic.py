"""Many expressions in one build, on zeros, infinities, NaNs, and huge and tiny values."""

import re

import numpy as np

from tests.property.generators.values import is_defined, loops_script
from tests.property.harness import numbers
from tests.property.oracle import DTYPES

FLOATS = ["float32", "float64"]
STATEMENTS = 16
COMPLEX = [f"{f}(a[i])" for f in ("abs", "sqrt", "exp", "log", "sin", "cos", "tan", "sinh", "cosh")]
COMPLEX += ["tanh(a[i])", "conj(a[i])", "a[i] / b[i]", "1 / a[i]", "(1 + 2j) / a[i]"]
# Products are not among them: at infinities, NumPy's scalars and its arrays disagree.
COMPLEX += ["abs(1 / a[i])", "a[i] / c[i]", "a[i] + c[i]", "c[i] - a[i]"]


def _expression(rng, leaves, depth, choose):
    """Every operation in it is correctly rounded, so the result is the same in every bit."""
    if depth == 0:
        return rng.choice(leaves)
    a, b, c = (_expression(rng, leaves, rng.randrange(depth), choose) for _ in "abc")
    forms = [
        f"({a} {op} {b})" for op in ("+", "-", "*", "/", "//", "%", "<", "==", "^", ">>", "<<")
    ]
    forms += [f"({a}*{b} + {c})", f"({a}*{a} - {b}*{b})", f"({c} - {a}*0.1)", f"({a} / 3)"] * 2
    return rng.choice([*forms, f"(-{a})", f"abs({a})", choose.format(f"{c} > 0", a, b)])


def _dtypes(rng):
    first = rng.choice(FLOATS)
    return {"a": first, "b": rng.choice([first, *FLOATS]), "c": rng.choice(DTYPES)} | {
        "d": rng.choice(DTYPES)
    }


def arithmetic(rng):
    """Kernels of mixed types, with a temporary that several statements use."""
    dtypes, calls = _dtypes(rng), [{"n": 150, "data": "special"}]
    head, lines = ["for i in range(0, n)", "<> t = a[i]*0.1"], []
    while len(lines) < STATEMENTS:
        leaves = rng.choice([["a[i]", "b[i]", "t"], ["c[i]", "d[i]"], ["a[i]", "c[i]", "d[i]"]])
        value = _expression(rng, leaves, rng.randint(1, 2), "({1} if {0} else {2})")
        name = f"y{len(lines)}"
        line, dtypes[name] = f"{name}[i] = {value}", rng.choice(["float64"] * 3 + DTYPES)
        if is_defined([[*head, line, "end"]], dtypes, calls):
            lines.append(line)
    return [
        *loops_script([[*head, *lines, "end"]], dtypes, rng.random() < 0.5),
        f"ref.check(ref.kernel(), {rng.choice(['compiled', 'jitted', 'jitted'])}, *{calls})",
    ]


def traced(rng):
    """NumPy functions, in which a value is used directly and through a reduction."""
    dtypes = _dtypes(rng)
    shape = rng.choice([(3, 50), (40, 7), (300, 700)])
    values = {name: numbers(0, dtype, 1) for name, dtype in dtypes.items()}
    lines = ["t = a*0.1", "out['least'] = np.sqrt(t - t.min(-1, keepdims=True))"]
    while len(lines) < STATEMENTS:
        leaves = rng.choice(["abt", "cd", "acd"])
        value = _expression(rng, leaves, rng.randint(1, 2), "np.where({}, {}, {})")
        try:
            with np.errstate(all="ignore"):
                eval(value, {"np": np, "t": values["a"], **values})
        except TypeError:
            continue
        lines.append(f"out[{len(lines)}] = {value}")
    arguments = (
        f"numbers([seed, {n}], {t!r}, {shape}, kind)" for n, t in enumerate(dtypes.values())
    )
    return [
        "def f(a, b, c, d):\n    out = {}",
        *(f"    {line}" for line in lines),
        "    return out\nfast = pf.jit(f)",
        "for seed, kind in enumerate(['rounded', 'special']):\n"
        f"    arguments = [{', '.join(arguments)}]\n"
        "    found = fast(*arguments)\n"
        "    for name, wanted in f(*arguments).items():\n"
        "        same(found[name], wanted, f'out[{name!r}]')",
    ]


def functions(rng):
    """Complex and real functions, within 16 units in the last place of each result."""
    real = rng.choice(FLOATS)
    if rng.random() < 0.7:
        dtype, values = np.result_type(real, np.complex64).name, rng.sample(COMPLEX, 8)
    else:
        names = ["exp", "log", "tanh", "sin", "cos", "tan", "expm1", "log1p", "floor", "rint"]
        values = [f"{name}(a[i])" for name in rng.sample(names, 5)]
        dtype, values = real, [*values, "a[i]**b[i]", "hypot(a[i], b[i])", "fmod(a[i], b[i])"]
    dtypes = {"a": dtype, "b": dtype, "c": real} | {f"y{n}": dtype for n in range(len(values))}
    text = ["for i in range(0, n)", *(f"y{n}[i] = {v}" for n, v in enumerate(values)), "end"]
    call = {"n": 1000, "seed": rng.randrange(1000), "data": "special"}
    return [
        *loops_script([text], dtypes, rng.random() < 0.5),
        f"ref.check(ref.kernel(), jitted, {call}, ulps=16)",
    ]


def scalars(rng):
    """Powers with an argument as the exponent, and built-ins that change the type."""
    base, exponents = rng.choice([2, 10]), [rng.randint(-4, -1), 0, rng.randint(1, 4)]
    text, wanted = rng.choice(
        [
            (f"x[i]*{base}**e", f"x * {base}**e"),
            (f"x[i] + {base}**(e - 1)", f"x + {base} ** (e - 1)"),
            ("as_float(uint32(w[i]) << 16)", "(np.uint32(w & 0x3FFF) << 16).view('float32')"),
            ("as_int(x[i]) + e", "x.view('int32') + e"),
        ]
    )
    inputs = {"x": "x", "w": "w & 0x3FFF", "e": "e"}
    passed = ", ".join(f"{n}={v}" for n, v in inputs.items() if re.search(rf"\b{n}\b", text))
    return [
        f"""\
f = pf.jit(pf.make_kernel("{{[i]: 0<=i<n}}", "y[i] = {text}"))
x, w = numbers(0, "float32", 70, "rounded"), numbers(1, "uint16", 70, "special")
for e in {exponents}:
    try:
        same(f({passed}), {wanted}, ulps=2)
    except pf.PolyfuseError as error:
        # It may ask for the type of a function that it doesn't know, but not guess it.
        require("as_" in str(error), "refused call", error)"""
    ]
