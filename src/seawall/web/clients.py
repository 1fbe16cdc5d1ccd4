"""What the cache heeds of a client's address, User-Agent and Referer.

Nearly every request has them and nearly no page depends on them, so they are not in the key. But the key has the two
distinctions that applications draw most, and a response that repeats one of them plainly depends on it.
"""

from __future__ import annotations

import functools
import ipaddress
import re
from collections.abc import Iterator, Sequence

from seawall.web.fields import Header, by_name
from seawall.web.headers import ADDRESSES, plain_name

_WORD = re.compile(rb"[0-9A-Fa-f:.]{3,}")
_MOST_WORDS = 32  # each is looked for in the whole body
_SHORTEST_AGENT = 12
# Pages link to sites' front pages for reasons of their own. Templates escape what this leaves off the end.
_REFERRING_PAGE = re.compile(rb"https?://[^/]+/[^&'\"<>]+")

# The addresses that are not routed on the internet (RFC 1918, 4193, 4291 and 6598), or none, as on a Unix socket.
_PRIVATE = (
    r"\s*\[?(?:(?:::ffff:)?(?:127\.|10\.|192\.168\.|172\.(?:1[6-9]|2\d|3[01])\.|100\.(?:6[4-9]|[7-9]\d|1[01]\d|12[0-7])\.)"
    r"|::1\b|f[cd]\w\w:|fe80:|$)"
)
_all_private = re.compile(rf"{_PRIVATE}[^,]*+(?:,{_PRIVATE}[^,]*+)*+".encode()).fullmatch


def is_mobile(agent: bytes) -> bool:
    return agent.find(b"Mobi") >= 0


@functools.lru_cache(4096)
def is_outside(peer: str) -> bool:
    return has_public_address(peer.encode(errors="replace"))


def has_public_address(addresses: bytes) -> bool:
    """Address checks mostly admit a private network. A client can add to the list, but not take its own address out."""
    return _all_private(addresses) is None


def echoed_headers(asked: Sequence[Header], response: bytes) -> set[bytes]:
    """The names of the request's headers whose values are in the response."""
    found = set()
    for name, value in by_name([(plain_name(name), value) for name, value in asked]).items():
        if name == b"user-agent":
            is_shown = len(value) >= _SHORTEST_AGENT and value in response
        elif name == b"referer":
            is_shown = (page := _REFERRING_PAGE.match(value)) is not None and _has_whole(page[0], response, b"/?-")
        else:
            is_shown = (name in ADDRESSES or name == b"forwarded") and shows_address(value, response)
        if is_shown:
            found.add(name)
    return found


def shows_address(addresses: bytes, response: bytes) -> bool:
    return any(_has_whole(address, response) for address in _addresses(addresses))


def _has_whole(part: bytes, text: bytes, continuations: bytes = b"") -> bool:
    """Whether it occurs other than within a longer address or URL."""
    if part not in text:
        return False
    return re.search(rb"(?<![\w.])%b(?!\.?[\w%b])" % (re.escape(part), continuations), text) is not None


def _addresses(text: bytes) -> Iterator[bytes]:
    """Loopback is left out: it is nobody's own, and in development every absolute link has it."""
    for word in _WORD.findall(text)[:_MOST_WORDS]:
        for candidate in word, word.rpartition(b":")[0]:  # it may have a port
            try:
                if not ipaddress.ip_address(candidate.decode()).is_loopback:
                    yield candidate
                break
            except ValueError:
                continue
