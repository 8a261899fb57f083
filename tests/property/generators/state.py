"""Functions with effects on Python objects, run as they are and under `pf.jit`."""

import numpy as np

import polyfuse as pf
from tests.property.harness import TALLY, Refused, require, same

WORLD = """\
import types
def fresh():
    return dict(u=np.arange(4.0), v=np.ones(4), t=0.5, log=[])
class Model:
    def __init__(self):
        vars(self).update(fresh())
shared, table, row, model = fresh(), fresh(), list(fresh().values()), Model()
space = types.SimpleNamespace(**fresh())
u, v, t, log = fresh().values()
def helper(x):
    return x * helper.scale
helper.scale = 2.0
def f(x, table, row, model):
    global u, v, t"""
PLACES = [
    *({n: f"{name}[{n!r}]" for n in ("u", "v", "t", "log")} for name in ("table", "shared")),
    *({n: f"{name}.{n}" for n in ("u", "v", "t", "log")} for name in ("model", "space")),
    {n: f"row[{position}]" for position, n in enumerate(("u", "v", "t", "log"))},
    {n: n for n in ("u", "v", "t", "log")},
]
EFFECTS = [
    "{t} += 0.25",
    "{u} = {u} + x",
    "{u} += x",
    "{u}, {v} = {v}, {u}",
    "{log}.append(x.sum())",
    "{log}.append({t})",
    "{v}.fill(0)",
    "x = x + {t}",
    "x = x + len({log})",
    "x = x + {v}",
    "x = helper(x)",
]
CHANGES = ["{t} = 3.0", "{v} = np.full(4, 5.0)", "{v}[1] = 7", "{log}.clear()"]
CHANGES += ["helper.scale = 3.0", "helper.__code__ = (lambda x: x * 4.0).__code__"]
STATE = "[results, shared, table, row, vars(model), vars(space), u, v, t, log]"


def same_objects(found, wanted, path="state"):
    require(type(found) is type(wanted), "wrong object", f"{path} is {found!r}, not {wanted!r}")
    if isinstance(wanted, list | dict):
        require(len(found) == len(wanted), "lost effect", f"{path} is {found}, not {wanted}")
        for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
            same_objects(found[key], wanted[key], f"{path}[{key!r}]")
    else:
        same(found, wanted, path)


def compare_worlds(source):
    """Runs `WORLD` and then the source, with and without `jit`."""
    states = []
    for wrap in (lambda function: function, pf.jit):
        scope = {"np": np, "jit": wrap, "results": [], "__name__": "world"}
        try:
            exec(WORLD + source, scope)
        except pf.TraceError as error:
            # The manual allows one refusal: a write into an array that is not an argument.
            require("not an argument" in str(error), "refused call", error)
            raise Refused("functions") from error
        states.append(eval(STATE, scope))
    same_objects(states[1], states[0])
    TALLY["calls jitted"] += len(states[0][0])


def state(rng):
    """Effects on arguments, attributes and globals, which also change between the calls."""
    places = rng.sample(PLACES, rng.randint(1, 2))
    body = [f"    {rng.choice(EFFECTS).format(**rng.choice(places))}" for _ in range(3)]
    calls = []
    for _ in range(4):
        x = rng.choice(["np.ones(4)", "np.arange(4.0)", rng.choice(places)["v"]])
        calls.append(f"results.append(f({x}, table, row, model))")
        if rng.random() < 0.5:
            calls.append(rng.choice(CHANGES).format(**rng.choice(places)))
    return [
        'from tests.property.generators.state import compare_worlds\ncompare_worlds("""',
        *body,
        "    return x + 1\nf = jit(f)",
        *calls,
        '""")',
    ]


def tensors(rng):
    """PyTorch's tensors: methods that NumPy means otherwise, and writes that autograd must see."""
    value = rng.choice(["x.var(-1)", "x.std(0)", "x.transpose(0, 1)", "x.sum(1)", "x.mean(-1)"])
    method = f"""\
def f(x):
    return {value} * 2
x = torch.from_numpy(numbers({rng.randrange(100)}, "float64", (8, 4)))
try:
    same(pf.jit(f)(x), f(x), ulps=8)
except pf.TraceError:
    TALLY["functions refused"] += 1"""
    write = f"""\
def f(x):
    {rng.choice(["x += 1", "x[1:] = 0", "x[...] = 2*x"])}
w, x = torch.ones(4, requires_grad=True), torch.arange(4.0)
loss = (w * x).sum()
pf.jit(f)(x)
try:
    loss.backward()
except RuntimeError:
    TALLY["writes noticed"] += 1
else:
    same(w.grad, torch.arange(4.0), "the gradient")"""
    return ["import torch", rng.choice([method, method, write])]
