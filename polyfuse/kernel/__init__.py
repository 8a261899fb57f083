"""Kernels: how they are written, what they mean, and the steps that made them."""
