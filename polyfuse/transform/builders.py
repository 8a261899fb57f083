"""Kernels for common jobs, and batching."""

from __future__ import annotations

import re
from typing import Any

import pymbolic.primitives as p

from polyfuse.adapter import GlobalArg, ValueArg
from polyfuse.analysis.unset import needing_zeros
from polyfuse.errors import KernelError, TransformError
from polyfuse.frontend.creation import make_kernel
from polyfuse.ir import regions
from polyfuse.ir.draft import Draft
from polyfuse.ir.kernel import Kernel
from polyfuse.ir.steps import Steps
from polyfuse.transform.core import transform
from polyfuse.transform.memory.layout import tag_array_axes
from polyfuse.transform.memory.privatization import with_leading_axes
from polyfuse.transform.selection import Names, known, name_list, positive


def make_einsum(spec: str, arg_names: Names, **options: Any) -> Kernel:
    """A kernel for `numpy.einsum(spec, ...)`. Its output is `out`, and the size of `i` is `Ni`.

    >>> print(make_einsum("ii->i", ["a"]))
    for i in range(Ni):
        out[i] = a[i, i]
    """
    match = re.fullmatch(r"([A-Za-z,]*)(?:->([A-Za-z]*))?", str(spec).replace(" ", ""))
    if match is None:
        raise KernelError(f'{spec!r} is not an einsum of letters, like "ik,kj->ij".')
    inputs, letters, names = match[1].split(","), match[1].replace(",", ""), name_list(arg_names)
    once = sorted(letter for letter in letters if letters.count(letter) == 1)
    output = once if match[2] is None else match[2]
    if len(inputs) != len(names):
        raise KernelError(f"{spec!r} has {len(inputs)} operands, but there are {len(names)} names.")
    if len(set(output)) < len(output) or not set(output) <= set(letters):
        raise KernelError(f"The output of {spec!r} must have distinct letters from the inputs.")
    # An operand that is indexed as the output is may be the output, and is then updated in place.
    others = [name for name, own in zip(names, inputs) if (name, own) != ("out", output)]
    for name in sorted({"out", *(f"N{letter}" for letter in letters)}.intersection(others)):
        raise KernelError(f"An operand can't be called {name!r}, like the output or a size.")
    # An operand may be called `a` while `a` is an index too.
    loops = {c: f"{c}_" if c in names else c for c in dict.fromkeys([*output, *letters])}
    summed = [loop for letter, loop in loops.items() if letter not in output]

    def access(name: str, index: Any) -> str:
        return f"{name}[{','.join(loops[letter] for letter in index)}]" if index else name

    value = "*".join(map(access, names, inputs))
    value = f"sum([{','.join(summed)}], {value})" if summed else value
    bounds = " and ".join(f"0<={loop}<N{letter}" for letter, loop in loops.items())
    domain = f"{{[{','.join(loops.values())}]: {bounds}}}"
    return make_kernel(
        domain, f"{access('out', output)} = {value}", **{"name": "einsum", **options}
    )


def make_copy_kernel(new_dim_tags: Any, old_dim_tags: Any = None) -> Kernel:
    """A kernel that copies `input` to `output`, whose axes are ordered as in `tag_array_axes`."""
    rank = len(name_list(new_dim_tags))
    if not rank:
        raise KernelError('Give a tag for each axis, like "f,f".')
    index = ",".join(f"i{axis}" for axis in range(rank))
    bounds = " and ".join(f"0<=i{axis}<n{axis}" for axis in range(rank))
    kernel = make_kernel(
        f"{{[{index}]: {bounds}}}", f"output[{index}] = input[{index}]", name="copy"
    )
    for name, wanted in (("output", new_dim_tags), ("input", old_dim_tags)):
        if wanted is not None:
            kernel = tag_array_axes.__wrapped__(kernel, name, wanted)  # type: ignore[attr-defined]
    return kernel.with_history(Steps(), ())


@transform
def to_batched(
    kernel: Kernel,
    nbatches: int | str,
    batch_varying_args: Names,
    batch_iname_prefix: str = "ibatch",
    sequential: bool = False,
) -> Kernel:
    """Run the kernel once for each index of a new first axis of some arguments.

    `nbatches` is a number, or the name of a new size. Before: `for i: y[i] = x[i]`. After:
    `for ibatch: for i: y[ibatch, i] = x[ibatch, i]`. With `sequential`, a batch finds in the
    temporaries what the one before has left there.
    """
    nest, draft = kernel.nest, Draft(kernel)
    varying = known("argument", batch_varying_args, kernel.entry.arg_dict)
    for name in sorted(set(nest.outputs).difference(varying)):
        raise TransformError(f"Every batch would overwrite the output {name!r}. Let it vary too.")
    for name in sorted(nest.sizes.intersection(varying)):
        raise TransformError(f"{name!r} is a size, so it can't vary between batches.")
    if isinstance(nbatches, str) and nbatches.isidentifier():
        count = p.Variable(nbatches)
        if nbatches not in nest.sizes:
            if draft.fresh_name.is_name_conflicting(nbatches):
                raise TransformError(f"The name {nbatches!r} is taken.")
            draft.fresh_name.add_name(nbatches)
            draft.args.append(ValueArg(nbatches))
    else:
        count = positive("The number of batches", nbatches)
    iname = draft.fresh_name(batch_iname_prefix)
    batches = regions.between(0, p.Variable(iname), count)
    # What one batch leaves in a temporary must not stand in for the next one's zeros.
    for name in (*varying, *(() if sequential else needing_zeros(nest))):
        array = nest.variables[name]
        if isinstance(array, ValueArg):
            array = GlobalArg(name, array.dtype, shape=(), is_input=True, is_output=False)
        with_leading_axes(draft, array, [count], [p.Variable(iname)])
    draft.update(lambda item: item.inside([iname], batches))
    draft.loop_order.insert(0, iname)
    return draft.build()
