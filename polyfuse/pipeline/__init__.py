"""Typed operator pipelines, and the compiler that checks and fuses them."""

from polyfuse.errors import CompileError
from polyfuse.pipeline.compiler import Compiler, FusionRule
from polyfuse.pipeline.functions import FunctionOperator
from polyfuse.pipeline.operators import Operator
from polyfuse.pipeline.parameters import Parameter
from polyfuse.pipeline.pipelines import Pipeline, compile_pipeline

__all__ = [
    "CompileError",
    "Compiler",
    "FunctionOperator",
    "FusionRule",
    "Operator",
    "Parameter",
    "Pipeline",
    "compile_pipeline",
]
