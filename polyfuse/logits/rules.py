"""The default checks and fusion rules of sampling pipelines."""

from __future__ import annotations

from polyfuse.errors import CompileError
from polyfuse.logits.operators import (
    SAMPLING,
    FusedRows,
    FusedSample,
    FusedSoftmax,
    MinP,
    RowOperator,
    Sample,
    Softmax,
    Temperature,
    TopK,
    TopP,
)
from polyfuse.pipeline import FusionRule, Operator


@SAMPLING.register_validity_check
def one_softmax(ops: list[Operator]) -> None:
    places = [position for position, op in enumerate(ops) if isinstance(op, Softmax)]
    if len(places) > 1:
        raise CompileError(
            f"Operator {places[1]} is a second Softmax, after operator {places[0]}. A pipeline "
            "may have one."
        )


@SAMPLING.register_validity_check
def nothing_after_sample(ops: list[Operator]) -> None:
    for position, op in enumerate(ops[1:], start=1):
        if isinstance(ops[position - 1], Sample):
            raise CompileError(
                f"Operator {position} ({op.name}) follows Sample, which must be last."
            )


def _joint_filters_in_sequence(ops: list[Operator]) -> list[Operator]:
    """Top-k and min-p keep the same tokens of a nucleus as of the whole row, so they can wait."""
    for start, op in enumerate(ops):
        stop = next((n for n in range(start, len(ops)) if isinstance(ops[n], TopP)), None)
        if stop is None or not (isinstance(op, TopK) and op.joint_topk_topp):
            continue
        between = ops[start:stop]
        for position, other in enumerate(between, start):
            if not isinstance(other, TopK | MinP | Temperature | Softmax):
                raise CompileError(
                    f"Operator {position} ({other.name}) comes between a joint TopK and its TopP, "
                    "so they have no distribution in common. Move it before the TopK."
                )
        filters = [other for other in between if isinstance(other, TopK | MinP)]
        scaling = [other for other in between if other not in filters]
        rest = _joint_filters_in_sequence(ops[stop + 1 :])
        return [*ops[:start], *scaling, ops[stop], *filters, *rest]
    return ops


def _fit_one_kernel(ops: list[Operator]) -> bool:
    parts = FusedRows(ops).parts
    # A subclass with a kernel of its own is no longer what the row kernel would compute.
    return all(type(part).lower is RowOperator.lower for part in parts) and (
        sum(isinstance(part, Temperature) for part in parts) <= 1
    )


SAMPLING._reorderings.append(_joint_filters_in_sequence)
SAMPLING.register_fusion_rule(FusionRule((Temperature, Softmax), _fit_one_kernel, FusedSoftmax))
# The scan steps back after each rewrite, so a draw takes in one operator after another.
SAMPLING.register_fusion_rule(
    FusionRule(
        (TopK | TopP | MinP | Temperature | Softmax | FusedSoftmax, Sample | FusedSample),
        _fit_one_kernel,
        FusedSample,
    )
)
