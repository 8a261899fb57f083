"""What PyTorch must be told about its tensors. It is never imported here."""

from __future__ import annotations

import sys
from typing import Any


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.Tensor)


def mark_written(value: Any) -> None:
    """Bump a tensor's version, so that autograd refuses to use what it saved of the old values."""
    if is_tensor(value) and (autograd := sys.modules.get("torch.autograd.graph")):
        autograd.increment_version(value)
