"""`fuse_reductions`: one pass for reductions that need each other's results, as in a softmax."""

from polyfuse.transform.reductions.chains.fusion import fuse_reductions

__all__ = ["fuse_reductions"]
