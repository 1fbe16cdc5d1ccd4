"""Values as bytes: MessagePack with exact types, or else a pickle that is signed together with its key."""

from __future__ import annotations

import hashlib
import hmac
import inspect
import io
import pickle
from collections.abc import Iterator
from typing import Any

from seawall.core.advice import advice_for
from seawall.core.errors import UnsupportedValue
from seawall.core.interruptions import raise_if_interruption
from seawall.core.kinds import Unsupported
from seawall.core.packing import MAX_SIZE, TOO_LARGE, TooBig, pack, unpack
from seawall.core.records import is_orm_row, qualified

NONE = b"\xc0"  # how None is stored
_PICKLE = b"\xc1"  # the one byte that MessagePack never uses


class Unreadable(Exception):
    """Stored bytes that give no value here: damaged, unsigned, or of a class that has changed."""


class Codec:
    def __init__(self, namespace: str, secret: bytes | None) -> None:
        self._namespace = namespace
        self._secret = secret

    def encode(self, value: object, key: str, *, lasting: bool = False) -> bytes:
        """A `lasting` value is data, which every release must read. It takes no columns, so that those can change."""
        try:
            data = pack(value, by_column=not lasting)
        except Unsupported as unsupported:
            data = self._pickled(value, unsupported.value, key)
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
                return pickle.loads(data[33:])  # noqa: S301
        except Exception as error:
            raise_if_interruption(error)
            raise Unreadable from error
        raise Unreadable

    def _signature(self, pickled: bytes, key: str) -> bytes:
        if self._secret is None:
            raise Unreadable
        place = hashlib.sha256(f"{self._namespace}:{key}".encode()).digest()
        return hmac.digest(self._secret, place + pickled, "sha256")

    def _pickled(self, value: object, culprit: object, key: str) -> bytes:
        _refuse_live(culprit)
        what = qualified(type(culprit))
        if self._secret is None:
            advice = advice_for(culprit) or (
                "Return standard types, dataclasses, or attrs, Pydantic or msgspec models; or give the Cache a "
                "secret=, to store it as a signed pickle."
            )
            raise UnsupportedValue(f"a {what} cannot be stored exactly. {advice}") from None
        buffer = io.BytesIO()
        try:
            _Pickler(buffer, protocol=5).dump(value)
        except UnsupportedValue:
            raise
        except RecursionError:
            raise TooBig("it is nested too deeply") from None
        except Exception as error:
            raise_if_interruption(error)
            raise UnsupportedValue(f"a {what} cannot be pickled ({error}). Return the data that it holds.") from error
        return _PICKLE + self._signature(buffer.getvalue(), key) + buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        _refuse_live(value)
        return NotImplemented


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
