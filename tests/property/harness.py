"""What the generated scripts call. Each script imports all of it."""

import re
from collections import Counter

import loopy as lp
import numpy as np

import polyfuse as pf
from polyfuse.analysis.interpreter import interpret
from tests.property.oracle import LOOP, Oracle

TALLY = Counter()
SHAPES = {"p": "n, m", "q": "n, m", "s": "1,", "l": "600,"}
"""By an array's first letter. Any other has `n + 1` elements."""


class Fault(Exception):
    def __init__(self, kind, detail=""):
        super().__init__(f"{kind}: {detail}")
        self.kind, self.detail = kind, str(detail)


class Refused(Exception):
    """Ends a script early. Its argument says what was refused."""


def require(holds, kind, detail=""):
    if not holds:
        raise Fault(kind, detail)


def numbers(seed, dtype, shape, kind="exact"):
    """Random values. Sums of "exact" ones don't round, and 8-bit ones are large enough to wrap."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.6
    if dtype.kind == "c":
        parts = [_special(np.finfo(dtype))[rng.integers(0, 16, shape)] for _ in "ri"]
        return np.stack(parts, -1).view(dtype)[..., 0].copy()
    if dtype.kind == "f":
        values = rng.integers(-6, 7, shape) / 2 if kind == "exact" else rng.normal(0, 3, shape)
        special = _special(np.finfo(dtype))[rng.integers(0, 16, shape)]
        share = 0.4 * (kind == "special")
        return np.where(rng.random(shape) < share, special, values).astype(dtype)
    small = rng.integers(-3 * (dtype.kind == "i"), 4, shape).astype(dtype)
    limits = np.iinfo(dtype)
    large = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    share = 0.6 * (dtype.itemsize == 1 or (kind != "exact" and dtype.itemsize == 2))
    return np.where(rng.random(shape) < (0.5 if kind == "special" else share), large, small)


def _special(limits):
    sizes = [0, 1, np.inf, limits.max * 0.75, 0.3, np.log(limits.max) + 0.25]
    others = [np.nan, limits.smallest_normal, limits.smallest_subnormal, np.sqrt(limits.max) * 2]
    return np.array([*sizes, *(-float(size) for size in sizes), *others], limits.dtype)


def same(found, wanted, name="the result", ulps=0):
    """Types, NaNs and infinities must be equal, and the rest within `ulps` of each result."""
    found, wanted = np.asarray(found), np.asarray(wanted)
    forms = [f"{each.dtype}{list(each.shape)}" for each in (found, wanted)]
    require(forms[0] == forms[1], "wrong type", f"{name} is {forms[0]}, not {forms[1]}")
    wrong = np.zeros(wanted.shape, bool)
    with np.errstate(all="ignore"):
        parts = [np.real, np.imag] if wanted.dtype.kind == "c" else [np.asarray]
        for part in parts:
            ours, theirs = part(found), part(wanted)
            close = (ours == theirs) | ((ours != ours) & (theirs != theirs))
            if ulps and wanted.dtype.kind in "fc":
                size = np.max(
                    [np.where(np.isfinite(p(wanted)), abs(p(wanted)), 0) for p in parts], 0
                )
                limits = np.finfo(wanted.dtype)
                close |= abs(ours - theirs) <= ulps * (
                    limits.eps * size + limits.smallest_subnormal
                )
            wrong |= ~close
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        detail = f"{name}{list(at)} is {found[at]!r}, not {wanted[at]!r} ({wrong.sum()} differ)"
        raise Fault("wrong result", detail)
    TALLY["arrays compared"] += 1


def step(transform, kernel, *args, **kwargs):
    """The transformed kernel, which must show each name in `kwargs`, or else the same one."""
    try:
        result = transform(kernel, *args, **kwargs)
    except (pf.TransformError, pf.LimitError) as error:
        require("It raised" not in str(error), "broken script", error)
        TALLY.update(["steps refused", f"{transform.__name__} refused"])
        return kernel
    TALLY.update(["steps accepted", f"{transform.__name__} accepted"])
    for option, value in kwargs.items():
        for name in [value] if isinstance(value, str) else value if isinstance(value, list) else []:
            require(name in str(result), "dropped argument", f"{option}={value!r}\n{result}")
    return result


def interpreted(kernel):
    """Like `pf.compile`, without a device."""
    return lambda **arguments: arguments.update(interpret(kernel, **arguments)) or arguments


def compiled(kernel, build=pf.compile):
    function = build(kernel)
    return lambda **arguments: (function(**arguments), arguments)[1]


def jitted(kernel):
    return compiled(kernel, pf.jit)


class Loops:
    """Kernels that run one after another, as the oracle and as polyfuse see them.

    `dtypes` has those of the arguments. Any other array is a temporary of the fused kernel.
    """

    def __init__(self, *texts, dtypes, declared):
        self._texts, self._declared = texts, declared
        self._dtypes = {n: t for n, t in dtypes.items() if n in self._arrays("\n".join(texts))}

    @staticmethod
    def _arrays(text):
        names = set(re.findall(r"(\w+)\[", text)) - set(re.findall(r"<\w*> (\w+)", text))
        return {name: SHAPES.get(name[0], "n + 1,") for name in sorted(names)}

    def _kernel(self, text):
        domains = [f"{{[{i}]: {start} <= {i} < {stop}}}" for i, start, stop in LOOP.findall(text)]
        arguments = [
            lp.GlobalArg(name, self._dtypes.get(name) if self._declared else None, shape=shape)
            for name, shape in self._arrays(text).items()
        ]
        sizes = lp.ValueArg("n,m", np.int32)
        return pf.make_kernel(domains, LOOP.sub(r"for \1", text), [sizes, *arguments])

    def kernel(self, **options):
        kernels = [self._kernel(text) for text in self._texts]
        if len(kernels) == 1:
            return kernels[0]
        inner = self._arrays("\n".join(self._texts)).keys() - self._dtypes.keys()
        try:
            fused = pf.fuse_kernels(kernels, temporaries=sorted(inner), **options)
        except pf.TransformError as error:
            raise Refused("fusions") from error
        TALLY["fusions accepted"] += 1
        return fused

    def expected(self, n, m=1, seed=0, data="exact"):
        """The arguments, their values afterwards, and whether an unset temporary was read."""
        sizes = {"n": n, "m": m}
        shapes = {a: eval(s, dict(sizes)) for a, s in self._arrays("\n".join(self._texts)).items()}
        arguments = dict(sizes)
        for name, dtype in self._dtypes.items():
            arguments[name] = numbers([seed, *name.encode()], dtype, shapes[name], data)
        if "ix" in arguments:
            arguments["ix"][:] = np.random.default_rng(seed).integers(-1, n + 1, n + 1)
        values = {
            name: value if name in sizes else value.copy() for name, value in arguments.items()
        }
        runs = [Oracle(text, values, shapes) for text in self._texts]
        return arguments, values, any(run.reads_unset for run in runs)

    def check(self, kernel, runner, *calls, ulps=0):
        """A call may be refused if it reads an unset element, or gives types that no proof saw."""
        function = None
        for call in calls:
            arguments, wanted, reads_unset = self.expected(**call)
            try:
                function = function or runner(kernel)
                found = function(**arguments)
            except pf.PolyfuseError as error:
                has_excuse = reads_unset or (kernel.steps and not self._declared)
                is_about_an_index = "out of" in str(error) and not reads_unset
                require(has_excuse and not is_about_an_index, "refused call", f"{error}\n{kernel}")
                TALLY["calls refused"] += 1
                continue
            TALLY[f"calls {runner.__name__}"] += 1
            for name in self._dtypes:
                same(found[name], wanted[name], name, ulps)
