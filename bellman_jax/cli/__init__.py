"""The `bellman-jax` command."""

import argparse
import contextlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from bellman_jax.cli import random_batch, solve_file
from bellman_jax.cli.process import short_lived
from bellman_jax.cli.terminal import printable

# How the library's advice reads on a command line.
_AS_OPTIONS = {
    r"\b(names|normalize)=True": r"--\1",
    r'\b(encoding|decimal)="([^"]*)"': r"--\1 \2",
    r"\b(\w+)= does not apply": r"--\1 does not apply",
    r"\bRaise tol\b": "Raise --tol",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)}\nSee '{self.prog} --help'.\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="bellman-jax", description="Solves Markov decision processes with a true error bound.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    solve_file.add_to(commands)
    random_batch.add_to(commands)
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    message = str(error) or type(error).__name__
    for advice, option in _AS_OPTIONS.items():
        message = re.sub(advice, option, message)
    return message


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status. Without `argv`, this process is the command's own."""
    with short_lived() if argv is None else contextlib.nullcontext():
        return _run(argv)


def _run(argv: Sequence[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = _parser().parse_args(argv, argparse.Namespace(owns_process=argv is None))
    try:
        arguments.run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has had enough. Python would flush again on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, TypeError, OSError, OverflowError, MemoryError, ImportError, RuntimeError) as error:
        print(f"bellman-jax: {printable(_describe(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
