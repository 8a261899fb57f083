"""Values that pass through temporaries and totals of any type, and steps that move them."""

import re

from tests.property.harness import Loops
from tests.property.oracle import DTYPES, Undefined

INTEGERS = [dtype for dtype in DTYPES if "int" in dtype]


def loops_script(texts, dtypes, declared):
    """The lines that define `ref`. Each statement is a part that a reproducer can go without."""
    used = {n: t for n, t in dtypes.items() if any(f"{n}[" in x for text in texts for x in text)}
    body = [part for text in texts for part in ('"""', *text, '""",')]
    return ["ref = Loops(", *body, f"dtypes={used}, declared={declared})"]


def is_defined(texts, dtypes, calls):
    loops = Loops(*("\n".join(text) for text in texts), dtypes=dtypes, declared=False)
    try:
        return all(loops.expected(**call) for call in calls)
    except (Undefined, IndexError):
        return False


def expression(rng, leaves, depth):
    if depth == 0:
        return rng.choice(leaves)
    a, b = (expression(rng, leaves, rng.randrange(depth)) for _ in "ab")
    forms = [f"({a} {op} {b})" for op in "++-*>"] + [f"({a} {op} 2)" for op in ("/", "//", "*")]
    forms += [f"({a} % 7)", f"({a} + 100)", f"({a} * 0.1)", f"max({a}, {b})"]
    forms += [f"({a} if c[@] > 0 else {b})", f"{rng.choice(DTYPES[1:])}({a})"]
    return rng.choice(forms)


def _stored_value(rng, leaves):
    special = ["(a[ix[@]] if ix[@] >= 0 else 0)", "a[@] + b[@]", "a[@] + a[@ + 1]", "a[@]*b[@]"]
    return rng.choice(special) if rng.random() < 0.3 else expression(rng, leaves, rng.randint(1, 2))


def _use(rng, name, leaves):
    forms = [f"lut[{name}]", f"lut[{name} % 251]", f"{name} % 7", f"2*{name}", f"{name} / 2"]
    return rng.choice([*forms, *[expression(rng, [name, name, *leaves], 2)] * 4])


def _sometimes_guarded(rng, line):
    condition = rng.choice(["c[@] > 0", "c[@] > 0", "@ > 0", "@ % 2 == 0"])
    return f"if {condition}\n{line}\nend" if rng.random() < 0.25 else line


def _loop(iname, lines, start=0):
    return [f"for {iname} in range({start}, n)", *(x.replace("@", iname) for x in lines), "end"]


def _one_kernel(rng):
    """A value goes to a scalar, an array or an output, and is used in that loop or the next."""
    leaves, dtype = ["a[@]", "b[@]", "a[@ + 1]"], rng.choice(["", "", rng.choice(DTYPES[1:])])
    name = rng.choice(["t", "t", "t[@]", "t[@]", "z[@]"])
    value = _stored_value(rng, leaves)
    if dtype and rng.random() < 0.3:
        dtype, value = rng.choice(INTEGERS), f"@*{rng.choice([77, 20011, 1000000007])}"
    first = [f"{name} = {value}" if name == "z[@]" else f"<{dtype}> {name} = {value}"]
    if name != "t":
        first = [_sometimes_guarded(rng, first[0])]
    if rng.random() < 0.2:
        first.append(_sometimes_guarded(rng, f"{name} = {expression(rng, [name, 'b[@]'], 1)}"))
    second = [_sometimes_guarded(rng, f"y[@] = {_use(rng, name, leaves)}")]
    if rng.random() < 0.3:
        second = [f"<> u = {_use(rng, name, leaves)}", f"y[@] = {_use(rng, 'u', [name])}"]
    if name == "t" or rng.random() < 0.5:
        return [_loop("i", first + second)]
    return [_loop("i", first, start=int(rng.random() < 0.2)) + _loop("j", second)]


def _several_kernels(rng):
    leaves = ["a[@]", "b[@]"]
    first = _sometimes_guarded(rng, f"t[@] = {_stored_value(rng, leaves)}")
    texts = [_loop("i", [first], start=int(rng.random() < 0.2))]
    if rng.random() < 0.5:
        update = f"t[@] = {expression(rng, ['t[@]', 't[@]', 'b[@]'], 1)}"
        texts.append(_loop("i", [_sometimes_guarded(rng, update)]))
    return [*texts, _loop("i", [f"y[@] = {_use(rng, 't[@]', [*leaves, 't[@ + 1]'])}"])]


def _moving_steps(rng, text):
    """Pairs of a step that makes a place to move values to, and one that moves them."""
    name = rng.choice(re.findall(r"\b([tuz])(?:\[i\])? =", text))
    iname = rng.choice(["i", "j"] if "for j" in text else ["i"])
    split, inner = ("split_iname", f"{iname!r}, {rng.randint(2, 4)}"), f"'{iname}_inner'"
    substitute = ("assignment_to_subst", repr(name))
    array = rng.choice([n for n in ("a", "a", "b", "lut", "t") if f"{n}[" in text] or ["y"])
    named = rng.choice(["", ", dim_arg_names=['fetch']"])
    kept = rng.choice(["", ", precompute_inames=['kept']"]) if f"{name}[" in text else ""
    choices = [
        *[[substitute]] * 4,
        [substitute, ("assignment_to_subst", repr(rng.choice("tu")))],
        [substitute, split, ("precompute", f"'{name}_subst', {inner}{kept}")],
        [split, ("add_prefetch", f"{array!r}, {inner}{named}")],
        [("add_prefetch", f"{array!r}, []")],
        [split, ("buffer_array", f"{rng.choice('yz' if 'z[' in text else 'y')!r}, {inner}")],
        [("fuse_loops", "'i', 'j'") if "for j" in text else ("distribute", "'i'"), substitute],
        [("tag_inames", repr({iname: rng.choice(["g.0", "vec"])}))],
    ]
    return [
        f"k = step(pf.{function}, k, {arguments})" for function, arguments in rng.choice(choices)
    ]


def _moves(rng, runner, lengths):
    calls = [{"n": n, "seed": seed, "data": "rounded"} for seed, n in enumerate(lengths)]
    while True:
        texts = rng.choice([_one_kernel, _one_kernel, _several_kernels])(rng)
        dtypes = {name: rng.choice(DTYPES) for name in "abcyz"} | {"ix": "int32", "lut": "float32"}
        if rng.random() < 0.3:
            dtypes["a"] = dtypes["b"] = rng.choice(["uint8", "uint8", "int8", "uint16"])
        if is_defined(texts, dtypes, calls):
            break
    is_fused = len(texts) > 1
    steps = [] if is_fused and rng.random() < 0.6 else _moving_steps(rng, "\n".join(texts[0]))
    return [
        *loops_script(texts, dtypes, rng.random() < 0.5),
        f"k = ref.kernel({'recompute=False' * (is_fused and rng.random() < 0.3)})",
        *steps,
        f"ref.check(k, {runner}, *{calls})",
    ]


def moves(rng):
    """Substitution, precompute, prefetch, buffering and fusion, on the interpreter."""
    return _moves(rng, "interpreted", [7, 2])


def built_moves(rng):
    """The same on the device, where one call can leave values behind for the next."""
    return _moves(rng, rng.choice(["compiled", "jitted"]), [70, 70, 3])


def _update(rng, number, dtypes, calls):
    """A statement that adds to a total, with arrays of its own."""
    p, q, total = f"p{number}", f"q{number}", rng.choice([f"s{number}[0]", f"r{number}[i]"])
    x, y = f"{p}[i,j]", f"{q}[i,j]"
    terms = [x, x, y, y, f"({x} > 0)", f"({y} > 1)", f"{x}*{y}", f"({x} + {y})", "1"]
    while True:
        first = rng.choice(DTYPES)
        dtypes[p], dtypes[q] = first, rng.choice([first, rng.choice(DTYPES)])
        dtypes[total[:-3]] = rng.choice([*DTYPES, "int64", "int64", "float64", "float64"])
        added = "".join(f" {rng.choice('++-')} {t}" for t in rng.sample(terms, rng.randint(1, 3)))
        forms = [f"{total}{added}"] * 4 + [f"{x} + {total}{added}", f"max({total}, {x})"]
        line = f"{total} = {rng.choice(forms)}"
        line = f"if {y} > 0\n{line}\nend" if rng.random() < 0.2 else line
        if is_defined([_nest([line])], dtypes, calls):
            return line


def _nest(lines):
    return ["for i in range(0, n)", "for j in range(0, m)", *lines, "end", "end"]


def totals(rng):
    """Updates of a total with terms of other types, regrouped by steps, on the interpreter."""
    dtypes, calls = {}, [{"n": 3, "m": 5}]
    text = _nest([_update(rng, 0, dtypes, calls)])
    split = f"split_iname, k, 'j', {rng.randint(2, 3)}"
    steps = rng.choice(
        [
            ["prioritize_loops, k, 'j,i'"],
            ["partial_totals, k, 'j'"],
            [split, "partial_totals, k, 'j_inner'"],
            [split, "prioritize_loops, k, 'j_inner,j_outer'"],
            ["map_domain, k, '{[j] -> [back]: back = -j}'"],
        ]
    )
    return [
        *loops_script([text], dtypes, rng.random() < 0.5),
        "k = ref.kernel()",
        *(f"k = step(pf.{each})" for each in steps),
        f"ref.check(k, interpreted, *{calls})",
    ]


def built_totals(rng):
    """Six such updates in one build, with partial totals in lanes, work-items or groups."""
    dtypes, calls = {}, [{"n": 3, "m": rng.randint(130, 170)}, {"n": 2, "m": 3, "seed": 1}]
    text = _nest([_update(rng, number, dtypes, calls) for number in range(6)])
    tags = rng.choice([None, None, "inner_tag='vec'", "inner_tag='l.0'", "outer_tag='g.0'"])
    steps = [f"k = step(pf.split_iname, k, 'j', {rng.choice([16, 32])}, {tags})"] if tags else []
    return [
        *loops_script([text], dtypes, rng.random() < 0.6),
        "k = ref.kernel()",
        *steps,
        f"ref.check(k, {'compiled' if tags else 'jitted'}, *{calls})",
    ]


def options(rng):
    """Steps on a plane with names and tags for what they add, which must then be there."""
    text = _nest(["<> t[i,j] = 2*p[i,j]", "q[i,j] = t[i,j] + a[i]*p[i,j]"])
    swept = rng.choice([["j"], ["j"], ["i", "j"]])
    names = ["first_name", "second_name"][: len(swept)]
    copy = rng.sample(["temporary_name='kept'", "default_tag='unr_hint'"], rng.randrange(3))
    steps = rng.choice(
        [
            [["add_prefetch, k, 'p'", swept, f"dim_arg_names={names}", *copy]],
            [
                ["assignment_to_subst, k, 't'"],
                ["precompute, k, 't_subst'", swept, f"precompute_inames={names}", *copy],
            ],
            [["split_iname, k, 'j', 2, inner_iname='near', outer_iname='far', inner_tag='unr'"]],
            [["duplicate_inames, k, 'j', 'writes:q', new_inames=['again']"]],
        ]
    )
    dtypes = None
    while dtypes is None or not is_defined([text], dtypes, [{"n": 3, "m": 4}]):
        dtypes = {name: rng.choice(DTYPES[1:]) for name in "apq"}
    return [
        *loops_script([text], dtypes, rng.random() < 0.5),
        "k = ref.kernel()",
        *(f"k = step(pf.{', '.join(map(str, each))})" for each in steps),
        "ref.check(k, interpreted, dict(n=3, m=4))",
    ]
