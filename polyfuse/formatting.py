"""Numbers as a reader wants them."""

from __future__ import annotations

from collections.abc import Mapping


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def percentage(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{share:.1%}"


def format_seconds(seconds: float) -> str:
    return _in_units(seconds, {"s": 1.0, "ms": 1e-3, "us": 1e-6})


def format_bytes(count: float) -> str:
    return _in_units(count, {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1.0})


def _in_units(value: float, units: Mapping[str, float]) -> str:
    """To three digits, in the first unit that it reaches, or else in the last."""
    # Rounding comes first, or 999.7 us would read "1e+03 us".
    value = float(f"{value:.3g}")
    unit = next((unit for unit, size in units.items() if value >= size), list(units)[-1])
    return f"{value / units[unit]:g} {unit}"
