"""Loopy's kernel language: the parser, declarations, shapes and source order."""
