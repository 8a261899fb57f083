"""What PyTorch must be told about its tensors. It is never imported here."""

from __future__ import annotations

import re
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

import numpy as np

from polyfuse.errors import ArgumentError
from polyfuse.ir.dtypes import as_dtype, is_bfloat16


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.Tensor)


def as_tensor(array: Any) -> Any:
    """A tensor in the memory of a NumPy or CuPy array."""
    if is_tensor(array):
        return array
    torch = sys.modules["torch"]
    convert = torch.from_numpy if isinstance(array, np.ndarray) else torch.from_dlpack
    if is_bfloat16(array.dtype):
        return convert(array.view(np.int16)).view(torch.bfloat16)
    return convert(array)


def host_array(tensor: Any) -> Any:
    """A NumPy array in the memory of another library's. NumPy's DLPack has no bfloat16."""
    if not str(getattr(tensor, "dtype", "")).endswith("bfloat16"):
        return np.from_dlpack(tensor)
    if not is_tensor(tensor):
        return np.asarray(tensor)
    if tensor.requires_grad:
        raise BufferError("it requires a gradient. Detach it.")
    return np.from_dlpack(tensor.view(sys.modules["torch"].int16)).view(as_dtype("bfloat16"))


def detached(value: Any) -> Any:
    """PyTorch gives out the memory only of a tensor that requires no gradient."""
    return value.detach() if is_tensor(value) and value.requires_grad else value


def tracks_gradient(value: Any) -> bool:
    """Whether autograd would record what is computed from it."""
    return is_tensor(value) and value.requires_grad and sys.modules["torch"].is_grad_enabled()


def refusing_gradient(tensor: Any) -> Any:
    """The tensor, such that a backward pass raises where it would silently lose a gradient."""
    anchor = sys.modules["torch"].empty(0, requires_grad=True)
    # In a list it is no input to autograd, and so may be written afterwards.
    return _not_differentiable().apply(anchor, [tensor])


@cache
def _not_differentiable() -> Any:
    def backward(context: Any, gradient: Any) -> None:
        raise ArgumentError(
            "A jitted function or a pipeline computes no gradients. Detach its arguments, or use "
            'torch.compile(..., backend="polyfuse").'
        )

    methods = {
        "forward": staticmethod(lambda context, anchor, held: held[0]),
        "backward": staticmethod(backward),
    }
    return type("NotDifferentiable", (sys.modules["torch"].autograd.Function,), methods)


def mark_written(value: Any) -> None:
    """Bump a tensor's version, so that autograd refuses to use what it saved of the old values."""
    if is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def numpy_dtype(dtype: Any) -> np.dtype[Any] | None:
    """NumPy's name for one of PyTorch's real types, if it has one."""
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16" and find_spec("ml_dtypes"):
        return as_dtype(name)
    return np.dtype(name) if re.fullmatch(r"bool|(u?int|float)(16|32|64)|u?int8", name) else None
