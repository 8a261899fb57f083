"""The statements that write a row of logits or probabilities. A bad row gets the `status` -1."""

from __future__ import annotations

from polyfuse.logits.kernels.passes import Row

_STATUS = "status[i] = 0 if is_good else -1"

DIVIDED = """
    for i,j
        y[i,j] = ((x[i,j] - shifts[i])/divisors[i] if firsts[i] == INT_MAX or firsts[i] == j
                  else -INFINITY)
    end
"""
"""A nest of its own, which is elementwise, so that the next operator can compute it in passing."""


def before_dividing(row: Row) -> str:
    """Shifting the logits changes no probability, and keeps a tiny divisor from overflowing."""
    return f"""
        {_STATUS}
        {_greedy_choice(row)}
        <int32> firsts[i] = first
        <float32> divisors[i] = divisor
        <float32> shifts[i] = 0 if isfinite(peak/divisor) else peak
    """


def filtered(row: Row) -> str:
    value, load = row.load("j")
    kept, parts = f"{value} > bar", [_STATUS]
    if row.spec.writes == "logits":
        result = f"{value} if {kept} else -INFINITY"
    else:
        parts.append(row.masses("bar"))
        if row.spec.has_temperature:
            parts += [_greedy_choice(row), "total = 1 if is_greedy else total"]
            kept += " and int32(j) <= first"
        result = f"{row.weight(value)}/total if {kept} else 0"
    return "\n".join([*parts, "for j", load, f"y[i,j] = {result}", "end"])


def _greedy_choice(row: Row) -> str:
    """In a greedy row, the `first` of the largest values."""
    value, load = row.load("j")
    search = f"""
        for j
            {load}
            first = min(first, int32(j) if {value} > bar else INT_MAX)
        end
    """
    return f"<int32> first = INT_MAX \n {row.only_if('is_greedy', search)}"
