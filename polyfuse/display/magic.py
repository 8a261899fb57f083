"""The `%%kernel` cell magic. Importing this needs IPython."""

from __future__ import annotations

import keyword
import re
import shlex
from typing import Any

import numpy as np
from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class, no_var_expand
from IPython.core.magic_arguments import argument, magic_arguments

from polyfuse.errors import PolyfuseError
from polyfuse.frontend.creation import make_kernel
from polyfuse.ir.dtypes import as_dtype
from polyfuse.ir.kernel import Kernel
from polyfuse.transform import add_dtypes

_BLANK, _SIZES = r"(?:\s|#[^\n]*\n)*", r"(?:\[[\w\s,]*\]\s*->\s*)?"
_OPENING = re.compile(_BLANK + _SIZES + r"\{")
_DOMAIN = re.compile(_BLANK + "(" + _SIZES + r"\{[^{}]*\})")


@magics_class
class KernelMagics(Magics):
    @no_var_expand
    @magic_arguments()
    @argument("name", nargs="?", default="knl", help="of the kernel, and of its variable")
    @argument("--dtype", action="append", default=[], metavar="NAMES=TYPE", help="as a,b=float32")
    @argument("--assume", default="", metavar="CONDITION", help='as "n mod 4 = 0"')
    @cell_magic
    def kernel(self, line: str, cell: str) -> Kernel:
        """Make a kernel of the cell: its domains, and then its instructions."""
        try:
            words = shlex.split(line)
        except ValueError as error:
            raise UsageError(f"%%kernel: {error}.") from None
        options = self.kernel.parser.parse_args(words)
        if not options.name.isidentifier() or keyword.iskeyword(options.name):
            raise UsageError(f"{options.name!r} can't be the name of a variable.")
        dtypes = dict(map(_dtype, options.dtype))
        domains, instructions = _parts(cell)
        try:
            kernel = make_kernel(
                domains, instructions, name=options.name, assumptions=options.assume
            )
            kernel = add_dtypes(kernel, dtypes) if dtypes else kernel
        except PolyfuseError as error:
            # The fault is in the cell, so polyfuse's own frames would be of no help.
            raise UsageError(str(error)) from error
        assert self.shell is not None
        self.shell.user_ns[options.name] = kernel
        return kernel


def _dtype(text: str) -> tuple[str, np.dtype[Any]]:
    names, _, dtype = text.rpartition("=")
    try:
        if names:
            return names, as_dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        pass
    raise UsageError(f"--dtype takes names and a NumPy type, as in a,b=float32, not {text!r}.")


def _parts(cell: str) -> tuple[list[str], str]:
    domains, position = [], 0
    while match := _DOMAIN.match(cell, position):
        domains.append(match[1])
        position = match.end()
    if _OPENING.match(cell, position):
        line = cell[cell.index("{", position) :].partition("\n")[0]
        raise UsageError(f"The domain `{line}` has no closing brace.")
    if not domains or not cell[position:].strip():
        raise UsageError(
            "The cell needs a domain, such as {[i]: 0<=i<n}, and then instructions, such as "
            "y[i] = 2*x[i]."
        )
    return domains, cell[position:]
