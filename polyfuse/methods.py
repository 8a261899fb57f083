"""The methods of `Kernel` that need the packages below `ir`, which must not import those.

Programs and jitted functions get their views in the same way.
"""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from polyfuse.errors import KernelError, unknown_name
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_api.execution import Executor
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.loopy_io.to_loopy import to_loopy
from polyfuse.program.program import Program
from polyfuse.tracing.function import TracedFunction


def _to_loopy(self: Kernel) -> Any:
    """An ordinary loopy translation unit that runs in this kernel's order."""
    return to_loopy(self)


def executor(self: Kernel, context: Any = None, *, entrypoint: str | None = None) -> Executor:
    """As in loopy: `event, (out,) = kernel.executor(context)(queue, a=a)`."""
    return Executor(self, entrypoint)


def __call__(self: Kernel, *queue: Any, entrypoint: str | None = None, **arguments: Any) -> Any:
    if "_executor" not in vars(self) or entrypoint not in (None, self.name):
        vars(self)["_executor"] = Executor(self, entrypoint)
    return vars(self)["_executor"](*queue, **arguments)


def __getitem__(self: Kernel, name: str) -> Any:
    if name != self.name:
        raise KernelError(f"{unknown_name('kernel', name, [self.name])} Callees are inlined.")
    return to_loopy(self)[name]


def with_kernel(self: Kernel, kernel: Any) -> Kernel:
    """Take an edited `default_entrypoint` as a new kernel, which has no steps."""
    return kernel if isinstance(kernel, Kernel) else as_kernel(to_loopy(self).with_kernel(kernel))


def with_entrypoints(self: Kernel, entrypoints: Any) -> Any:
    """As in loopy. The result is loopy's translation unit."""
    return to_loopy(self).with_entrypoints(entrypoints)


def copy(self: Kernel, *, target: Any = None) -> Kernel:
    """The kernel with another of loopy's targets."""
    unit = self.unit.copy(target=target or self.unit.target)
    return Kernel(unit, self.loop_order, self.steps, self.notes)


def _view_of(subject: Any) -> Any:
    """The views are loaded when something is first shown."""
    from polyfuse.display.kernel_view import KernelView
    from polyfuse.display.programs.explanation import explain

    return KernelView(subject) if isinstance(subject, Kernel) else explain(subject)


def _repr_html_(self: Any) -> str:
    return _view_of(self)._repr_html_()


def _repr_pretty_(self: Kernel, printer: Any, cycle: bool) -> None:
    # Inside a list or a dict, the short form reads better.
    printer.text(str(_view_of(self)) if len(printer.stack) == 1 else repr(self))


def _exported(path: str) -> property:
    return property(lambda kernel: attrgetter(path)(to_loopy(kernel)))


_AS_IN_LOOPY = (executor, __call__, __getitem__, with_kernel, with_entrypoints, copy)
for _method in (*_AS_IN_LOOPY, _repr_html_, _repr_pretty_):
    setattr(Kernel, _method.__name__, _method)
setattr(Kernel, "to_loopy", _to_loopy)  # noqa: B010
for _kind in (Program, TracedFunction):
    setattr(_kind, "_repr_html_", _repr_html_)  # noqa: B010
for _name in ("default_entrypoint", "callables_table"):
    setattr(Kernel, _name, _exported(_name))
# A transform that was given a `LoopKernel` has returned this in its place.
_OF_THE_ENTRYPOINT = """all_inames all_params all_variable_names arg_dict args assumptions domains
    get_iname_bounds get_read_variables get_written_variables id_to_insn iname_tags
    iname_tags_of_type index_dtype insn_inames instructions options outer_params substitutions
    temporary_variables"""
for _name in _OF_THE_ENTRYPOINT.split():
    setattr(Kernel, _name, _exported(f"default_entrypoint.{_name}"))
for _name in ("entrypoints", "target", "state"):
    setattr(Kernel, _name, property(attrgetter(f"unit.{_name}")))
