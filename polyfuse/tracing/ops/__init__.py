"""NumPy's functions on traced arrays. Importing these modules fills `Tracer.handlers`."""

from polyfuse.tracing.ops import elementwise, kernels, primitives, reductions, shaping  # noqa: F401
