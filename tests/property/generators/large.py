"""Whole kernels at sizes that reach threads, tiles and work stealing, against NumPy."""

from tests.property.oracle import DTYPES

PLANE = "{[i,j]: 0<=i<n and 0<=j<m}"


def _script(rng, kernel, build, inputs, wanted, sizes=None):
    """Calls at large sizes twice, with other data, and then at small ones."""
    sizes = sizes or (rng.randint(900, 1300), rng.randint(900, 1300))
    arrays = (f"{n}=numbers([seed, {at}], {spec})" for at, (n, spec) in enumerate(inputs.items()))
    return [
        f"k = {kernel}\nf = pf.{build}(k, device={rng.choice([None, 'pocl'])!r})\n"
        f"for seed, (n, m) in enumerate({[sizes, sizes, (3, 5)]}):\n"
        f"    inputs = dict({', '.join(arrays)})\n"
        f"    wanted = eval({wanted!r}, dict(inputs, np=np, n=n, m=m))\n"
        "    same(f(**inputs), wanted)"
    ]


def stencils(rng):
    """Six points, whose loads neighbouring iterations share."""
    dtype = rng.choice(["float32", "float64", "int32", "uint8", "int16"])
    points = [(0, 0), (0, 1), (0, 2), (2, 3), *rng.sample([(1, 0), (1, 1), (1, 3), (2, 0)], 2)]
    weights = [rng.choice([2, 3, 0.1] if "float" in dtype else [2, 3]) for _ in points]
    text = " + ".join(f"{w}*x[i+{a},j+{b}]" for w, (a, b) in zip(weights, points))
    wanted = " + ".join(f"{w}*x[{a}:n+{a},{b}:m+{b}]" for w, (a, b) in zip(weights, points))
    kernel = f"pf.make_kernel({PLANE!r}, 'y[i,j] = {text}')"
    inputs = {"x": f"{dtype!r}, (n + 2, m + 3), 'rounded'"}
    return _script(rng, kernel, "jit", inputs, wanted)


def products(rng, target=None):
    """Matrix products of mixed types, whose sizes are no multiples of the tiles."""
    a, b = (rng.choice(["float32", "float64", "int32"]) for _ in "ab")
    text = f"c[i,j] = sum(r, a[i,r]*b[r,j]){rng.choice(['', ' + 1'])}"
    kernel = f"pf.make_kernel('{{[i,j,r]: 0<=i<n and 0<=j<m and 0<=r<depth}}', {text!r})"
    kernel = f"pf.add_dtypes({kernel}, dict(a={a!r}, b={b!r}))"
    inputs = {"a": f"{a!r}, (n, m + 40)", "b": f"{b!r}, (m + 40, m)"}
    # A kernel's `sum` widens integers, as `np.sum` does.
    wanted = "np.int64(a @ b)" if a == b == "int32" else "a @ b"
    wanted += text.partition(")")[2]
    sizes = rng.randint(130, 300), rng.randint(130, 300)
    if target:
        kernel = f"pf.autoschedule({kernel}, {target!r})"
    return _script(rng, kernel, "compile" if target else "jit", inputs, wanted, sizes)


def work_item_products(rng):
    """The same as scheduled for a GPU, where register tiles lose their guards."""
    return products(rng, "gpu")


def reductions(rng):
    """Sums and maxima of rows, of columns and of everything, in any type."""
    dtype = rng.choice([dtype for dtype in DTYPES if dtype != "float32"])
    target, loops, axis = rng.choice([("y[i]", "j", 1), ("y[j]", "i", 0), ("y", "(i,j)", None)])
    operation = rng.choice(["sum", "sum", "max"])
    term = rng.choice(["x[i,j]", "x[i,j]*z[i,j]", "x[i,j] + z[i,j]", "x[i,j] > z[i,j]"])
    kernel = f"pf.make_kernel({PLANE!r}, '{target} = {operation}({loops}, {term})')"
    inputs = {name: f"{dtype!r}, (n, m)" for name in "xz" if name in term}
    wanted = f"({term.replace('[i,j]', '')}).{operation}({axis})"
    return _script(rng, kernel, "jit", inputs, wanted)


def shared_scalars(rng):
    """A scalar that each group computes again, and that must round as it did."""
    dtype, kept = rng.choice(["float32", "float64"]), rng.choice(["float32", "float64"])
    text = f"<{kept}> c = z[0]*0.1\ny[i,j] = x[i,j] - c"
    kernel = f"pf.tag_inames(pf.make_kernel({PLANE!r}, {text!r}), 'i:g.0, j:vec')"
    inputs = {"x": f"{dtype!r}, (n, m), 'rounded'", "z": f"{dtype!r}, 1, 'rounded'"}
    return _script(rng, kernel, "compile", inputs, f"x - np.{kept}(z[0]*0.1)")


def partly_written(rng):
    """A fused temporary that is set under a condition, and must not keep the last call's values."""
    dtype, test = rng.choice(["float32", "int32", "uint8"]), rng.choice(["> 0", "< 2", "== 1"])
    read, rows = rng.choice([("i", ":"), ("n-1-i", "::-1")])
    texts = [f"if x[i,j] {test}\nt[i,j] = x[i,j]\nend", f"y[i,j] = t[{read},j] + 1"]
    kernel = f"pf.fuse_kernels([pf.make_kernel({PLANE!r}, t) for t in {texts}], temporaries='t')"
    wanted = f"np.where(x {test}, x, 0)[{rows}] + 1"
    return _script(rng, kernel, "jit", {"x": f"{dtype!r}, (n, m)"}, wanted)


def atomics(rng):
    """Atomic updates, of which only some commute."""
    update = rng.choice(["@ + x[i]", "max(@, x[i])", "2*@ % 1009 + x[i]", "x[i] - @", "x[i]"])
    update = update.replace("@", "h[ix[i]]")
    return [
        f"""\
f = pf.jit(pf.make_kernel("{{[i]: 0<=i<n}}", "h[ix[i]] = {update} {{atomic}}"))
n = {rng.randint(200_000, 300_000)}
ix, x = np.random.default_rng(0).integers(0, {rng.choice([3, 50])}, (2, n)).tolist()
h = [0] * 50
for i in range(n):
    h[ix[i]] = {update}
for _ in range(3):
    same(f(h=np.zeros(50, "int32"), ix=np.int32(ix), x=np.int32(x)), np.int32(h))"""
    ]


def _against_written_loops(rng, domains, text, steps, arrays):
    """Whole numbers, whose totals don't depend on the order."""
    return [
        f"k = pf.make_kernel({domains!r}, {text!r})\nwritten = pf.compile(k)",
        *steps,
        f"f = pf.compile(k, device={rng.choice([None, None, 'pocl'])!r})\n"
        f"for n in (1, 9, {rng.randint(40, 200)}):\n"
        f"    ours, theirs = (dict({arrays}) for _ in range(2))\n"
        "    f(**ours), written(**theirs)\n"
        "    for name in ours:\n"
        "        same(ours[name], theirs[name], name)",
    ]


def scans(rng):
    """A running total that is read directly, in a rule, in a condition or as a loop's bound."""
    update = rng.choice(["t += d", "t -= d", "t = max(t, d)", "t += d {if=x[i] > 0}"])
    use = rng.choice(["y[i] = t", "y[i] += g(i)", "y[i] = 1 {if=t > 2}", "y[i] = sum(r, 1)"])
    body = "\n".join(rng.sample([f"<> d = {rng.choice(['x[i]', 'x[i]*x[i]'])}\n{update}", use], 2))
    text = f"g(a) := a + t\n<> t = 1\nfor i\n{body}\nend\nx[0] = t"
    domains = [f"{{[i]: {rng.choice([0, 2])}<=i<n}}", *["{[r]: 0<=r<t}"] * ("sum" in use)]
    dtype = rng.choice(["int32", "int64", *["float32", "int8"] * ("sum" not in use)])
    steps = [
        f"k = pf.split_iname(k, 'i', {rng.choice([4, 7])})",
        "k = step(pf.privatize_scan, k, 'i_outer')",
        "k = step(pf.tag_inames, k, 'i_outer:g.0')",
    ]
    arrays = f"x=numbers(0, {dtype!r}, n), y=numbers(1, {dtype!r}, n)"
    return _against_written_loops(rng, domains, text, steps, arrays)


def scatters(rng):
    """Updates at indices from data, by owners or into copies."""
    form = rng.choice(["h[{0}] += {1}", "h[{0}] = max(h[{0}], {1})"])
    places = rng.sample(["ix[i]", "c", "ix[i] // 2", "(c + i) % 9"], 2)
    terms = rng.sample(["x[i]", "sum(r, x[i] > r)", "c"], 2)
    first, second = map(form.format, places, terms)
    text = f"for i\n<> c = ix[i]\n{first}\nif x[i] > 0\n{second}\nend\nend"
    domains = ["{[i]: 0<=i<n}", *["{[r]: 0<=r<3}"] * ("sum" in text)]
    owners = f"k = step(pf.partition_scatter, k, 'i', 3, {rng.choice([1, 4])})"
    copies = "k = step(pf.privatize_scatter, pf.chunk_iname(k, 'i', 3), 'i_outer')"
    steps = [rng.choice([owners, copies]), "k = step(pf.tag_inames, k, {k.loop_order[0]: 'g.0'})"]
    index, dtype = rng.choice(["uint8", "int16", "int64"]), rng.choice(["int64", "float64"])
    arrays = f"x=numbers(0, {dtype!r}, n), h=numbers(1, {dtype!r}, 23), "
    arrays += f"ix=np.{index}(np.arange(n) ** 2 % 23)"
    return _against_written_loops(rng, domains, text, steps, arrays)


def effort(rng):
    """Chains of fused stencils that end in their own input, which are hard for isl's scheduler."""
    kernels, lines = [], []
    for target, source, margin in (("t", "x", 4), ("u", "t", 2), ("x", "u", 0)):
        shifts = [(0, 0)]
        if margin < 4:
            shifts += [(rng.randrange(3), rng.randrange(3)), (2, 2)]
        form = rng.choice(["{1}*{2} + {0}", "{1} - 5*{2} + {0}"]) if margin < 4 else "3*{0} + 1"
        value = form.format(*(f"{source}[i+{a},j+{b}]" for a, b in shifts))
        domain = f"{{[i,j]: 0<=i<n+{margin} and 0<=j<m+{margin}}}"
        kernels.append(f"pf.make_kernel({domain!r}, '{target}[i,j] = {value}')")
        value = form.format(
            *(f"{source}[{a}:{a + 9 + margin},{b}:{b + 7 + margin}]" for a, b in shifts)
        )
        lines.append(f"{target}{'[:9,:7]' * (margin == 0)} = {value}")
    body = "\n".join(lines)
    return [
        f"""\
k = pf.fuse_kernels([{", ".join(kernels)}], temporaries="t,u")
x = numbers(0, "int64", (13, 11))
found = interpret(pf.autoschedule(k, "cpu"), x=x)["x"]
{body}
same(found, x)"""
    ]
