"""Transforms of where values are kept: copies, layouts and substitution rules."""
