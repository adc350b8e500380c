"""The command-line form of a step's options: how a rule formats them, and how the step parses them.

A number, a name or a path is one argument. A list has one argument for each item. A structured value is one argument
of JSON. None is the empty argument `''`.
"""

import argparse
import inspect
import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from types import NoneType
from typing import Any, get_args, get_origin

from pydantic import BaseModel, validate_call


def _quote_argument(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        # A file name that is not UTF-8 cannot be written to a log, so its bytes are escaped for bash.
        escaped = (
            chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else rf"\x{byte:02x}" for byte in os.fsencode(text)
        )
        return f"$'{''.join(escaped)}'"
    return shlex.quote(text)


def format_arguments(value: Any) -> list[str]:
    """Return the arguments that follow an option whose value is `value`."""
    if value is None:
        return [""]
    items = value if isinstance(value, list) else [value]
    return [str(item) if isinstance(item, str | Path) else json.dumps(item, default=str) for item in items]


def format_option(value: Any) -> str:
    """Return the arguments of `value`, quoted for the shell."""
    return " ".join(map(_quote_argument, format_arguments(value)))


def _parse_argument(text: str, annotation: Any) -> Any:
    is_model = isinstance(annotation, type) and issubclass(annotation, BaseModel)
    return json.loads(text) if is_model or get_origin(annotation) in (dict, tuple) else text


def _parse_option(arguments: list[str], annotation: Any) -> Any:
    """Return the value of `arguments`, for pydantic to convert to `annotation`."""
    if NoneType in get_args(annotation):
        # Snakemake formats an empty list of input files as no argument.
        if arguments in ([], [""]):
            return None
        (annotation,) = set(get_args(annotation)) - {NoneType}
    if get_origin(annotation) in (list, tuple):
        return [_parse_argument(text, get_args(annotation)[0]) for text in arguments]
    if len(arguments) != 1:
        raise ValueError(f"expected one argument, and got {len(arguments)}")
    return _parse_argument(arguments[0], annotation)


class Command:
    """The command `name`, which has an option for each keyword parameter of `function`."""

    def __init__(self, name: str, function: Callable[..., None]) -> None:
        self._function = validate_call(function)
        self._parameters = inspect.signature(function).parameters
        self._parser = argparse.ArgumentParser(prog=name, description=function.__doc__, allow_abbrev=False)
        for parameter in self._parameters.values():
            option, is_required = f"--{parameter.name.replace('_', '-')}", parameter.default is parameter.empty
            self._parser.add_argument(option, nargs="*", required=is_required, default=argparse.SUPPRESS)

    def run(self, arguments: list[str]) -> None:
        """Parse and validate `arguments`, and call the function."""
        values = {}
        for name, option_arguments in vars(self._parser.parse_args(arguments)).items():
            try:
                values[name] = _parse_option(option_arguments, self._parameters[name].annotation)
            except ValueError as error:
                self._parser.error(f"argument --{name.replace('_', '-')}: {error}")
        self._function(**values)
