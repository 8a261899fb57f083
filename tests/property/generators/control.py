"""Functions with loops and branches, run as they are and under `pf.jit`.

Every value is a small whole number, so that no order of a sum rounds.
"""

import itertools
import linecache

import numpy as np

import polyfuse as pf
from tests.property.harness import TALLY, require, same

HEAD = """\
def clipped(value, limit=5):
    if value > limit:
        return limit
    for turn in range(3):
        if value + turn >= 0:
            return value + turn
    return -1.0
def bump(array, at, by):
    array[at] = (array[at] + by) % 9
def f(a, b, c, p, q, ix, n, x):
    s, t, k, i, j = 0, 1.0, 1, 0, 0
    u, v = a.copy(), b + 1
"""
TAIL = "    return s, t, k, i, j, u, v"
VECTORS, MATRICES = ["a", "b", "c", "u", "v"], ["p", "q"]
OPTIMISATIONS = {
    "shared among cores": "pf_share",
    "with copies for scatters": "copies_",
    "tiled or jammed": "tile_",
    "with an interior": "first_",
    "summed by columns": "totals_",
    "with reassociated sums": "reassociate",
}
"""Each with a word that only it puts in the source."""
_NUMBERS = itertools.count()


def with_source(text, scope):
    """Defines functions whose source can be found, as a notebook's can."""
    name = f"<program {next(_NUMBERS)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(True), name)
    exec(compile(text, name, "exec"), scope)
    return scope


def arguments(seed, size, style):
    rng = np.random.default_rng(seed)

    def array(shape, dtype):
        if "strided" in style:
            return rng.integers(-3, 6, [2 * n for n in shape]).astype(dtype)[
                (slice(None, None, -2),) * len(shape)
            ]
        made = rng.integers(-3, 6, shape).astype(dtype)
        return made.T if "transposed" in style else made

    narrow = "narrow" in style
    a, b = (array([size], np.float32 if narrow else float) for _ in "ab")
    c = array([size], np.int32 if narrow else np.int64)
    p, q = (array([size, size], a.dtype) for _ in "pq")
    if "aliased" in style and size:
        b, q = [(a, p), (a[::-1], p.T), (p[0], q), (q[:, -1], p)][rng.integers(4)]
    ix = rng.integers(-size, max(size, 1), size)
    return [a, b, c, p, q, ix, size - ("shorter" in style), float(rng.integers(-2, 4))]


def outcome(function, given):
    try:
        return function(*given)
    except (IndexError, ValueError, ZeroDivisionError, OverflowError) as error:
        return type(error)


def compare_program(body, calls):
    function = with_source(HEAD + body + TAIL, {"np": np, "__name__": "program"})["f"]
    jitted = pf.jit(function)
    for call in calls:
        ours, theirs = arguments(*call), arguments(*call)
        found, wanted = outcome(jitted, ours), outcome(function, theirs)
        if isinstance(found, type) or isinstance(wanted, type):
            require(found is wanted, "wrong error", f"{call}: {found}, not {wanted}")
            TALLY["errors compared"] += 1
            found = wanted = ()
        for n, pair in enumerate(zip([*found, *ours], [*wanted, *theirs], strict=True)):
            kinds = [type(each) for each in pair]
            require(kinds[0] is kinds[1], "wrong type", f"{call}: value {n} is {kinds}")
            same(*pair, f"{call}: value {n}")
        text = pf.explain(jitted)
        require("compiling it raised" not in text or not wanted, "internal error", text)
        TALLY["partly left to Python" if "Python" in text else "compiled whole"] += 1
    source = "".join(segment.source for segment in jitted._segments)
    TALLY.update(name for name, mark in OPTIMISATIONS.items() if mark in source)


class Writer:
    def __init__(self, rng):
        self.rng, self.counters, self.loops = rng, [], 0

    def pick(self, *choices):
        choice = self.rng.choice(choices)
        return choice() if callable(choice) else choice

    def counter(self):
        return self.rng.choice(self.counters or ["0", "-1"])

    def index(self):
        i = self.counter()
        rare = [f"{i} + 1", f"{i} - n", "k", f"ix[{i}]", f"({i} * 2 + 1) % n", f"{i} // 2"]
        return self.pick(*[i] * 12, f"{i} - 1", f"-1 - {i}", f"n - 1 - {i}", *rare)

    def slices(self, count):
        """They usually have the same length."""
        i = self.counter()
        family = self.pick(
            [":", "::-1"],
            [":"],
            ["1:", ":-1", ":0:-1"],
            ["1:-1", "2:", ":-2"],
            [f":{i}", f"n - {i}:"],
            [f":{i} + 1"],
            [f"{i} + 1:", f":-{i} - 1"],
            [f"{i}:{i} + 2", f"{i} - 1:{i} + 1"],
            ["::2", "::-2"],
            [":k", "k:", f"{i}::3"],
        )
        return [self.rng.choice(family) for _ in range(count)]

    def element(self):
        if self.rng.random() < 0.6:
            return f"{self.pick(*VECTORS)}[{self.index()}]"
        return f"{self.pick(*MATRICES)}[{self.index()}, {self.index()}]"

    def line(self, part):
        matrix = self.pick(*MATRICES)
        return self.pick(
            *[f"{name}[{part}]" for name in VECTORS],
            f"{matrix}[{self.index()}, {part}]",
            f"{matrix}[{part}, {self.index()}]",
        )

    def scalar(self, depth=2):
        if not depth:
            return self.pick(*[self.element] * 4, "s", "t", "k", "x", "2", self.counter)
        a, b, (one, other) = self.scalar(depth - 1), self.scalar(depth - 1), self.slices(2)
        return self.pick(
            *[a, f"({a} + {b})", f"({a} - {b})"] * 2,
            f"({a} * {b})",
            f"({a} // 2)",
            f"abs({a})",
            f"int({a})",
            f"clipped({a})",
            f"{self.pick('max', 'min')}({a}, {b})",
            lambda: f"({a} if {self.condition()} else {b})",
            lambda: f"{self.line(one)}.{self.pick('sum', 'sum', 'max', 'argmin')}()",
            lambda: f"({self.line(one)} @ {self.line(other)})",
            lambda: f"len({self.line(one)})",
        )

    def condition(self):
        def simple():
            return self.pick(
                lambda: f"{self.scalar(0)} {self.pick('<', '>=', '==', '!=')} {self.scalar(0)}",
                f"{self.counter()} {self.pick('> 0', '+ 1 < n', '% 2 == 0', '>= 2')}",
            )

        return self.pick(
            simple, simple, lambda: f"{simple()} {self.pick('and', 'or not')} {simple()}"
        )

    def array_statement(self):
        target, a, b = map(self.line, self.slices(3))
        (whole, other, third), by = self.rng.sample(VECTORS, 3), self.scalar(0)
        (rows, more_rows), (columns, more_columns) = self.slices(2), self.slices(2)
        block = f"{self.pick(*MATRICES, 'p.T')}[{more_rows}, {more_columns}]"
        return self.pick(
            *[f"{target} = ({a} + {b}) % 7", f"{target} = {a}", f"{target} = {by} % 5"] * 2,
            f"{target} = ({by} * {a} - {b}) % 5",
            f"{target} = np.where({a} > {b}, {a}, 1)",
            f"{target} = np.cumsum({a}) % 6",
            f"{target} -= ({a} > 0)",
            f"{whole}[{other} > 1] = {by} % 3",
            f"{whole}[{other} > 1] = {third}[{other} > 1] % 4 + 1",
            f"{whole}[ix] = {other}",
            f"{whole}[:] = {other}[ix]",
            f"np.add.at({whole}, ix, 1)",
            f"{self.pick(*MATRICES)}[{rows}, {columns}] = ({block} + 1) % 7",
            f"{self.pick('u', 'v')} = ({self.pick(*MATRICES, 'q.T')} @ {whole}) % 5",
            f"{self.pick('u', 'v')} = {self.pick(*MATRICES)}.sum({self.pick(0, 1)}) % 5",
            f"{self.pick('u', 'v')} = np.roll({whole}, {self.counter()})",
            f"{self.pick('u', 'v')} = {self.pick('a', 'b[::-1]', 'p[0]', 'u - 1', 'v.copy()')}",
            "u, v = v, u",
        )

    def simple_statement(self):
        total = self.pick("s", "t")
        return self.pick(
            *[lambda: f"{self.element()} = {self.scalar()} % 7"] * 3,
            *[self.array_statement] * 5,
            lambda: f"{self.element()} += {self.scalar(0)} % 3",
            lambda: f"{total} += {self.scalar(1)} % 5",
            lambda: f"{total} = {self.scalar()} % 11",
            lambda: f"k = int({self.scalar(1)}) % 3",
            lambda: f"bump({self.pick(*VECTORS)}, {self.index()}, {self.scalar(0)})",
            "s, t = t, s",
        )

    def block(self, depth, count):
        return [line for _ in range(count) for line in self.statement(depth)]

    def inside(self, head, depth):
        return [head, *(f"    {x}" for x in self.block(depth - 1, self.pick(1, 1, 2, 3)))]

    def statement(self, depth):
        kind = self.pick("for", "for", "for", "while", "if", "jump", *["simple"] * (7 - 2 * depth))
        if depth and kind == "for" and len(self.counters) < 2:
            return self.for_loop(depth)
        if depth and kind == "while" and not self.loops:
            self.loops += 1
            lines = self.inside(f"while w < n and ({self.condition()} or w < 2):", depth)
            self.loops -= 1
            return ["w = 0", lines[0], "    w += 1", *lines[1:]]
        if depth and kind == "if":
            lines = self.inside(f"if {self.condition()}:", depth)
            return lines + (self.inside("else:", depth) if self.rng.random() < 0.5 else [])
        if kind == "jump" and self.loops:
            return [
                f"if {self.condition()}:",
                f"    {self.pick('break', 'continue', TAIL.strip())}",
            ]
        if self.rng.random() < 0.02:
            return [f"t = float(np.unique({self.pick(*VECTORS)})[0])"]
        return [self.simple_statement()]

    def for_loop(self, depth):
        name, outer = "ij"[len(self.counters)], self.counter()
        ranges = [
            "n",
            "n",
            "len(a)",
            "1, n",
            "1, n - 1",
            "n - 1, -1, -1",
            "0, n, 2",
            "n - 2, 0, -3",
        ]
        ranges += [outer, f"{outer} + 1, n", f"{outer}, n", "k"]
        self.counters.append(name)
        self.loops += 1
        lines = self.inside(f"for {name} in range({self.rng.choice(ranges)}):", depth)
        self.counters.pop()
        self.loops -= 1
        return lines + (self.inside("else:", 1) if self.rng.random() < 0.1 else [])


def control(rng):
    """Loops, branches, slices and changing types, at other sizes, layouts and aliases."""
    writer = Writer(rng)
    blocks = [writer.for_loop(3), *(writer.statement(3) for _ in range(rng.randint(0, 2)))]
    rng.shuffle(blocks)
    style = rng.choice(["", "", "narrow", "strided", "transposed", "narrow transposed"])
    sizes = [rng.choice([5, 6, 9, 37, 120]), rng.choice([7, 12]), rng.choice([0, 1, 2, 3, 8])]
    extras = ["", "", rng.choice(["", "aliased", "aliased", "shorter"])]
    calls = [(rng.randrange(99), n, f"{style} {more}") for n, more in zip(sizes, extras)]
    return [
        'from tests.property.generators.control import compare_program\ncompare_program("""\\',
        *(f"    {line}" for block in blocks for line in block),
        f'""", {calls})',
    ]


class NestWriter(Writer):
    """Its indices are in range, so no check stands in the way of reordering the loops."""

    def index(self):
        i = self.counter()
        return self.pick(*[i] * 9, f"{i} - 1", f"n - 1 - {i}", f"({i} + 1) % n", f"ix[{i}]", "0")

    def slices(self, count):
        i = self.counter()
        family = self.pick([":"], [":"], [":", "::-1"], ["1:", ":-1"], [f":{i}"], [f"{i}:"])
        return [self.rng.choice(family) for _ in range(count)]

    def element(self, names=(*VECTORS, *MATRICES, *MATRICES)):
        name = self.pick(*names)
        return f"{name}[{', '.join(self.index() for _ in range(1 + (name in MATRICES)))}]"

    def simple_statement(self):
        """Sums take their terms from arrays that nothing writes, so they stay small."""
        target, source, other = map(self.line, self.slices(3))
        (part,), element = self.slices(1), self.element(["a", "c", "u", "p", "p"])
        terms = [self.element(["b", "q", "q"]) for _ in "ab"]
        target = target.replace("q[", "p[").replace("b[", "a[")
        rows = [self.pick(f"q[{self.index()}, {part}]", f"q[{part}, {self.index()}]") for _ in "ab"]
        return self.pick(
            *[f"{element} += {' * '.join(terms)}", f"{element} = ({self.element()} + t) % 7"] * 2,
            *[f"{target} = ({source} + {other}) % 7", f"p[{part}, {self.index()}] -= {rows[0]}"]
            * 2,
            f"{element} = {' @ '.join(rows)}",
            f"{element} = max({element}, {self.element()})",
            f"s += {' * '.join(terms)}",
            f"t = {self.element()} % 5",
            f"s = 0.0; {element} = {terms[0]}",
            f"{element} = s % 9",
        )

    def condition(self):
        i, j = self.counter(), self.counter()
        return self.pick(
            f"{i} == 0 or {j} == n - 1", f"0 < {i} < n - 2", f"{i} <= {j} + 1", "b[0] > 0"
        )

    def statement(self, depth):
        if len(self.counters) < 3 and self.rng.random() < 0.7 - 0.2 * len(self.counters):
            return self.for_loop(depth)
        if self.rng.random() < 0.15:
            return self.inside(f"if {self.condition()}:", depth)
        return [self.simple_statement()]

    def inside(self, head, depth):
        return [head, *(f"    {x}" for x in self.block(depth, self.pick(1, 1, 1, 2, 2, 3)))]

    def for_loop(self, depth):
        name, outer = "xyz"[len(self.counters)] + "_", self.counter().replace("-1", "0")
        span = self.pick(*["n"] * 4, "1, n", "n - 1, -1, -1", outer, f"{outer}, n")
        self.counters.append(name)
        lines = self.inside(f"for {name} in range({span}):", depth)
        self.counters.pop()
        return lines


def nests(rng):
    """Affine nests that are reordered, tiled, split, and shared among the cores."""
    lines = NestWriter(rng).for_loop(0)
    depth = max((len(line) - len(line.lstrip())) // 4 for line in lines)
    style = rng.choice(["", "", "transposed", "strided"])
    calls = [(rng.randrange(99), n, style) for n in (rng.choice([9, 21, 150 // depth]), 6, 2)]
    return [
        'from tests.property.generators.control import compare_program\ncompare_program("""\\',
        *(f"    {line}" for line in [*lines, "t = 0"]),
        f'""", {calls})',
    ]
