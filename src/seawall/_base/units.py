"""Durations and sizes, as users write them."""

import math
import re
from datetime import timedelta
from typing import TypeAlias

from seawall.errors import ConfigError

Duration: TypeAlias = float | timedelta | str

LONGEST = 10 * 365 * 86400.0
_SECONDS = {"w": 604800.0, "d": 86400.0, "h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]{1,15})?)"
_PART = re.compile(rf"{_NUMBER} ?(ms|[wdhms]) ?")
_SIZE = re.compile(rf"{_NUMBER} ?(?:([kmg])i?)?b", re.IGNORECASE)


def seconds(value: object, option: str, *, zero: bool = False) -> float:
    """Read a duration. One that is above zero lasts at least a millisecond, the least that Redis can count."""
    if isinstance(value, timedelta):
        result = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        result = value
    elif isinstance(value, str) and value.strip() and not _PART.sub("", value).strip():
        result = sum(float(number) * _SECONDS[unit] for number, unit in _PART.findall(value))
    elif value is None:
        raise ConfigError(f'{option}=None is not a duration, and nothing lasts for ever. Write one such as "1d".')
    else:
        raise ConfigError(
            f"{option}={value!r} is not a duration. Write seconds, a timedelta, or text in which every number has "
            'a unit (ms, s, m, h, d, w), such as "500ms" or "1m30s".'
        )
    if zero and result == 0:
        return 0.0
    if not 0 < result <= LONGEST:
        least = "0 or more" if zero else "above 0"
        raise ConfigError(f'{option}={value!r} must be {least} and at most 10 years, such as "5m".')
    return max(float(result), 0.001)


def size(value: object, option: str) -> int:
    """Read a number of bytes. KB, MB and GB count in 1024s."""
    if isinstance(value, int) and not isinstance(value, bool) and value >= 0:
        return value
    if isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        return int(float(match[1]) * 1024 ** " kmg".index((match[2] or " ").lower()))
    raise ConfigError(f'{option}={value!r} is not a size. Write bytes, or text such as "64MB"; 0 turns it off.')


def milliseconds(duration: float) -> int:
    return math.ceil(duration * 1000)
