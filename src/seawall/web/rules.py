"""The options of a page cache, checked once."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import TypedDict

from seawall.errors import ConfigError
from seawall.ext.toolkit import MAX_SIZE, Duration, refuse_unknown, seconds, size, text_list
from seawall.web.fields import Changes, Header
from seawall.web.headers import HeaderRoles
from seawall.web.routes import Routes, RouteTable

_LARGEST_BODY = MAX_SIZE // 2  # it is stored beside its compressed form
_NO_COOKIE_NAME = re.compile(r"[\s,;=^|()\\]|\$$|\.[*+]|^$")


class PageOptions(TypedDict, total=False):
    """The options that `ASGIPageCache` and `WSGIPageCache` share."""

    ignore_cookies: Sequence[str]
    """Cookies that no response depends on, such as `"_ga*"`. The application never sees them."""
    credential_headers: Sequence[str]
    """More request headers that say who is asking, such as `"X-Team-*"`."""
    ignore_headers: Sequence[str]
    """Request headers that no response depends on. They are neither credentials nor part of the key."""
    max_body: int | str
    """Larger responses pass through. 4 MB."""
    compress: bool
    """Store a gzip form of text beside the plain one. True."""
    heuristic_ttl: Duration
    """Keep a response that has only a Last-Modified for a tenth of its age, up to this long. 0."""
    version: int | str
    """Change it when a deploy changes the pages. Versions share invalidations, but not pages."""


class Rules:
    """A page cache's routes and options. They do not change once the page cache is made."""

    if_unreachable = 0.0  # how long past its expiry a page is served while a gateway cannot reach its upstream
    own_root = ""  # a root path that the application sets itself, and so only after we have seen the request

    def __init__(self, routes: Routes | None, options: PageOptions, *, has_contexts: bool = False) -> None:
        refuse_unknown(options, PageOptions.__annotations__)
        self.routes = RouteTable(routes)
        self.has_contexts = has_contexts  # of the cache, which a render may take from any header
        cookies = _cookie_names(options.get("ignore_cookies", ()))
        self._ignores = re.compile("|".join(map(fnmatch.translate, cookies)).encode()).match if cookies else None
        self.roles = HeaderRoles(options.get("credential_headers", ()), options.get("ignore_headers", ()))
        self.max_body = size(options.get("max_body", "4MB"), "max_body")
        if self.max_body > _LARGEST_BODY:
            raise ConfigError(f"max_body={options['max_body']!r} must be at most {_LARGEST_BODY >> 20}MB.")
        self.compress = options.get("compress", True)
        if not isinstance(self.compress, bool):
            raise ConfigError(f"compress={self.compress!r} must be True or False.")
        self.heuristic_ttl = seconds(options.get("heuristic_ttl", 0), "heuristic_ttl", zero=True)
        version = options.get("version", "")
        if type(version) not in (int, str):
            raise ConfigError(f"version={version!r} must be an int or text.")
        self.identity = (version, sorted(cookies), self.roles.identity, self.compress, self.heuristic_ttl)

    def cookies(self, headers: Iterable[Header]) -> bytes:
        """The request's cookies, without the ignored ones."""
        return self.without_ignored(b"; ".join([value for name, value in headers if name == b"cookie"]))

    def without_ignored(self, cookies: bytes) -> bytes:
        if (ignores := self._ignores) is None:
            return cookies.strip()
        pairs = map(bytes.strip, cookies.split(b";"))
        return b"; ".join([pair for pair in pairs if pair and not ignores(pair.partition(b"=")[0].rstrip())])

    def hidden(self, headers: Iterable[Header]) -> Changes:
        """What the application must not see of a request, whether or not its response is kept."""
        return {} if self._ignores is None else {b"cookie": self.cookies(headers) or None}


def _cookie_names(given: object) -> list[str]:
    names = text_list(given, "ignore_cookies")
    for name in filter(_NO_COOKIE_NAME.search, names):
        words = re.findall(r"[\w.*-]+", re.sub(r"=[^;]*", "", re.sub(r"\.[*+]", "*", name)))
        meant = ", ".join(f'"{word}"' for word in words) or '"_ga*"'
        raise ConfigError(
            f"ignore_cookies has {name!r}. Each entry is one name, in which * stands for anything: write {meant}."
        )
    return names
