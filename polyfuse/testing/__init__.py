"""Comparing a kernel with its reference, and timing it."""
