"""The C functions that generated code calls. A program gets those that it uses."""
