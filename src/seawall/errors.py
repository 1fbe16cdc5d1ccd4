"""The exceptions that Seawall raises."""


class SeawallError(Exception):
    """The base of every error that Seawall raises."""


class ConfigError(SeawallError, ValueError):
    """A URL, duration, template or option is wrong."""


class UnstableArgument(SeawallError, TypeError):
    """An argument has no text that is the same in every process, so it cannot be part of a name."""


class UnsupportedValue(SeawallError, TypeError):
    """A loader returned something that cannot be stored and rebuilt exactly."""


class RecursiveLoad(SeawallError, RecursionError):
    """A load asked for the very entry that it is loading."""


class Overloaded(SeawallError, TimeoutError):
    """A call waited its whole `timeout` and the load limit still left it no turn."""


class RedisError(SeawallError):
    """Redis did not do what was asked. Cached calls and invalidations never raise this."""


class Unreachable(RedisError, ConnectionError):
    """Redis gave no usable answer. `outcome_unknown` is true if the command may have run."""

    def __init__(self, message: str, *, outcome_unknown: bool = False) -> None:
        super().__init__(message)
        self.outcome_unknown = outcome_unknown


class TimedOut(Unreachable):
    """The server did not answer in time."""


class Refused(RedisError):
    """Redis answered with an error."""

    @property
    def code(self) -> str:
        """The first word of the reply, such as `OOM` or `WRONGTYPE`."""
        return str(self).partition(" ")[0]
