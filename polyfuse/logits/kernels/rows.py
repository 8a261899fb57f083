"""Putting a row kernel together."""

from __future__ import annotations

from functools import lru_cache

from polyfuse.frontend.creation import make_kernel
from polyfuse.ir.kernel import Kernel
from polyfuse.logits.kernels import draws, filters, writes
from polyfuse.logits.kernels.passes import Row
from polyfuse.logits.kernels.spec import RowSpec

_FILTERS = {"top_k": filters.top_k, "top_p": filters.top_p, "min_p": filters.min_p}


@lru_cache(maxsize=64)
def row_kernel(spec: RowSpec) -> Kernel:
    row = Row(spec)
    if spec.has_temperature and spec.writes == "logits":
        text = ["for i", row.survey(), writes.before_dividing(row), "end", writes.DIVIDED]
    elif spec.has_indices:
        choose_row = ["y[i] = -1", "<int32> source = indices[i]", "for row"]
        text = ["for i", *choose_row, *_statements(row), "end", "end"]
    else:
        text = ["for i", *_statements(row), "end"]
    return make_kernel(
        row.domains,
        text,
        spec.declarations,
        name=spec.name,
        assumptions=spec.assumptions,
        seq_dependencies=True,
    )


def _statements(row: Row) -> list[str]:
    steps = [(kind, row.parameter(name)) for kind, name in row.spec.filters]

    def applied(steps: list[tuple[str, str]]) -> list[str]:
        return [_FILTERS[kind](row, parameter) for kind, parameter in steps]

    top_ps = [position for position, (kind, _) in enumerate(steps) if kind == "top_p"]
    if row.spec.writes != "indices":
        return [row.survey(), *applied(steps), writes.filtered(row)]
    if not top_ps:
        return [row.survey(), *applied(steps), draws.sample(row)]
    # The last top-p is left to rejection. An earlier one needs its edge, for the mass it keeps.
    before, (_, p), after = steps[: top_ps[-1]], steps[top_ps[-1]], steps[top_ps[-1] + 1 :]
    parts = [row.survey(), *applied(before)]
    if after:
        parts += [row.masses("bar"), filters.budget(p), *applied(after)]
    return [*parts, draws.sample_top_p(row, p, has_budget=bool(after))]
