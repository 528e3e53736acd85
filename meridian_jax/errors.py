"""The error for bad input, and the checks that raise it."""

import contextlib
import difflib
import math
import numbers
import sys
from collections.abc import Collection, Iterator


class InputError(ValueError):
    """The caller's input cannot be used. The message names the cause and needs no traceback."""


@contextlib.contextmanager
def naming(where: object) -> Iterator[None]:
    """Turns a failure to read or check something into an InputError that starts with `where`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{where}: {error.strerror or error}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: {error}") from error


def check_int(name: str, value: object, low: int, high: float = math.inf) -> None:
    """Raises unless `value` is an integer from `low` to `high`."""
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not (integral and low <= int(value) <= high):  # type: ignore[call-overload]
        raise InputError(f"{name} must be an integer {_span(low, high)}, not {value!r}")


def check_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Raises unless `value` is a finite number from `low` to `high`."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and low <= value <= min(high, sys.float_info.max)):  # type: ignore[operator]
        raise InputError(f"{name} must be a number {_span(low, high)}, not {value!r}")


def check_bool(name: str, value: object) -> None:
    """Raises unless `value` is True or False."""
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raises unless `value` is one of `choices`, and suggests the nearest."""
    if not (isinstance(value, str) and value in choices):
        nearest = difflib.get_close_matches(str(value), choices, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"use one of {', '.join(choices)}"
        raise InputError(f"unknown {name} {value!r}; {hint}")


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
