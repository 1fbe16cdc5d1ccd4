"""Checks that several kinds of option share."""

from collections.abc import Iterable
from difflib import get_close_matches

from seawall.errors import ConfigError


def text_list(value: object, option: str) -> list[str]:
    if isinstance(value, str):
        raise ConfigError(f"{option}={value!r} must be a list. Write {option}=[{value!r}].")
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(item, str) for item in value):
        return list(value)
    raise ConfigError(f"{option}={value!r} must be a list of strings.")


def refuse_unknown(given: Iterable[str], known: Iterable[str]) -> None:
    for option in set(given).difference(known):
        close = get_close_matches(option, [*known, "ttl", "ignore", "vary", "guard", "max_concurrent_loads"], 1)
        hint = f"Did you mean {close[0]!r}?" if close and close[0] != option else f"There are: {', '.join(known)}."
        raise ConfigError(f"There is no option {option!r} here. {hint}")
