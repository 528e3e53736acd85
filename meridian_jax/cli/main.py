"""Chooses the command, parses its flags, and turns bad input into one message and status 2."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

from absl import flags

from meridian_jax.errors import InputError, check_choice
from meridian_jax.terminal import printable
from meridian_jax.version import __version__

_COMMANDS = "generate", "bench", "profile", "record", "report", "replay", "train"
_HELP = {"-h", "--help", "--helpfull", "--helpshort"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `meridian` with these arguments, and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model writes in any script.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say(f"warning: {message}")
            return _run(list(sys.argv[1:] if argv is None else argv))
    except (InputError, flags.Error) as error:
        _say(str(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or exit flushes it again.
        return 141


def _run(arguments: list[str]) -> int:
    if not arguments:
        raise InputError(f"name a command: {', '.join(_COMMANDS)}. --help describes them")
    if arguments[0] in (*_HELP, "--version"):
        print(f"meridian-jax {__version__}" if arguments[0] == "--version" else _overview())
        return 0
    check_choice("command", arguments[0], _COMMANDS)
    command, values = _module(arguments[0]), flags.FlagValues()
    command.define_flags(values)
    if _HELP.intersection(arguments):
        print(_usage(command, values))
        return 0
    try:
        _, *extra = values(arguments)
    except UnicodeDecodeError as error:
        raise InputError(f"--flagfile is not UTF-8 text: {error}") from error
    if extra and not getattr(command, "TAKES_FILES", False):
        raise InputError(f"unexpected argument {extra[0]!r}; flags are written --name=value")
    return command.run(values, *extra)


def _module(command: str) -> ModuleType:
    """Imported on demand, so that decoding does not wait for statistics and plots to load."""
    return importlib.import_module(f"meridian_jax.cli.{command}")


def _overview() -> str:
    lines = (f"  {name:<10}{str(_module(name).__doc__).splitlines()[0]}" for name in _COMMANDS)
    return "\n".join(["Usage: meridian COMMAND [FLAGS]. COMMAND --help lists its flags.\n", *lines])


def _usage(command: ModuleType, values: flags.FlagValues) -> str:
    return f"{command.__doc__}{values.get_help()}"


def _say(message: str) -> None:
    print(f"meridian: {printable(message)}", file=sys.stderr)
