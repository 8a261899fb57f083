"""A kernel as files that a C program can use without Python."""
