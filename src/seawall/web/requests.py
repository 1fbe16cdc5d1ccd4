"""What a request may be answered with: the name of its page, and whether it carries credentials."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urljoin, urlsplit

from seawall.core.errors import ConfigError
from seawall.core.names import bounded, digest
from seawall.web.clients import has_public_address, is_mobile, is_outside
from seawall.web.fields import Header, accepts_gzip, by_name, members
from seawall.web.headers import CONDITIONS, LONGEST_NAME, UNUSUAL, Role, plain_name
from seawall.web.rules import Rules

LONGEST_TARGET = 8192

_SAFE_METHODS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PROPFIND", "REPORT", "SEARCH"})
_REMEMBERED = 4096
_LONGEST_REMEMBERED = 1024

# Upgrade alone, without its header, is what the usual nginx settings for WebSockets send with every request.
_CONNECTION_OPTIONS = frozenset({b"keep-alive", b"close", b"te", b"upgrade"})
_DOT_SEGMENT = re.compile(r"[/\\]\.\.?([/\\;]|$)")
# What differs for each client or request. Vercel adds the last two.
_NODE = re.compile(rb'\b(for|by|sig|exp)=("[][\w.:-]*"|[\w.:=+/-]*)', re.IGNORECASE)
_ORDERED = re.compile(rb"[;[]|%5b", re.IGNORECASE)


class Target:
    """What follows from the URL, with the headers in which a proxy reports parts of it."""

    def __init__(
        self, rules: Rules, scheme: str, root: str, path: str, raw: bytes | None, query: bytes, site: Sequence[Header]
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
        self.key = repr((rules.identity, self.rule.identity, scheme, root, path, raw, ordered, site))
        # The application may resolve "/products/../admin" to a path that the rule was not meant for.
        self.is_cacheable = not (
            len(path) + len(query) > LONGEST_TARGET
            or _DOT_SEGMENT.search(path)
            or rules.routes.excludes(self.rule, path, inner, routed)
        )


class Request:
    """It holds nothing but what the cache looks at, and so stands for all requests that are alike in that."""

    __slots__ = (
        "_rules",
        "bypass",
        "conditions",
        "credential",
        "gzip",
        "is_plain",
        "method",
        "name",
        "other_names",
        "target",
        "unknown",
    )

    def __init__(
        self, rules: Rules, method: str, target: Target, headers: Iterable[tuple[Role, bytes, bytes]], outside: bool
    ) -> None:
        self._rules = rules
        self.method = method
        self.target = target
        self.credential = b""  # the name of a header that says who is asking
        read, keyed, unknown, traits = [], [], set(), {"outside"} if outside else set()
        for role, name, value in headers:
            plain = plain_name(name)
            if role is Role.PROTOCOL:
                read.append((name, value))
            if plain in target.rule.vary or role is Role.VARIANT:
                keyed.append((name, rules.heeded(value) if plain == b"cookie" else value))
            elif role is Role.KEYED_CREDENTIAL:
                keyed.append((name, value))
                self.credential = self.credential or plain
            elif role is Role.CREDENTIAL and (plain != b"cookie" or rules.heeded(value)):
                self.credential = self.credential or plain
            elif role is Role.UNKNOWN and (plain != b"baggage" or _has_own_baggage(value)):
                unknown.add(plain)
            elif plain in _TRAITS and _TRAITS[plain][1](value) and not rules.roles.is_ignored(name):
                traits.add(_TRAITS[plain][0])
        # Otherwise every lifetime is the application's own, and it answers for its Vary.
        heeds_unknown = target.rule.gives_lifetimes or rules.heuristic_ttl or rules.has_contexts
        self.unknown = sorted(unknown) if heeds_unknown and not self.credential else []
        fields = by_name(read)
        self.gzip = accepts_gzip(fields.get(b"accept-encoding", b""))
        self.conditions = {name: fields[name] for name in CONDITIONS if name in fields}
        self.is_plain = method == "GET" and not self.conditions
        self.bypass = b""  # or the reason, in the words of RFC 9211
        if method not in ("GET", "HEAD"):
            self.bypass = b"method"
        elif not target.is_cacheable or _is_unusual(fields):
            self.bypass = b"bypass"
        variant = [(name, _normal(name, value)) for name, value in sorted(by_name(keyed).items())]
        shared = f"{target.tags[0][:120]}#{digest(repr((target.key, variant, sorted(traits))), 18)}"
        # Requests that may be personal have entries of their own. If they shared one, each private response would
        # leave a pass mark on it, and the anonymous requests would no longer wait for one render.
        mark = "+" if self.credential else f"+{digest(repr(self.unknown), 12)}" if self.unknown else ""
        self.name = "" if self.bypass else shared + mark
        self.other_names = [name for name in (shared, f"{shared}+") if name != self.name]  # for a public page

    @property
    def signed(self) -> bool:
        return bool(self.credential)

    @property
    def is_unsafe(self) -> bool:
        return self.method not in _SAFE_METHODS

    @property
    def is_partial(self) -> bool:
        """It can be answered from a page, but asks for too little to make one."""
        return self.method == "HEAD" or b"range" in self.conditions

    def selector(self, headers: Sequence[Header], vary: Sequence[bytes]) -> bytes:
        """Equal for requests that agree in the headers that a page varies by. It is a digest, as some are secret."""
        chosen = [(name.lower(), value) for name, value in headers if plain_name(name) in vary]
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
        # For headers whose values are secret or differ for each client: what to remember in place of the value.
        self._summaries: dict[bytes, Callable[[bytes], object]] = {}
        self._seen: dict[tuple[Any, ...], Request] = {}
        self._role = functools.lru_cache(_REMEMBERED)(rules.roles.of)
        self._target = functools.lru_cache(_REMEMBERED)(functools.partial(Target, rules))

    def read(
        self,
        method: str,
        scheme: str,
        root: str,
        path: str,
        raw: bytes | None,
        query: bytes,
        headers: Iterable[Header],
        peer: str = "",
    ) -> Request:
        """`path` is decoded, and `raw` is as it was sent, if the server tells. Headers' names may be in any case."""
        parts: list[Any] = [method, scheme, root, path, raw, query, is_outside(peer)]
        unread, summaries = self._unread, self._summaries
        for name, value in headers:
            if name not in unread:
                parts.append(name)
                parts.append(summaries[name](value) if name in summaries else value)
        key = tuple(parts)
        return self._seen.get(key) or self._parse(key, headers)

    def _parse(self, key: tuple[Any, ...], headers: Iterable[Header]) -> Request:
        method, scheme, root, path, raw, query, outside = key[:7]
        site, heeded, remember = [], [], True
        length = len(path) + len(query)
        for name, value in headers:
            if name in self._unread:
                continue
            role = self._role(name) if len(name) <= LONGEST_NAME else Role.CREDENTIAL
            heeded.append((role, name.lower(), value))
            if role is Role.SITE:
                site.append((name.lower(), _without_nodes(value) if name.lower() == b"forwarded" else value))
            if name not in self._summaries and self._learn(name, role):
                remember = False  # the key has its value
            length += len(name) + len(value) * (role is Role.SITE or name not in self._summaries)
        is_short = length <= _LONGEST_REMEMBERED
        make = self._target if is_short else self._target.__wrapped__
        target = make(scheme, root, path, raw, query, tuple(sorted(site, key=lambda header: header[0])))
        request = Request(self._rules, method, target, heeded, outside)
        if is_short and remember:
            if len(self._seen) >= _REMEMBERED:
                self._seen.clear()
            self._seen[key] = request
        return request

    def _learn(self, name: bytes, role: Role) -> bool:
        """Note how `read` can do without a header's value. False if it cannot."""
        plain, rules = plain_name(name), self._rules
        if plain in rules.routes.varied or role in (Role.PROTOCOL, Role.VARIANT, Role.KEYED_CREDENTIAL):
            return False
        summary = _SUMMARIES.get(plain, _is_there if role in (Role.CREDENTIAL, Role.UNKNOWN) else None)
        if role is Role.SITE and summary is None:
            return False
        if len(self._summaries) + len(self._unread) >= _REMEMBERED:
            self._summaries, self._unread = {}, set()  # not cleared, as another thread may be reading them
        if len(name) <= LONGEST_NAME:
            if plain == b"cookie":
                self._summaries[name] = lambda value: bool(rules.heeded(value))
            elif summary is None:
                self._unread.add(name)
            else:
                self._summaries[name] = summary
        return True


def _is_there(value: bytes) -> bool:
    return True


def _has_own_baggage(baggage: bytes) -> bool:
    """Sentry puts its sampling decisions there. Any other member is the application's, and may name a user."""
    return not all(member.lstrip().startswith(b"sentry-") for member in baggage.split(b","))


def _without_nodes(forwarded: bytes) -> bytes:
    return _NODE.sub(rb"\1=", forwarded)


# The harmless headers of which one bit is in the key, and what that bit says.
_TRAITS: dict[bytes, tuple[str, Callable[[bytes], bool]]] = {
    b"user-agent": ("mobile", is_mobile),
    b"x-forwarded-for": ("outside", has_public_address),
    b"x-real-ip": ("outside", has_public_address),
}
_SUMMARIES: dict[bytes, Callable[[bytes], object]] = {
    **{name: test for name, (_, test) in _TRAITS.items()},
    b"baggage": _has_own_baggage,
    b"forwarded": _without_nodes,
}


def _normal(name: bytes, value: bytes) -> bytes:
    return b",".join(members(value.lower())) if name == b"accept-language" else value


def _below(root: str, path: str) -> str:
    """Not every server puts the root in the path."""
    return (path.removeprefix(root) or "/") if f"{path}/".startswith(f"{root}/") else path


def _key(pair: bytes) -> bytes:
    return pair.partition(b"=")[0].strip()


def _is_unusual(fields: dict[bytes, bytes]) -> bool:
    """A body is not in the key. Nor is it that a gateway drops the headers which Connection names."""
    return (
        not UNUSUAL.isdisjoint(fields)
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
