"""Runs the tests or the examples of a loopy or pytato checkout through polyfuse.

    python tools/loopy_suite.py CHECKOUT [pytest's arguments]
    python tools/loopy_suite.py CHECKOUT --as-lp [pytest's arguments]
    python tools/loopy_suite.py CHECKOUT --examples

The tests build their kernels with the installed loopy. polyfuse runs each of those, and the test's
own assertions judge. An example, and with `--as-lp` a test, runs with `import polyfuse as lp` in
place of loopy's import.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import loopy as lp
import pytest

import polyfuse as pf
from polyfuse.errors import first_line
from polyfuse.loopy_api.execution import Executor


class ThroughPolyfuse:
    """A pytest plugin. It counts only the tests that run a kernel."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run, self._ran_a_kernel = run, False
        self.verdicts: dict[str, tuple[str, str]] = {}

    def _noting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._ran_a_kernel = True
            return function(*args, **kwargs)

        return noted

    def pytest_configure(self, config: Any) -> None:
        def executor(unit: Any, *context: Any, entrypoint: str | None = None, **_: Any) -> Any:
            return self._run(unit, entrypoint)

        def call(unit: Any, *queue: Any, entrypoint: str | None = None, **arguments: Any) -> Any:
            return self._run(unit, entrypoint)(*queue, **arguments)

        patch = pytest.MonkeyPatch()
        config.add_cleanup(patch.undo)
        patch.setattr(lp.TranslationUnit, "executor", self._noting(executor))
        patch.setattr(lp.TranslationUnit, "__call__", self._noting(call))
        patch.setattr(lp, "auto_test_vs_ref", self._noting(pf.auto_test_vs_ref))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: Any, call: Any) -> Iterator[None]:
        report: Any = yield
        if call.when == "call" and self._ran_a_kernel and not report.skipped:
            name = re.sub(r"<context factory.*?>>-?", "", item.nodeid).removesuffix("[]")
            self.verdicts[name] = _verdict(call.excinfo and call.excinfo.value)
        self._ran_a_kernel = False
        return report

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("through polyfuse")
        for name, (verdict, reason) in self.verdicts.items():
            if verdict != "passed":
                terminalreporter.line(f"{verdict:8}{name}\n        {reason}")
        counts = Counter(verdict for verdict, _ in self.verdicts.values())
        tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
        terminalreporter.line(f"{len(self.verdicts)} tests count: {tally}")


class AsLp(ThroughPolyfuse):
    """polyfuse builds and transforms the kernels too. Every test counts."""

    def pytest_runtest_setup(self, item: Any) -> None:
        if getattr(item.module, "lp", None) is lp:
            item.module.lp = pf

    def pytest_runtest_call(self, item: Any) -> None:
        self._ran_a_kernel = True


def _verdict(error: BaseException | None) -> tuple[str, str]:
    """A refusal is an error that polyfuse raised on purpose."""
    if error is None:
        return "passed", ""
    if isinstance(error, AssertionError | pytest.fail.Exception):
        verdict = "differs"
    else:
        verdict = "refused" if isinstance(error, pf.PolyfuseError) else "raised"
    return verdict, f"{type(error).__name__}: {first_line(error)}"


class _JitExecutor(Executor):
    """Schedules each kernel first, as `pf.jit` does."""

    def _on(self, queue: Any) -> Any:
        return self._compiled.get(queue) or self._compiled.setdefault(
            queue, pf.jit(self.kernel, queue)
        )


def run_tests(checkout: Path, jit: bool, as_lp: bool, options: list[str]) -> int:
    # Last on the path, so that the checkout's own package is used only if none is installed.
    sys.path.append(str(checkout))
    os.chdir(checkout / "test")
    plugin = (AsLp if as_lp else ThroughPolyfuse)(_JitExecutor if jit else Executor)
    pytest.main(["-q", "--tb=no", "-rN", "--disable-warnings", *options], plugins=[plugin])
    return int(any(verdict != "passed" for verdict, _ in plugin.verdicts.values()))


def run_examples(checkout: Path) -> int:
    failures = 0
    for path in sorted((checkout / "examples" / "python").glob("*.py")):
        source = path.read_text()
        if _error_of(source):
            print(f"left out {path.name}, which fails with plain loopy")
        elif error := _error_of(source.replace("import loopy as lp", "import polyfuse as lp")):
            print(f"failed   {path.name}\n         {error}")
            failures += 1
        else:
            print(f"passed   {path.name}")
    return int(failures > 0)


def _error_of(source: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "example.py").write_text(source)
        result = subprocess.run(
            [sys.executable, "example.py"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    return (result.stderr.strip().splitlines() or ["no message"])[-1] if result.returncode else None


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--examples", action="store_true", help="run examples/python/*.py")
    parser.add_argument("--jit", action="store_true", help="schedule each kernel with pf.jit")
    parser.add_argument("--as-lp", action="store_true", help="change the tests' import too")
    given, options = parser.parse_known_args()
    if not (given.checkout / "test").is_dir():
        parser.error(f"{given.checkout} has no folder named test")
    checkout = given.checkout.resolve()
    if given.examples:
        return run_examples(checkout)
    return run_tests(checkout, given.jit, given.as_lp, options)


if __name__ == "__main__":
    sys.exit(main())
