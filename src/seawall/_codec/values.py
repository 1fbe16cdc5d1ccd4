"""Values as bytes: MessagePack with exact types, or else a pickle that is signed together with its key."""

from __future__ import annotations

import hashlib
import hmac
import inspect
import io
import pickle
from collections.abc import Iterator
from typing import Any

from msgspec import msgpack

from seawall._base.interruptions import raise_if_interruption
from seawall._codec import definitions
from seawall._codec.advice import advice_for
from seawall._codec.kinds import Unsupported
from seawall._codec.packing import MAX_SIZE, TOO_LARGE, TooBig, pack, unpack
from seawall._codec.records import imported, is_orm_row, place_of, qualified
from seawall.errors import UnsupportedValue

NONE = b"\xc0"  # how None is stored
_NO_CLASSES = msgpack.encode({})
_PICKLE = b"\xc1"  # the one byte that MessagePack never uses


class Unreadable(Exception):
    """Stored bytes that give no value here: damaged, unsigned, or of a class that has changed."""


class Codec:
    def __init__(self, namespace: str, secret: bytes | None) -> None:
        self._namespace = namespace
        self._secret = secret

    def encode(self, value: object, key: str, *, lasting: bool = False) -> bytes:
        """A `lasting` value is data, which every release and every later form of its classes must read.

        So it takes no columns, and goes by the names of its classes and fields alone.
        """
        try:
            data = pack(value, lasting=lasting)
        except Unsupported as unsupported:
            data = self._pickled(value, unsupported.value, key, lasting)
        except RecursionError:
            raise TooBig("it is nested too deeply") from None
        if len(data) > MAX_SIZE:
            raise TooBig(TOO_LARGE)
        return data

    def decode(self, data: bytes, key: str) -> Any:
        try:
            if data[0] != 0xC1:
                return unpack(data)
            if hmac.compare_digest(data[1:33], self._signature(data[33:], key)):
                return _unpickled(data[33:])
        except Exception as error:
            raise_if_interruption(error)
            raise Unreadable from error
        raise Unreadable

    def _signature(self, pickled: bytes, key: str) -> bytes:
        if self._secret is None:
            raise Unreadable
        place = hashlib.sha256(f"{self._namespace}:{key}".encode()).digest()
        return hmac.digest(self._secret, place + pickled, "sha256")

    def _pickled(self, value: object, culprit: object, key: str, lasting: bool) -> bytes:
        _refuse_live(culprit)
        what = qualified(type(culprit))
        if self._secret is None:
            advice = advice_for(culprit) or (
                "Return standard types, dataclasses, or attrs, Pydantic or msgspec models; call register_type; or give "
                "the Cache a secret=, to store it as a signed pickle."
            )
            raise UnsupportedValue(f"a {what} cannot be stored exactly. {advice}") from None
        buffer = io.BytesIO()
        try:
            pickler = _Pickler(buffer)
            pickler.dump(value)
            if not lasting:
                buffer.write(msgpack.encode({place_of(cls): definitions.layout(cls) for cls in pickler.classes}))
        except UnsupportedValue:
            raise
        except RecursionError:
            raise TooBig("it is nested too deeply") from None
        except Exception as error:
            raise_if_interruption(error)
            raise UnsupportedValue(f"a {what} cannot be pickled ({error}). Return the data that it holds.") from error
        return _PICKLE + self._signature(buffer.getvalue(), key) + buffer.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, buffer: io.BytesIO) -> None:
        super().__init__(buffer, protocol=5)
        self.classes: set[type] = set()

    def reducer_override(self, value: object) -> Any:
        _refuse_live(value)
        if isinstance(value, type):
            self.classes.add(value)
        return NotImplemented


def _unpickled(data: bytes) -> Any:
    """Pickle knows a class by its name alone, so the layouts of a cached value's classes follow it."""
    stream = io.BytesIO(data)
    value = pickle.load(stream)  # noqa: S301
    for place, layout in msgpack.decode(stream.read() or _NO_CLASSES).items():
        if isinstance(cls := imported(place), type) and definitions.layout(cls) != layout:
            raise TypeError(f"the class {place} has changed")
    return value


def _refuse_live(value: object) -> None:
    if inspect.isawaitable(value):
        if inspect.iscoroutine(value):
            value.close()
        advice = (
            "it holds an awaitable. Add the missing `await`, in a loader that is an `async def`. "
            "Such a loader needs `aget_or_load`, not `get_or_load`."
        )
    elif isinstance(value, Iterator) or inspect.isasyncgen(value):
        advice = "a generator or iterator can be read only once. Return a list."
    elif hasattr(type(value), "_fetch_all"):  # pickling would run its query after the load has stopped tracking
        advice = "a queryset is lazy. Return list(queryset.values(...))."
    elif is_orm_row(value):
        advice = f"{type(value).__name__} is an ORM row, tied to its session. Return a dataclass or dict of its fields."
    else:
        return
    raise UnsupportedValue(advice) from None
