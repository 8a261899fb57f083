"""The Python state that a jitted function reads and writes."""
