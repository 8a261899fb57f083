"""The values of expressions, and calls of the user's functions."""

from __future__ import annotations

import ast
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polyfuse.imperative.ir.expressions import FALSE, TRUE, Expr, all_of, negation
from polyfuse.imperative.ir.facts import Guarding
from polyfuse.imperative.ir.statements import If, Jump, Label, Move
from polyfuse.imperative.ops.builtins import CountedItems, StaticIterator, as_items, listed
from polyfuse.imperative.python.comprehensions import (
    Filling,
    NeedsAList,
    filling_definition,
    is_an_array_of_items,
)
from polyfuse.imperative.python.frames import Closure, Frame
from polyfuse.imperative.python.generators import fold_definition, is_a_fold
from polyfuse.imperative.python.inputs import GuardedObject
from polyfuse.imperative.python.joins import Edge, Join, Location
from polyfuse.imperative.python.names import bound_in, declared_in, own_nodes, parameters_of
from polyfuse.imperative.python.objects import Objects, is_constant, type_of
from polyfuse.imperative.python.source import Definition, definition_of
from polyfuse.imperative.values.builder import NeedsUnrolling, Unsupported
from polyfuse.imperative.values.kinds import truth
from polyfuse.imperative.values.symbolic import Symbolic, is_number, name_of, number

SHORT_LOOP = 16
"""A loop of a constant length up to this may as well be unrolled."""
OPERATORS: dict[Any, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"},
    **{ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.MatMult: "matmul", ast.LShift: "lshift"},
    **{ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor"},
    **{ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne"},
    **{ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
}


class Unreachable(BaseException):
    """Control has gone elsewhere, so the rest of the block is not interpreted."""


class SymbolicEvaluator(Objects):
    _entered_nodes: tuple[ast.AST, ...] = ()

    def run_block(self, block: Sequence[ast.stmt]) -> None:
        raise NotImplementedError

    def assign(self, target: ast.expr, value: Any) -> None:
        raise NotImplementedError

    def new_join(self, node: ast.AST) -> Join:
        build = self.build
        return Join(self.site(node), build.line, build.facts, next(build.numbers))

    def arrive(self, join: Join) -> None:
        move = self.build.emit(Move())
        join.edges.append(Edge(dict(self.state), self.build.block, move))

    def jump(self, join: Join) -> Unreachable:
        self.arrive(join)
        join.label = join.label or Label(f"join_{join.first}")
        self.build.emit(Jump(join.label))
        self.pending_jumps[join] = next(self.build.numbers)
        return Unreachable()

    def resume(self, join: Join) -> None:
        """Go on after a join, with the variables that all its edges bring."""
        self.pending_jumps.pop(join, None)
        if not join.edges:
            raise Unreachable
        if join.label:
            self.build.emit(join.label)
        self.state = self.phis.merged(join)
        self.build.facts = join.edges[0].move.facts if len(join.edges) == 1 else join.facts
        self.build.new_epoch()

    def try_path(self, path: Callable[[], Any], join: Join) -> None:
        try:
            path()
            self.arrive(join)
        except Unreachable:
            pass

    def branch(self, node: ast.AST, condition: Expr, *paths: Callable[[], Any]) -> None:
        """Take the first path if the condition holds, and else the second."""
        build, site = self.build, self.site(node)
        guarding = Guarding.ANY if self.hints.get((site, "specialise")) else Guarding.NONE
        if (known := build.decide(condition, guarding)) is not None:
            paths[not known]()
            return
        join, before = self.new_join(node), self.state
        join.condition, statement = condition, build.emit(If(condition))
        try:
            for path, block, holds in zip(paths, statement.blocks, (True, False)):
                self.state = dict(before)
                with build.inside(block, build.consequences(condition, holds)):
                    self.try_path(path, join)
        except Unsupported:
            if guarding is Guarding.NONE and build.decide(condition, Guarding.ANY) is not None:
                raise self.hint(site, "specialise") from None
            raise
        self.resume(join)

    def choose(self, node: ast.AST, condition: Expr, *choices: Callable[[], Any]) -> Any:
        place = Location(object(), "value", str(self.site(node)))

        def keep(choice: Callable[[], Any]) -> None:
            value = choice()
            self.state[place] = value

        self.branch(node, condition, *(partial(keep, choice) for choice in choices))
        value = self.read(place)
        del self.state[place]
        return value

    def truth(self, value: Any) -> Expr:
        if isinstance(value, Symbolic):
            return truth(value)
        if isinstance(value, GuardedObject) and (length := type(value.value) in (list, dict)):
            return TRUE if length and self.call(len, [value], {}) else FALSE
        if isinstance(value, GuardedObject | CountedItems | StaticIterator):
            raise Unsupported(f"it takes the truth of a {type_of(value).__name__}")
        return TRUE if value else FALSE

    def condition(self, node: ast.expr) -> Expr:
        """Unlike a value, it keeps `and` and `or` open to proofs."""
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return negation(self.condition(node.operand))
        if isinstance(node, ast.BoolOp):
            result = self.condition(node.values[0])
            for operand in node.values[1:]:
                is_and = isinstance(node.op, ast.And)
                result = self._connected(operand, result, is_and, partial(self.condition, operand))
            return result
        return self.truth(self.value(node))

    def _connected(
        self, node: ast.AST, first: Expr, is_and: bool, rest: Callable[[], Expr]
    ) -> Expr:
        choices = [lambda: number(rest(), bool), lambda: not is_and][:: 1 if is_and else -1]
        return self.truth(self.choose(node, first, *choices))

    def value(self, node: ast.expr) -> Any:
        method = getattr(self, f"_{type(node).__name__}", None)
        if method is None:
            raise Unsupported(f"it has `{ast.unparse(node)[:40]}`")
        return method(node)

    def values(self, nodes: Sequence[ast.expr]) -> list[Any]:
        found = []
        for node in nodes:
            is_starred = isinstance(node, ast.Starred)
            value = self.value(node.value if isinstance(node, ast.Starred) else node)
            found += listed(self.contents(value)) if is_starred else [value]
        return found

    def operate(self, name: str, *operands: Any) -> Any:
        operands = tuple(map(self._operand, operands))
        is_symbolic = any(isinstance(each, Symbolic) for each in operands)
        joins = name.removeprefix("i") in ("add", "mul")
        if not (is_symbolic or joins or is_constant(operands)):
            return self._compare_sequences(name, *operands)
        if name.startswith("i") and type(operands[0]) is list:
            self.require_own(operands[0])
        result = getattr(operator, f"__{name}__")(*operands)
        return self.made(result) if type(result) is list and name[0] != "i" else result

    def _operand(self, value: Any) -> Any:
        if isinstance(value, GuardedObject) and type(value.value) not in (list, tuple):
            raise Unsupported(f"it computes with a {type_of(value).__name__}")
        return self.contents(value)

    def _compare_sequences(self, name: str, a: Any, b: Any = None) -> Any:
        are_shapes = type(a) is type(b) is tuple and all(map(is_number, a + b))
        if name not in ("eq", "ne") or not are_shapes:
            raise Unsupported(f"it computes with a {type_of(a).__name__}")
        same = all_of(*(truth(x == y) for x, y in zip(a, b))) if len(a) == len(b) else FALSE
        return number(same if name == "eq" else negation(same), bool)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return self.lookup(node.id)

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.bind(node.target.id, value := self.value(node.value))
        return value

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self.values(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.made(self.values(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        result = self.made({})
        for key, value in zip(node.keys, node.values):
            if key is None:
                raise Unsupported("it unpacks a dict")
            self.set_item(result, self.value(key), self.value(value))
        return result

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.get_item(self.value(node.value), self.value(node.slice))

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.get_attribute(self.value(node.value), node.attr)

    def _BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(OPERATORS[type(node.op)], self.value(node.left), self.value(node.right))

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return number(self.condition(node), bool)
        return self.operate(OPERATORS[type(node.op)], self.value(node.operand))

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        result = self.value(node.values[0])
        for operand in node.values[1:]:
            choices = [partial(self.value, operand), partial(_same, result)]
            step = 1 if isinstance(node.op, ast.And) else -1
            result = self.choose(operand, self.truth(result), *choices[::step])
        return result

    def _IfExp(self, node: ast.IfExp) -> Any:
        choices = (partial(self.value, each) for each in (node.body, node.orelse))
        return self.choose(node, self.condition(node.test), *choices)

    def _Compare(self, node: ast.Compare) -> Any:
        def from_link(n: int, left: Any) -> Any:
            other = node.comparators[n]
            is_listed = isinstance(other, ast.Set) and isinstance(node.ops[n], ast.In | ast.NotIn)
            right = tuple(self.values(other.elts)) if is_listed else self.value(other)  # type: ignore[attr-defined]
            result = self._compare(node.ops[n], left, right)
            if n + 1 == len(node.ops):
                return result
            rest = partial(from_link, n + 1, right)
            return self.choose(node.comparators[n], self.truth(result), rest, lambda: result)

        return from_link(0, self.value(node.left))

    def _compare(self, op: ast.cmpop, a: Any, b: Any) -> Any:
        if isinstance(op, ast.In | ast.NotIn):
            found = self.truth(self.has(b, a))
            return number(found if isinstance(op, ast.In) else negation(found), bool)
        if not isinstance(op, ast.Is | ast.IsNot):
            return self.operate(OPERATORS[type(op)], a, b)
        is_decided = (
            a is None or b is None or all(is_constant(x) and not is_number(x) for x in (a, b))
        )
        if not is_decided and not type(a) is type(b) is bool:
            raise Unsupported("it compares the identities of objects")
        return (a is b) == isinstance(op, ast.Is)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        return "".join(self.values(node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value, conversions = self.value(node.value), {-1: _same, 115: str, 114: repr, 97: ascii}
        if not is_constant(value):
            raise Unsupported("it makes text of a value")
        layout = self.value(node.format_spec) if node.format_spec else ""
        return format(conversions[node.conversion](value), layout)  # type: ignore[operator]

    def _Lambda(self, node: Definition) -> Closure:
        given = node.args
        names = [each.arg for each in (*given.posonlyargs, *given.args)]
        pairs = [*zip(names[::-1], given.defaults[::-1])][::-1]
        pairs += [(x.arg, value) for x, value in zip(given.kwonlyargs, given.kw_defaults) if value]
        return Closure(node, self.frame, {name: self.value(value) for name, value in pairs})

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        first = self.contents(self.value(node.generators[0].iter))
        return self.made(self._comprehension(node, first))

    def _GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        (clause, *others), frame = node.generators, self.frame
        first = self.value(clause.iter)
        if others or clause.ifs:
            known = self._comprehension(node, self.contents(first))
            return replace(StaticIterator.of(known), is_lazy=False)
        items: Any = as_items(first) or self.iterated(first)

        def item(counter: Expr) -> Any:
            path = self.path
            self.path += f"[{counter}]" * isinstance(counter, int)
            try:
                with self._entered(node, frame.function, bound_in(clause.target), frame):
                    self.assign(clause.target, items.item(counter))
                    return self.value(node.elt)
            finally:
                self.path = path

        result = replace(items, item=item)
        return replace(result, is_iterator=True) if isinstance(items, CountedItems) else result

    def _comprehension(self, node: ast.ListComp | ast.GeneratorExp, first: Any) -> list[Any]:
        def expanded(clauses: Sequence[ast.comprehension], iterable: Any) -> Iterator[Any]:
            path, (clause, *rest) = self.path, clauses
            for n, item in enumerate(listed(iterable)):
                self.path = f"{path}[{n}]"
                self.assign(clause.target, item)
                if all(self._is_true(test) for test in clause.ifs):
                    if rest:
                        yield from expanded(rest, self.contents(self.value(rest[0].iter)))
                    else:
                        yield self.value(node.elt)

        names = bound_in(*(clause.target for clause in node.generators))
        with self._entered(node, self.frame.function, names, self.frame):
            return list(expanded(node.generators, first))

    def _is_true(self, test: ast.expr) -> bool:
        if (known := self.build.decide(self.condition(test), Guarding.ANY)) is None:
            raise NeedsUnrolling("the length of a list depends on the data")
        return known

    def _Call(self, node: ast.Call) -> Any:
        function, given, kwargs = self.value(node.func), node.args, {}
        if is_a_fold(function, node):
            generator: Any = given[0]
            given = [generator.generators[0].iter, *given[1:]]
            given += [ast.Constant(0 if function is sum else function is all)] * (len(given) == 1)
            function = Closure(fold_definition(function, generator), self.frame, {})
        if is_an_array_of_items(function, node) and not self.hints.get((self.site(node), "list")):
            return self._array_of_items(node)
        args = self.values(given)
        for keyword in node.keywords:
            value = self.value(keyword.value)
            if keyword.arg is None:
                kwargs.update(self.call(self.get_attribute(value, "items"), [], {}))
            else:
                kwargs[keyword.arg] = value
        path, self.path = self.path, f"{self.path}/{node.lineno}.{node.end_col_offset}"
        try:
            return self.call(function, args, kwargs)
        finally:
            self.path = path

    def _array_of_items(self, call: ast.Call) -> Any:
        node, site, path = call.args[0], self.site(call), self.path
        assert isinstance(node, ast.ListComp)
        items = as_items(first := self.contents(self.value(node.generators[0].iter)))
        count = items.stop - items.start if items else 0
        if not items or (isinstance(count, int) and count <= SHORT_LOOP):
            return self.call(np.array, [self.made(self._comprehension(node, first))], {})
        if not self.build.assumes(count - 1):
            raise self.hint(site, "list")
        closure = Closure(filling_definition(node), self.frame, {})
        self.path = f"{path}/{call.lineno}.{call.end_col_offset}"
        try:
            return Filling(items).run(lambda *args: self.call(closure, args, {}))
        except NeedsAList:
            raise self.hint(site, "list") from None
        finally:
            self.path = path

    @contextmanager
    def _entered(
        self, node: ast.AST, function: Any, names: Any, parent: Frame | None
    ) -> Iterator[Frame]:
        if node in self._entered_nodes and isinstance(function, GuardedObject):
            raise Unsupported("it calls itself")
        saved = self.frame, self.path, self._entered_nodes
        self.path = f"{self.path}/{getattr(node, 'lineno', 0)}"
        self.frame = frame = self.made(Frame(function, frozenset(names), self.path, parent))
        self._entered_nodes += (node,)
        try:
            yield frame
        finally:
            self.frame, self.path, self._entered_nodes = saved

    def call_definition(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        definition, owner, parent, defaults = self._parts_of(function)
        body = (
            definition.body if isinstance(definition.body, list) else [ast.Return(definition.body)]
        )
        if any(isinstance(x, ast.Yield | ast.YieldFrom) for x in own_nodes(*body)):
            raise Unsupported("it calls a generator")
        given, line = _bound_arguments(definition.args, defaults, args, kwargs), self.build.line
        outer = declared_in(ast.Global, *body) | declared_in(ast.Nonlocal, *body)
        if declared_in(ast.Global, *body):
            raise Unsupported("it calls a function that assigns to a global")
        with self._entered(definition, owner, {*given, *bound_in(*body)} - outer, parent) as frame:
            for name, value in given.items():
                self.bind(
                    name,
                    self.made(value)
                    if name == getattr(definition.args.kwarg, "arg", None)
                    else value,
                )
            frame.returns = self.new_join(definition)
            result = self._run_body(body, frame)
        self.build.line = line
        return result

    def _run_body(self, body: Sequence[ast.stmt], frame: Frame) -> Any:
        *first, last = body if isinstance(body[-1], ast.Return) else [*body, ast.Return(None)]
        place = result_of(frame)

        def run() -> None:
            self.run_block(first)
            assert isinstance(last, ast.Return)
            if last.value:
                self.at(last.value)
            value = last.value and self.value(last.value)
            self.state[place] = value

        assert frame.returns is not None
        self.try_path(run, frame.returns)
        self.resume(frame.returns)
        return self.read(place)

    def _parts_of(
        self, function: Any
    ) -> tuple[Definition, Any, Frame | None, Callable[[str], Any]]:
        """The last of them gives a parameter's default."""
        if isinstance(function, Closure):
            own = function.frame
            return function.definition, own.function, own, function.defaults.__getitem__
        real = function.value if isinstance(function, GuardedObject) else function
        if isinstance(function, GuardedObject):
            self.inputs.guard_code(function)
        if (definition := definition_of(real)) is None:
            raise Unsupported(f"it calls {name_of(real)}, whose source can't be found")

        def default(name: str) -> Any:
            names = real.__code__.co_varnames[: real.__code__.co_argcount]
            holder = "__defaults__" if name in names else "__kwdefaults__"
            values = getattr(real, holder)
            if isinstance(function, GuardedObject):
                values = self.inputs.member(function, holder, is_passed=False)
            return self.get_item(values, names.index(name) - len(names) if name in names else name)

        return definition, function, None, default


def result_of(frame: Frame) -> Location:
    return Location(frame, "the result", f"{frame.path}:")


def _same(value: Any) -> Any:
    return value


def _bound_arguments(
    given: ast.arguments, default: Callable[[str], Any], args: Any, kwargs: dict[str, Any]
) -> dict[str, Any]:
    kinds = inspect.Parameter
    groups = {
        kinds.POSITIONAL_ONLY: given.posonlyargs,
        kinds.POSITIONAL_OR_KEYWORD: given.args,
        kinds.VAR_POSITIONAL: [given.vararg] if given.vararg else [],
        kinds.KEYWORD_ONLY: given.kwonlyargs,
        kinds.VAR_KEYWORD: [given.kwarg] if given.kwarg else [],
    }
    parameters = [kinds(each.arg, kind) for kind, group in groups.items() for each in group]
    bound = inspect.Signature(parameters).bind_partial(*args, **kwargs)
    bound.apply_defaults()
    found = bound.arguments
    return {name: found[name] if name in found else default(name) for name in parameters_of(given)}
