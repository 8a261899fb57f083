"""NumPy's functions in terms of others, written once for the tracer and for segments.

A decomposition computes with NumPy's own functions and operators, which lead back to whichever of
the two is recording. What those can't say, it asks of its first argument, the `Primitives`.
"""

from polyfuse.tracing.decompositions import elementwise, products, reductions, shaping  # noqa: F401
from polyfuse.tracing.decompositions.primitives import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
