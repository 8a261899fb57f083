"""Token sampling as fused pipelines: temperature, softmax, top-k, top-p, min-p and the draw."""

import polyfuse.logits.rules  # noqa: F401
from polyfuse.logits.operators import MinP, Sample, Softmax, Temperature, TopK, TopP
from polyfuse.logits.pipe import LogitsPipe
from polyfuse.logits.types import INDICES, LOGITS, PROBS, TensorType
from polyfuse.pipeline import CompileError, FunctionOperator, FusionRule, Operator

__all__ = [
    "INDICES",
    "LOGITS",
    "PROBS",
    "CompileError",
    "FunctionOperator",
    "FusionRule",
    "LogitsPipe",
    "MinP",
    "Operator",
    "Sample",
    "Softmax",
    "Temperature",
    "TensorType",
    "TopK",
    "TopP",
]
