"""What PyTorch must be told about its tensors. It is never imported here."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.Tensor)


def as_tensor(array: Any) -> Any:
    """A tensor in the memory of a NumPy or CuPy array."""
    if is_tensor(array):
        return array
    torch = sys.modules["torch"]
    return torch.from_numpy(array) if isinstance(array, np.ndarray) else torch.from_dlpack(array)


def mark_written(value: Any) -> None:
    """Bump a tensor's version, so that autograd refuses to use what it saved of the old values."""
    if is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)
