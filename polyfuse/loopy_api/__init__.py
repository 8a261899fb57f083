"""Loopy's names and calling convention, so that `import polyfuse as lp` runs a loopy script."""
