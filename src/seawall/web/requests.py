"""What a request may be answered with: the name of its page, and whether it carries credentials."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from hashlib import sha256
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from seawall.core.errors import ConfigError
from seawall.core.names import bounded, digest
from seawall.web.fields import Header, accepts_gzip, by_name, members
from seawall.web.rules import Rules

CONDITIONS = (b"if-none-match", b"if-modified-since", b"range", b"if-range")
LONGEST_TARGET = 8192

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PROPFIND", "REPORT", "SEARCH"})
_REMEMBERED = 4096
_LONGEST_REMEMBERED = 1024
_LONGEST_NAME = 256  # of a header; a longer one is taken for a credential

# Applications build links and redirects from these, and often answer by Origin without a Vary that says so.
_KEYED = re.compile(
    rb"host|origin|forwarded|front-end-https|x-forwarded-(?!for$).*"
    rb"|x-(host|original-(url|uri|host)|rewrite-url|script-name|(url-)?scheme|(http-)?method(-override)?)"
)
# A header that is wrongly taken for a credential costs a hit. One that is overlooked would leak a page.
_CREDENTIAL = re.compile(
    rb"(?!sec-|user-agent$).*(auth|token|api-?key|session|secret|passw|credential|signature|jwt|oidc|principal"
    rb"|cert|email|tenant|account|customer|consumer|organi[sz]ation|workspace"
    rb"|\buser|(key|\bdn|\borg|(org|client)-?id)\b)"
)
_UNUSUAL = frozenset({b"if-match", b"if-unmodified-since", b"upgrade", b"transfer-encoding"})
# Upgrade alone, without its header, is what the usual nginx settings for WebSockets send with every request.
_CONNECTION_OPTIONS = frozenset({b"keep-alive", b"close", b"te", b"upgrade"})
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?([/\\;]|$)")
_NODE = re.compile(rb'\b(for|by)=("[][\w.:-]*"|[\w.:-]*)', re.IGNORECASE)
_ORDERED = re.compile(rb"[;[]|%5b", re.IGNORECASE)


class _Role(Enum):
    KEYED = auto()
    CREDENTIAL = auto()
    READ = auto()


class Target:
    """What follows from the URL and the headers that are part of the key."""

    def __init__(
        self, rules: Rules, scheme: str, root: str, path: str, raw: bytes | None, query: bytes, keyed: Sequence[Header]
    ) -> None:
        self.path = path
        inner, mount = _below(root, path), rules.own_root or root
        routed = _below(mount, path)
        self.rule, self.values = rules.routes.find(inner, routed)
        ordered = _in_order(query)
        self.is_reordered = ordered != query
        # A purge may give the path as clients see it, or as the routes do.
        paths = (path, inner, routed, mount.rstrip("/") + routed) if mount else (path,)
        names = dict.fromkeys(_name(each, part) for each in paths for part in (b"", ordered))
        self.tags = [*names, *self.rule.tags(self.values)]
        key = digest(repr((rules.identity, self.rule.identity, scheme, root, path, raw, ordered, keyed)), 18)
        stem = self.tags[0][:120]
        # Requests with credentials have an entry of their own. If they shared one, each private response would
        # leave a pass mark on it, and the anonymous requests would no longer wait for one render.
        self.names = f"{stem}#{key}", f"{stem}#{key}+"
        # The application may resolve "/products/../admin" to a path that the rule was not meant for.
        self.is_cacheable = not (
            self.rule.never or len(path) + len(query) > LONGEST_TARGET or _DOT_SEGMENT.search(path)
        )


class Request:
    """It holds nothing but what the cache looks at, and so stands for all requests that are alike in that."""

    __slots__ = ("_rules", "bypass", "conditions", "gzip", "is_plain", "method", "name", "signed", "target")

    def __init__(self, rules: Rules, method: str, target: Target, fields: dict[bytes, bytes], signed: bool) -> None:
        self._rules = rules
        self.method = method
        self.target = target
        self.signed = signed  # it carries credentials
        self.gzip = accepts_gzip(fields.get(b"accept-encoding", b""))
        self.conditions = {name: fields[name] for name in CONDITIONS if name in fields}
        self.is_plain = method == "GET" and not self.conditions
        self.bypass = b""  # or the reason, in the words of RFC 9211
        if method not in ("GET", "HEAD"):
            self.bypass = b"method"
        elif not target.is_cacheable or _is_unusual(fields):
            self.bypass = b"bypass"
        self.name = "" if self.bypass else target.names[self.signed]

    @property
    def is_unsafe(self) -> bool:
        return self.method not in _SAFE_METHODS

    @property
    def is_partial(self) -> bool:
        """It can be answered from a page, but asks for too little to make one."""
        return self.method == "HEAD" or b"range" in self.conditions

    def selector(self, headers: Sequence[Header], vary: Sequence[bytes]) -> bytes:
        """Equal for requests that agree in the headers that a page varies by. It is a digest, as some are secret."""
        # Some gateways give the application X_Foo as X-Foo.
        chosen = [(name.lower(), value) for name, value in headers if name.lower().replace(b"_", b"-") in vary]
        if not chosen:
            return b""
        cookies, chosen = self._rules.cookies(chosen), [header for header in chosen if header[0] != b"cookie"]
        if not chosen and not cookies:
            return b""
        values = [(name, b",".join(members(value))) for name, value in sorted(by_name(chosen).items())]
        values = [(name, value.lower() if name == b"accept-language" else value) for name, value in values]
        return sha256(repr((values, cookies)).encode()).digest()[:18]


class Reader:
    """Turns what a server gives into a `Request`, and remembers the common ones."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._unread: set[bytes] = set()  # names of headers that make no difference
        self._secret: set[bytes] = set()  # and of those whose values are not remembered
        self._seen: dict[tuple[Any, ...], Request] = {}
        self._role = functools.lru_cache(_REMEMBERED)(self._classify)
        self._target = functools.lru_cache(_REMEMBERED)(functools.partial(Target, rules))

    def read(
        self, method: str, scheme: str, root: str, path: str, raw: bytes | None, query: bytes, headers: Iterable[Header]
    ) -> Request:
        """`path` is decoded, and `raw` is as it was sent, if the server tells. Headers' names may be in any case."""
        key: tuple[Any, ...] = (method, scheme, root, path, raw, query)
        unread = self._unread
        for name, value in headers:
            if name not in unread:
                if len(key) > 64:  # adding to a tuple would take quadratic time
                    return self._parse(key, headers, remember=False)
                key += name, self._signs(name, value) if name in self._secret else value
        return self._seen.get(key) or self._parse(key, headers, remember=True)

    def _signs(self, name: bytes, value: bytes) -> bool:
        return name != b"cookie" or bool(self._rules.heeded(value))

    def _parse(self, key: tuple[Any, ...], headers: Iterable[Header], *, remember: bool) -> Request:
        method, scheme, root, path, raw, query = key[:6]
        keyed, read, signed = [], [], False
        length = len(path) + len(query)
        for name, value in headers:
            if name in self._unread:
                continue
            role = self._role(name) if len(name) <= _LONGEST_NAME else _Role.CREDENTIAL
            length += len(name) + len(value) * (role is not _Role.CREDENTIAL)
            if role is _Role.KEYED:
                # The client's own address would give each client its own page.
                keyed.append((name.lower(), _NODE.sub(rb"\1=", value) if name.lower() == b"forwarded" else value))
            elif role is _Role.READ:
                read.append((name.lower(), value))
            else:
                signed |= role is _Role.CREDENTIAL and self._signs(name, value)
                if name not in (names := self._secret if role else self._unread):
                    remember = False  # the key has its value
                    if len(names) < _REMEMBERED and len(name) <= _LONGEST_NAME:
                        names.add(name)
        is_short = length <= _LONGEST_REMEMBERED
        make = self._target if is_short else self._target.__wrapped__
        target = make(scheme, root, path, raw, query, tuple(sorted(keyed, key=lambda header: header[0])))
        request = Request(self._rules, method, target, by_name(read), signed)
        if is_short and remember:
            if len(self._seen) >= _REMEMBERED:
                self._seen.clear()
            self._seen[key] = request
        return request

    def _classify(self, name: bytes) -> _Role | None:
        plain = name.lower().replace(b"_", b"-")
        if plain == b"cookie" or plain in self._rules.credentials or _CREDENTIAL.match(plain):
            return _Role.CREDENTIAL
        if _KEYED.fullmatch(plain):
            return _Role.KEYED
        if name.lower() in (*_UNUSUAL, *CONDITIONS, b"accept-encoding", b"content-length", b"connection"):
            return _Role.READ
        return None


def is_forwarding(name: bytes) -> bool:
    """Whether a header is one by which a proxy describes the original request or its client."""
    plain = name.replace(b"_", b"-")
    if plain in (b"host", b"origin") or b"method" in plain:
        return False
    return plain in (b"x-forwarded-for", b"x-real-ip") or bool(_KEYED.fullmatch(plain))


def _below(root: str, path: str) -> str:
    """Not every server puts the root in the path."""
    return (path.removeprefix(root) or "/") if f"{path}/".startswith(f"{root}/") else path


def _key(pair: bytes) -> bytes:
    return pair.partition(b"=")[0].strip()


def _is_unusual(fields: dict[bytes, bytes]) -> bool:
    """A body is not in the key. Nor is it that a gateway drops the headers which Connection names."""
    return (
        not _UNUSUAL.isdisjoint(fields)
        or bool(fields.get(b"content-length", b"").strip(b"0"))
        or not _CONNECTION_OPTIONS.issuperset(members(fields.get(b"connection", b"").lower()))
    )


def _in_order(query: bytes) -> bytes:
    """Parameters sorted by name. Those of one name keep their order, and so do all where a[] or ; could matter."""
    if b"&" not in query or _ORDERED.search(query):
        return query
    return b"&".join(
        sorted(query.split(b"&"), key=lambda pair: unquote_to_bytes(_key(pair).replace(b"+", b" ")).lower())
    )


def _name(path: str, query: bytes) -> str:
    return bounded(f"page:{path}?{unquote(query.replace(b'+', b' '))}" if query else f"page:{path}")


def page_name(url: str) -> str:
    """The name to invalidate in order to purge a URL, on every host. Without a query, it reaches every query."""
    try:
        parts = urlsplit(f"//host{url}" if url.startswith("/") else url)
    except (AttributeError, TypeError, ValueError):
        parts = None
    if parts is None or not parts.netloc:
        raise ConfigError(
            f'{url!r} is not a URL. Write one such as "/products/42" or "https://example.com/products/42".'
        )
    if parts.path.endswith("/*"):
        raise ConfigError(
            f"A purge takes no pattern, and {url!r} would reach no page. Give the pages a tag or a Surrogate-Key, "
            "and invalidate that. Write a star that is part of the path as %2A."
        )
    return _name(unquote(parts.path) or "/", _in_order(parts.query.encode(errors="replace")))


def paths_changed(request: Request, fields: dict[bytes, bytes]) -> list[str]:
    """The paths that a successful unsafe request may have changed (RFC 9111, 4.4)."""
    paths = [request.target.path]
    for name in b"location", b"content-location":
        try:
            parts = urlsplit(fields.get(name, b"").decode(errors="replace"))
            if parts.path:
                paths.append(unquote(urljoin(quote(paths[0], errors="replace"), parts.path)))
        except ValueError:
            continue
    return paths


def surrogate_keys(headers: Iterable[Header]) -> list[str]:
    words = b" ".join(value for name, value in headers if name == b"surrogate-key").decode(errors="replace").split()
    # A comma may be part of a name, or come from a library that joined the header's lines.
    names = dict.fromkeys(name for word in words for name in (word, word.rstrip(","), *word.split(",")) if name)
    return [*map(bounded, names)]


def names_changed(request: Request, headers: Sequence[Header]) -> list[str]:
    pages = [_name(path, b"") for path in paths_changed(request, by_name(headers))]
    return [*pages, *request.target.rule.tags(request.target.values), *surrogate_keys(headers)]
