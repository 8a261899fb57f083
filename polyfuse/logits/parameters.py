"""The parameters of the sampling operators."""

from __future__ import annotations

import secrets
import sys
from contextlib import suppress
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.pipeline import Parameter

_FLOAT_MAX, _INT_MAX = float(np.finfo(np.float32).max), 2**31 - 1


class _PerRow(Parameter):
    def check(self, value: Any) -> Any:
        value = super().check(value)
        if getattr(value, "ndim", 0) > 1:
            raise ArgumentError(
                f"{self.name} must be a number or one for each row, not of shape {value.shape}."
            )
        return value


class _Count(_PerRow):
    def _canonical(self, value: Any) -> Any:
        """0, -1 and any count at or above the vocabulary all mean no limit."""
        if isinstance(value, np.ndarray):
            return np.where(value > 0, np.minimum(value.astype(np.uint64), _INT_MAX), _INT_MAX)
        return min(int(value), _INT_MAX) if value > 0 else _INT_MAX


class _Rows(_PerRow):
    def check(self, value: Any) -> Any:
        value = super().check(value)
        if np.ndim(value) == 0:
            raise ArgumentError(f"{self.name} must be an array of row numbers, not {value!r}.")
        return value


class _Entropy:
    """The seed of a call that gives none."""

    def __repr__(self) -> str:
        return "<entropy>"


class _Seed(_PerRow):
    def check(self, value: Any) -> Any:
        if isinstance(value, np.random.Generator | _Entropy) or _is_pytorchs(value):
            return value
        if isinstance(value, list | tuple) and all(type(seed) is int for seed in value):
            # Left to itself, NumPy makes floats of a list with integers on both sides of 2**63.
            with suppress(OverflowError):
                value = np.array(value, np.uint64)
        return super().check(value)

    def argument(self, value: Any) -> Any:
        if isinstance(value, _Entropy):
            return np.uint64(secrets.randbits(64))
        if isinstance(value, np.random.Generator):
            # This is several times as quick as `integers`. Some generators give 32 bits at a time.
            raw = value.bit_generator.random_raw
            return np.uint64((raw() << 32 ^ raw()) % 2**64)
        if _is_pytorchs(value):
            torch = sys.modules["torch"]
            return np.uint64(
                torch.randint(2**63 - 1, (), generator=value, device=value.device).item()
            )
        return super().argument(value)

    def _is_repeatable(self, value: Any) -> bool:
        return isinstance(value, _Entropy) or super()._is_repeatable(value)


def _is_pytorchs(generator: Any) -> bool:
    return type(generator) is getattr(sys.modules.get("torch"), "Generator", None)


def _is_temperature(value: Any) -> Any:
    # NumPy would round the limit to float16.
    wide = value if type(value) in (int, float) else np.asarray(value, np.float64)
    return (wide >= 0) & (wide <= _FLOAT_MAX)


TEMPERATURE = _PerRow(
    "temperature", dtype=np.float32, valid=_is_temperature, expected="finite and at least 0"
)
TOP_K = _Count(
    "top_k", dtype=np.int32, valid=lambda k: k >= -1, expected="a count, or 0 or -1 for no limit"
)
TOP_P = _PerRow("top_p", dtype=np.float32, valid=lambda p: (p > 0) & (p <= 1), expected="in (0, 1]")
MIN_P = _PerRow(
    "min_p", dtype=np.float32, valid=lambda p: (p >= 0) & (p <= 1), expected="in [0, 1]"
)
SEED = _Seed(
    "seed",
    default=_Entropy(),
    dtype=np.uint64,
    valid=lambda seed: (seed >= 0) & (seed < 2**64),
    expected="from 0 to 2**64 - 1, or a generator",
)
ROW_INDICES = _Rows(
    "indices",
    optional=True,
    dtype=np.int32,
    valid=lambda row: (row >= 0) & (row <= _INT_MAX),
    expected="the number of a row",
)
