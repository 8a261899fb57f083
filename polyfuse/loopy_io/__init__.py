"""Conversion from and to the kernels of plain loopy."""
