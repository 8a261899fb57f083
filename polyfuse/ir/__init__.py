"""The intermediate representation: expressions, regions, statements, the nest and `Kernel`."""
