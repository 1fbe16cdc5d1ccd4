"""Values as bytes, for data that an extension stores itself and that later releases must still read."""

from typing import Any

from seawall._codec.packing import TooBig
from seawall._codec.values import Unreadable
from seawall._core.settings import OfCache, settings_of
from seawall.errors import UnsupportedValue

__all__ = ["Unreadable", "decode", "encode"]


def encode(cache: OfCache, value: object, key: str) -> bytes:
    """A value that needs pickle is signed together with `key`. Raises `UnsupportedValue`."""
    try:
        return settings_of(cache).codec.encode(value, key, lasting=True)
    except TooBig as error:
        raise UnsupportedValue(str(error)) from None


def decode(cache: OfCache, data: bytes, key: str) -> Any:
    """Raises `Unreadable`."""
    return settings_of(cache).codec.decode(data, key)
