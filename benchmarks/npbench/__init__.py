"""NPBench's NumPy programs, unchanged, against its NumPy, Numba and DaCe versions.

It takes the path of a checkout of github.com/spcl/npbench, and is skipped without one.
"""
