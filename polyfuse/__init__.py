"""Write the loops. polyfuse proves each transformation safe, and makes the result fast."""

# It must come before loopy is imported.
import polyfuse.foreign_caches  # noqa: F401

# isort: split
from polyfuse.errors import (
    ArgumentError,
    CacheMissError,
    DeviceError,
    IllegalTransform,
    KernelError,
    LimitError,
    MismatchError,
    PolyfuseError,
    PolyfuseWarning,
    TransformError,
)
from polyfuse.kernel.creation import make_kernel
from polyfuse.kernel.kernel import Kernel
from polyfuse.runtime.cache import CacheMode, set_caching_enabled
from polyfuse.runtime.compiled import compile, generate_code
from polyfuse.version import __version__

__all__ = [
    "ArgumentError",
    "CacheMissError",
    "CacheMode",
    "DeviceError",
    "IllegalTransform",
    "Kernel",
    "KernelError",
    "LimitError",
    "MismatchError",
    "PolyfuseError",
    "PolyfuseWarning",
    "TransformError",
    "__version__",
    "compile",
    "generate_code",
    "make_kernel",
    "set_caching_enabled",
]
