"""From Dynamo's graph to forward and backward graphs of ATen operators, through AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib import import_module
from itertools import accumulate, count
from typing import Any
from weakref import WeakValueDictionary

from polyfuse.errors import ArgumentError, unknown_name
from polyfuse.pytorch.graphs import CompiledGraph

_OPTIONS = ("device",)
_ALSO_DECOMPOSED = """
    _log_softmax _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _softmax
    elu gelu hardtanh leaky_relu native_batch_norm_backward native_group_norm native_layer_norm
    native_layer_norm_backward _native_batch_norm_legit
"""
"""Core ATen keeps these whole, but their parts fuse."""


class Backend:
    """For `torch.compile(model, backend=...)`. Its one option is `device`, as for `jit`.

    The name "polyfuse" stands for the instance `polyfuse.pytorch.backend`.
    """

    __name__ = "polyfuse"

    def __init__(self) -> None:
        self._graphs: WeakValueDictionary[int, CompiledGraph] = WeakValueDictionary()
        self._numbers = count()

    @property
    def graphs(self) -> list[CompiledGraph]:
        """Those that PyTorch still holds, oldest first."""
        return list(self._graphs.values())

    def explain(self) -> str:
        """For each graph, what ran as kernels in its latest call, and what is left to PyTorch."""
        return "\n\n".join(graph.explain() for graph in self.graphs) or "No graph is compiled yet."

    def __call__(
        self,
        module: Any,
        examples: Sequence[Any],
        *,
        options: Mapping[str, Any] | None = None,
        mode: str | None = None,
    ) -> Callable[..., Any]:
        if mode is not None:
            raise ArgumentError(f"mode={mode!r} is Inductor's. Leave it out.")
        for name in sorted(set(options or ()).difference(_OPTIONS)):
            raise ArgumentError(unknown_name("option", name, _OPTIONS))
        torch = import_module("torch")
        # Operators that PyTorch will run anyway are faster whole than decomposed.
        on_cpu = all(x.is_cpu or not x.ndim for x in examples if isinstance(x, torch.Tensor))
        compile_graph = partial(self._compile, (options or {}).get("device"))
        return import_module("torch._dynamo.backends.common").aot_autograd(
            fw_compiler=partial(compile_graph, "Forward"),
            bw_compiler=partial(compile_graph, "Backward"),
            inference_compiler=partial(compile_graph, "Inference"),
            decompositions=_decompositions(torch.ops.aten) if on_cpu else {},
            partition_fn=import_module("functorch.compile").min_cut_rematerialization_partition,
        )(module, examples)

    def _compile(
        self, device: Any, kind: str, module: Any, examples: Sequence[Any]
    ) -> CompiledGraph:
        graph = self._graphs[next(self._numbers)] = CompiledGraph(kind, module, device)
        return graph


def _decompositions(aten: Any) -> dict[Any, Callable[..., Any]]:
    known = import_module("torch._decomp")
    table = dict(known.core_aten_decompositions())
    table |= known.get_decompositions([getattr(aten, name) for name in _ALSO_DECOMPOSED.split()])
    # This one returns the attention weights where the backward operator expects their log-sum-exp.
    table.pop(aten._scaled_dot_product_flash_attention_for_cpu.default, None)
    return table | {aten.var_mean.correction: _var_mean, aten.split_with_sizes.default: _split}


def _var_mean(x: Any, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    return x.var(dim, correction=correction, keepdim=keepdim), x.mean(dim, keepdim=keepdim)


def _split(x: Any, sizes: Sequence[Any], dim: int = 0) -> list[Any]:
    return [x.narrow(dim, start, n) for start, n in zip(accumulate([0, *sizes]), sizes)]


backend = Backend()
