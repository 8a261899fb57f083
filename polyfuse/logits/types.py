"""What passes between sampling operators."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np


class TensorType(Enum):
    LOGITS = "logits"
    PROBS = "probs"
    INDICES = "indices"

    @property
    def dtype(self) -> Any:
        """How operators store it. In float16, most of a large vocabulary would underflow."""
        return np.int32 if self is TensorType.INDICES else np.float32


LOGITS, PROBS, INDICES = TensorType
