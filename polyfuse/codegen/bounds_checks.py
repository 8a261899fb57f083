"""Bounds checks: at an access, or before a loop for all of its iterations."""

from __future__ import annotations

import numpy as np

from polyfuse.analysis import bounds
from polyfuse.analysis.types.promotion import BOOL
from polyfuse.codegen import ranges
from polyfuse.codegen.library import macros
from polyfuse.codegen.module import Module
from polyfuse.codegen.printer import infix, text, word
from polyfuse.codegen.ranges import Range
from polyfuse.codegen.scope import Scope
from polyfuse.codegen.targets.renderer import DType, Renderer
from polyfuse.codegen.values import INT, Value
from polyfuse.ir import regions
from polyfuse.ir.expressions import call, indices, name_of
from polyfuse.ir.nest import Loop
from polyfuse.ir.regions import Region

STATUS = ".status"
"""How `Module.used` names the buffer in which a failed check leaves its number."""
_FEW_LANES = 4


def is_inside(
    module: Module, index: Value, extent: Value, mask: Value | None, message: str
) -> Value:
    """Where an index is in range. If it is not, the call raises an error with the message."""
    ops, helpers, width = module.ops, module.helpers, index.width
    number = module.checks.setdefault(message, len(module.checks) + 1)
    module.used.add(STATUS)
    arguments = [index.code, extent.code, word(module.names.own("status")), word(str(number))]
    is_scalar = width == 1 or (mask is None and helpers.on_cpu and width <= _FEW_LANES)
    function = (_check_of_all if is_scalar else _check_of_each)(module, index.dtype, width)
    if not is_scalar:
        arguments.append(ops.code_in(mask or ops.constant(True), BOOL.dtype, width))
    passed = call(function, *arguments)
    if module.may_leave_early:
        helpers.require(macros.LEAVE_ON_FAILURE)
        if is_scalar:
            passed = call("pf_or_leave", passed)
        else:
            any_lane = helpers.fold("|", ops.mask_dtype, width)
            names = (function, any_lane, ops.type_name(BOOL.dtype, width))
            passed = call("pf_all_or_leave", *map(word, names), *arguments)
    return Value(passed, BOOL, BOOL.dtype, 1 if is_scalar else width)


def _parameters(renderer: Renderer, index: str) -> list[str]:
    status = f"{renderer.pointer('global', INT)}status"
    return [f"{index} index", f"{renderer.long} length", status, "int number"]


def _check_of_all(module: Module, dtype: DType, width: int) -> str:
    """The function with one answer for all lanes, which a gather takes apart anyway."""
    renderer = module.renderer
    own, wide = renderer.type_name(dtype, width), renderer.type_name(np.dtype(np.uint64))
    lanes = [renderer.lane("index", n) for n in range(width)] if width > 1 else ["index"]
    # One unsigned comparison tests both ends.
    test = " & ".join(f"(({wide}){x} < ({wide})(length < 0 ? 0 : length))" for x in lanes)
    body = f"if ({test})\n  return 1;\n*status = number;\nreturn 0;"
    return module.helpers.define(f"pf_is_inside_{own}", "int", _parameters(renderer, own), body)


def _check_of_each(module: Module, dtype: DType, width: int) -> str:
    """The function that narrows a mask to the lanes that are in range."""
    ops, renderer = module.ops, module.renderer
    own, lane = renderer.type_name(dtype, width), renderer.type_name(dtype)
    mask = ops.type_name(BOOL.dtype, width)
    longest = text(renderer.literal(np.iinfo(dtype).max, dtype))
    test = infix(word(f"index >= ({lane})0"), "&&", word("index < end"))
    body = (
        f"const {lane} end = length < 0 ? 0 : length < {longest} ? length : {longest};\n"
        f"const {mask} inside = {text(ops.truth(test, dtype, width).code)};\n"
        f"if ({module.helpers.fold('|', ops.mask_dtype, width)}(mask & ~inside))\n"
        "  *status = number;\n"
        "return mask & inside;"
    )
    parameters = [*_parameters(renderer, own), f"{mask} mask"]
    return module.helpers.define(f"pf_is_inside_{own}_if_{mask}", mask, parameters, body)


def all_inside(module: Module, loop: Loop, span: Range, scope: Scope) -> Region | None:
    """A condition, known before the loop, that settles some of its checks. None if none does.

    Over the row `lo <= j < hi` of a sparse matrix, that for `val[j]` is `0 <= lo and hi <= len`.
    """
    if not module.signature.check_bounds or any(s.barrier for s in loop.statements):
        return None
    nest, running = module.nest, scope.context.intersect(span.region)
    unsettled, wanted = ranges.set_inside(loop) - {loop.iname}, []
    for statement in loop.statements:
        for reference, axes in module.bounds.checked(statement).items():
            shape = bounds.extents(reference, module.array(name_of(reference)).shape)
            for axis in sorted(axes):
                holds = bounds.known_inside(indices(reference)[axis], shape[axis], nest.integers)
                if holds is not None and unsettled.isdisjoint(regions.names_in(holds)):
                    wanted.append(holds)
    safe = regions.EVERYWHERE
    starts = regions.without(running, [loop.iname])
    for holds in wanted:
        outside = running.subtract(holds).subtract(module.bounds.refused)
        both = safe.subtract(regions.without(outside, [loop.iname]))
        # An access that only its own condition keeps in range would fail the test every time.
        if not both.is_disjoint(starts):
            safe = both.coalesce()
    safe = safe.gist(starts)
    return None if scope.context.is_subset(safe) else safe
