"""polyfuse's source, through loopy's functions for code generation."""

from __future__ import annotations

import re
from typing import Any

import cgen

from polyfuse.adapter import CTarget, CudaTarget, OpenCLTarget, TranslationUnit, library
from polyfuse.adapter.library import GeneratedProgram
from polyfuse.adapter.scripts import as_script
from polyfuse.codegen.interface import Signature
from polyfuse.errors import KernelError, first_line
from polyfuse.export.files import as_one_file, exported_files
from polyfuse.export.kernel_code import KernelCode
from polyfuse.export.standalone import target_for
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel
from polyfuse.loopy_io.inlining import is_complete
from polyfuse.loopy_io.to_loopy import to_loopy

__all__ = ["generate_body", "generate_code_v2", "generate_header", "t_unit_to_python"]

_LANGUAGES = ((OpenCLTarget, "opencl"), (CudaTarget, "cuda"), (CTarget, "c"))


class GeneratedCode:
    """What `generate_code_v2` returns. The host code is that of `export_code`."""

    def __init__(self, kernel: Kernel, language: str) -> None:
        self._code = KernelCode(kernel, Signature(), target_for(language, None))
        self._is_c = language == "c"

    def device_code(self) -> str:
        return as_one_file(self._code) if self._is_c else self._code.source

    def host_code(self) -> str:
        return "" if self._is_c else list(exported_files(self._code).values())[-1]

    def all_code(self) -> str:
        return "\n".join(filter(None, (self.device_code(), self.host_code())))

    @property
    def device_programs(self) -> list[Any]:
        """A `loopy.GeneratedProgram` for each function that a caller launches."""
        names = [f"{self._code.name}_run"] if self._is_c else self._code.launches
        return [_program(name, self.device_code()) for name in names]


def _program(name: str, source: str) -> Any:
    found = re.search(rf"^([^\n;{{}}]*\b{name}\([^;{{]*?)\s*^(\{{.*?^\}})", source, re.M | re.S)
    assert found is not None
    head, body = cgen.Line(found[1]), cgen.Line(found[2])
    return GeneratedProgram(name, True, cgen.FunctionBody(head, body), body)


def generate_code_v2(t_unit: Any) -> Any:
    """The source in the language of the kernel's `target`.

    Loopy itself generates ISPC, several entrypoints, and calls that pass arrays to a library.
    """
    if isinstance(t_unit, TranslationUnit) and (
        len(t_unit.entrypoints) > 1 or not is_complete(t_unit)
    ):
        return library.generate_code_v2(t_unit)
    kernel = as_kernel(t_unit)
    for kind, language in _LANGUAGES:
        if isinstance(kernel.entry.target, kind):
            return GeneratedCode(kernel, language)
    return library.generate_code_v2(to_loopy(kernel))


def generate_header(kernel: Any, codegen_result: Any = None) -> list[Any]:
    """The declaration of each function that a caller launches."""
    code = codegen_result or generate_code_v2(kernel)
    if not isinstance(code, GeneratedCode):
        return library.generate_header(kernel, code)
    return [cgen.Statement(str(program.ast.fdecl)) for program in code.device_programs]


def generate_body(kernel: Any) -> str:
    """The body of the kernel's only function."""
    programs = generate_code_v2(kernel).device_programs
    if len(programs) != 1:
        raise KernelError(f"The kernel takes {len(programs)} launches. Use generate_code_v2.")
    return str(programs[0].body_ast)


def t_unit_to_python(
    t_unit: Any, *, var_name: str = "t_unit", return_preamble_and_body_separately: bool = False
) -> Any:
    """A loopy script that makes the kernel, with its loop order and its assumptions."""
    try:
        head, body = as_script(to_loopy(t_unit) if isinstance(t_unit, Kernel) else t_unit, var_name)
    except (ValueError, TypeError) as error:
        raise KernelError(
            f"The kernel has no script: {first_line(error)}. Pickle it, or save its `.steps`."
        ) from error
    return (head, body) if return_preamble_and_body_separately else f"{head}\n\n{body}"
