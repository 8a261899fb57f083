"""Transforms of loops: their order, their splits and their tags."""
