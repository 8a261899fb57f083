"""Token sampling as fused pipelines: temperature, softmax, top-k, top-p, min-p and the draw."""

import polyfuse.logits.rules  # noqa: F401
from polyfuse.logits.operators import MinP, Sample, Softmax, Temperature, TopK, TopP
from polyfuse.logits.pipe import LogitsPipe
from polyfuse.logits.types import INDICES, LOGITS, PROBS
from polyfuse.pipeline import CompileError as CompileError
from polyfuse.pipeline import FunctionOperator as FunctionOperator
from polyfuse.pipeline import FusionRule as FusionRule
from polyfuse.pipeline import Operator as Operator

# The API reference has the others under `polyfuse.pipeline`.
__all__ = [
    "INDICES",
    "LOGITS",
    "PROBS",
    "LogitsPipe",
    "MinP",
    "Sample",
    "Softmax",
    "Temperature",
    "TopK",
    "TopP",
]
