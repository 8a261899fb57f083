"""The C loops that move a vector body along its range."""

from __future__ import annotations

import cgen

from polyfuse.analysis.types.promotion import BOOL
from polyfuse.codegen.assignments import Code
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import term, text, word
from polyfuse.codegen.values import Value
from polyfuse.target import LINE_BYTES

FEWEST_STREAMED_LINES = 8


class VectorSteps:
    """Each loop starts from the first iteration that has not run."""

    def __init__(self, module: Module, iname: Value, stop: Value, width: int) -> None:
        self._ops, self._width, self._stop = module.ops, width, term(stop.code)
        self._name, self._renderer = text(iname.code), module.renderer
        self._type, self._own = self._renderer.type_name(iname.dtype), module.names.own
        self._declared = f"const {self._type} {self._name}"
        self.streams = self._own("streams")
        self.end = self._own("end")
        self.next, self.copy = map(module.names.own, (f"{self._name}_next", "copy"))
        self.new_lanes = Value(word(module.names.own("new_lanes")), BOOL, BOOL.dtype, width)

    def has_left(self, count: int, stop: str | None = None) -> str:
        return f"{self.next} + {count} <= {stop or self._stop}"

    def _whole(self, step: int, body: Code, stop: str | None = None) -> cgen.Generable:
        return cgen.For("", self.has_left(step, stop), f"{self.next} += {step}", cgen.Block(body))

    def single(self, body: Code, *, has_accumulators: bool) -> cgen.Generable:
        copy = [cgen.Assign(f"const int {self.copy}", "0")] * has_accumulators
        return self._whole(self._width, [*copy, cgen.Assign(self._declared, self.next), *body])

    def unrolled(self, body: Code, copies: int, stop: str | None = None) -> cgen.Generable:
        start = cgen.Assign(self._declared, f"{self.next} + {self.copy} * {self._width}")
        head = (f"int {self.copy} = 0", f"{self.copy} < {copies}", f"++{self.copy}")
        each = cgen.For(*head, cgen.Block([start, *body]))
        return self._whole(copies * self._width, [cgen.Line(self._renderer.unroll()), each], stop)

    def looking_ahead(self, start: Code, body: Code, copies: int) -> cgen.Generable:
        """As `unrolled`, for a body that needs a whole vector to follow it."""
        return cgen.Block([*start, self.unrolled(body, copies, f"{self._stop} - {self._width}")])

    def wide(self, body: Code, width: int, stop: str | None = None) -> cgen.Generable:
        return self._whole(width, [cgen.Assign(self._declared, self.next), *body], stop)

    def overlapping(self, body: Code, stop: str | None = None) -> cgen.Generable:
        """The last vector moves back to fit, and so repeats some iterations."""
        stop = stop or self._stop
        last = f"{stop} - {self._width}"
        back = cgen.Assign(self.next, f"{self.next} < {last} ? {self.next} : {last}")
        whole = self.wide(body, self._width, stop)
        return cgen.While(f"{self.next} < {stop}", cgen.Block([back, whole]))

    def streaming(
        self, body: Code, lines: Code, line: int, is_large: str, pointers: list[str]
    ) -> Code:
        """Whole cache lines of the outputs at `pointers` go to `lines`, and the ends to `body`.

        `lines` is a loop that stops at `self.end`. No line gets both kinds of store, which would
        be slow.
        """
        at, stop, width, streams = self.next, self._stop, self._width, self.streams
        end, part, first = self.end, self._own("part"), pointers[0]
        size = LINE_BYTES // line
        tests = [is_large, f"{stop} - {at} >= {FEWEST_STREAMED_LINES * line}"]
        tests += [f"{first} % {size} == 0"]
        tests += [f"({other} - {first}) % {LINE_BYTES} == 0" for other in pointers[1:]]
        parts = [
            self.overlapping(body, end),
            cgen.If(part, cgen.Statement("break")),
            cgen.Assign(end, f"{streams} && ({stop} - {at}) % {line} ? {stop} - {width} : {stop}"),
            *lines,
            cgen.Assign(end, stop),
        ]
        # An ordinary store that waited for its line would hold up all the stores behind it.
        length, half = f"({stop} - {at}) * {size}", LINE_BYTES // 2
        ends = [f"pf_prefetch({x} + {length} {sign} {half})" for x in pointers for sign in "-+"]
        is_ragged = f"{streams} && ({first} | {length}) % {LINE_BYTES}"
        return [
            cgen.Assign(f"const int {streams}", " && ".join(tests)),
            cgen.If(is_ragged, cgen.Block(list(map(cgen.Statement, ends)))),
            cgen.Assign(f"{self._type} {end}", f"{streams} ? -{first} / {size} % {line} : 0"),
            cgen.Statement(f"{end} += {at} + ({end} && {end} < {width} ? {line} : 0)"),
            cgen.For(f"int {part} = 0", "", f"++{part}", cgen.Block(parts)),
        ]

    def last(self, body: Code) -> cgen.Generable:
        """A vector that ends with the loop, in which the lanes that have run are masked off."""
        mask = self._ops.type_name(BOOL.dtype, self._width)
        vector = self._renderer.constructor(self._ops.mask_dtype, self._width)
        numbers = f"{vector}({', '.join(map(str, range(self._width)))})"
        done = f"({self._renderer.type_name(self._ops.mask_dtype)})({self.next} - {self._name})"
        code = [
            cgen.Assign(self._declared, f"{self._stop} - {self._width}"),
            cgen.Assign(f"const {mask} {text(self.new_lanes.code)}", f"{numbers} >= {done}"),
            *body,
            cgen.Assign(self.next, self._stop),
        ]
        return cgen.If(f"{self.next} < {self._stop}", cgen.Block(code))
