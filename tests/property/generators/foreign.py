"""What reaches polyfuse from outside: loopy scripts, loopy declarations, and typing mistakes."""

import re

from tests.property.generators.values import loops_script

REWRITE = """\
def script(unit):
    def rewrite(insn):
        text = str(insn.expression).replace({old!r}, {new!r})
        return insn.copy(expression=lp.symbolic.parse(text))
    return unit.with_kernel(lp.map_instructions(unit.default_entrypoint, "writes:y", rewrite))"""
RESTRICT = """\
def script(unit):
    def rewrite(insn):
        return insn.copy(predicates=insn.predicates | {{lp.symbolic.parse({!r})}})
    return unit.with_kernel(lp.map_instructions(unit.default_entrypoint, "writes:y", rewrite))"""
ALIAS = """\
def script(unit):
    return lp.alias_temporaries(unit, ["t", "u"], synchronize_for_exclusive_use=False)"""
SEPARATE = """\
t, u = map(k.to_loopy().default_entrypoint.temporary_variables.get, "tu")
require(t.base_storage is None or t.base_storage != u.base_storage, "live values share storage")"""


def scripts(rng):
    """`pf.checked` of scripts that are right, or wrong only at larger sizes or in storage."""
    limit = rng.choice([3, 9, 17, 33, 64, 100, 128])
    indices = [f"i % {limit}", f"i - i // {limit}", f"i % {limit} + {limit}*(i // {limit})"]
    indices += [f"i + (i + 1) // {limit} - i // {limit}", f"min(i, {limit})"]
    right = [f"lp.split_iname(unit, 'i', {limit})", "lp.assignment_to_subst(unit, 't')"]
    right += ["lp.extract_subst(unit, 'rule', 'a[e]', 'e')"]
    script = rng.choice(
        [
            *(REWRITE.format(old="a[i]", new=f"a[{index}]") for index in indices),
            REWRITE.format(old="a[i]", new=f"(a[i] if i < {limit} else b[i])"),
            RESTRICT.format(rng.choice([f"i < {limit}", f"n < {limit}", f"i != {limit}", "i < n"])),
            ALIAS,
            *(f"def script(unit):\n    return {each}" for each in right),
        ]
    )
    element, dtype = rng.choice(["", "[i]"]), rng.choice(["int32", "uint8", "float32", "float64"])
    first, second = f"t{element}", f"u{element}"
    text = [f"<{dtype}> {first} = 2*b[i]", f"<{dtype}> {second} = b[i] + 1"]
    text = ["for i in range(0, n)", *text, f"y[i] = a[i] + {first}*{second}", "end"]
    parts = [
        *loops_script([text], dict.fromkeys("aby", dtype), rng.random() < 0.7),
        script,
        "k = step(pf.checked(script), ref.kernel())",
        f"ref.check(k, interpreted, dict(n={limit + 9}))",
        *[SEPARATE] * (script == ALIAS),
    ]
    return ["\n".join(parts)]


CALL = """lp.merge([
    lp.make_kernel(["{{[i]: {start}<=i<{start}+6}}", "{{[j]: 0<=j<6}}"], "[j]: y[j] = f([i]: x[i])",
        [lp.GlobalArg("x", "float64", shape=9), lp.GlobalArg("y", "float64", shape=6)],
        lang_version=(2018, 2)),
    lp.make_function("{{[e]: 0<=e<6}}", "out[e] = 2*given[e]", name="f", lang_version=(2018, 2)),
])"""


def _declaration(rng):
    """A loopy kernel's text and declarations, its inputs, and what loopy computes as `y`."""
    k, dtype = rng.randint(1, 3), rng.choice(["int32", "int64", "float32"])
    vector, matrix = (f"x=numbers({k}, {dtype!r}, {shape})" for shape in (9, (2, 6)))
    x, copy, rows = f"lp.GlobalArg('x', {dtype!r}, shape=", "y[i] = x[i]", "y[i] = x[0,i] - x[1,i]"
    temporary = f"lp.TemporaryVariable('t', {dtype!r}, shape=(6,), "
    table = (
        f"initializer=np.arange({k}, {k} + 6, dtype={dtype!r}), read_only=True, address_space=0)"
    )
    tags = rng.choice(["c,c", "f,f", "N0,N1", "stride:6,stride:1"])
    positive = f"x=np.arange({k}, {k} + 9, dtype='int32')"
    integers = "lp.GlobalArg('x', 'int32', shape=9)"
    shared = [f"lp.TemporaryVariable({n!r}, {dtype!r}, shape=(6,), base_storage='b')" for n in "tu"]
    return rng.choice(
        [
            (copy, f"{x}9, offset={k})", vector, f"x[{k}:][:6]"),
            (
                copy,
                f"{x}9, offset='o'), lp.ValueArg('o', 'int32')",
                f"{vector}, o={k}",
                "x[o:][:6]",
            ),
            (copy, f"{x}9, offset=lp.auto)", vector, "x[:6]"),
            (rows, f"{x}(2, 6), dim_tags={tags!r})", matrix, "x[0] - x[1]"),
            (
                rows,
                f"{x}(2, 6), dim_tags='sep,c')",
                f"x_s0=numbers(0, {dtype!r}, 6), x_s1=numbers(1, {dtype!r}, 6)",
                "x_s0 - x_s1",
            ),
            (
                "y[i] = x[i] + t[i]",
                f"{x}9), {temporary}{table}",
                vector,
                f"x[:6] + range({k}, {k}+6)",
            ),
            (
                f"t[i] = x[i] {{id=a}}\ny[i] = t[i] {{dep=a, if=i<{k}}}",
                f"{x}9), {temporary}storage_shape=(8,))",
                vector,
                f"x[:6] * (np.arange(6) < {k})",
            ),
            (
                "t[i] = x[i] {id=a}\nu[i] = 2*x[i] {id=b, dep=a}\ny[i] = t[i] + u[i] {dep=b}",
                f"{x}9), {', '.join(shared)}",
                vector,
                "4*x[:6]",
            ),
            ("y[i] = x[i]*(x[i+2] // x[0])", integers, positive, "x[:6] * (x[2:8] // x[0])"),
            ("y[i] = x[i]*(x[i+2] / x[1])", integers, positive, "x[:6] * (x[2:8] / x[1])"),
        ]
    )


def declarations(rng):
    """Loopy kernels with offsets, axis tags, storage and C's division: honoured, or refused."""
    text, declared, inputs, wanted = _declaration(rng)
    unit = f"""lp.make_kernel("{{[i]: 0<=i<6}}", {text!r},
    [{declared}, lp.GlobalArg("y", "float64", shape=6)], lang_version=(2018, 2))"""
    if rng.random() < 0.1:
        start, inputs = rng.randrange(3), "x=np.arange(9.0)"
        unit, wanted = CALL.format(start=start), f"2*x[{start}:][:6]"
    return [
        f"""\
unit = {unit}
inputs = dict({inputs})
try:
    found = {rng.choice(["interpreted"] * 9 + ["compiled"])}(unit)(**inputs, y=np.zeros(6))
except pf.KernelError:
    TALLY["kernels refused"] += 1
except pf.ArgumentError as error:
    raise Fault("refused call", error)
else:
    same(found["y"], eval({wanted!r}, dict(inputs, np=np)).astype(float), "y")"""
    ]


WELL_FORMED = [
    "y[i] = sum(j, a[i,j]*x[j])",
    "y[i] = max(j, a[i,j] + exp(x[j]))",
    "z[i,j] = a[i,j] + x[j]",
    "<float32> top = min(j, a[i,j]) {id=first}\nz[i,j] = (a[i,j] - top)*x[j] {dep=first}",
    "for i\nfor j\nif x[j] > 0\nz[i,j] = sqrt(a[i,j]*a[i,j])\nend\nend\nend",
    "f(e) := 2*x[e]\ny[i] = sum(j, a[i,j]*f(j))",
]
STEPS = [
    "pf.split_iname(k, 'i', 2, outer_tag='g.0')",
    "pf.tag_inames(k, 'i:unr')",
    "pf.add_dtypes(k, {'a': 'float32'})",
    "pf.prioritize_loops(k, 'i,j')",
    "pf.fix_parameters(k, n=3)",
    "pf.assume(k, 'n >= 1')",
    "pf.add_prefetch(k, 'x', 'j')",
]


def _mistyped(rng, text, pattern):
    """The text with a letter doubled in one match of the pattern."""
    match = rng.choice(list(re.finditer(pattern, text)))
    return text[: match.end()] + match[0][-1] + text[match.end() :]


def typos(rng):
    """One slip in a kernel or a step. It must be an error by the time of the call."""
    domain, text, step = "{[i,j]: 0<=i<n and 0<=j<m}", rng.choice(WELL_FORMED), "k"
    place = rng.random()
    if place < 0.15:
        domain = rng.choice([domain.replace(" and", ","), _mistyped(rng, domain, r"\b[ij]\b")])
    elif place < 0.4:
        step = _mistyped(rng, rng.choice(STEPS), r"(?<=[ ',:])(?!k\b)[a-z]\w*")
    else:
        text = _mistyped(rng, text, r"\b(?![yz]\b)[a-z]\w*")
    return [
        f"""\
try:
    k = pf.make_kernel({domain!r}, {text!r})
    interpret({step}, a=np.ones((3, 4), "f"), x=np.ones(4, "f"))
except (pf.PolyfuseError, TypeError) as error:
    require(not isinstance(error, TypeError) or "keyword" in str(error), "unclear error", error)
    TALLY["mistakes reported"] += 1
else:
    raise Fault("a mistyped kernel ran", k)"""
    ]
