"""Cutting a graph of ATen operators into subgraphs that are compiled, and the rest."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib import import_module
from typing import Any

import numpy as np

from polyfuse.pytorch.operators import (
    ON_FLOATS_ONLY,
    OPERATORS,
    SCATTERS,
    SOURCES,
    VIEWS,
    ResultFormat,
)
from polyfuse.pytorch.subgraphs import Instruction, Slot, Subgraph, SubgraphFunction
from polyfuse.runtime.tensors import is_tensor, numpy_dtype


class CompiledGraph:
    """It takes a list of the graph's inputs and empties it, so that each is freed after its use."""

    def __init__(self, kind: str, module: Any, device: Any) -> None:
        self.kind, self._device = kind, device
        self._boxed_call = True  # PyTorch's wrappers copy only the instance's attributes.
        self.subgraphs: list[Subgraph] = []
        nodes = list(module.graph.nodes)
        # AOTAutograd removes nearly all writes. With one that stays, no node may move.
        writes = any(hasattr(n.target, "_schema") and n.target._schema.is_mutable for n in nodes)
        obstacles = {n: ", in a graph that writes" if writes else _obstacle(n) for n in nodes}
        self._compiled = {node for node in nodes if obstacles[node] is None}
        self.left_to_pytorch = Counter(
            f"{node.target}{reason}"
            for node, reason in obstacles.items()
            if reason is not None and _works_on_tensors(node)
        )
        self._stages = self._assign_stages(nodes)
        fx = import_module("torch.fx")
        self._graph, self._copies = fx.Graph(), dict[Any, Any]()
        for stage in sorted(set(self._stages.values())):
            members = [node for node, own in self._stages.items() if own == stage]
            if stage % 2:
                self._add_subgraph(members)
            else:
                for node in members:
                    self._copy(node)
        self._graph.set_codegen(fx.graph._BoxedCodeGen())
        self._module = fx.GraphModule(module, self._graph)

    def __call__(self, inputs: list[Any]) -> Any:
        return self._module.forward(inputs)

    def explain(self) -> str:
        lines = [f"Subgraph {n}: {each.explain()}" for n, each in enumerate(self.subgraphs, 1)]
        lines += [f"Left to PyTorch: {n} x {what}" for what, n in self.left_to_pytorch.items()]
        return "\n  ".join([f"{self.kind} graph:", *lines])

    def _is_free(self, node: Any) -> bool:
        """Views and constants belong to no stage. Whatever reads one makes it again."""
        return node in self._compiled and (_name(node) in VIEWS or _name(node) in SOURCES)

    def _assign_stages(self, nodes: Sequence[Any]) -> dict[Any, int]:
        """Each node runs as early as it can. Even stages are PyTorch's, and odd ones compiled."""
        ready: dict[Any, int] = {}
        latest_effect = 0
        for node in nodes:
            stage = max((ready[each] for each in node.all_input_nodes), default=0)
            # Random draws must keep their order.
            has_effect = node.op == "call_function" and node.is_impure()
            if has_effect:
                stage = max(stage, latest_effect)
            elif node.op == "output":
                stage = max(ready.values(), default=0)
            if not self._is_free(node):
                stage += stage % 2 != (node in self._compiled)
            ready[node] = stage
            latest_effect = stage if has_effect else latest_effect
        return {node: stage for node, stage in ready.items() if not self._is_free(node)}

    def _copy(self, node: Any) -> Any:
        """The node as PyTorch runs it. So results alias each other as they would without us."""
        if node not in self._copies:
            self._copies[node] = _copied(self._graph, node, self._copy)
        return self._copies[node]

    def _add_subgraph(self, members: Sequence[Any]) -> None:
        nodes, inputs = self._with_free_operands(members)
        stage = self._stages[members[0]]
        outputs = [node for node in members if self._is_read_after(node, stage)]
        listing, fallback = _listing(inputs, nodes, outputs), _module(inputs, nodes, outputs)
        self.subgraphs.append(subgraph := Subgraph(listing, fallback, self._device))
        results = self._graph.call_function(subgraph.runner(), tuple(map(self._copy, inputs)))
        for position, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, position))

    def _with_free_operands(self, members: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """What a subgraph computes, in order, and what it takes."""
        nodes: dict[Any, None] = {}
        inputs: dict[Any, None] = {}

        def add(node: Any) -> None:
            for operand in node.all_input_nodes:
                if operand not in nodes and self._is_free(operand):
                    add(operand)
                elif operand not in nodes:
                    inputs[operand] = None
            nodes[node] = None

        for member in members:
            add(member)
        return list(nodes), list(inputs)

    def _is_read_after(self, node: Any, stage: int) -> bool:
        return any(
            self._is_read_after(user, stage) if self._is_free(user) else self._stages[user] > stage
            for user in node.users
        )


def _name(node: Any) -> str:
    """The operator's name with its overload, if that is listed, or else without."""
    is_known = getattr(node.target, "namespace", None) in ("aten", "prims")
    whole = str(node.target).removeprefix("aten.") if is_known else ""
    return whole if whole in OPERATORS else whole.partition(".")[0]


def _works_on_tensors(node: Any) -> bool:
    is_call = node.op == "call_function" and node.target is not operator.getitem
    return is_call and not _is_number(node.meta.get("val"))


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float, *import_module("torch.types").py_sym_types))


def _obstacle(node: Any) -> str | None:
    """None if the node can be compiled, and else what is to be said besides its operator."""
    name, result = _name(node), node.meta.get("val")
    if name not in OPERATORS or not is_tensor(result):
        return ""
    for value in (result, *(each.meta.get("val") for each in node.all_input_nodes)):
        if _is_number(value):
            continue
        if not is_tensor(value) or str(value.layout) != "torch.strided":
            return ", on what is not a strided tensor"
        if not value.is_cpu:
            return f", on {value.device}"
        if numpy_dtype(value.dtype) is None:
            return f", on {value.dtype}"
    if name in ON_FLOATS_ONLY and not result.is_floating_point():
        return f", on {result.dtype}"
    if name == "convolution.default" and (node.args[6] or node.args[8] != 1):
        # PyTorch's grouped and depthwise convolutions are faster.
        return ", transposed or in groups"
    if node.kwargs.get("pin_memory"):
        return ", in pinned memory"
    # A write into a slice makes a value with the slice's strides, on which nothing relies.
    is_scattered = all(_name(user) in SCATTERS and user.args[0] is not node for user in node.users)
    if name not in VIEWS and not is_scattered and _memory_order(result) is None:
        return ", whose result is not dense, or has a size that depends on data"
    return None


def _memory_order(tensor: Any) -> tuple[int, ...] | None:
    """The axes from the slowest to the fastest, which PyTorch's later operators may rely on."""
    shape, strides = _examples(tensor.shape), _examples(tensor.stride())
    if None in shape or None in strides:
        return None
    order = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    is_dense = 0 in shape or all(
        shape[axis] == 1 or strides[axis] == math.prod(shape[n] for n in order[place + 1 :])
        for place, axis in enumerate(order)
    )
    return tuple(order) if is_dense else None


def _examples(sizes: Iterable[Any]) -> list[Any]:
    """Symbolic sizes as they were in the traced call. Comparing the symbols would add guards."""
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def _listing(
    inputs: Sequence[Any], nodes: Sequence[Any], outputs: Sequence[Any]
) -> SubgraphFunction:
    slots = {node: Slot(number) for number, node in enumerate([*inputs, *nodes])}
    map_arg, instructions = import_module("torch.fx").map_arg, []
    for node in nodes:
        value = node.meta["val"]
        result = ResultFormat(np.dtype(numpy_dtype(value.dtype)), _memory_order(value))
        args, kwargs = map_arg((node.args, node.kwargs), slots.get)
        instructions.append(Instruction(_name(node), result, args, kwargs))
    return SubgraphFunction(instructions, [slots[node].number - len(inputs) for node in outputs])


def _module(inputs: Sequence[Any], nodes: Sequence[Any], outputs: Sequence[Any]) -> Any:
    """A subgraph as PyTorch would run it."""
    fx = import_module("torch.fx")
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in nodes:
        copies[node] = _copied(graph, node, copies.get)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule({}, graph)


def _copied(graph: Any, node: Any, copy_of: Any) -> Any:
    copy, aten = graph.node_copy(node, copy_of), import_module("torch").ops.aten
    if copy.target is aten.view.default:
        # A kernel of PyTorch's may choose other strides than its trace predicted.
        copy.target = aten.reshape.default
    return copy
