"""Views of whole calls: of a jitted function, a program or a pipeline."""
