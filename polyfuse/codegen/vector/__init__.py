"""The code of `vec` loops."""
