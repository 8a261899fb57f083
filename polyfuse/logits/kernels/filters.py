"""The statements with which each filter raises a row's `bar`."""

from __future__ import annotations

from polyfuse.logits.kernels.passes import Row


def top_k(row: Row, k: str) -> str:
    # With k blocks or more, k values reach the lowest of their tops.
    has_k_blocks = f"{k} <= 1 + (m - 1)//{row.spec.block}"
    return _bisect(
        row,
        needed=f"{k} < m",
        lowest=f"fmax(bar, lowest_top) if {has_k_blocks} else bar",
        measure=row.count("pivot"),
        is_too_low=f"larger >= {k}",
        new_high=f"above if larger == {k} else high",
    )


def top_p(row: Row, p: str) -> str:
    search = _bisect(
        row,
        needed=f"{p} < 1",
        lowest="bar",
        measure=row.masses("pivot", with_neighbours=True),
        is_too_low="total >= budget",
        new_high="high",
    )
    return "\n".join([row.masses("bar"), budget(p), search])


def budget(p: str) -> str:
    """Top-p keeps a token if the weight above it is less than this, so the peak always stays."""
    return f"<float32> budget = fmax({p}*total, {2.0**-126})"


def min_p(row: Row, share: str) -> str:
    if not row.holds_logits:
        least = f"{share}*peak"
    elif row.spec.has_temperature:
        least = f"peak + divisor*log({share})"
    else:
        least = f"peak + log({share})"
    # It may have been rounded down to a value that doesn't qualify.
    return f"""
        <float32> least = {least}
        <> qualifies = {row.weight("least")} >= {share}*{row.weight("peak")}
        bar = fmax(bar, nextafter(least, -INFINITY) if qualifies else least)
    """


def _bisect(
    row: Row, *, needed: str, lowest: str, measure: str, is_too_low: str, new_high: str
) -> str:
    """Raise the bar to just below the least value that is kept, which lies from `low` to `high`.

    Both ends move on to values that the row holds, so ties and gaps take no further rounds.
    """
    halve = f"""
        <float32> middle = 0.5*low + 0.5*high
        <float32> pivot = middle if low <= middle < high else low
        {measure}
        low = above if {is_too_low} else low
        high = ({new_high}) if {is_too_low} else below
    """
    return f"""
        <float32> low = {lowest}
        <float32> high = peak if is_good and {needed} else -INFINITY
        for halving
            {row.only_if("low < high", halve)}
        end
        bar = fmax(bar, nextafter(high, -INFINITY))
    """
