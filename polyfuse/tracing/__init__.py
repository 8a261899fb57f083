"""NumPy functions as fused kernels.

A call with new shapes is traced with those shapes, which takes about a millisecond. The graph is
cut into loop nests in which every extent, stride and offset is a parameter, so the new call finds
the kernels of the earlier ones. `narrow_loops.py` has the one exception.
"""
