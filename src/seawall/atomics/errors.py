"""The exceptions of atomic operations. None of them leaves a change half made."""

from seawall.errors import SeawallError


class Conflict(SeawallError):
    """A key holds something other than what was asked for. It is left as it is."""


class RequestMismatch(SeawallError, ValueError):
    """A request id was used before, with another cost or amount."""


class TooManyRequestIds(SeawallError):
    """A key remembers as many request ids as it may, and forgetting one could charge it twice."""


class OutOfBounds(SeawallError, OverflowError):
    """A counter would have passed its minimum, its maximum or 64 bits. It still holds `value`."""

    def __init__(self, message: str, value: int = 0) -> None:
        super().__init__(message)
        self.value = value


class Contended(SeawallError):
    """Another writer came first on every attempt of an update."""


class LockTimeout(SeawallError, TimeoutError):
    """Someone else held a lock until the deadline."""


class LockLost(SeawallError):
    """A lock's lease ended before it was released, so someone else may have held it meanwhile."""
