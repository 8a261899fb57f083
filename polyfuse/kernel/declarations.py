"""A new kernel's arguments and temporaries: the declared and the implied."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import loopy as lp
import numpy as np
import pymbolic.primitives as p
from loopy.kernel.array import FixedStrideArrayDimTag

from polyfuse.errors import KernelError, unknown_name
from polyfuse.kernel import regions
from polyfuse.kernel.draft import Draft
from polyfuse.kernel.expressions import free_names, is_reference, name_of, walk
from polyfuse.kernel.functions import ARITIES, CONSTANTS
from polyfuse.kernel.instructions import expressions_of, read_names, written_names
from polyfuse.kernel.kernel import Kernel
from polyfuse.kernel.shapes import has_shape, infer_shapes, with_shape


class Declarations:
    """Reads `kernel_data`, and takes the options about variables out of `options`."""

    def __init__(
        self, kernel_data: Any, options: dict[str, Any], in_text: Mapping[str, Any]
    ) -> None:
        self.temporaries = dict(options.pop("temporary_variables", None) or {})
        self._order = "F" if options.pop("default_order", "C") in ("f", "F") else "C"
        self._args: dict[str, Any] = {}
        self._guess = False
        if not isinstance(kernel_data, Iterable):
            raise KernelError(f"Give the declarations as a list, not as {kernel_data!r}.")
        for entry in kernel_data.split(",") if isinstance(kernel_data, str) else kernel_data:
            if entry is ... or (isinstance(entry, str) and entry.strip() == "..."):
                self._guess = True
                continue
            if not isinstance(entry, str | lp.KernelArgument | lp.TemporaryVariable):
                raise KernelError(f"{entry!r} is not a declaration, such as lp.GlobalArg(...).")
            for name in filter(None, map(str.strip, getattr(entry, "name", entry).split(","))):
                if name in self.names:
                    raise KernelError(f"{name!r} is declared twice.")
                table = self.temporaries if isinstance(entry, lp.TemporaryVariable) else self._args
                table[name] = None if isinstance(entry, str) else entry.copy(name=name)
        for name, dtype in in_text.items():
            if name in self.names:
                raise KernelError(f"{name!r} is declared both with `<>` and in the argument list.")
            try:
                self.temporaries[name] = lp.TemporaryVariable(name, dtype and np.dtype(dtype))
            except TypeError as error:
                raise KernelError(f"`<{dtype}> {name}` names an unknown type.") from error

    @property
    def names(self) -> set[str]:
        return {*self._args, *self.temporaries}

    def complete(self, draft: Draft, sizes: Collection[str]) -> Kernel:
        """Build the draft, with a declaration and a shape for every variable that it uses."""
        instructions = [item.insn for item in draft.items]
        nodes = [n for insn in instructions for n in walk(expressions_of(insn, draft.rules))]
        _check_calls(nodes)
        written = set().union(*map(written_names, instructions))
        indexed = {name_of(n) for n in nodes if is_reference(n) and not isinstance(n, p.Variable)}
        read = set().union(*(read_names(insn, draft.rules) for insn in instructions))
        sizes = {*sizes, *draft.base.entry.assumptions.get_var_names(regions.PARAM)}
        for array in (*self._args.values(), *self.temporaries.values()):
            if isinstance(getattr(array, "shape", None), tuple):
                sizes |= free_names((array.shape, _strides(array)))
        for name in sorted((written | indexed | self.names) & set(draft.loop_order)):
            raise KernelError(f"{name!r} is an iname, so it can't also be a variable.")
        for name in sorted((written | indexed) & sizes - self.temporaries.keys()):
            raise KernelError(
                f"{name!r} is a size, so it can't be written or indexed. A loop bound that is "
                f"computed must be a scalar temporary: `<> {name} = ...`."
            )

        implied = (written | indexed | sizes | read - CONSTANTS.keys()) - self.names
        implied = implied.difference(draft.loop_order)
        for name in () if self._guess else sorted(implied - sizes):
            known = unknown_name("argument or temporary", name, self.names)
            raise KernelError(f"{known} End the argument list with ... to infer the rest.")
        for name, arg in {**self._args, **dict.fromkeys(sorted(implied))}.items():
            if arg is None:
                is_array = name in written | indexed
                arg = lp.GlobalArg(name, shape=lp.auto) if is_array else lp.ValueArg(name)
                arg = arg.copy(order=self._order) if is_array else arg
            if isinstance(arg, lp.ValueArg):
                _check_scalar(arg, written | indexed, sizes)
            else:
                arg = as_plain_array(arg)
                is_input = name in read or name not in written
                arg = arg.copy(
                    is_output=name in written,
                    is_input=is_input if arg.is_input is None else arg.is_input,
                )
            draft.args.append(arg)
        for name in sorted(read & self.temporaries.keys() - written):
            if self.temporaries[name].initializer is None:
                raise KernelError(f"The temporary {name!r} is read, but nothing writes it.")
        draft.temporaries = {name: as_plain_array(tv) for name, tv in self.temporaries.items()}
        return with_inferred_shapes(draft.build())


def _check_calls(nodes: list[Any]) -> None:
    for node in nodes:
        if isinstance(node, p.Slice | p.Wildcard | p.CallWithKwargs):
            raise KernelError(f"`{node}` is not allowed: index with inames, and call by position.")
        arity = ARITIES.get(name_of(node)) if isinstance(node, p.Call) else None
        if arity is not None and arity != len(node.parameters):
            raise KernelError(f"In `{node}`: {name_of(node)} takes {arity} argument(s).")


def _check_scalar(arg: Any, arrays: Collection[str], sizes: Collection[str]) -> None:
    if arg.name in arrays:
        raise KernelError(f"{arg.name!r} is a ValueArg, so it can't be written or indexed.")
    if arg.name in sizes and arg.dtype is not None and not arg.dtype.is_integral():
        raise KernelError(f"{arg.name!r} is a size, so its type can't be {arg.dtype.numpy_dtype}.")


def _strides(array: Any) -> tuple[Any, ...]:
    strides = (getattr(tag, "stride", lp.auto) for tag in array.dim_tags or ())
    return tuple(stride for stride in strides if stride is not lp.auto)


def as_plain_array(array: Any) -> Any:
    """An array in ordinary memory, with fixed strides and no offset.

    Calls adapt to any offset and strides by themselves, so loopy's ways to ask are dropped.
    """
    if not isinstance(array, lp.ArrayArg | lp.TemporaryVariable):
        array = lp.GlobalArg(array.name, array.dtype, array.shape)
    if array.offset is lp.auto or isinstance(array.offset, str):
        array = array.copy(offset=0)
    is_fixed = all(isinstance(tag, FixedStrideArrayDimTag) for tag in array.dim_tags or ())
    if has_shape(array) and not (is_fixed and len(_strides(array)) == len(array.shape)):
        array = with_shape(array, array.shape)
    return array


def with_inferred_shapes(kernel: Kernel) -> Kernel:
    entry, added = kernel.entry, []
    fresh_name = entry.get_var_name_generator()

    def new_size(name: str) -> str:
        added.append(lp.ValueArg(fresh_name(name)))
        return added[-1].name

    shapes = infer_shapes(kernel.nest, new_size)

    def shaped(array: Any) -> Any:
        return with_shape(array, shapes[array.name]) if array.name in shapes else array

    temporaries = {name: shaped(tv) for name, tv in entry.temporary_variables.items()}
    args = [*map(shaped, entry.args), *added]
    return kernel.with_entry(entry.copy(args=args, temporary_variables=temporaries))
