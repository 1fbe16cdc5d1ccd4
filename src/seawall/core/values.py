"""Values as bytes: MessagePack with exact types, or else a pickle that is signed together with its key."""

from __future__ import annotations

import hashlib
import hmac
import inspect
import io
import pickle
from collections.abc import Iterator
from operator import length_hint
from typing import Any

from msgspec import msgpack

from seawall.core.errors import UnsupportedValue
from seawall.core.kinds import ATOMS, BY_CODE, KINDS, RECORD, Unsupported
from seawall.core.records import is_orm_row, kind_labelled, kind_of, qualified

MAX_SIZE = 32 * 1024 * 1024
MAX_PARTS = 4_000_000
MAX_NESTING = 100

_TOO_LARGE = f"it takes more than {MAX_SIZE >> 20} MB"

NONE = b"\xc0"  # how None is stored
_PICKLE = b"\xc1"  # the one byte that MessagePack never uses
_WIDE = frozenset({type(None), bool, float, bytes})
_pack = msgpack.Encoder().encode


class TooBig(Exception):
    """The value is past a limit. Its caller still gets it, but it is not kept."""


class Unreadable(Exception):
    """Stored bytes that give no value here: damaged, unsigned, or of a class that has changed."""


class Codec:
    def __init__(self, namespace: str, secret: bytes | None) -> None:
        self._namespace = namespace
        self._secret = secret

    def encode(self, value: object, key: str) -> bytes:
        try:
            try:
                data = _pack(_Lowering(ATOMS).lower(value, 0))
            except (OverflowError, UnicodeEncodeError):
                # Rare enough that looking at every int and str the first time would not pay.
                data = _pack(_Lowering(_WIDE).lower(value, 0))
        except Unsupported as unsupported:
            data = self._pickled(value, unsupported.value, key)
        except RecursionError:
            raise TooBig("it is nested too deeply") from None
        if len(data) > MAX_SIZE:
            raise TooBig(_TOO_LARGE)
        return data

    def decode(self, data: bytes, key: str) -> Any:
        try:
            if data[0] != 0xC1:
                return _unpack(data)
            if hmac.compare_digest(data[1:33], self._signature(data[33:], key)):
                return pickle.loads(data[33:])  # noqa: S301
        except Exception as error:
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
            raise UnsupportedValue(
                f"a {what} cannot be stored exactly. Return standard types, dataclasses, or attrs, Pydantic or "
                "msgspec models; or give the Cache a secret=, to store it as a signed pickle."
            ) from None
        buffer = io.BytesIO()
        try:
            _Pickler(buffer, protocol=5).dump(value)
        except UnsupportedValue:
            raise
        except RecursionError:
            raise TooBig("it is nested too deeply") from None
        except Exception as error:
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
        advice = "it holds an awaitable. Add the missing `await`, in a loader that is an `async def`."
    elif isinstance(value, Iterator) or inspect.isasyncgen(value):
        advice = "a generator or iterator can be read only once. Return a list."
    elif hasattr(type(value), "_fetch_all"):  # pickling would run its query after the load has stopped tracking
        advice = "a queryset is lazy. Return list(queryset.values(...))."
    elif is_orm_row(value):
        advice = f"{type(value).__name__} is an ORM row, tied to its session. Return a dataclass or dict of its fields."
    else:
        return
    raise UnsupportedValue(advice) from None


class _Lowering:
    """Turns a value into one that msgspec writes without changing any type."""

    def __init__(self, plain: frozenset[type]) -> None:
        self._plain = plain
        # One list may stand in a value many times, so a small value can have a huge stored form.
        self._parts_left = MAX_PARTS
        self._length_left = MAX_SIZE

    def lower(self, value: Any, depth: int) -> Any:
        cls, plain = type(value), self._plain
        if cls in plain:
            return value
        if depth >= MAX_NESTING:
            raise TooBig(f"it contains itself or is nested more than {MAX_NESTING} deep")
        if cls is list:
            return self._each(value, depth)
        if cls is dict and plain.issuperset(map(type, value)):
            self._spend(sum(map(length_hint, value)))
            values = list(value.values())
            lowered = self._each(values, depth)
            return value if lowered is values else dict(zip(value, lowered, strict=True))
        if cls is int or cls is str:
            fits = -(2**63) <= value < 2**64 if cls is int else value.isascii()
            return value if fits else msgpack.Ext(KINDS[cls].code, _pack(KINDS[cls].split(value)))
        kind = kind_of(value)
        parts = self._each(kind.split(value), depth)
        return msgpack.Ext(kind.code, _pack([*parts, kind.label] if kind.label else parts))

    def _spend(self, length: int) -> None:
        self._length_left -= length
        if self._length_left < 0:
            raise TooBig(_TOO_LARGE)

    def _each(self, values: list[Any], depth: int) -> list[Any]:
        self._parts_left -= len(values) + 1
        if self._parts_left < 0:
            raise TooBig(f"it has more than {MAX_PARTS:,} parts")
        plain = self._plain
        if plain.issuperset(map(type, values)):
            self._spend(sum(map(length_hint, values)))
            return values
        self._spend(sum([length_hint(value) for value in values if type(value) in ATOMS]))
        return [value if type(value) in plain else self.lower(value, depth + 1) for value in values]


def _join(code: int, data: memoryview) -> Any:
    parts = _unpack(data)
    return (kind_labelled(parts.pop()) if code == RECORD else BY_CODE[code]).join(parts)


_unpack = msgpack.Decoder(ext_hook=_join).decode
