"""Statements, and the loops and branches that they become."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import FALSE, example_of, value_of
from polyfuse.imperative.ir.statements import Check, CheckFailure, EndlessLoop
from polyfuse.imperative.ops.builtins import MOST_UNROLLED, CountedItems, as_items, listed
from polyfuse.imperative.python.evaluation import (
    OPERATORS,
    SHORT_LOOP,
    SymbolicEvaluator,
    Unreachable,
    result_of,
)
from polyfuse.imperative.python.frames import LoopTargets, OpenLoop
from polyfuse.imperative.python.inputs import GuardedObject
from polyfuse.imperative.python.joins import Conflict, Join, Phi, Restart
from polyfuse.imperative.python.names import bound_in, own_nodes
from polyfuse.imperative.python.objects import is_constant
from polyfuse.imperative.values.builder import NeedsUnrolling, Unsupported
from polyfuse.imperative.values.symbolic import Number, number_from
from polyfuse.tracing.state.pytrees import MISSING

_MOST_COPIES = 256
"""Of the bodies of unrolled loops. More would take longer to compile than Python takes to run."""


class SymbolicInterpreter(SymbolicEvaluator):
    _unrolled = 0

    def note_long_loop(self) -> None:
        """It has met a loop of the user's whose length is not a small constant."""
        raise NotImplementedError

    def leave(self, how: str, value: Any = None) -> Unreachable:
        """Hand control back to Python, by "return", "break" or "continue"."""
        raise NotImplementedError

    def run_block(self, block: Sequence[ast.stmt]) -> None:
        for node in block:
            self.at(node)
            method = getattr(self, f"_run_{type(node).__name__}", None)
            if method is None:
                raise Unsupported(
                    f"it has a `{ast.unparse(node).split()[0].rstrip(':')}` statement"
                )
            method(node)

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, value)
        elif isinstance(target, ast.Subscript):
            self.set_item(self.value(target.value), self.value(target.slice), value)
        elif isinstance(target, ast.Attribute):
            self.set_attribute(self.value(target.value), target.attr, value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = listed(self.contents(value))
            for n, part in enumerate(target.elts):
                if isinstance(part, ast.Starred):
                    rest = slice(n, len(items) - len(target.elts) + n + 1)
                    items[rest] = [self.made(items[rest])]
            for part, item in zip(target.elts, items, strict=True):
                self.assign(part.value if isinstance(part, ast.Starred) else part, item)

    def _run_Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _run_Pass(self, node: ast.Pass | ast.Nonlocal) -> None:
        pass

    _run_Nonlocal = _run_Pass

    def _run_Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value:
            self.assign(node.target, self.value(node.value))

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        target, name = node.target, f"i{OPERATORS[type(node.op)]}"
        get: Callable[[], Any]
        if isinstance(target, ast.Name):
            get, put = partial(self.lookup, target.id), partial(self.bind, target.id)
        elif isinstance(target, ast.Attribute):
            parts = self.value(target.value), target.attr
            get, put = partial(self.get_attribute, *parts), partial(self.set_attribute, *parts)
        else:
            parts = self.value(target.value), self.value(target.slice)
            get, put = partial(self.get_item, *parts), partial(self.set_item, *parts)
        if isinstance(old := get(), GuardedObject):
            raise Unsupported(f"it updates a {type(old.value).__name__} in place")
        put(self.operate(name, old, self.value(node.value)))

    def _run_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise Unsupported("it deletes an item or an attribute")
            self.lookup(target.id)
            self.bind(target.id, MISSING)

    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise Unsupported("it defines a function with a decorator")
        self.bind(node.name, self._Lambda(node))

    def _run_With(self, node: ast.With) -> None:
        for item in node.items:
            call = item.context_expr
            is_errstate = isinstance(call, ast.Call) and self.value(call.func) is np.errstate
            if not is_errstate or item.optional_vars or "ignore" not in ast.unparse(call):
                raise Unsupported("it has a `with` statement")
            if any(self.value(each.value) != "ignore" for each in call.keywords):  # type: ignore[attr-defined]
                raise Unsupported("it asks NumPy to report floating-point errors")
        self.run_block(node.body)

    def _run_If(self, node: ast.If) -> None:
        paths = (partial(self.run_block, block) for block in (node.body, node.orelse))
        self.branch(node, self.condition(node.test), *paths)

    def _run_Return(self, node: ast.Return) -> None:
        value, frame = node.value and self.value(node.value), self.frame
        if frame.returns is None:
            raise self.leave("return", value)
        self.state[result_of(frame)] = value
        raise self.jump(frame.returns)

    def _run_Break(self, node: ast.Break) -> None:
        loops = self.frame.loops
        raise self.jump(loops[-1].leave) if loops else self.leave("break")

    def _run_Continue(self, node: ast.Continue) -> None:
        loops = self.frame.loops
        raise self.jump(loops[-1].go_on) if loops else self.leave("continue")

    def _run_Assert(self, node: ast.Assert) -> None:
        if __debug__:
            fail = partial(self._raise, AssertionError, [node.msg] if node.msg else [])
            self.branch(node, self.condition(node.test), lambda: None, fail)

    def _run_Raise(self, node: ast.Raise) -> None:
        if node.exc is None or node.cause or getattr(node.exc, "keywords", None):
            raise Unsupported("it raises an exception that Python must make")
        is_call = isinstance(node.exc, ast.Call)
        kind = self.value(node.exc.func if is_call else node.exc)  # type: ignore[attr-defined]
        if isinstance(kind, GuardedObject):
            self.inputs.require_identity(kind.register, kind.value)
            kind = kind.value
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise Unsupported("it raises an exception that Python must make")
        self._raise(kind, getattr(node.exc, "args", []))

    def _raise(self, kind: type[BaseException], nodes: Sequence[ast.expr]) -> None:
        """Python formats the message when it is needed, from the numbers that it mentions."""
        numbers: list[Number] = []

        def template(node: ast.expr) -> Callable[[Sequence[Any]], Any]:
            if isinstance(node, ast.JoinedStr):
                parts = list(map(template, node.values))
                return lambda values: "".join(part(values) for part in parts)
            if isinstance(node, ast.FormattedValue):
                inner, layout = (
                    template(node.value),
                    node.format_spec and self.value(node.format_spec),
                )
                conversion = "" if node.conversion < 0 else f"!{chr(node.conversion)}"
                return lambda values: f"{{0{conversion}:{{1}}}}".format(inner(values), layout or "")
            return of_value(self.value(node))

        def of_value(value: Any) -> Callable[[Sequence[Any]], Any]:
            if isinstance(value, Number):
                numbers.append(value)
                return number_from(value, 2 * len(numbers) - 2)
            if type(value) is tuple:
                parts = list(map(of_value, value))
                return lambda values: tuple(part(values) for part in parts)
            if not is_constant(value):
                raise Unsupported("it puts an array or an object in an exception")
            return lambda values: value

        arguments = list(map(template, nodes))
        failure = CheckFailure(lambda *values: kind(*(each(values) for each in arguments)))
        self.build.emit(
            Check(FALSE, failure, [x for each in numbers for x in (each.expr, each.tag)])
        )
        raise Unreachable

    def _run_For(self, node: ast.For) -> None:
        iterable, site = self.value(node.iter), self.site(node)
        items, leave = as_items(iterable), self.new_join(node)
        if items is None or self.hints.get((site, "unroll")):
            self._unroll(node, iterable, leave)
        else:
            try:
                self.try_path(partial(self._count_through, node, items, leave), leave)
            except NeedsUnrolling:
                if (example_of(items.stop - items.start) or MOST_UNROLLED + 1) > MOST_UNROLLED:
                    raise
                raise self.hint(site, "unroll") from None
        self.resume(leave)

    def _unroll(self, node: ast.For, iterable: Any, leave: Join) -> None:
        items, path = self.iterated(iterable), self.path
        if not items.is_lazy:
            raise Unsupported("it loops over a generator that has a condition or several clauses")

        def run() -> None:
            for n in range(items.length):
                self.path, self._unrolled = f"{path}[{n}]", self._unrolled + 1
                if self._unrolled > _MOST_COPIES:
                    raise Unsupported(f"its loops over lists take over {_MOST_COPIES} iterations")
                self._iterate(node, partial(self.assign, node.target, items.item(n)), leave)
            if items.length and type(iterable) is list:
                items.item(0)  # It fails if the last iteration has made the list longer.
            self.run_block(node.orelse)

        self.try_path(run, leave)
        self.path = path

    def _iterate(self, node: ast.For | ast.While, begin: Callable[[], Any], leave: Join) -> None:
        go_on, loops = self.new_join(node), self.frame.loops

        def run() -> None:
            self.at(node)
            begin()
            self.run_block(node.body)

        loops.append(LoopTargets(leave, go_on))
        try:
            self.try_path(run, go_on)
        finally:
            loops.pop()
        self.resume(go_on)

    def _peel(self, node: ast.For | ast.While, begin: Callable[[], Any], leave: Join) -> None:
        path, self.path = self.path, f"{self.path}[first]"
        try:
            self._iterate(node, begin, leave)
        finally:
            self.path = path

    def _count_through(self, node: ast.For, items: CountedItems, leave: Join) -> None:
        build, count = self.build, items.stop - items.start
        is_long = value_of(count) is None or value_of(count) > SHORT_LOOP
        if is_long and not build.is_trusted:
            self.note_long_loop()
        if build.knows(-count):
            return self.run_block(node.orelse)
        if self.hints.get((self.site(node), "peel")):
            if not build.assumes(count - 1):
                raise NeedsUnrolling("a variable changes its kind in a loop that may be empty")
            self._peel(node, lambda: self.assign(node.target, items.item(items.start)), leave)
            items = replace(items, start=items.start + 1)
        head = self._open(node)
        name = node.target.id if isinstance(node.target, ast.Name) else "i"
        with build.loop(items.stop, items.start, name) as counter:
            self._repeat(node, head, lambda: self.assign(node.target, items.item(counter)), leave)
        self._settle_counter(node, items)
        return self.run_block(node.orelse)

    def _settle_counter(self, node: ast.For, items: CountedItems) -> None:
        """The counter's last value needs no variable that would tie the iterations together."""
        target = node.target
        if isinstance(target, ast.Name) and target.id not in bound_in(*node.body):
            is_plain = not any(isinstance(x, ast.Nonlocal) for x in own_nodes(*node.body))
            is_range = isinstance(node.iter, ast.Call) and ast.unparse(node.iter.func) == "range"
            if is_range and is_plain and self.build.knows(items.stop - items.start - 1):
                self.bind(target.id, items.item(items.stop - 1))

    def _run_While(self, node: ast.While) -> None:
        leave, done = self.new_join(node), self.new_join(node)
        if not self.build.is_trusted:
            self.note_long_loop()

        def finish() -> None:
            raise self.jump(done)

        def test() -> None:
            self.branch(node.test, self.condition(node.test), lambda: None, finish)

        def run() -> None:
            if self.hints.get((self.site(node), "peel")):
                self._peel(node, test, leave)
            head, loop = self._open(node), self.build.emit(EndlessLoop([]))
            with self.build.inside(loop.body):
                self._repeat(node, head, test, leave)
            raise Unreachable

        def after() -> None:
            self.resume(done)
            self.run_block(node.orelse)

        self.try_path(run, leave)
        self.try_path(after, leave)
        self.resume(leave)

    def _open(self, node: ast.For | ast.While) -> Join:
        """The head of a loop, with a phi for all that its body assigns."""
        head = self.new_join(node)
        self.arrive(head)
        head.is_open = True
        return head

    def _repeat(
        self, node: ast.For | ast.While, head: Join, begin: Callable[[], Any], leave: Join
    ) -> None:
        """It leaves the variables as they are at the head of the loop."""
        parts = [*node.body, node.target if isinstance(node, ast.For) else node.test]
        places = [place for name in sorted(bound_in(*parts)) if (place := self.place_of(name))]
        labels = {place.label for place in places} | self.hints.get((head.site, "carries"), set())
        places += map(self.place_labelled, sorted(labels))
        at_head = self.state | {place: Phi(head, place) for place in places}
        self.state = dict(at_head)
        self.open_loops.append(OpenLoop(head.site, head.first, labels))
        try:
            self.try_path(partial(self._iterate, node, begin, leave), head)
        finally:
            self.open_loops.pop()
            if not labels.issuperset(self.hints.get((head.site, "carries"), ())):
                # The body was recorded on, so that one restart serves for all that it writes.
                raise Restart
        self.phis.close(head)
        self.state = at_head

    def resolve(self, conflict: Conflict) -> BaseException:
        """Try another way with the statement at which values didn't fit together."""
        join = conflict.join
        node = join.site[1]
        tries = ("peel", "unroll") if isinstance(node, ast.For) else ("peel", "specialise")
        for name in tries:
            if not self.hints.get((join.site, name)):
                return self.hint(join.site, name)
        conflict.line = join.line
        return conflict
