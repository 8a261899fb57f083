"""The only package that imports loopy. A new release of loopy is taken up here.

This module names the classes that a kernel is made of, which polyfuse shares with loopy so that a
user's arguments, temporaries and instructions need no conversion. The others hold internals.
"""

from typing import Any

from loopy import (
    AddressSpace,
    ArrayArg,
    Assignment,
    AtomicUpdate,
    BarrierInstruction,
    CallableKernel,
    CallInstruction,
    CInstruction,
    ConstantArg,
    CTarget,
    CudaTarget,
    GlobalArg,
    ImageArg,
    InstructionBase,
    KernelArgument,
    LinearSubscript,
    LoopKernel,
    LoopyError,
    MultiAssignmentBase,
    NoOpInstruction,
    NumpyType,
    OpenCLTarget,
    Optional,
    Options,
    PyOpenCLTarget,
    Reduction,
    ScalarCallable,
    SubstitutionRule,
    TargetBase,
    TemporaryVariable,
    TranslationUnit,
    TypeCast,
    ValueArg,
    auto,
    make_program,
    to_loopy_type,
)
from loopy.library.reduction import ArgMaxReductionOperation, ArgMinReductionOperation
from loopy.symbolic import TaggedVariable, TypeAnnotation
from loopy.types import AtomicType


def type_cast(dtype: Any, child: Any) -> TypeCast:
    """`TypeCast(dtype, child)`, which would refuse bfloat16, as that is no `np.number`."""
    cast = TypeCast(float, child)
    object.__setattr__(cast, "_type_name", to_loopy_type(dtype).numpy_dtype.name)
    return cast
