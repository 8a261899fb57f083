"""The `polyfuse` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence

from polyfuse.cli import demo, kernel_commands, status, tuning
from polyfuse.errors import PolyfuseError
from polyfuse.version import __version__


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="polyfuse", description="Checked loop transformations, and fast OpenCL from them."
    )
    parser.add_argument("--version", action="version", version=f"polyfuse {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, kernel_commands, tuning, status):
        module.add_commands(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status is 0 for success, 1 for a refusal or a mismatch, and 2 for wrong usage."""
    parser, words = _parser(), sys.argv[1:] if argv is None else argv
    if not words:
        parser.exit(2, parser.format_help())
    options = parser.parse_args(words)
    try:
        options.command(options)
        sys.stdout.flush()
    except PolyfuseError as error:
        lines = [f"{type(error).__name__}: {error}", *getattr(error, "__notes__", ())]
        print("\n".join(lines), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has seen enough. Python would try to flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
