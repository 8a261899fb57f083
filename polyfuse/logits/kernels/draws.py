"""The statements that draw a token from those above a row's `bar`. A bad row gets -1."""

from __future__ import annotations

from polyfuse.logits.kernels import filters, philox
from polyfuse.logits.kernels.passes import Row
from polyfuse.logits.kernels.spec import RUN


def sample(row: Row) -> str:
    return f"""
        {row.masses("bar")}
        {_draw(row, "0")}
        y[i] = candidate
    """


def sample_top_p(row: Row, p: str, *, has_budget: bool) -> str:
    """Draw until a token is inside the nucleus, whose edge is then never searched for.

    A token outside it rules out all that are no likelier, so the bar moves up to it. The pass that
    tests a token also gives the masses for the next draw.
    """
    value, load = row.load("place")
    redraw = f"""
        {_draw(row, "attempt")}
        for place
            {load}
            bar = {value}
        end
    """
    test = f"""
        {row.masses("bar")}
        {"" if has_budget else filters.budget(p) + " {if=attempt == 0}"}
        <> is_outside = attempt == 0 or total >= budget
        {row.only_if("is_outside", redraw)}
        is_open = is_outside and {p} < 1
    """
    return f"""
        <int32> candidate = -1
        <> is_open = is_good
        {"" if has_budget else "<float32> budget = 0"}
        for attempt
            {row.only_if("is_open", test)}
        end
        y[i] = -1 if is_open else candidate
    """


def _draw(row: Row, attempt: str) -> str:
    """Choose a block by the `masses`, and then the `candidate` among its tokens."""
    length = row.spec.block
    value, load = row.load(f"{length}*own + member")
    # A seed of the row's own gives the same token wherever in a batch the row is.
    stream = "0" if row.spec.has_row_seeds else "i"
    return f"""
        {philox.random_words("seed[i]", (stream, attempt, "0", "0"))}
        {_choose(row, "chosen", "masses", "summary", "word0")}
        for slot
            weights[slot] = 0
        end
        for own, member
            {load}
            weights[member] = {row.weight(value)} if {value} > bar else 0
        end
        {_choose(row, "offset", "weights", "slot", "word1")}
        <int32> candidate = {length}*chosen + offset if running > 0 else -1
    """


def _choose(row: Row, choice: str, weights: str, loop: str, word: str) -> str:
    """The first place at which the running sum exceeds a random share of the whole.

    The sum rises there, so whatever the rounding, the choice has a positive weight. Short
    runs are added up apart, so that a GPU's work-items can share them, and then linked.
    """
    run, step, link = (f"{weights}_{role}" for role in ("run", "step", "link"))
    share, part, before = philox.uniform(word), row.fresh("part"), row.fresh("before")
    if row.spec.has_temperature:
        share = f"(0 if is_greedy else {share})"
    return f"""
        for {run}
            <float32> {part} = 0
            for {step}
                {part} = {part} + {weights}[{RUN}*{run} + {step}]
                {weights}[{RUN}*{run} + {step}] = {part}
            end
            starts[{run}] = {part}
        end
        <float32> running = 0
        for {link}
            <float32> {before} = running
            running = running + starts[{link}]
            starts[{link}] = {before}
        end
        <float32> target = {share} * running
        <int32> {choice} = 0
        for {loop}
            {choice} = {choice} + (1 if starts[{loop}//{RUN}] + {weights}[{loop}] <= target else 0)
        end
    """
