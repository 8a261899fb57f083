"""The values that several nests compute, and that are cheaper to store."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence

from polyfuse.tracing.fusion.nests import FusedNest
from polyfuse.tracing.graph import ApplyNode, LoadNode, Node, ReduceNode, ReindexNode, Users


def worth_storing(
    nests: Sequence[FusedNest], stored: Collection[Node], results: Collection[Node]
) -> list[Node]:
    """A residual stream is the usual case: each layer would add up all the layers before it."""
    needing: defaultdict[Node, set[int]] = defaultdict(set)
    for number, nest in enumerate(nests):
        for node in nest.values:
            needing[node].add(number)
    nodes = sorted(needing, key=lambda node: node.number)
    # Of a chain that the same nests compute, only the end is a candidate.
    inner = {
        operand
        for node in nodes
        for operand in _alike(node)
        if node not in stored and needing.get(operand) == needing[node]
    }
    sources: dict[Node, set[Node]] = {}
    """The values of its size, from memory or from reductions, that each is made of."""
    chosen = []
    for node in nodes:
        own = set().union(*(sources.get(operand, ()) for operand in _alike(node)))
        if node in stored or isinstance(node, LoadNode | ReduceNode):
            own = {node}
        elif own and node not in inner and len(readers := needing[node]) > 1:
            replaced = [source for source in own if needing[source] == readers]
            is_free = any(source in stored or source.is_product for source in replaced)
            is_free |= node in results and any(isinstance(source, ReduceNode) for source in own)
            if is_free or _saves_traffic(len(readers), len(own)):
                chosen.append(node)
                own = {node}
        sources[node] = own
    return chosen


def repeated_products(
    nests: Sequence[FusedNest], stored: Collection[Node], users: Users
) -> list[Node]:
    """For each product of which several nests compute a part: it, or what only it leads to."""
    counts = Counter[Node]()
    for nest in nests:
        products = (node for node in nest.nodes if node.is_contraction)
        counts.update([nest.chain.end] if nest.chain else products)
    found = []
    for node in (node for node, count in counts.items() if count > 1):
        last = node
        while node not in stored and len(users.get(node, ())) == 1:
            (user,) = users[node]
            if user is None or node not in _alike(user):
                break
            node, last = user, user if isinstance(user, ApplyNode) or user in stored else last
        found.append(last)
    return list(dict.fromkeys(found))


def _alike(node: Node) -> list[Node]:
    """The operands of which each element is used once."""
    operands = node.operands if isinstance(node, ApplyNode | ReindexNode) else ()
    return [operand for operand in operands if operand.layout.size == node.layout.size]


def _saves_traffic(readers: int, sources: int) -> bool:
    """Storing reads the sources once and writes the value, which each reader then loads."""
    return sources + 1 + readers < readers * sources
