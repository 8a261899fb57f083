"""A new kernel's arguments and temporaries: the declared and the implied."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pymbolic.primitives as p
from pytools.tag import UniqueTag, tag_dataclass

from polyfuse.adapter import (
    ArrayArg,
    ConstantArg,
    GlobalArg,
    ImageArg,
    KernelArgument,
    TemporaryVariable,
    ValueArg,
    auto,
    to_loopy_type,
)
from polyfuse.adapter.domains import assumptions_of, with_sets
from polyfuse.adapter.layouts import (
    ArrayBase,
    ComputedStrideArrayDimTag,
    FixedStrideArrayDimTag,
    convert_computed_to_fixed_dim_tags,
)
from polyfuse.errors import KernelError, unknown_name
from polyfuse.frontend.array_layouts import (
    with_declared_layouts,
    with_indices_of,
    with_separate_arrays,
)
from polyfuse.frontend.loopy_fields import check_fields
from polyfuse.frontend.parser import parse_expression
from polyfuse.frontend.scalarization import scalarized
from polyfuse.frontend.shapes import infer_shapes
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft
from polyfuse.ir.dtypes import as_dtype
from polyfuse.ir.expressions import Expr, free_names, indices, is_reference, name_of, walk
from polyfuse.ir.functions import ARITIES, CONSTANTS
from polyfuse.ir.instructions import expressions_of, read_names, written_names
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.type_tags import DefaultsTo, OpenShape
from polyfuse.ir.variables import has_shape, map_variables, tagged, with_shape, with_variable_tags


@tag_dataclass
class Required(UniqueTag):
    """The scalar is never solved from a shape."""

    near_names: tuple[str, ...]


class Declarations:
    """Reads `kernel_data`, and takes the options about variables out of `options`."""

    def __init__(
        self, kernel_data: Any, options: dict[str, Any], in_text: Mapping[str, Any]
    ) -> None:
        self.temporaries = dict(options.pop("temporary_variables", None) or {})
        order = options.pop("default_order", "C")
        if order not in ("C", "c", "F", "f", auto, None):
            raise KernelError(unknown_name("default_order", order, "CF"))
        self._order = "F" if order in ("f", "F") else "C"
        self._args: dict[str, Any] = {}
        self._guess = False
        if not isinstance(kernel_data, Iterable):
            raise KernelError(f"Give the declarations as a list, not as {kernel_data!r}.")
        for entry in kernel_data.split(",") if isinstance(kernel_data, str) else kernel_data:
            if entry is ... or (isinstance(entry, str) and entry.strip() == "..."):
                self._guess = True
                continue
            if not isinstance(entry, str | KernelArgument | TemporaryVariable):
                raise KernelError(f"{entry!r} is not a declaration, such as lp.GlobalArg(...).")
            for name in filter(None, map(str.strip, getattr(entry, "name", entry).split(","))):
                if name in self.names:
                    raise KernelError(f"{name!r} is declared twice.")
                table = self.temporaries if isinstance(entry, TemporaryVariable) else self._args
                table[name] = None if isinstance(entry, str) else entry.copy(name=name)
        for name, dtype in in_text.items():
            if name in self.names:
                raise KernelError(f"{name!r} is declared both with `<>` and in the argument list.")
            try:
                self.temporaries[name] = TemporaryVariable(name, dtype and as_dtype(dtype))
            except TypeError as error:
                raise KernelError(f"`<{dtype}> {name}` names an unknown type.") from error

    @property
    def names(self) -> set[str]:
        return {*self._args, *self.temporaries}

    @property
    def variables(self) -> dict[str, Any]:
        """The declarations so far, with their strides."""
        declared = {name: each for name, each in (self._args | self.temporaries).items() if each}
        return {
            name: as_plain_array(self._in_default_order(each))
            if isinstance(each, ArrayBase)
            else each
            for name, each in declared.items()
        }

    @property
    def layout_names(self) -> set[str]:
        """The sizes in the declared shapes, strides and offsets."""
        return set().union(*map(layout_names, (*self._args.values(), *self.temporaries.values())))

    def _in_default_order(self, array: Any) -> Any:
        is_open = isinstance(array, ArrayArg) and array.order is auto
        return array.copy(order=self._order) if is_open else array

    def complete(self, draft: Draft, sizes: Collection[str]) -> Kernel:
        """Build the draft, with a declaration and a shape for every variable that it uses."""
        instructions = [item.insn for item in draft.items]
        nodes = [n for insn in instructions for n in walk(expressions_of(insn, draft.rules))]
        _check_calls(nodes)
        written = set().union(*map(written_names, instructions))
        indexed = {name_of(n) for n in nodes if is_reference(n) and not isinstance(n, p.Variable)}
        read = set().union(*(read_names(insn, draft.rules) for insn in instructions))
        check_fields(draft.base.entry)
        sizes = {*sizes, *assumptions_of(draft.base.entry).get_var_names(regions.PARAM)}
        sizes |= self.layout_names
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
                arg = GlobalArg(name, shape=auto) if is_array else ValueArg(name)
                arg = arg.copy(order=self._order) if is_array else arg
            if isinstance(arg, ValueArg):
                _check_scalar(arg, written | indexed, sizes)
            else:
                arg = as_plain_array(self._in_default_order(arg))
                is_output = name in written or (name not in read and arg.is_output is True)
                is_input = name in read or not is_output
                arg = arg.copy(
                    is_output=is_output,
                    is_input=is_input if arg.is_input is None or not is_output else arg.is_input,
                )
            draft.args.append(arg)
        for name in sorted(read & self.temporaries.keys() - written):
            if self.temporaries[name].initializer is None:
                raise KernelError(f"The temporary {name!r} is read, but nothing writes it.")
        draft.temporaries = {name: as_plain_array(tv) for name, tv in self.temporaries.items()}
        draft.args = with_offset_arguments(draft.args)
        kernel = draft.build()
        kernel = kernel.with_entry(with_assumed_sizes(kernel.entry))
        kernel = with_inferred_shapes(Kernel(scalarized(kernel.unit), kernel.loop_order))
        kernel = with_separate_arrays(with_indices_of(kernel, self._args), self._args)
        kernel = with_declared_layouts(kernel, self.temporaries)
        return _with_required_scalars(kernel, nodes, sizes)


def _with_required_scalars(kernel: Kernel, nodes: list[Any], sizes: Collection[str]) -> Kernel:
    """A name in a subscript enters the inferred shape, but it is no size: a call must pass it."""
    subscripts = free_names(tuple(indices(node) for node in nodes if is_reference(node)))
    compared = free_names(tuple(node for node in nodes if isinstance(node, p.Comparison)))
    subscripted = tuple(indices(n) for c in nodes if isinstance(c, p.Comparison) for n in walk(c))
    # In `x[n-1]` the name is the whole length of an axis, which a stray iname never is.
    shapes = (getattr(arg, "shape", None) for arg in kernel.entry.args)
    extents = (extent for shape in shapes if isinstance(shape, tuple) for extent in shape)
    lengths = {extent.name for extent in extents if isinstance(extent, p.Variable)}
    others = sorted({*kernel.loop_order, *kernel.entry.temporary_variables, *sizes})
    lengths = {name for name in lengths if not get_close_matches(name, others, 1, 0.5)}
    offsets = subscripts.difference(sizes, lengths, compared - free_names(subscripted))
    if offsets.isdisjoint(kernel.entry.arg_dict):
        return kernel
    required = {
        arg.name: [Required(tuple(get_close_matches(arg.name, others, 1, 0.5)))]
        for arg in kernel.entry.args
        if isinstance(arg, ValueArg) and arg.name in offsets
    }
    return kernel.with_entry(with_variable_tags(kernel.entry, required))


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
    strides = (getattr(tag, "stride", auto) for tag in array.dim_tags or ())
    return tuple(stride for stride in strides if stride is not auto)


def layout_names(variable: Any) -> set[str]:
    if not isinstance(variable, ArrayBase):
        return set()
    shape = variable.shape if isinstance(variable.shape, tuple) else ()
    return free_names((shape, _strides(variable), _offset(variable)))


def _offset(array: Any) -> Expr:
    if isinstance(array.offset, str):
        return parse_expression(array.offset)
    return 0 if array.offset in (None, auto) else array.offset


def as_plain_array(array: Any) -> Any:
    """An array in ordinary memory. Calls adapt to any offset and strides, so `auto` is dropped."""
    if isinstance(array, ConstantArg):
        layout = {name: getattr(array, name) for name in ("dim_tags", "offset", "order", "tags")}
        array = GlobalArg(array.name, array.dtype, array.shape, **layout)
    elif isinstance(array, ImageArg):
        array = GlobalArg(array.name, array.dtype, array.shape, tags=array.tags)
    if isinstance(array, ArrayArg) and (array.shape is None or _is_open(array.shape)):
        array = tagged(array, OpenShape())
    if _offset(array) is not array.offset:
        array = array.copy(offset=_offset(array))
    return _with_strides(array, array.shape) if has_shape(array) else array


def _is_open(shape: Any) -> bool:
    return isinstance(shape, tuple) and shape[:1] == (None,)


def _with_strides(array: Any, shape: tuple[Expr, ...]) -> Any:
    """The array with this shape, and with the strides that its axis tags ask for."""
    tags = array.dim_tags
    if tags is None or len(tags) != len(shape):
        return with_shape(array, shape) if shape or not has_shape(array) else array
    kinds = FixedStrideArrayDimTag | ComputedStrideArrayDimTag
    if not all(isinstance(t, kinds) and getattr(t, "stride", 1) is not auto for t in tags):
        return with_shape(array, shape)
    if array.shape == shape and len(_strides(array)) == len(shape):
        return array
    fixed = convert_computed_to_fixed_dim_tags(array.name, len(shape), 1, shape, tags)
    return with_shape(array, shape).copy(dim_tags=tuple(fixed))


def with_offset_arguments(args: list[Any]) -> list[Any]:
    """The arguments, with an integer for each name in an offset. A call may leave those out."""
    arrays = [arg for arg in args if not isinstance(arg, ValueArg)]
    names = free_names(tuple(array.offset for array in arrays))
    optional = names - free_names(tuple(a.shape for a in arrays if isinstance(a.shape, tuple)))
    args = [*args, *(ValueArg(n) for n in sorted(names - {arg.name for arg in args}))]

    def integer(arg: Any) -> Any:
        defaults = {DefaultsTo(0)} if arg.name in optional else set()
        return arg.copy(dtype=arg.dtype or to_loopy_type(np.int64), tags=arg.tags | defaults)

    return [integer(arg) if arg.name in names else arg for arg in args]


def with_assumed_sizes(entry: Any) -> Any:
    """No call could check what is assumed of a temporary, so nothing relies on that."""
    names = entry.temporary_variables.keys() & assumptions_of(entry).get_var_dict()
    if not names:
        return entry
    rest = regions.without(assumptions_of(entry).params().to_set(), names)
    return with_sets(entry, assumptions=rest.simple_hull())


def with_inferred_shapes(kernel: Kernel) -> Kernel:
    entry, added = kernel.entry, []
    fresh_name = entry.get_var_name_generator()

    def new_size(name: str) -> str:
        added.append(ValueArg(fresh_name(name)))
        return added[-1].name

    shapes = infer_shapes(kernel.nest, new_size)

    def shaped(array: Any) -> Any:
        return _with_strides(array, shapes[array.name]) if array.name in shapes else array

    return kernel.with_entry(map_variables(entry.copy(args=[*entry.args, *added]), shaped))
