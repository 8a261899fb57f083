"""Changes to a loop order, and an order for instructions that only have dependencies."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeVar

from polyfuse.ir import tags
from polyfuse.ir.instructions import Instruction, scopes_of

T = TypeVar("T", bound=Hashable)


def hoisted(order: Iterable[T], before: Callable[[T], Iterable[T]]) -> list[T]:
    """`order`, with whatever must come before an element pulled up to just in front of it.

    A demand that would close a cycle is dropped.
    """
    result: list[T] = []
    seen: set[T] = set()
    for root in order:
        stack = [] if root in seen else [(root, iter(before(root)))]
        seen.add(root)
        while stack:
            earlier = next((e for e in stack[-1][1] if e not in seen), None)
            if earlier is None:
                result.append(stack.pop()[0])
            else:
                seen.add(earlier)
                stack.append((earlier, iter(before(earlier))))
    return result


def nested(order: Sequence[str], pairs: Collection[tuple[str, str]]) -> list[str]:
    """`order`, changed as little as possible so that each (outer, inner) pair holds."""
    return hoisted(order, lambda inner: [outer for outer in order if (outer, inner) in pairs])


def prioritized(order: Sequence[str], priority: Sequence[str]) -> list[str]:
    return nested(order, set(pairwise(priority)))


def forced_nesting(kernel: Any) -> set[tuple[str, str]]:
    """The (outer, inner) pairs of a loopy kernel's loops that keep its sequential loops whole."""
    scopes = {s for insn in kernel.instructions for s in scopes_of(insn, kernel.substitutions)}
    users = {iname: {s for s in scopes if iname in s} for iname in frozenset().union(*scopes)}
    parallel = {iname for iname in users if tags.is_parallel(tags.tag_name(kernel, iname))}
    return {
        (outer, inner)
        for outer in users
        for inner in users
        if users[outer] & users[inner]
        and not users[outer] <= users[inner]
        and (users[inner] < users[outer] or (inner in parallel and outer not in parallel))
    }


def order_instructions(
    kernel: Any, loop_order: Sequence[str], positions: Mapping[str, float]
) -> list[Instruction]:
    """The instructions in an order that keeps each loop whole, as far as dependencies allow.

    Those with a position prefer that order. The others go next to what needs them, or else next
    to what they need.
    """
    by_id = {insn.id: insn for insn in kernel.instructions}
    needed = {name for insn in kernel.instructions for name in insn.depends_on}
    place = dict(positions)
    for name in hoisted(by_id, lambda name: sorted(by_id[name].depends_on & by_id.keys())):
        if name not in place:
            after = [place.get(other, -1) for other in by_id[name].depends_on]
            place[name] = float("inf") if name in needed else max(after, default=len(by_id)) + 0.5
    nesting = {iname: position for position, iname in enumerate(loop_order)}
    # An instruction's place among its neighbours is that of its deepest loops.
    loops = {
        name: sorted(
            sorted(scopes_of(insn, kernel.substitutions), key=len)[-1], key=nesting.__getitem__
        )
        for name, insn in by_id.items()
    }

    def arrange(names: list[str], depth: int) -> list[str]:
        groups: dict[tuple[str, str], list[str]] = {}
        for name in names:
            key = ("loop", loops[name][depth]) if loops[name][depth:] else ("insn", name)
            groups.setdefault(key, []).append(name)
        group_of = {name: key for key, members in groups.items() for name in members}
        rank = {key: min(place[name] for name in members) for key, members in groups.items()}

        def needs(key: tuple[str, str]) -> list[tuple[str, str]]:
            others = {group_of.get(d, key) for name in groups[key] for d in by_id[name].depends_on}
            return sorted(others - {key}, key=lambda other: (rank[other], other))

        keys = hoisted(sorted(groups, key=rank.__getitem__), needs)
        turn = {key: position for position, key in enumerate(keys)}
        if any(turn[other] > turn[key] for key in keys for other in needs(key)):
            # The loops can't stay whole. Follow the dependencies, and let the loops break.
            def own_needs(name: str) -> list[str]:
                return sorted(by_id[name].depends_on.intersection(names), key=place.__getitem__)

            return hoisted(sorted(names, key=place.__getitem__), own_needs)
        return [
            name
            for key in keys
            for name in (arrange(groups[key], depth + 1) if key[0] == "loop" else groups[key])
        ]

    return [by_id[name] for name in arrange(list(by_id), 0)]


def stable_order(needs: Sequence[set[int]]) -> list[int]:
    """A topological order that prefers low numbers. It is short if there is a cycle."""
    waiting = [set(earlier) for earlier in needs]
    ready = [number for number, earlier in enumerate(waiting) if not earlier]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for number, earlier in enumerate(waiting):
            if order[-1] in earlier:
                earlier.remove(order[-1])
                if not earlier:
                    heapq.heappush(ready, number)
    return order
