"""Transforms that reassociate a reduction."""
