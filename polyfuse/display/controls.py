"""`interact`: controls for a recipe's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polyfuse.errors import ArgumentError
from polyfuse.extras import require
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.program.compiled import CompiledKernel
from polyfuse.transform.recipes import Recipe


def interact(
    kernel: Any, recipe: Any, parameters: Mapping[str, Any] | None = None, device: Any = None
) -> Any:
    """A widget with a control for each of the recipe's parameters.

    Each change applies the recipe, and shows the verdict, the code and the time. `parameters` is
    as for `profile`. The widget's `.values` are the current ones, and its `.kernel` is their
    result, or None if they were refused.
    """
    if not isinstance(recipe, Recipe):
        raise ArgumentError(
            f"{recipe!r} is not a recipe. Put @pf.recipe(name=[values, ...]) on a function."
        )
    require("ipywidgets", extra="notebook", purpose="pf.interact")
    from polyfuse.display.panel import Panel

    if isinstance(kernel, CompiledKernel):
        kernel, device = kernel.kernel, kernel.device if device is None else device
    return Panel(as_kernel(kernel), recipe, parameters, device)
