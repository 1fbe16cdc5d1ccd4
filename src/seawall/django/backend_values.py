"""The Django backend's values as bytes: signed from `SECRET_KEY`, together with the key that they belong under."""

from __future__ import annotations

import hashlib
import hmac
import pickle
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.utils.encoding import force_bytes
from django.utils.module_loading import import_string

from seawall.atomics.integers import LEAST, MOST, packed

_SIGNATURE = 32


class Values:
    def __init__(self, serializer: Any) -> None:
        if isinstance(serializer, str):
            serializer = import_string(serializer)
        if callable(serializer):
            serializer = serializer()
        self._dumps = _pickled if serializer is None else serializer.dumps
        self.loads = pickle.loads if serializer is None else serializer.loads

    def stored(self, value: object, key: bytes) -> tuple[bytes, bytes]:
        """The integer that Redis can add to, or else the signed bytes. The other one is empty."""
        if type(value) is int and LEAST <= value <= MOST:
            return packed(value), b""
        data = force_bytes(self._dumps(value))
        return b"", _signature(settings.SECRET_KEY, key, data) + data


def verified(stored: bytes, key: bytes) -> bytes | None:
    """What follows the signature, if one of the project's secrets made that for this key."""
    signature, data = stored[:_SIGNATURE], stored[_SIGNATURE:]
    for secret in (settings.SECRET_KEY, *settings.SECRET_KEY_FALLBACKS):
        if hmac.compare_digest(signature, _signature(secret, key, data)):
            return data
    return None


def _pickled(value: object) -> bytes:
    return pickle.dumps(value, 5)  # not the highest, which an older Python in the same deployment may lack


def _signature(secret: str | bytes, key: bytes, data: bytes) -> bytes:
    signer = _signer(secret).copy()
    signer.update(b"%d:%b" % (len(key), key))
    signer.update(data)
    return signer.digest()


@lru_cache(32)
def _signer(secret: str | bytes) -> hmac.HMAC:
    """Under a key of its own, so that nothing else that Django signs can pass for a pickle."""
    return hmac.new(hmac.digest(force_bytes(secret), b"seawall.django.backend", "sha256"), digestmod=hashlib.sha256)
