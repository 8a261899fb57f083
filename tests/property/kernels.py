"""Random affine kernels.

Each statement adds an element of a read-only array of its own, `w0`, `w1`, ..., indexed by all its
loops. So no two instances compute the same value by chance, and each can be recognised after any
transform.
"""

from dataclasses import dataclass, replace
from itertools import count

import loopy as lp
import numpy as np

import polyfuse as pf

RANKS = {"a": 1, "b": 1, "c": 2, "d": 2, "s": 0, "x": 1, "z": 2, "t": 0, "u": 0, "v": 1}
TEMPORARIES, READ_ONLY = "tuv", "xz"
RULE = "f(p) := 3*a[p] + 5*x[p+1]"
EXTENT = "2*n+2*m+12"


@dataclass(frozen=True)
class Loop:
    iname: str
    bounds: str


@dataclass(frozen=True)
class Line:
    loops: tuple[Loop, ...]
    text: str
    condition: str | None = None
    reductions: tuple[Loop, ...] = ()
    arrays: tuple[str, ...] = ()


@dataclass(frozen=True)
class Program:
    lines: tuple[Line, ...]
    least_size: int
    declares_shapes: bool

    def without(self, position):
        return replace(self, lines=self.lines[:position] + self.lines[position + 1 :])

    def source(self):
        """A Python expression that makes the kernel."""
        loops = dict.fromkeys(x for line in self.lines for x in (*line.loops, *line.reductions))
        domains = [f"{{[{loop.iname}]: {loop.bounds}}}" for loop in loops]
        text, opened = [RULE] * any("f(" in line.text for line in self.lines), ()
        for line in self.lines:
            shared = sum(a == b for a, b in zip(opened, line.loops))
            text += [f"{'  ' * depth}end" for depth in reversed(range(shared, len(opened)))]
            text += [f"{'  ' * d}for {x.iname}" for d, x in enumerate(line.loops) if d >= shared]
            opened = line.loops
            body = (
                [f"if {line.condition}", f"  {line.text}", "end"] if line.condition else [line.text]
            )
            text += ["  " * len(opened) + part for part in body]
        text += [f"{'  ' * depth}end" for depth in reversed(range(len(opened)))]
        declarations = ['lp.ValueArg("n,m", np.int32)']
        for name in sorted({name for line in self.lines for name in line.arrays}):
            kind = "TemporaryVariable" if name in TEMPORARIES else "GlobalArg"
            if self.declares_shapes or not RANKS[name]:
                declarations.append(f'lp.{kind}("{name}", shape={(EXTENT,) * RANKS[name]})')
            elif name in TEMPORARIES:
                declarations.append(f'lp.{kind}("{name}")')
        body = "\n".join(text)
        return (
            f'pf.make_kernel({domains or "{:}"!r}, """\n{body}\n""", '
            f"[{', '.join(declarations)}, ...], "
            f'assumptions="n >= {self.least_size} and m >= {self.least_size}")'
        )

    def kernel(self):
        return eval(self.source(), {"pf": pf, "lp": lp, "np": np})


class _Writer:
    def __init__(self, rng):
        self.rng, self.lines = rng, []
        self.loop_numbers, self.labels = count(), count()
        # Few arrays make for many dependences, and many arrays for legal transforms.
        self.mutable = rng.sample("abcds", rng.randint(1, 4))
        self.input_share = rng.choice([0.2, 0.5, 0.8])
        self.shifted_share = rng.choice([0.0, 0.3, 0.6])
        self.defined = []

    def loop(self, outer, letter=None):
        rng = self.rng
        iname = f"{letter or 'ijk'[len(outer)]}{next(self.loop_numbers)}"
        size = rng.choice("nnm")
        shapes = [f"0<=@<{size}"] * 6 + [f"1<=@<{size}", f"0<=@<{size}-1", "0<=@<3", "0<=@<4"]
        shapes += ["1<=@<4", f"0<=@<{size} and @ mod 2 = 0"]
        if outer:
            other = rng.choice(outer).iname
            shapes += [f"0<=@<{other}", f"0<=@<={other}", f"{other}<=@<{size}", f"{other}<@<{size}"]
        return Loop(iname, rng.choice(shapes).replace("@", iname))

    def element(self, name, loops):
        rng, inames = self.rng, [loop.iname for loop in loops]
        if rng.random() < 0.3:
            rng.shuffle(inames)
        elif rng.random() < 0.6:
            inames = inames[-RANKS[name] :]
        index = []
        for axis in range(RANKS[name]):
            iname = inames[axis] if axis < len(inames) else "0"
            if rng.random() < self.shifted_share:
                other = rng.choice(inames or ["1"])
                iname = rng.choice(
                    [f"{iname}+1"] * 4 + [f"{iname}+2", f"{iname}+{other}", f"{iname}//2", "1"]
                )
            index.append(iname)
        return f"{name}[{','.join(index)}]" if index else name

    def value(self, loops, arrays, reductions=None):
        rng, terms = self.rng, []
        for weight in rng.sample([2, 3, 5, 7], rng.choice([0, 1, 1, 1, 2, 2])):
            choice = rng.random()
            if choice < 0.2 and reductions is not None and len(loops) + len(reductions) < 3:
                reductions.append(loop := self.loop(loops, "r"))
                body = self.value((*loops, loop), arrays)
                term = f"reduce({rng.choice(['sum', 'sum', 'max'])}, {loop.iname}, {body})"
            elif choice > 0.93 and loops:
                term = f"f({rng.choice(loops).iname})"
                arrays.update("ax")
            else:
                names = READ_ONLY if rng.random() < self.input_share else self.mutable
                name = rng.choice(self.defined if self.defined and rng.random() < 0.5 else names)
                arrays.add(name)
                term = self.element(name, loops)
                if loops and rng.random() < 0.08:
                    term = f"({term} if {self.condition(loops)} else 1)"
            terms.append(f"{weight}*{term}")
        label = f"w{next(self.labels)}[{','.join(loop.iname for loop in loops) or 0}]"
        return " + ".join([*terms, label])

    def condition(self, loops):
        first, second = (self.rng.choice(loops).iname for _ in range(2))
        tests = [f"{first} > 0", f"{first} == 0", f"{first} < 2", f"{first} % 2 == 1"]
        tests += [f"{first} < m", f"{first} == n - 1", f"{first} + {second} < n"]
        return self.rng.choice(
            tests + [f"{first} != {second}", f"{first} < {second}"] * (first != second)
        )

    def statement(self, loops):
        rng, reductions = self.rng, []
        name = rng.choice(TEMPORARIES if rng.random() < 0.3 else self.mutable)
        arrays, target = {name}, self.element(name, loops)
        value = self.value(loops, arrays, reductions)
        is_new = name in TEMPORARIES and name not in self.defined
        if is_new:
            self.defined.append(name)
        elif rng.random() < 0.35:
            value = f"max({target}, {value})" if rng.random() < 0.2 else f"{target} + {value}"
        condition = self.condition(loops) if loops and not is_new and rng.random() < 0.15 else None
        text = f"{target} = {value} {{id=s{len(self.lines)}}}"
        self.lines.append(Line(loops, text, condition, tuple(reductions), tuple(sorted(arrays))))

    def block(self, loops, budget):
        """Write `budget` statements inside these loops."""
        while budget:
            if self.rng.random() < (0.85, 0.55, 0.2, 0)[len(loops)]:
                inside = self.rng.randint(1, budget)
                self.block((*loops, self.loop(loops)), inside)
                budget -= inside
            else:
                self.statement(loops)
                budget -= 1


def random_program(rng):
    """It may read a temporary that is not set, or have no output: the caller must check."""
    writer = _Writer(rng)
    writer.block((), rng.choice([1, 2, 2, 3, 3, 4, 5]))
    return Program(tuple(writer.lines), rng.choice([0, 0, 1]), rng.random() < 0.5)
