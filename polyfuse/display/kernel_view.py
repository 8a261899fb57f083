"""A kernel as its arguments, its loop nest, its steps and its source."""

from __future__ import annotations

import re
from collections.abc import Iterable
from textwrap import indent
from typing import Any

import numpy as np

from polyfuse.adapter import AddressSpace, TemporaryVariable, auto
from polyfuse.analysis.inputs import assumed_dtypes
from polyfuse.analysis.sizes import evaluate_shape
from polyfuse.autoschedule import autoschedule
from polyfuse.codegen.interface import Signature
from polyfuse.display.markup import Html, HtmlView, element, folded, highlighted, join, note, table
from polyfuse.errors import PolyfuseError
from polyfuse.export.standalone import target_for
from polyfuse.ir import regions, tags
from polyfuse.ir.expressions import Expr, free_names, simplify_index
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.listing import show
from polyfuse.ir.steps import Step
from polyfuse.ir.variables import declared_dtype
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.runtime.layouts import dense_strides
from polyfuse.runtime.variants import schedule_and_generate
from polyfuse.target import NAMED_TARGETS, Target

_EVIDENCE_STYLES = {"proved": "good", "tested": "doubtful", "asserted": "bad"}
_TAG_MEANINGS = {
    "g": "Over groups",
    "l": "Over work-items",
    "vec": "In vector lanes",
    "unr": "Unrolled",
    "unr_hint": "Unrolled by the compiler",
    "ilp": "Moved innermost",
}
_DEVICE_FUNCTION = re.compile(r'^(__kernel|extern "C")', re.MULTILINE)
# Generating code for more would keep the user waiting for a view that they may not open.
_MAX_STATEMENTS_WITH_SOURCE = 200


class KernelView(HtmlView):
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def content(self) -> Html:
        kernel = self._kernel
        arguments = ", ".join(declaration(argument) for argument in kernel.entry.args)
        parts: list[object] = [element("code", element("b", kernel.name), f"({arguments})")]
        parts += [nest_html(kernel), steps_html(kernel.steps)]
        if kernel.notes:
            parts.append(folded("Rules", element("pre", "\n".join(kernel.notes))))
        return join([*parts, Source(kernel).html()])

    def __str__(self) -> str:
        kernel = self._kernel
        steps = f"\nSteps:\n{indent(str(kernel.steps), '  ')}" if kernel.steps else ""
        return f"{outline(kernel)}{steps}"


def kernel_of(subject: Any) -> Kernel:
    """A kernel itself, or that of `compile` as it is, or that of `jit` after the rules."""
    if not isinstance(subject, CompiledKernel):
        return as_kernel(subject)
    return autoschedule(subject.kernel, subject.device) if subject.is_jitted else subject.kernel


def declaration(variable: Any) -> str:
    """Like `a: float32[n, m]`, with as much as the kernel declares."""
    dtype, shape = declared_dtype(variable), getattr(variable, "shape", None)
    text = variable.name if dtype is None else f"{variable.name}: {dtype}"
    if shape and isinstance(shape, tuple):
        text += f"[{', '.join(map(_extent, shape))}]"
    return text


def outline(kernel: Kernel) -> str:
    """The loop nest, under everything else that a step can change."""
    entry = kernel.entry
    lines = [f"def {kernel.name}({', '.join(map(declaration, entry.args))}):"]
    if (assumed := regions.to_condition(kernel.nest.assumptions)) is not True:
        lines.append(f"assert {show(assumed)}")
    for variable in (*entry.args, *entry.temporary_variables.values()):
        remarks = _remarks(variable)
        if remarks or (variable.name in entry.temporary_variables and variable.shape):
            lines.append(declaration(variable) + (f"  # {', '.join(remarks)}" if remarks else ""))
    return "\n    ".join([*lines, *str(kernel).splitlines()])


def _remarks(variable: Any) -> list[str]:
    remarks = []
    if isinstance(variable, TemporaryVariable) and variable.address_space is not auto:
        remarks.append(AddressSpace(variable.address_space).name.lower())
    axes = getattr(variable, "dim_tags", None) or ()
    strides = tuple(getattr(axis, "stride", None) for axis in axes)
    if strides and not _is_dense(variable.shape, strides):
        remarks.append(f"strides {', '.join(map(_extent, strides))}")
    return remarks


def _is_dense(shape: Any, strides: tuple[Expr, ...]) -> bool:
    """Whether the strides are those of C order, however they are spelled. Unknown ones pass."""
    if not isinstance(shape, tuple) or any(x is None or x is auto for x in (*shape, *strides)):
        return True
    sizes = {name: 1009 + 30 * n for n, name in enumerate(sorted(free_names((shape, strides))))}
    return evaluate_shape(strides, sizes) == dense_strides(evaluate_shape(shape, sizes))


def _extent(expr: Expr) -> str:
    return "?" if expr is None else show(simplify_index(expr))


def nest_html(kernel: Kernel) -> Html:
    # On a long line, the tag itself may be out of sight.
    loops: dict[str, list[str]] = {}
    for iname, tag in kernel.nest.tags.items():
        if tag is not None:
            loops.setdefault(_TAG_MEANINGS[tag.partition(".")[0]], []).append(iname)
    legend = " ".join(f"{meaning}: {', '.join(inames)}." for meaning, inames in loops.items())
    listing = element("pre", highlighted(str(kernel), "python"), style="nest")
    return join([listing, note(legend)])


def steps_html(steps: Iterable[Step], first: int = 1) -> Html:
    rows = [
        (
            number,
            element("code", highlighted(step.call, "python")),
            element("span", step.evidence, style=f"badge {_EVIDENCE_STYLES[step.evidence]}"),
        )
        for number, step in enumerate(steps, first)
    ]
    return table((), rows, numbers=[0]) if rows else Html()


class Source:
    """A kernel's code, or the reason why there is none. It needs no device and no dtypes."""

    def __init__(self, kernel: Kernel, target: Target | None = None) -> None:
        self._helpers, self.functions, self._remarks = "", "", list[str]()
        self._title = "CUDA" if target and target.language == "cuda" else "OpenCL"
        if target is None:
            # Of the typical GPUs, the CUDA one allows the most.
            is_for_gpu = any(map(tags.is_local, kernel.nest.tags.values()))
            target = target_for("opencl", NAMED_TARGETS["cuda" if is_for_gpu else "cpu"])
            self._title += f" for a typical {target.kind.upper()}"
        if len(kernel.nest.statements) > _MAX_STATEMENTS_WITH_SOURCE:
            self._remarks.append("The kernel is large. pf.generate_code gives its source.")
            return
        try:
            dtypes = assumed_dtypes(kernel.nest, np.float32)
            _, generated = schedule_and_generate(kernel, Signature(dtypes), target)
        except PolyfuseError as error:
            self._remarks.append(f"There is no source yet. {error}")
            return
        first = _DEVICE_FUNCTION.search(generated.source)
        start = first.start() if first else 0
        self._helpers, self.functions = generated.source[:start], generated.source[start:]
        self._remarks += generated.notes
        if dtypes:
            self._title += f", with {', '.join(f'{n} as {dtype}' for n, dtype in dtypes.items())}"

    def html(self, *, is_folded: bool = True) -> Html:
        parts = list(map(note, self._remarks))
        if self.functions:
            helpers, functions = (
                element("pre", highlighted(text, "c")) for text in (self._helpers, self.functions)
            )
            code = join([folded("Its helpers", helpers) if self._helpers else "", functions])
            parts += [folded(self._title, code)] if is_folded else [note(self._title), code]
        return join(parts)
