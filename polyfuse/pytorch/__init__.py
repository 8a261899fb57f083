"""The back end of `torch.compile`. Importing it does not import PyTorch."""

from polyfuse.pytorch.compiler import Backend, backend

__all__ = ["Backend", "backend"]
