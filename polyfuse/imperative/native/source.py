"""A segment as a C function, with one more for each loop that the cores may share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from textwrap import indent
from typing import Any

from polyfuse.imperative.ir.blocks import (
    allocated_in,
    consists_of,
    contains,
    elements_in,
    pointers_in,
    serial_statements,
    targets_in,
    walk,
)
from polyfuse.imperative.ir.buffers import Buffer, Input, origins
from polyfuse.imperative.ir.expressions import (
    INDEX,
    Apply,
    Expr,
    Var,
    applies,
    as_wrapped,
    dtype_of,
    interval_of,
    is_inside,
    variables_of,
)
from polyfuse.imperative.ir.statements import (
    Accumulate,
    Allocate,
    Append,
    ArrayDescriptor,
    ArrayStore,
    Assignment,
    Block,
    Check,
    Clobber,
    Draw,
    EndlessLoop,
    Exit,
    For,
    If,
    Jump,
    KernelCall,
    KernelLaunch,
    Label,
    Let,
    Move,
    Release,
    StructuredStatement,
)
from polyfuse.imperative.native.expressions import Printer, type_name
from polyfuse.imperative.passes.dependences import private_to, used_by
from polyfuse.imperative.passes.work import cost_of_block

_MOST_STACK_BYTES = 4096
_STRIP = 1 << 20
_CHEAP = 6
_MOST_UNROLLED = 8
_COST_PER_GATHER = 12
_LEAST_TIMED_WORK = 2048
"""Reading the clock would be a large part of a shorter loop."""
_KINDS = {"b": "SIGNED", "i": "SIGNED", "u": "UNSIGNED", "f": "REAL", "c": "COMPLEX"}
_REASSOCIATED = '_Pragma("clang fp reassociate(on) contract(fast)")'


def _only_gathers(loop: For) -> bool:
    """Lanes that are loaded one by one, as in a sparse row, gain only from work on them."""
    inside = list(walk(loop.body))
    data = {each.variable for each in inside if isinstance(each, Let) and each.loads}
    gathers = sum(
        not data.isdisjoint(load.variables)
        or any(loop.counter in x.variables for x in load.loads - {load})
        for each in inside
        for load in each.loads
    )
    return cost_of_block(loop.body) < _COST_PER_GATHER * gathers


def _stores_in_steps(loop: For) -> bool:
    """Whether it has stores, and none of them would be a scatter."""
    targets = targets_in(loop.body)
    data = private_to(loop) - {loop.counter}
    is_scatter = any(x.loads - {x} or not data.isdisjoint(x.variables) for x in targets)
    return bool(targets) and not is_scatter


def _conditional_update(branch: If) -> tuple[Var, Expr, Expr] | None:
    """As in `a = a - p if a >= p else a`: an integer, and its value for each outcome."""
    if len(branch.then) != 1 or len(branch.otherwise) != 1:
        return None
    yes, no = (getattr(block[0], "values", {}) for block in branch.blocks)
    if len(yes) != 1 or yes.keys() != no.keys():
        return None
    ((variable, a),), (b,) = yes.items(), no.values()
    is_update = b in getattr(a, "operands", ()) or a in getattr(b, "operands", ())
    is_tested = variables_of(a) & variables_of(b) & variables_of(branch.condition)
    return (variable, a, b) if variable.dtype.kind in "iu" and is_update and is_tested else None


def _is_unrolled(loop: EndlessLoop) -> bool:
    return isinstance(loop, For) and interval_of(loop.trips)[1] <= _MOST_UNROLLED


def _by_number(items: Any) -> list[Any]:
    return sorted(items, key=lambda each: each.number)


class SegmentSource:
    """`endings` has the statements whose numbers, from 1, the code returns or launches."""

    def __init__(self, body: Block, parameters: Sequence[Var | Buffer]) -> None:
        self.print = Printer()
        self.endings: list[StructuredStatement] = []
        self.message_words = 1
        self._functions: list[str] = []
        self._is_shared = False
        self._targets = {each.label for each in walk(body) if isinstance(each, Jump)}
        handed = {x.first.buffer.root for each in walk(body) for x in each.windows}
        self._on_stack = {x for x in allocated_in(walk(body)) - handed if _is_small(x)}
        self._owned = handed
        independent = (x for x in walk(body) if isinstance(x, For) and x.is_independent)
        self._serial = set(walk(body)) - {x for loop in independent for x in walk(loop.body)}
        pointers = pointers_in(walk(body))
        self._aliased = set[Buffer](pointers).union(*map(origins, pointers))
        self._function("body", [], parameters, body, self._block(body))

    @property
    def text(self) -> str:
        return "\n\n".join(self._functions)

    def declaration(self, item: Var | Buffer, qualifier: str = "") -> list[tuple[str, str]]:
        """The type and the name of each C variable that it takes."""
        if isinstance(item, Var):
            return [(type_name(item.dtype), item.key)]
        is_shared = item in self._aliased or (isinstance(item, Input) and item.overlapping)
        pointer = (f"{type_name(item.dtype)} *{'' if is_shared else qualifier}", item.name)
        return [pointer, *[("Block *", f"{item.name}_owner")] * (item in self._owned)]

    def _function(
        self,
        name: str,
        first: list[str],
        parameters: Sequence[Var | Buffer],
        body: Block,
        text: str,
    ) -> None:
        """Parameters are `restrict` where nothing else in the segment can reach their memory."""
        given = (pair for each in parameters for pair in self.declaration(each, "restrict"))
        head = ", ".join(["Call *call", *first, "Word *message", *map(" ".join, given)])
        inside = list(serial_statements(body))
        own = allocated_in(inside) | used_by(inside)
        lines, releases = ["int status = 0; i64 skips = 0;"], []
        sizes = (x for x in parameters if isinstance(x, Var) and x.dtype == INDEX)
        lines += (f"__builtin_assume({each} >= 0);" for each in sizes if each.interval[0] >= 0)
        for item in _by_number(own - set(parameters)):
            kind = type_name(item.dtype)
            if isinstance(item, Var):
                lines.append(f"{kind} {item.key} = 0;")
            elif item in self._on_stack:
                lines.append(f"_Alignas(64) {kind} {item.name}[{max(math.prod(item.shape), 1)}];")
            else:
                lines.append(f"{kind} *{item.name} = 0; Block *{item.name}_owner = 0;")
                releases.append(f"pf_release({item.name}_owner);")
        text = indent("\n".join([*lines, text, "done:", *releases, "return status;"]), "  ")
        self._functions.append(
            f"static __attribute__((noinline)) int {name}({head}) {{\n{text}\n}}"
        )

    def _block(self, block: Block) -> str:
        lines = [getattr(self, f"_{type(each).__name__}")(each) for each in block]
        for position, (let, check) in enumerate(pairwise(block)):
            if isinstance(let, Let) and (found := as_wrapped(let.value)):
                at, (index, extent) = let.variable, found
                if isinstance(check, Check) and check.condition == is_inside(at, extent):
                    # One comparison passes an index that is in range and counts from the start.
                    test = f"pf_unlikely((u64){at} >= (u64){self.print(extent)})"
                    slow = indent("\n".join(lines[position : position + 2]), "  ")
                    first = f"{at} = {self.print(index)};"
                    lines[position : position + 2] = first, f"if ({test}) {{\n{slow}\n}}"
        return "\n".join(filter(None, lines))

    def _nested(self, head: str, block: Block, first: str = "") -> str:
        return f"{head} {{\n{indent(first + self._block(block), '  ')}\n}}"

    def _Let(self, let: Let) -> str:
        return f"{let.variable} = {self.print(let.value)};"

    def _ArrayStore(self, store: ArrayStore) -> str:
        return f"{self.print.element(store.element)} = {self.print(store.value)};"

    def _Accumulate(self, update: Accumulate) -> str:
        total, term, name = update.total, update.term, update.name
        kind = type_name(total.dtype)
        if (name, total.dtype.kind) in (("add", "f"), ("add", "c"), ("multiply", "f")):
            is_product = (name, total.dtype.kind) == ("add", "f") and applies(term, "multiply")
            factors = list(map(self.print, term.operands if is_product else [term]))  # type: ignore[union-attr]
            names = [f"term{n}" for n in range(len(factors))]
            given = ", ".join(f"{a} = {b}" for a, b in zip(names, factors))
            operator = "+=" if name == "add" else "*="
            step = f"{total} {operator} {' * '.join(names)};"
            return f"{{ const {kind} {given}; {{ {_REASSOCIATED} {step} }} }}"
        if total.dtype.kind == "f":
            builtin = {"fmax": "maximumnum", "fmin": "minimumnum"}.get(name, name)
            return f"{total} = __builtin_elementwise_{builtin}({total}, {self.print(term)});"
        return f"{total} = {self.print(Apply(name, total.dtype, [total, term]))};"

    def _Allocate(self, allocation: Allocate) -> str:
        buffer = allocation.buffer
        if buffer in self._on_stack:
            return ""
        size = self._bytes(buffer)
        return self._stop_if(
            f"!({buffer.name} = pf_reallocate(&{buffer.name}_owner, {size}))", "PF_NO_MEMORY"
        )

    def _Release(self, release: Release) -> str:
        owner = f"{release.buffer.name}_owner"
        return "" if release.buffer in self._on_stack else f"pf_release({owner}), {owner} = 0;"

    def _Move(self, move: Move) -> str:
        pairs = [(type_name(a.dtype), a.key, self.print(b)) for a, b in move.values.items()]
        for pointer, window in move.pointers.items():
            pairs.append(("void *", pointer.name, f"&{self.print.element(window.first)}"))
            pairs.append(("Block *", f"{pointer.name}_owner", self._retained(window)))
        if len(pairs) == 1:
            return f"{pairs[0][1]} = {pairs[0][2]};"
        parts = [f"{kind} next{n} = {value};" for n, (kind, _, value) in enumerate(pairs)]
        parts += (f"pf_release({pointer.name}_owner);" for pointer in move.pointers)
        parts += (f"{name} = next{n};" for n, (_, name, _) in enumerate(pairs))
        return f"{{ {' '.join(parts)} }}"

    def _retained(self, window: ArrayDescriptor) -> str:
        return f"pf_retain({window.first.buffer.root.name}_owner)"

    def _If(self, branch: If) -> str:
        test, arms = self.print(branch.condition), [*branch.then, *branch.otherwise]
        is_choice = all(isinstance(x, Move) and not x.pointers and not x.loads for x in arms)
        if is_choice and cost_of_block(arms) <= _CHEAP:
            # Or the compiler turns the select back into a branch, which data would mispredict.
            test = f"__builtin_unpredictable({test})"
            if branch in self._serial and (found := _conditional_update(branch)):
                variable, yes, no = map(self.print, found)
                kind = type_name(found[0].dtype)
                return f"{variable} = pf_late_choice({kind}, {test}, {yes}, {no});"
        text = self._nested(f"if ({test})", branch.then)
        return f"{text} {self._nested('else', branch.otherwise)}" if branch.otherwise else text

    def _Label(self, label: Label) -> str:
        return f"{label.name}:;" if label in self._targets else ""

    def _Jump(self, jump: Jump) -> str:
        return f"goto {jump.label.name};"

    def _stop_if(self, condition: str, status: Any, message: str = "") -> str:
        return f"if (pf_unlikely({condition})) {{ {message}status = {status}; goto done; }}"

    def _poll(self) -> str:
        """Ctrl-C must be able to end a long loop."""
        return self._stop_if("--skips < 0 && (skips = pf_poll(call)) < 0", "PF_RAISED") + "\n"

    def _EndlessLoop(self, loop: EndlessLoop) -> str:
        return self._nested("for (;;)", loop.body, self._poll())

    def _For(self, loop: For) -> str:
        if loop.work is not None:
            return self._shared(loop)
        return self._counted(loop, self.print(loop.start), self.print(loop.stop))

    def _counted(self, loop: For, start: str, stop: str) -> str:
        counter, inner = loop.counter, [x for x in walk(loop.body) if isinstance(x, EndlessLoop)]
        head = f"for (i64 end = ({counter} = {start}, {stop}); {counter} < end; ++{counter})"
        is_plain = consists_of(loop.body, Assignment | If)
        is_short = interval_of(loop.trips)[1] <= _STRIP
        is_indexing = any(counter in element.variables for element in elements_in(loop.body))
        if not (inner or self._is_shared or is_short or is_indexing):
            return self._in_strips(loop, start, stop)
        if is_plain and _only_gathers(loop):
            head = f"#pragma clang loop vectorize(disable)\n{head}"
        elif loop.is_independent and is_plain and _stores_in_steps(loop):
            head = f"#pragma clang loop vectorize(assume_safety)\n{head}"
        is_deep = any(contains(each.body, EndlessLoop) for each in inner)
        is_brief = is_indexing and all(_is_unrolled(each) for each in inner)
        polls = not self._is_shared and (is_deep or (inner and not loop.is_independent))
        polls = polls and not is_brief
        return self._nested(head, loop.body, self._poll() if polls else "")

    def _in_strips(self, loop: For, start: str, stop: str) -> str:
        """No array bounds its length, so it stops for signals now and then."""
        counter = loop.counter
        strip = f"end - {counter} > {_STRIP} ? {counter} + {_STRIP} : end"
        inner = self._nested(
            f"for (i64 pause = {strip}; {counter} < pause; ++{counter})", loop.body
        )
        poll = self._stop_if(f"{counter} < end && pf_poll(call) < 0", "PF_RAISED")
        head = f"for (i64 end = ({counter} = {start}, {stop}); {counter} < end;)"
        return f"{head} {{\n{indent(inner, '  ')}\n  {poll}\n}}"

    def _shared(self, loop: For) -> str:
        shared = _by_number(used_by(list(walk(loop.body))) - private_to(loop))
        name, self._is_shared = f"loop_{len(self._functions)}", True
        plain = For(loop.body, loop.counter, 0, 0, True)
        text = self._counted(plain, "start", "stop")
        self._function(name, ["i64 start", "i64 stop"], shared, [plain], text)
        self._is_shared = False
        fields = [pair for each in shared for pair in self.declaration(each)]
        members = " ".join(f"{kind} {field};" for kind, field in fields)
        arguments, listed = ("".join(f", {owner}{x}" for _, x in fields) for owner in ("s->", ""))
        self._functions.append(
            f"typedef struct {{ Call *call; {members} }} {name}_shared;\n"
            f"static int {name}_chunk(const void *shared, i64 start, i64 stop, Word *message) {{\n"
            f"  const {name}_shared *s = shared;\n"
            f"  return {name}(s->call, start, stop, message{arguments});\n}}"
        )
        ends = f"{self.print(loop.start)}, {self.print(loop.stop)}"
        spans = "".join(f"{{{each.name}, {self._bytes(each)}}}, " for each in loop.saved)
        may_not_end = any(type(each) is EndlessLoop for each in walk(loop.body))
        record = f"{name}_chunk, &({name}_shared){{call{listed}}}, {ends}, work, &pace, "
        record += f"(Span[]){{{spans}{{0}}}}, {int(loop.has_copies)}, {int(may_not_end)}"
        work, count = self.print(loop.work or 0), self.print(loop.trips)
        return (
            f"{{\n  static float pace = 0.2f;\n  const double work = {work};\n"
            f"  status = work < {_LEAST_TIMED_WORK} || {count} < 2\n"
            f"    ? {name}(call, {ends}, message{listed})\n"
            f"    : pf_share(call, &(SharedLoop){{{record}}}, message);\n"
            f"  if (pf_unlikely(status)) goto done;\n}}"
        )

    def _bytes(self, buffer: Buffer) -> str:
        return " * ".join([f"{buffer.dtype.itemsize}.0", *map(self.print, buffer.shape)])

    def _message(self, numbers: Sequence[Expr], arrays: Sequence[ArrayDescriptor] = ()) -> str:
        words: list[tuple[str, Any]] = []
        for value in numbers:
            kind, text = dtype_of(value).kind, self.print(value)
            words.append(("integer", f"PF_{_KINDS[kind]}"))
            parts = [f"__real__ {text}", f"__imag__ {text}"] if kind == "c" else [text]
            words += (("real" if kind in "fc" else "integer", part) for part in parts)
        for window in arrays:
            dtype = window.first.dtype
            words += ("integer", "PF_ARRAY"), ("block", self._retained(window))
            words.append(("pointer", f"&{self.print.element(window.first)}"))
            sizes = (
                dtype.num,
                len(window.shape),
                *window.shape,
                *(dtype.itemsize * n for n in window.strides),
            )
            words += (("integer", self.print(each)) for each in sizes)
        words.append(("integer", "PF_END"))
        self.message_words = max(self.message_words, len(words))
        return "".join(f"message[{n}].{field} = {text}; " for n, (field, text) in enumerate(words))

    def _number(self, ending: StructuredStatement) -> int:
        self.endings.append(ending)
        return len(self.endings)

    def _Check(self, check: Check) -> str:
        condition = f"!{self.print(check.condition)}"
        return self._stop_if(condition, self._number(check), self._message(check.values))

    def _Exit(self, exit: Exit) -> str:
        return (
            f"{self._message(exit.numbers, exit.arrays)}status = {self._number(exit)}; goto done;"
        )

    def _KernelCall(self, call: KernelCall) -> str:
        number, message = self._number(call), self._message(call.numbers, call.arrays)
        return message + self._stop_if(f"pf_launch(call, {number}, message) < 0", "PF_RAISED")

    def _Draw(self, draw: Draw) -> str:
        function = draw.receiver or f"pf_draw_{type_name(draw.variable.dtype)}"
        return f"{draw.variable} = {function}({', '.join(map(self.print, draw.numbers))});"

    def _Append(self, append: Append) -> str:
        message = self._message([self._number(append), *append.numbers], append.arrays)
        return message + self._stop_if("!pf_log(call, message)", "PF_NO_MEMORY")

    def _Clobber(self, clobber: Clobber) -> str:
        return ""

    def _KernelLaunch(self, launch: KernelLaunch) -> str:
        number, message = self._number(launch), self._message(launch.numbers, launch.arrays)
        asked = f"({{ {message}status = pf_launch(call, {number}, message); }})"
        body = self._nested(f"if (!{self.print(launch.condition)} || !{asked})", launch.body)
        return f"{body} else if (status < 0) goto done;"


def _is_small(buffer: Buffer) -> bool:
    is_fixed = all(isinstance(extent, int) for extent in buffer.shape)
    return is_fixed and 0 <= math.prod(buffer.shape) * buffer.dtype.itemsize <= _MOST_STACK_BYTES  # type: ignore[operator]
