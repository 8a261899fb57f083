"""The rules for GPUs: many small work-items, of which neighbours touch neighbouring elements."""

from polyfuse.schedule.gpu.chained_products import GPUChainedProducts
from polyfuse.schedule.gpu.elementwise import GPUElementwise
from polyfuse.schedule.gpu.fallback import RULES, GPUFallback, GPUParts
from polyfuse.schedule.gpu.local_tiles import GPUStencil, GPUTranspose
from polyfuse.schedule.gpu.matmul import GPUMatmul
from polyfuse.schedule.gpu.reductions import (
    GPUColumnReduction,
    GPUFullReduction,
    GPUGemv,
    GPURowReduction,
)
from polyfuse.schedule.gpu.scatter import GPUScatter
from polyfuse.schedule.gpu.split_sums import GPUSplitSum
from polyfuse.schedule.gpu.tensor_cores import GPUTensorCores

__all__ = [
    "RULES",
    "GPUChainedProducts",
    "GPUColumnReduction",
    "GPUElementwise",
    "GPUFallback",
    "GPUFullReduction",
    "GPUGemv",
    "GPUMatmul",
    "GPUParts",
    "GPURowReduction",
    "GPUScatter",
    "GPUSplitSum",
    "GPUStencil",
    "GPUTensorCores",
    "GPUTranspose",
]
