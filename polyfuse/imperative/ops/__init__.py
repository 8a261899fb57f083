"""What NumPy's and Python's functions record. Importing these modules fills `HANDLERS`."""

from polyfuse.imperative.ops import (  # noqa: F401
    builtins,
    complex_math,
    composites,
    creation,
    elementwise,
    indexing,
    linalg,
    loops,
    primitives,
    reductions,
    scalars,
    shaping,
    sorting,
)
