"""A run of ATen operators as one jitted function."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from polyfuse.errors import CacheMissError, DeviceError, PolyfuseError, first_line, warn
from polyfuse.program.variants import schedule_call
from polyfuse.pytorch.openmp import on_pytorch_threads
from polyfuse.pytorch.operators import OPERATORS, ResultFormat
from polyfuse.runtime.devices import get_device
from polyfuse.runtime.host.device import HostDevice
from polyfuse.runtime.tensors import as_tensor, host_array, is_tensor
from polyfuse.tracing.function import TracedFunction


class Slot(NamedTuple):
    """The inputs come first, and then the result of each instruction."""

    number: int


class Instruction(NamedTuple):
    operator: str
    result: ResultFormat
    args: Sequence[Any]
    kwargs: Mapping[str, Any]


class SubgraphFunction:
    """A function of tracers. `outputs` are numbers of instructions."""

    _traced_functions = ()

    def __init__(self, instructions: Sequence[Instruction], outputs: Sequence[int]) -> None:
        self.instructions, self.outputs = instructions, outputs

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)

        def fetched(arg: Any) -> Any:
            if type(arg) is Slot:
                return values[arg.number]
            return list(map(fetched, arg)) if isinstance(arg, list | tuple) else arg

        for name, result, args, kwargs in self.instructions:
            options = {key: fetched(arg) for key, arg in kwargs.items()}
            try:
                values.append(result.typed(OPERATORS[name](result, *fetched(args), **options)))
            except Exception as error:
                # For any other error `jit` would let NumPy try, but PyTorch is the one that knows.
                raise PolyfuseError(f"aten.{name}: {first_line(error)}") from error
        own = values[len(inputs) :]
        return tuple(self.instructions[n].result.laid_out(own[n]) for n in self.outputs)

    def __repr__(self) -> str:
        return f"SubgraphFunction({self.instructions}, {self.outputs})"


_FUNCTIONS: WeakValueDictionary[tuple[str, Any], TracedFunction] = WeakValueDictionary()
"""So that identical layers are traced once."""


class Subgraph:
    def __init__(self, listing: SubgraphFunction, fallback: Any, device: Any) -> None:
        self._size, self._fallback = len(listing.instructions), fallback
        function = TracedFunction(listing, device, schedule_call)
        # ATen's operators take their sizes as numbers, and would fix the symbols.
        function.uses_symbols = False
        self.function = _FUNCTIONS.setdefault((repr(listing), device), function)
        is_on_host = isinstance(get_device(device), HostDevice)
        self._threads = on_pytorch_threads if is_on_host else nullcontext
        self.failure: str | None = None
        """Why PyTorch runs it after all."""

    def runner(self) -> Callable[..., Sequence[Any]]:
        """FX calls only plain functions."""

        def subgraph(*inputs: Any) -> Sequence[Any]:
            if self.failure is None:
                try:
                    with self._threads():
                        return list(map(as_tensor, self.function(*map(_as_array, inputs))))
                except (CacheMissError, DeviceError):
                    raise
                except PolyfuseError as error:
                    self.failure = first_line(error)
                    warn(f"{self._size} operators are left to PyTorch: {self.failure}")
            return self._fallback.forward(*inputs)

        return subgraph

    def explain(self) -> str:
        if self.failure is not None:
            return f"{self._size} operators, left to PyTorch: {self.failure}"
        kernels = self.function.kernels
        return f"{self._size} operators in {len(kernels)} launches of {len(set(kernels))} kernels"


def _as_array(value: Any) -> Any:
    # `Tensor.numpy` would forbid resizing the tensor ever after.
    return host_array(value.detach().resolve_neg()) if is_tensor(value) else value
