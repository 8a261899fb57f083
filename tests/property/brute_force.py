"""The checker's questions, answered by running every statement instance on symbolic values."""

from dataclasses import dataclass, field
from functools import cache

import pymbolic.primitives as p

from polyfuse.analysis.enumeration import integer_function, run_order
from polyfuse.ir import tags
from polyfuse.ir.conversions import is_mark
from polyfuse.ir.expressions import call, free_names, indices, is_reference, name_of, operands
from polyfuse.ir.reductions import LOWEST

COMMUTING = (p.Sum, p.Max)


class Terms:
    """Numbers each distinct term, so that comparing two values takes no time."""

    def __init__(self):
        self._numbers, self.parts = {}, []
        self.zero, self.unset = self.make("number", 0), self.make("unset")
        self.neutral = {p.Sum: self.zero, p.Max: self.make("lowest")}

    def make(self, *parts):
        if parts not in self._numbers:
            self._numbers[parts] = len(self.parts)
            self.parts.append(parts)
        return self._numbers[parts]

    def combine(self, node, terms):
        """A sum or a maximum, as the multiset of its operands."""
        flat = []
        for term in terms:
            if self.parts[term][0] is node:
                flat += self.parts[term][1:]
            elif term != self.neutral[node]:
                flat.append(term)
        if len(flat) < 2:
            return flat[0] if flat else self.neutral[node]
        return self.make(node, *sorted(flat))

    def label(self, term):
        """The element of a `w` array that the term is, if it is one."""
        kind, *rest = self.parts[term]
        return tuple(rest) if kind == "input" and rest[0].startswith("w") else None

    def closure(self, terms):
        """The terms, and all that they are made of."""
        found, pending = set(), list(terms)
        while pending:
            if (term := pending.pop()) not in found:
                found.add(term)
                kind, *rest = self.parts[term]
                pending += [] if isinstance(kind, str) else rest
        return found


@dataclass
class Run:
    outputs: dict = field(default_factory=dict)
    computed: dict = field(default_factory=dict)
    """The values that each labelled instance computed, less the total that it added to."""
    needed: set = field(default_factory=set)
    """The labels of the instances that the outputs depend on."""
    faults: list = field(default_factory=list)
    """Races, and accesses out of bounds."""
    reads_unset: dict = field(default_factory=dict)
    """For each instruction that read anything, whether that was ever an unset temporary."""
    updated: set = field(default_factory=set)
    """The outputs of which an element was read before it was written."""


class SymbolicMachine:
    def __init__(self, nest, terms):
        self.nest, self.terms = nest, terms
        statements = [s for s in nest.statements if s.target is not None]
        self._actions = {statement: self._action(statement) for statement in statements}
        self.run = cache(self._run)

    def _run(self, sizes):
        """`sizes` is a tuple of names and values."""
        self._result, self._point = Run(), dict(sizes)
        self._memory, self._touched = {}, {}
        self._shapes = {
            n: integer_function(a.shape)(self._point) for n, a in self.nest.arrays.items()
        }
        for statement in run_order(self.nest, self._point):
            self._actions[statement]()
        for cell, term in self._memory.items():
            if cell[0] in self.nest.outputs and term != self._initial(cell):
                self._result.outputs[cell] = term
        self._result.needed = set(
            map(self.terms.label, self.terms.closure(self._result.outputs.values()))
        )
        return self._result

    def _initial(self, cell):
        name, _, index = cell
        return (
            self.terms.unset
            if name in self.nest.temporaries
            else self.terms.make("input", name, index)
        )

    def _action(self, statement):
        assert not statement.guards
        value, locate = (
            self._value(statement, statement.value),
            self._cell(statement, statement.target, "write"),
        )

        def act():
            self._memory[locate()] = value()

        return act

    def _cell(self, statement, node, role):
        """A function that gives the memory cell, and notes which parallel iterations touch it."""
        nest, name = self.nest, name_of(node)
        copy = nest.private_index(name, statement)
        place = integer_function((copy, indices(node)))
        parallel = []
        for depth, loop in enumerate(nest.paths[statement]):
            tag = nest.tags[loop.iname]
            if tags.is_parallel(tag) and name in nest.written:
                # Each iteration can keep a partial result, unless that takes one per inner loop.
                varying = statement.loops[depth:] if tags.is_hardware(tag) else [loop.iname]
                is_partial = node == statement.target and free_names((copy, node)).isdisjoint(
                    varying
                )
                update = statement.accumulation if is_partial and role != "operand" else None
                kind = update.operation.name if update else "write" if role == "write" else "read"
                parallel.append((loop, statement.loops[:depth], kind))

        def locate():
            point = self._point
            cell = (name, *place(point))
            if not all(0 <= i < extent for i, extent in zip(cell[2], self._shapes[name])):
                self._result.faults.append(f"{name}{list(cell[2])} is out of bounds")
            for loop, outer, kind in parallel:
                seen = self._touched.setdefault((loop, *map(point.get, outer), cell), {})
                iteration = point[loop.iname]
                for other, first in seen.items():
                    if first != iteration and (other != kind or kind == "write"):
                        self._result.faults.append(f"{loop.iname} races on {name}{list(cell[2])}")
                seen.setdefault(kind, iteration)
            return cell

        return locate

    def _value(self, statement, expr, *, is_operand=False):
        terms = self.terms
        if is_mark(expr):
            # Symbolic values have no types to convert.
            return self._value(statement, expr.child, is_operand=is_operand)
        if isinstance(expr, p.Call) and name_of(expr) == LOWEST:
            return lambda: terms.neutral[p.Max]
        if isinstance(expr, p.Call):
            index = integer_function(expr.parameters)
            return lambda: terms.make("input", name_of(expr), index(self._point))
        if free_names(expr) <= self.nest.integers and not isinstance(expr, p.If):
            number = integer_function(expr)
            return lambda: terms.make("number", number(self._point))
        if is_reference(expr):
            return self._reader(statement, expr, is_operand)
        if isinstance(expr, p.If):
            holds = integer_function(expr.condition)
            then, else_ = (
                self._value(statement, arm, is_operand=is_operand)
                for arm in (expr.then, expr.else_)
            )
            return lambda: then() if holds(self._point) else else_()
        node = type(expr)
        parts = [
            self._value(statement, part, is_operand=node not in COMMUTING)
            for part in operands(expr)
        ]
        if node not in COMMUTING:
            return lambda: terms.make(node, *[part() for part in parts])
        # The generated kernels read a total bare, and everything else with a weight.
        is_total = [is_reference(part) for part in operands(expr)]

        def combine():
            values = [part() for part in parts]
            if node is p.Sum and (label := terms.label(values[-1])):
                own = tuple(value for value, skip in zip(values, is_total) if not skip)
                self._result.computed.setdefault(label, set()).add(own)
            return terms.combine(node, values)

        return combine

    def _reader(self, statement, node, is_operand):
        locate = self._cell(statement, node, "operand" if is_operand else "total")
        reader = statement.instruction

        def read():
            cell = locate()
            term = self._memory[cell] if cell in self._memory else self._initial(cell)
            unset = self._result.reads_unset
            unset[reader] = unset.get(reader, False) or term == self.terms.unset
            if cell not in self._memory and cell[0] in self.nest.outputs:
                self._result.updated.add(cell[0])
            return term

        return read


def with_labelled_copies(kernel):
    """The kernel with a label on each statement that a transform added, such as a prefetch.

    Two instances of a copy may move the same value. Labels tell them apart.
    """
    updates = {s.id for s in kernel.nest.statements if s.accumulation}

    def labelled(insn):
        value = getattr(insn, "expression", None)
        if value is None or insn.id in updates or any(n[0] == "w" for n in free_names(value)):
            return insn
        label = call(f"w_{insn.id}", *map(p.Variable, sorted(insn.within_inames)))
        return insn.copy(expression=p.Sum((p.Product((2, value)), label)))

    instructions = list(map(labelled, kernel.entry.instructions))
    return kernel.with_entry(kernel.entry.copy(instructions=instructions))


def difference(old, new, *, strict=False):
    """How the new run falls short of the old one, or None.

    A strict comparison also counts any other change, if the new run reads what may not be there.
    """
    if new.faults and not old.faults:
        return new.faults[0]
    reads_unset = any(new.reads_unset.values()) or new.updated - old.updated
    for label, values in new.computed.items():
        matters = label in old.needed or (strict and reads_unset)
        if matters and not values <= old.computed.get(label, values):
            return f"the instance with {label[0]}{list(label[1])} computes another value"
    for cell in sorted(old.outputs.keys() | new.outputs.keys()):
        if old.outputs.get(cell) != new.outputs.get(cell):
            return f"{cell[0]}{list(cell[2])} ends with another value"
    for name in sorted(new.updated - old.updated) if strict else ():
        return f"the output {name} has become an input"
    for reader, did in old.reads_unset.items():
        if strict and not did and new.reads_unset.get(reader):
            return f"{reader} reads a temporary that is not set"
    return None
