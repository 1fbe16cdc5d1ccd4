"""The way of a request through the cache.

A URL's entry holds the first variant that was rendered. If that page varies by headers in which a request differs, it
serves as the index to a second entry, whose name includes the request's values.
"""

from __future__ import annotations

import time
from collections.abc import Coroutine, Sequence
from typing import TYPE_CHECKING, Any, cast

from seawall.core import hits
from seawall.core.engine import log
from seawall.core.errors import ConfigError, Overloaded, UnstableArgument
from seawall.core.frames import Frame
from seawall.core.invalidation import Receipt, invalidate
from seawall.core.lookup import find
from seawall.core.names import digest
from seawall.core.scope import current
from seawall.core.steps import Run, Steps
from seawall.signatures import ABSENT, returns_coroutine, signature_of
from seawall.web.calls import PageCall, site_of
from seawall.web.fields import Header
from seawall.web.headers import printable
from seawall.web.page import Page, Reply, outcome, plain_reply
from seawall.web.render import Failed, Render
from seawall.web.requests import Reader, Request, page_name
from seawall.web.routes import Routes
from seawall.web.rules import PageOptions, Rules
from seawall.wiring import Holder, Wiring

if TYPE_CHECKING:
    from seawall.cache import Cache

_PASS = 10.0  # shorter than the core's pass mark, which the first request after it renews
_MOST_PASSES = 10_000
_MOST_NAMED = 32  # unknown headers in the log, whose names any client can make up

_HIT = outcome(b"hit")


class Pages:
    """What the ASGI and the WSGI page cache have in common."""

    def __init__(self, cache: Cache, routes: Routes | None, options: PageOptions) -> None:
        if not isinstance(getattr(cache, "_holder", None), Holder):
            raise ConfigError(f"A page cache takes the application and then a Cache, not a {type(cache).__name__}.")
        self.cache = cache
        self._rules = Rules(routes, options, has_contexts=bool(cache._holder.settings.contexts))
        self._read = Reader(self._rules).read
        self._site = site_of(cache)
        self._peek = self._site.peek
        # Names whose responses were not kept: until when they skip Redis, and whether their headers were to blame.
        self._passes: dict[str, tuple[float, bool]] = {}
        self._named: set[bytes] = set()

    def purge(self, *urls: str) -> Receipt:
        """Invalidate the pages of these URLs or paths, on every host. One without a query reaches every query."""
        return self.cache.invalidate(*map(page_name, urls))

    @returns_coroutine
    def apurge(self, *urls: str) -> Coroutine[Any, Any, Receipt]:
        """Like `purge`, to be awaited."""
        return self.cache.ainvalidate(*map(page_name, urls))

    def _wiring(self) -> Wiring:
        return self._site.bind()[0]

    def _hit(self, request: Request, headers: Sequence[Header]) -> Reply | None:
        """The local hit."""
        page: Page = self._peek(request.name)
        if page is ABSENT:
            return None
        if page.vary and not page.suits(request, headers):
            page = self._peek(_variant(request, headers, page))
            if page is ABSENT or not page.suits(request, headers):
                return None
        return None if page.terms.always_validate else page.reply(request, _HIT)

    def _serve(self, render: Render) -> Steps[Reply | None]:
        """The reply, or None if the client is to get the application's own: from the render, if that has started."""
        request, arrival = render.request, time.time()
        if request.bypass or not self._can_name_context():
            render.reason = request.bypass or b"bypass"
            return None
        if (page := self._from_other_entry(render)) is not None:
            return page.reply(request, _HIT)
        if request.signed:
            render.reason = b"bypass"
        try:
            page = yield from self._look_up(request.name, render)
            if page is not None and not page.suits(request, render.asked):
                render.reason = b"vary-miss"
                page = yield from self._look_up(_variant(request, render.asked, page), render)
        except Overloaded:
            return plain_reply(503, "Too busy.", (b"retry-after", b"1"), outcome(b"fwd=miss; detail=overloaded"))
        if page is not None and not page.suits(request, render.asked):
            return None
        if page is not None and page.terms.always_validate and not render.started:
            if request.is_partial:
                return None
            render.old, render.call.entry = page, None
            page = yield Run(render.load, (), current.get())
        if page is not None:
            return page.reply(request, _describe(render, page, arrival))
        if (alone := render.confirmed()) is not None:
            return alone[0], [*alone[1], outcome(b"fwd=stale; fwd-status=304")], alone[2]
        return None

    def _can_name_context(self) -> bool:
        vary = self._site.vary
        try:
            return not vary.names or bool(vary.suffix(vary.read()))
        except UnstableArgument:
            self._wiring().engine.warn_once(
                "page context",
                f"Pages are not cached while a context ({', '.join(vary.names)}) fails or gives an object where the "
                "page cache runs. Let its function return an id, or None before the context is set.",
            )
            return False

    def _look_up(self, name: str, render: Render) -> Steps[Page | None]:
        wiring, function = self._site.bind()
        vary = self._site.vary
        marked = name + vary.suffix(vary.read()) if vary.names else name  # one tenant's 403 says nothing of another
        if wiring.engine.now() < self._passes.get(marked, (0.0,))[0]:
            render.watched = marked
            return None
        call = render.call = PageCall(self._site, name, render.request, render.asked, render.load)
        call.blocking = render.blocking
        # Most misses are of pages that are never kept, and say nothing about the next. And a HEAD makes no claim.
        function.missed = False
        if render.request.is_partial:
            if _is_ordinary(call):
                yield from find((call,))
            return call.value if call.answered or hits.from_held(call) else None
        try:
            page: Page | None = yield from function.lookup(call)
        except Failed as failure:
            return (yield from _despite(call, failure))
        self._name_unknown_header(render)
        if page is not None:
            self._passes.pop(marked, None)
        elif 0 < render.status < 500:
            if len(self._passes) >= _MOST_PASSES:
                self._passes.clear()
            # From the second in a row: one odd response should not keep the next from being stored.
            until = wiring.engine.now() + _PASS if marked in self._passes else 0.0
            self._passes[marked] = until, render.terms is None
        return page

    def _from_other_entry(self, render: Render) -> Page | None:
        """A public page serves requests with and without credentials alike, whichever kind it was rendered for."""
        request = render.request
        for name in request.other_names:
            if (page := self._peek(name)) is ABSENT:
                call = PageCall(self._site, name, request, render.asked, render.load)
                call.trusted = call.engine.reader.is_trusted()
                page = call.value if call.trusted and _is_ordinary(call) and hits.from_local(call) else None
            usable = page is not None and page.terms.public and not page.terms.always_validate
            if usable and page.suits(request, render.asked):
                return cast(Page, page)
        return None

    def _name_unknown_header(self, render: Render) -> None:
        name = printable(render.unknown_header)
        if name and name not in self._named and len(self._named) < _MOST_NAMED:
            self._named.add(name)
            log.warning(
                'Requests with the header "%s" go to the application, as it may say who is asking. If no '
                "page depends on it, add it to ignore_headers. To keep a page for each value, add it to the route's "
                "vary. If it is a credential, add it to credential_headers.",
                name.decode(),
            )

    def _passing(self, render: Render, status: int, headers: Sequence[Header]) -> Header:
        """Note the start of a response that goes to its client as it is. Returns the header to add."""
        if self._passes.get(render.watched, (0.0, False))[1] and render.judge(status, headers) is not None:
            self._passes.pop(render.watched, None)
        return render.forwarded()

    def _void(self, names: Sequence[str], *, wait: bool = True) -> Steps[Receipt]:
        return invalidate(self._wiring().engine, names, wait=wait)


def _variant(request: Request, headers: Sequence[Header], index: Page) -> str:
    return f"{request.name}/{digest(repr((index.vary, request.selector(headers, index.vary))), 18)}"


def _is_ordinary(call: PageCall) -> bool:
    """Whether the tiers may be read directly: no mode or bypass stands in front of them."""
    return not call.function.is_steered and call.scope is None


def _despite(call: PageCall, failure: Failed) -> Steps[Page | None]:
    call.held = call.spare(unreachable=failure.unreachable)
    try:
        yield from hits.despite(call, failure, Frame(call.engine, None, frozenset()))
    except Failed:
        return None
    return cast(Page, call.value)


def _describe(render: Render, page: Page, arrival: float) -> Header:
    call = render.call
    if not render.started or render.detached:
        if call.is_stale():
            return outcome(b"hit; detail=stale")
        return outcome(b"fwd=miss; collapsed") if page.born > arrival else _HIT
    parts = [b"fwd=" + (b"miss" if render.reason == b"bypass" else render.reason)]
    if render.status not in (0, page.status):
        parts.append(b"fwd-status=%d" % render.status)
    if render.status == 0 or render.status >= 500:
        parts.append(b"detail=stale-if-error")
    elif call.entry is not None:
        parts.append(b"stored")
    return outcome(b"; ".join(parts))


def refuse_other_protocol(app: Any, *, parameters: int, advice: str) -> None:
    """WSGI passes two arguments and ASGI three."""
    try:
        declared = signature_of(app, follow_wrapped=False).parameters.values()
    except (TypeError, ValueError):
        return
    if [p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in declared] == [True] * parameters:
        raise ConfigError(f"This is {advice}.")
