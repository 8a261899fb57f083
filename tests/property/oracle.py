"""What a kernel's text means, in plain Python and NumPy. Nothing here comes from polyfuse.

It follows doc/types.md for the part of the language that the generators write.
"""

import ast
import operator
import re

import numpy as np

DTYPES = ["bool", *(f"{u}int{bits}" for bits in (8, 16, 32, 64) for u in ("", "u"))]
DTYPES += ["float32", "float64"]
FUNCTIONS = {"max": np.maximum, "min": np.minimum}
OPERATORS = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Pow: operator.pow},
    **{ast.Div: operator.truediv, ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod},
    **{ast.Lt: operator.lt, ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq},
    **{ast.BitXor: operator.xor, ast.BitAnd: operator.and_, ast.RShift: operator.rshift},
    **{ast.LShift: operator.lshift, ast.USub: operator.neg},
}
LOOP = re.compile(r"for (\w+) in range\((.+), (.+)\)")
ASSIGNMENT = re.compile(r"(?:<(\w*)> )?(.+?) = (.+?)(?: \{.*\})?")


class Undefined(Exception):
    """NumPy refuses the program, or the manual leaves its result to the device."""


def cast(value, dtype):
    value, dtype = np.asarray(value), np.dtype(dtype)
    if value.dtype.kind == "f" and dtype.kind in "iu":
        if not abs(value) < 2**31 or (value < 0 and dtype == np.uint64):
            raise Undefined(f"{value} as {dtype}")
        value = value.astype(np.int64)
    return value.astype(dtype)[()]


def _expression(text):
    return ast.parse(text, mode="eval").body


def _name(node):
    return node.id if isinstance(node, ast.Name) else node.value.id


class Oracle:
    """One run of a text. A loop is written with its range, as in `for i in range(0, n)`."""

    def __init__(self, text, values, shapes):
        """It writes into `values`. An output that is missing there starts as zeros."""
        self.reads_unset = False
        self._values, self._assignments, self._temporaries = values, [], {}
        self._types = {n: v.dtype for n, v in values.items() if isinstance(v, np.ndarray)}
        self._cells, self._choices = {}, {}
        body = self._block(line.strip() for line in text.splitlines() if line.strip())
        with np.errstate(all="ignore"):
            try:
                self._infer_types()
                for name in {_name(t) for t, _ in self._assignments} - self._temporaries.keys():
                    values.setdefault(name, np.zeros(shapes[name], self._types[name]))
                self._run(body)
            except (TypeError, OverflowError, ZeroDivisionError, ValueError) as error:
                raise Undefined(str(error)) from error

    def _block(self, lines):
        body = []
        for line in lines:
            if line == "end":
                break
            if loop := LOOP.fullmatch(line):
                bounds = map(_expression, loop.groups()[1:])
                body.append(("for", loop[1], *bounds, self._block(lines)))
            elif line.startswith("if "):
                body.append(("if", _expression(line[3:]), self._block(lines)))
            else:
                dtype, *sides = ASSIGNMENT.fullmatch(line).groups()
                target, value = map(_expression, sides)
                if dtype is not None:
                    self._temporaries[_name(target)] = dtype
                self._assignments.append((target, value))
                body.append(("set", target, value))
        return body

    def _infer_types(self):
        """A variable without a type gets the promotion of all that is stored in it."""
        self._types |= {name: np.dtype(t) for name, t in self._temporaries.items() if t}
        given, before, self._is_typing = set(self._types), None, True
        while before != self._types:
            before = dict(self._types)
            for target, value in self._assignments:
                found, name = np.result_type(self._value(value)), _name(target)
                if name not in given:
                    self._types[name] = np.result_type(found, self._types.get(name, found))
        self._is_typing = False

    def _run(self, body):
        for kind, *parts in body:
            if kind == "for":
                iname, start, stop, inner = parts
                for value in range(self._value(start), self._value(stop)):
                    self._values[iname] = value
                    self._run(inner)
                self._values.pop(iname, None)
            elif kind == "if":
                self._run(parts[1] if self._value(parts[0]) else [])
            else:
                name, index = _name(parts[0]), self._index(parts[0])
                value = cast(self._value(parts[1]), self._types[name])
                if name in self._temporaries:
                    self._cells[name, index] = value
                else:
                    self._values[name][index] = value

    def _index(self, node):
        if isinstance(node, ast.Name):
            return ()
        axes = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        index = tuple(self._value(axis, wide=True) for axis in axes)
        if min(index) < 0:
            raise Undefined(f"{ast.unparse(node)} is out of range")
        return index

    def _read(self, node):
        name = _name(node)
        if self._is_typing:
            return self._types[name].type(1) if name in self._types else 1
        if name in self._temporaries:
            cell = (name, self._index(node))
            self.reads_unset |= cell not in self._cells
            return self._cells.get(cell, self._types[name].type(0))
        value = self._values[name]
        return value if isinstance(node, ast.Name) else value[self._index(node)]

    def _value(self, node, *, wide=False):
        """In a subscript, which is `wide`, integers don't wrap around."""
        match node:
            case ast.Constant(value):
                return value
            case ast.Name() | ast.Subscript():
                return operator.index(self._read(node)) if wide else self._read(node)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                left, right = (self._value(side, wide=wide) for side in (left, right))
                return OPERATORS[type(op)](left, right)
            case ast.UnaryOp(op, operand):
                return OPERATORS[type(op)](self._value(operand, wide=wide))
            case ast.IfExp(test, then, else_):
                if self._is_typing:
                    self._choices[node] = np.result_type(self._value(then), self._value(else_))
                return cast(self._value(then if self._value(test) else else_), self._choices[node])
            case ast.Call(ast.Name(name), arguments):
                arguments = [self._value(argument) for argument in arguments]
                if name in DTYPES:
                    return cast(*arguments, name)
                return (FUNCTIONS.get(name) or getattr(np, name))(*arguments)
        raise NotImplementedError(ast.unparse(node))
