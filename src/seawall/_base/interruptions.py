"""Exceptions that belong to one caller, and not to the work that it was doing.

A signal handler can raise at the start of any function and after any call, clean-up code included. Seawall stays
sound through one such exception in three ways:

- What a call acquires is recorded on it first, can be released twice, and is released once more by an outer handler.
- A structure that is caught half-way through a change is emptied. For a cache, that costs only misses.
- Code that catches broadly lets the exception go on, with `raise_if_interruption`.
"""

from __future__ import annotations

import re

# Each library has a class of its own for a deadline or a cancellation, and some only say so in the message.
_DEADLINE_CLASS = re.compile(r"Timeout|TimedOut|Deadline|TimeLimit|Cancel|Disconnect")
_DEADLINE_TEXT = re.compile(r"deadline|time(d |d)?out|max_statement_time|execution time exceeded", re.IGNORECASE)
_MOST_CAUSES = 20


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it. Python passes a handler the frame that it has interrupted."""
    outer = error.__traceback__
    while outer is not None and (inner := outer.tb_next) is not None:
        for value in list(inner.tb_frame.f_locals.values()):
            if any(item is outer.tb_frame for item in (value[:3] if type(value) is tuple else (value,))):
                return True
        outer = inner
    return False


def raise_if_interruption(error: BaseException) -> None:
    if is_interruption(error):
        raise error


def is_callers_own(error: BaseException) -> bool:
    """Whether a load may have failed only because its caller ran out of time or went away."""
    pending = [error]
    for _ in range(_MOST_CAUSES):
        if not pending:
            break
        error = pending.pop()
        if any(_DEADLINE_CLASS.search(cls.__name__) for cls in type(error).__mro__) or is_interruption(error):
            return True
        if any(_DEADLINE_TEXT.search(part[:500]) for part in error.args if isinstance(part, str)):
            return True
        pending += filter(None, [error.__cause__ or error.__context__])
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
    return False
