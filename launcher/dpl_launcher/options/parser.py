"""Reads a command line by a table of options.

Not argparse: mpirun takes one dash or two, values that start with a dash, and several programs
joined by colons, each with options of its own.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from dpl_launcher.errors import LaunchError
from dpl_launcher.options.settings import Program, Settings


class Option(NamedTuple):
    """One row of the table of options.

    `apply(settings, spelling, *values)` raises ValueError for a bad value.
    """

    spellings: str  # separated by spaces; the first is shown first
    values: str  # the names of its values; "NAME VALUE" may also be given as NAME=VALUE
    apply: Callable[..., None]
    help: str = ""  # empty: left out of --help
    # Given the next word, or "" at the end: does the option come without its value this time?
    stands_alone: Callable[[Settings, str], bool] | None = None


def parse(arguments: Sequence[str], options: Sequence[Option], settings: Settings) -> Settings:
    table = {_key(name): option for option in options for name in option.spellings.split()}
    words = list(reversed(arguments))
    while words:
        word = words[-1]
        if word == ":":
            words.pop()
            settings.programs.append(Program())
        elif word.startswith("-") and word not in ("-m", "--module", "--"):
            _read_option(words, table, settings)
        else:
            _read_program(words, settings.program)
    return settings


def _key(spelling: str) -> str:
    return spelling.removeprefix("-").removeprefix("-").replace("_", "-")


def _read_option(words: list[str], table: Mapping[str, Option], settings: Settings) -> None:
    spelling, equals, inline = words.pop().partition("=")
    option = table.get(_key(spelling))
    if option is None:
        raise LaunchError(f"unknown option {spelling}. {_suggestion(spelling, table)}")
    wanted = len(option.values.split())
    values = [inline] if equals else []
    following = words[-1] if words else ""
    if not equals and option.stands_alone and option.stands_alone(settings, following):
        wanted = 0
    if len(values) > wanted:
        raise LaunchError(f"{spelling} takes no value")
    while len(values) < wanted:
        if option.values == "NAME VALUE" and values and "=" in values[0]:
            values = values[0].split("=", 1)
        elif words:
            values.append(words.pop())
        else:
            raise LaunchError(f"{spelling} needs {option.values}")
    try:
        option.apply(settings, spelling, *values)
    except ValueError as error:
        raise LaunchError(f"{' '.join([spelling, *values])[:200]}: {error}") from None


def _read_program(words: list[str], program: Program) -> None:
    if words[-1] == "--":
        words.pop()
    elif words[-1] == "--module":
        words[-1] = "-m"
    while words and words[-1] != ":":
        program.argv.append(words.pop())


def _suggestion(spelling: str, table: Mapping[str, Option]) -> str:
    import difflib

    key = _key(spelling)
    close = [name for name in (key.rstrip("0123456789"), key.lower()) if name in table]
    close += difflib.get_close_matches(key, table, n=1)
    if not close:
        return "See dpl-run --help"
    name = next(name for name in table[close[0]].spellings.split() if _key(name) == close[0])
    return f"Did you mean {name}?"


def describe(sections: Mapping[str, Sequence[Option]]) -> str:
    lines = []
    for title, options in sections.items():
        shown = [option for option in options if option.help]
        lines += [f"\n{title}:"] if shown else []
        for option in shown:
            usage = f"{', '.join(option.spellings.split()[:2])} {option.values}"
            lines.append(f"  {usage:<36} {option.help}")
    return "\n".join(lines)


def store(name: str, convert: Callable[[str], object] = str) -> Callable[..., None]:
    """Returns an action that puts the option's value into the settings."""
    return lambda settings, _, value: setattr(settings, name, convert(value))


def switch(name: str, value: object = True) -> Callable[..., None]:
    return lambda settings, _: setattr(settings, name, value)


def no_effect(reason: str) -> Callable[..., None]:
    return lambda settings, spelling, *_: settings.notes.append(
        f"{spelling} has no effect: {reason}"
    )


def refuse(reason: str) -> Callable[..., None]:
    def action(*_: object) -> None:
        raise ValueError(f"not supported; {reason}")

    return action


def whole_number(text: str, least: int = 1, most: int = 10**9) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most):
        limit = f"of at least {least}" if most == 10**9 else f"from {least} to {most}"
        raise ValueError(f"must be a whole number {limit}")
    return int(text)
