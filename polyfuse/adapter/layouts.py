"""Loopy's tags of array axes."""

from loopy.kernel.array import (
    ArrayBase,
    ComputedStrideArrayDimTag,
    FixedStrideArrayDimTag,
    SeparateArrayArrayDimTag,
    VectorArrayDimTag,
    convert_computed_to_fixed_dim_tags,
    parse_array_dim_tags,
)
