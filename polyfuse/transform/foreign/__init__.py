"""Checking loopy's transforms, and the user's own."""
