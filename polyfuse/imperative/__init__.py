"""Python's loops and branches as native code, for all sizes.

`python/` interprets a function's syntax tree on the symbolic numbers and arrays of `values/`, whose
operations are in `ops/`. That records the statements of `ir/`, which `passes/` optimise and
`native/` builds. A run of statements that is compiled so is a *segment*. `driver.py` runs the
segments of a function, and Python between them.
"""
