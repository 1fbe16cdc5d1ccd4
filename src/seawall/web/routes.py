"""Route rules: which paths are cached without saying so themselves, and for how long."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, TypeAlias
from urllib.parse import unquote

from seawall.core.errors import ConfigError
from seawall.core.names import Template
from seawall.core.policy import text_list
from seawall.core.units import Duration, seconds

_FIELD = re.compile(r"\{([^\W\d]\w*)\}")
_MISSING_TTL = 30.0


@dataclass(frozen=True)
class Route:
    """How to cache the responses of some paths. What a response says itself comes first.

    Args:
        ttl: How long a page lives. With None, only responses with a lifetime of their own are kept.
        missing_ttl: How long a 404 or 410 lives. By default the lesser of `ttl` and 30 seconds.
        stale_while_revalidate: How long an expired page is served while it is rendered again in the background.
        stale_if_error: How long an expired page is served in place of an error.
        tags: Names that the page depends on, with fields from the path: `"product:{id}"`.
    """

    ttl: Duration | None = None
    _: KW_ONLY
    missing_ttl: Duration | None = None
    stale_while_revalidate: Duration = 0
    stale_if_error: Duration = 0
    tags: Sequence[str] = ()


Routes: TypeAlias = Mapping[str, Duration | Route | Literal[False]]


class Pattern:
    """A path in which `{field}` stands for text within one segment, and `*` for anything."""

    def __init__(self, text: str, *, any_case: bool = False) -> None:
        if not isinstance(text, str) or not text.startswith(("/", "*")) or "?" in text:
            raise ConfigError(f'The route {text!r} must be a path with no query, such as "/products/*".')
        if "<" in text or "/:" in text:
            raise ConfigError(f"In the route {text!r}, write a field as {{id}}, not as :id, <id> or <int:id>.")
        self.text = text
        self.fields: list[str] = _FIELD.findall(text)
        literal = _FIELD.sub("", text).replace("*", "")
        crowded = any(len(_FIELD.findall(segment)) > 1 for segment in text.split("/"))
        if "{" in literal or "}" in literal or crowded or len(set(self.fields)) < len(self.fields):
            raise ConfigError(
                f"In the route {text!r}, each field needs a name and a segment of its own, as in /products/{{id}}."
            )
        first, *rest = map(_expression, text.split("*"))
        # Only the last star may backtrack, so that many stars cannot make a long path slow.
        tail = "".join(f"(?>.*?{part})" for part in rest[:-1]) + "".join(f".*{part}" for part in rest[-1:])
        self.match = re.compile(first + tail, re.DOTALL | (re.IGNORECASE if any_case else 0)).fullmatch
        self.precision = ("*" not in text, len(literal))


def _expression(part: str) -> str:
    pieces = _FIELD.split(part)
    return "".join(f"(?P<{each}>[^/]+)" if n % 2 else re.escape(unquote(each)) for n, each in enumerate(pieces))


class Rule:
    """A route, checked."""

    def __init__(self, pattern: str, given: Duration | Route | Literal[False]) -> None:
        self.never = given is False
        self.pattern = Pattern(pattern, any_case=self.never)
        route = given if isinstance(given, Route) else Route(None if given is False else given)
        where = f"routes[{pattern!r}]"
        if given is None:
            raise ConfigError(f'{where} must be a duration such as "5m", a Route, or False to cache nothing there.')
        self.ttl = 0.0 if route.ttl is None else seconds(route.ttl, f"{where}.ttl")
        missing_ttl = min(self.ttl, _MISSING_TTL) if route.missing_ttl is None else route.missing_ttl
        self.missing_ttl = seconds(missing_ttl, f"{where}.missing_ttl", zero=True)
        self.while_revalidating = seconds(route.stale_while_revalidate, f"{where}.stale_while_revalidate", zero=True)
        self.if_error = seconds(route.stale_if_error, f"{where}.stale_if_error", zero=True)
        self._tags = [Template(tag, self.pattern.fields, where) for tag in text_list(route.tags, f"{where}.tags")]
        # Part of each page's name, so that a changed rule does not find what the old one stored.
        self.identity = (self.ttl, self.missing_ttl, self.while_revalidating, self.if_error, sorted(route.tags))

    def tags(self, values: tuple[str, ...]) -> list[str]:
        return [tag.tag(values) for tag in self._tags]


class RouteTable:
    def __init__(self, routes: Routes | None) -> None:
        if routes is not None and not isinstance(routes, Mapping):
            raise ConfigError(f'routes={routes!r} must be a dict, such as {{"/products/*": "5m"}}.')
        rules = [Rule(pattern, given) for pattern, given in (routes or {}).items()]
        # Not in the order written, where a broad rule would hide the exception that follows it.
        self._rules = sorted(rules, key=lambda rule: (rule.pattern.precision, rule.never), reverse=True)
        self._default = Rule("*", Route())

    def find(self, path: str, routed: str) -> tuple[Rule, tuple[str, ...]]:
        """The most precise rule for a path, and the values of its fields. The application's router sees `routed`."""
        # Many routers heed neither case nor a last slash, and an exclusion must cover all that they take for its path.
        twins = [each[:-1] if each.endswith("/") else f"{each}/" for each in (path, routed)]
        for rule in self._rules:
            for each in (path, routed, *twins) if rule.never else (path,):
                if found := rule.pattern.match(each):
                    return rule, found.groups()
        return self._default, ()
