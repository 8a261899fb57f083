"""What is known of the values that a traced function can reach, and of their libraries."""

from __future__ import annotations

import enum
import random
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polyfuse.ir.dtypes import NUMPY_NUMBERS

_IMMUTABLE = (
    *(bool, int, float, complex, str, bytes, range, types.NoneType, types.EllipsisType),
    *(*NUMPY_NUMBERS, np.dtype, enum.Enum, np.finfo, np.iinfo),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.NotImplementedType),
    *(type(np.s_), type(np.r_), type(np.c_), type(np.mgrid), type(np.ogrid)),
)
_PURE_NAMES = """
    abc builtins cmath collections contextlib copy dataclasses enum fractions functools itertools
    math ml_dtypes numbers numpy operator reprlib scipy types typing
"""
_PURE_PACKAGES = frozenset(_PURE_NAMES.split())
_VOLATILE_MODULES = ("numpy.random.", "random.", "time.")
_IMPURE_MODULES = ("scipy.stats.", "scipy.io.", "scipy.datasets.", "numpy.testing.")
_OPAQUE_PACKAGES = {"polyfuse", "torch", "jax", "cupy", "pyopencl", "numba", "pandas", "matplotlib"}
_JITTED_PACKAGES: set[str] = set()
_IMPURE_NAMES = """
    print open input breakpoint eval exec globals id __import__ sleep load loadtxt genfromtxt
    fromfile fromregex memmap save savez savez_compressed savetxt seterr set_printoptions
"""
_IMPURE_FUNCTIONS = frozenset(_IMPURE_NAMES.split())
_REFLECTIVE_NAMES = """
    getattr hasattr setattr delattr vars dir attrgetter methodcaller asdict astuple replace
"""
_REFLECTIVE_FUNCTIONS = frozenset(_REFLECTIVE_NAMES.split())
IMPURE_ATTRIBUTES = ("tofile", "dump", "shuffle", "__globals__", "__closure__")
LAZY_IMPURE_MODULES = ("random", "stats", "io", "datasets", "testing")
"""NumPy and SciPy import these when they are first asked for."""


class Purity(enum.Enum):
    PURE = "a library whose functions depend on their arguments alone"
    VOLATILE = "clocks and random numbers, which differ in each call but keep no argument"
    OPAQUE = "a library that may do anything"
    USER = "code that is read to see what it reaches"


def purity_of_module(name: Any) -> Purity:
    path = f"{name}.".lstrip("_")
    package = path.partition(".")[0]
    if path.startswith(_VOLATILE_MODULES):
        return Purity.VOLATILE
    if package in _PURE_PACKAGES:
        return Purity.OPAQUE if path.startswith(_IMPURE_MODULES) else Purity.PURE
    is_library = package in sys.stdlib_module_names or package in _OPAQUE_PACKAGES
    file = getattr(sys.modules.get(str(name)), "__file__", None) or ""
    is_installed = "-packages" in file and package not in _JITTED_PACKAGES
    return Purity.OPAQUE if is_library or is_installed else Purity.USER


def note_jitted(function: Any) -> None:
    """A package that has a jitted function is the user's, even if it is installed."""
    _JITTED_PACKAGES.add(str(getattr(function, "__module__", "")).lstrip("_").partition(".")[0])


def purity_of(function: Any) -> Purity:
    """Of a class, a function, or a callable that a library has implemented otherwise."""
    if type(function) is types.FunctionType:
        # A decorator copies `__module__` from the function that it wraps.
        module = function.__globals__.get("__name__")
    else:
        owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
        module = getattr(function, "__module__", None) or getattr(owner, "__module__", "builtins")
    purity = purity_of_module(module)
    name = getattr(function, "__name__", None)
    if purity is Purity.USER:
        is_python = isinstance(function, types.FunctionType | type)
        return purity if is_python else Purity.OPAQUE
    is_python_ufunc = type(function) is np.ufunc and not is_immutable(function)
    has_state = is_python_ufunc or hasattr(function, "cache_info")
    if name is None or name in _IMPURE_FUNCTIONS or has_state:
        return Purity.OPAQUE
    return Purity.PURE if (module, name) == ("polyfuse.program.constants", "constant") else purity


def is_reflective(function: Any) -> bool:
    """Whether it uses attributes that the calling code doesn't name."""
    is_copy = getattr(function, "__module__", None) == "copy"
    return is_copy or getattr(function, "__name__", None) in _REFLECTIVE_FUNCTIONS


def is_immutable(value: Any) -> bool:
    kind = type(value)
    if kind is slice:
        return is_immutable((value.start, value.stop, value.step))
    if kind in (tuple, frozenset):
        return all(map(is_immutable, value))
    if kind is np.ufunc:
        # One from `frompyfunc` runs Python code that can't be reached.
        return not value.__name__.endswith("(vectorized)")
    return kind is object or issubclass(kind, _IMMUTABLE)


def is_same(value: Any, other: Any) -> bool:
    """For immutable values. The text tells 0.0 from -0.0, and 1 from 1.0 inside a tuple."""
    if type(value) is not type(other) or not is_immutable(value):
        return False
    return repr(value) == repr(other) and (value == other or value != value)


def is_generator(value: Any) -> bool:
    # NumPy's module is not imported for this.
    numpy = sys.modules.get("numpy.random")
    return type(value) in (random.Random, *((numpy.Generator, numpy.RandomState) if numpy else ()))


def rewinder(generator: Any) -> Callable[[], None]:
    """What puts a random generator back into its present state."""
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
