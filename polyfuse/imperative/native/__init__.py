"""Segments as C, built by the host launcher's compiler."""
