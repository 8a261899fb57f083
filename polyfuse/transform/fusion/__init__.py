"""Fusion and distribution of loops and of kernels."""
