"""Finding the kernel or the recipe that `FILE.py[:name]` stands for."""

from __future__ import annotations

import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from polyfuse.errors import PolyfuseError, first_line, unknown_name
from polyfuse.ir.kernel import Kernel
from polyfuse.loopy_io.from_loopy import as_kernel, is_kernel, unwrapped
from polyfuse.program.compiled import CompiledKernel
from polyfuse.program.program import Program
from polyfuse.tracing.function import TracedFunction
from polyfuse.transform.recipes import Recipe


class Loader:
    """Runs each file once, with a `__name__` other than "__main__"."""

    def __init__(self) -> None:
        self._files: dict[Path, dict[str, Any]] = {}

    def kernel(self, spec: str) -> Kernel:
        """A name may also stand for a function without arguments that makes the kernel."""
        found = self._find(spec, "kernel", is_kernel, _is_compiled)
        if isinstance(found, Recipe):
            raise PolyfuseError(f"{spec} is a recipe, not a kernel. Pass it with --recipe.")
        if isinstance(found, TracedFunction):
            raise PolyfuseError(
                f"{spec} is a NumPy function. `emit` and `tune` take those, with --shape."
            )
        if callable(found) and not (is_kernel(found) or _is_compiled(found)):
            found = run_user_code(spec, found)
        return as_kernel(unwrapped(found))

    def function(self, spec: str) -> Any:
        """A jitted function or a program."""
        kinds = TracedFunction | Program
        found = self._find(spec, "jitted function", lambda value: isinstance(value, kinds))
        if not isinstance(found, kinds) or _is_compiled(found):
            raise PolyfuseError(f"--shape is for a jitted function or a program, and not {spec}.")
        return found

    def recipe(self, spec: str) -> Any:
        """A name may also stand for a plain function from a kernel to a kernel."""
        found = self._find(spec, "recipe", lambda value: isinstance(value, Recipe))
        if not callable(found) or is_kernel(found):
            raise PolyfuseError(f"{spec} is a {type(found).__name__}, not a recipe.")
        return found

    def _find(self, spec: str, kind: str, *tests: Callable[[Any], bool]) -> Any:
        """Without a name, the first of the tests that any variable passes picks the variable."""
        file, _, name = spec.rpartition(":")
        if not (file and name.isidentifier()):
            file, name = spec, ""
        if not Path(file).is_file():
            raise PolyfuseError(f"There is no file {file}. Name a {kind} as FILE.py[:name].")
        names = self._run(Path(file))
        passing = ({key: value for key, value in names.items() if test(value)} for test in tests)
        wanted: dict[str, Any] = next(filter(None, passing), {})
        if name:
            if name not in names:
                raise PolyfuseError(f"In {file}: {unknown_name(kind, name, wanted)}")
            return names[name]
        if not wanted:
            raise PolyfuseError(f"{file} has no {kind} in a top-level variable.")
        if len({id(value) for value in wanted.values()}) > 1:
            raise PolyfuseError(
                f"{file} has the {kind}s {', '.join(wanted)}. Choose one, as in "
                f"{file}:{next(iter(wanted))}."
            )
        return next(iter(wanted.values()))

    def _run(self, file: Path) -> dict[str, Any]:
        path = file.resolve()
        if path not in self._files:
            # As `python FILE.py` does, so that the file can import its neighbours.
            sys.path.insert(0, str(path.parent))
            self._files[path] = run_user_code(str(file), lambda: runpy.run_path(str(file)))
        return self._files[path]


def _is_compiled(value: Any) -> bool:
    return isinstance(value, CompiledKernel)


def run_user_code(spec: str, function: Callable[[], Any]) -> Any:
    """Call into the file that `spec` names. An error gives its line there, with no traceback."""
    try:
        return function()
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename in (spec, spec.rpartition(":")[0])]
        place = f"{own[-1].filename}, line {own[-1].lineno}" if own else spec
        if not isinstance(error, PolyfuseError):
            raise PolyfuseError(f"{place}: {type(error).__name__}: {first_line(error)}") from error
        error.add_note(f"  At {place}.")
        raise
