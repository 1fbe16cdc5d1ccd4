"""The way of a request through the cache.

A URL's entry holds the first variant that was rendered. If that page varies by headers in which a request differs, it
serves as the index to a second entry, whose name includes the request's values.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, cast

from seawall import Cache, Receipt, ext
from seawall.errors import ConfigError, Overloaded, UnstableArgument
from seawall.ext import Process, Result, process_of
from seawall.ext.contexts import contexts_of, request_contexts_of
from seawall.ext.named import NamedCalls
from seawall.ext.toolkit import ABSENT, Run, Steps, chance, digest, log, returns_coroutine, signature_of
from seawall.web.fields import Header
from seawall.web.headers import printable
from seawall.web.history import History
from seawall.web.page import Page, Reply, outcome, plain_reply
from seawall.web.render import Render
from seawall.web.requests import Reader, Request, page_name
from seawall.web.routes import Routes
from seawall.web.rules import PageOptions, Rules
from seawall.web.stale import RenderFailed, StalePage

FUNCTION = "pages"  # what statistics and switches call them

_RENDER_WAIT = 30.0  # for another request's render
_JITTER = 0.1
_MOST_NAMED = 32  # unknown headers in the log, whose names any client can make up

_HIT = outcome(b"hit")
_UNSET = "\0unset"
_UNREADABLE = object()  # no key can hold it, so the request goes to the application


class Pages:
    """What the ASGI and the WSGI page cache have in common. One object serves all requests, on any thread."""

    def __init__(self, cache: Cache, routes: Routes | None, options: PageOptions) -> None:
        if not isinstance(cache, Cache):
            raise ConfigError(f"A page cache takes the application and then a Cache, not a {type(cache).__name__}.")
        self.cache = cache
        self._rules = Rules(routes, options, has_contexts=bool(contexts_of(cache)))
        self._read = Reader(self._rules).read
        # Pages vary by the contexts as they are before the render, which derives the others from the request.
        derived = request_contexts_of(cache)
        self._vary = {name: _tolerant(read) for name, read in contexts_of(cache).items() if name not in derived}
        self._calls = NamedCalls(cache, FUNCTION, lifetime=_lifetime, vary=self._vary, timeout=_RENDER_WAIT)
        self._peek = self._calls.peek
        self._history = History()
        self._named: set[bytes] = set()

    def purge(self, *urls: str) -> Receipt:
        """Invalidate the pages of these URLs or paths, on every host. One without a query reaches every query."""
        return self.cache.invalidate(*map(page_name, urls))

    @returns_coroutine
    def apurge(self, *urls: str) -> Coroutine[Any, Any, Receipt]:
        """Like `purge`, to be awaited."""
        return self.cache.ainvalidate(*map(page_name, urls))

    def _process(self) -> Process:
        return process_of(self.cache)

    def _hit(self, request: Request, headers: Sequence[Header]) -> Reply | None:
        """The local hit."""
        page: Page = self._peek(request.name)
        if page is ABSENT:
            return None
        if page.vary and not page.suits(request, headers):
            page = self._peek(_variant(request, headers, page))
            if page is ABSENT or not page.suits(request, headers):
                return None
        return None if page.freshness.always_validate else page.reply(request, _HIT)

    def _serve(self, render: Render) -> Steps[Reply | None]:
        """The reply, or None if the client is to get the application's own: from the render, if that has started."""
        request, arrival = render.request, time.time()
        if request.bypass or (context := self._context_suffix()) is None:
            render.reason = request.bypass or b"bypass"
            return None
        if (public := (yield from self._from_other_entry(context, render))) is not None:
            self._history.note_shared(request.name + context)
            return public.reply(request, _HIT)
        if request.has_credentials:
            render.reason = b"bypass"
        try:
            result = yield from self._look_up(request.name, context, render)
            if result is not None and not result.value.suits(request, render.asked):
                render.reason = b"vary-miss"
                result = yield from self._look_up(_variant(request, render.asked, result.value), context, render)
        except Overloaded:
            return plain_reply(503, "Too busy.", (b"retry-after", b"1"), outcome(b"fwd=miss; detail=overloaded"))
        page: Page | None = None if result is None else result.value
        if page is not None and not page.suits(request, render.asked):
            return None
        if page is not None and page.freshness.always_validate and not render.started:
            if request.is_partial:
                return None
            render.old, result = page, None
            page = yield Run(render.load, ())
        if page is not None:
            return page.reply(request, _cache_status(render, page, result, arrival))
        if (alone := render.confirmed()) is not None:
            return alone[0], [*alone[1], outcome(b"fwd=stale; fwd-status=304")], alone[2]
        return None

    def _context_suffix(self) -> str | None:
        """None if the caller's context cannot be part of a key."""
        try:
            return self._calls.context_suffix()
        except UnstableArgument:
            self._process().warn_once(
                "page context",
                f"Pages are not cached while a context ({', '.join(sorted(self._vary))}) fails or gives an object "
                "where the page cache runs. Let its function return an id, or None before the context is set.",
            )
            return None

    def _request(self, name: str, context: str, render: Render) -> ext.Request:
        target = render.request.target
        # A request has only one render, and a mode or a check may need it after the cache has answered.
        render.stale = StalePage(
            render.request, render.asked, self._history, name + context, allows_background=not self._calls.is_wrapped
        )
        return self._calls.request(
            name,
            render.load,
            blocking=render.blocking,
            tags=target.tags,
            stale_policy=render.stale,
            expected_ttl=target.rule.ttl + max(target.rule.while_revalidating, target.rule.if_error),
        )

    def _look_up(self, name: str, context: str, render: Render) -> Steps[Result | None]:
        """A result that has a page, or None."""
        now, history, marked = self._process().now, self._history, name + context
        if history.is_passed(marked, now()):
            render.passed_name = marked
            return None
        request = self._request(name, context, render)
        if render.request.is_partial:
            return (yield from self._calls.find(request))
        if not history.is_shared(marked):
            # Most responses to a signed-in user, and most that no route covers, could never have been hits.
            is_anonymous, has_route = not render.request.may_be_personal, render.request.target.rule.gives_lifetimes
            request = request.changed(waits_for_others=is_anonymous, is_limited=is_anonymous and has_route)
        try:
            result = yield from self._calls.get(request)
        except RenderFailed:
            return None
        self._name_unknown_header(render)
        if result.value is None:
            if 0 < render.status < 500:
                history.note_no_page(marked, now(), by_headers=render.freshness is None)
            return None
        history.end_pass(marked)
        if result.value.freshness.always_validate or not render.is_shared:
            history.note_unshared(marked)
        else:
            history.note_shared(marked)
        return result

    def _from_other_entry(self, context: str, render: Render) -> Steps[Page | None]:
        """A public page serves requests with and without credentials alike, whichever kind it was rendered for."""
        for name in render.request.other_names:
            if (page := self._peek(name)) is ABSENT:
                result = yield from self._calls.find(self._request(name, context, render), local_only=True)
                if result is None:
                    continue
                page = result.value
            is_usable = page.freshness.public and not page.freshness.always_validate
            if is_usable and page.suits(render.request, render.asked):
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
        if self._history.is_passed_by_headers(render.passed_name) and render.freshness_of(status, headers) is not None:
            self._history.end_pass(render.passed_name)
        return render.forwarded()


def _lifetime(page: Page) -> tuple[float, float]:
    """A route's ttl gets jitter, so that its pages do not expire together. A response's own is exact."""
    freshness = page.freshness
    return freshness.ttl * (1 - _JITTER * chance.random() * freshness.by_rule), float(freshness.stale_ttl)


def _tolerant(context: Callable[[], object]) -> Callable[[], object]:
    def read() -> object:
        try:
            return context()
        except (LookupError, AttributeError, RuntimeError):  # an unset ContextVar, thread local, or Flask's `g`
            return _UNSET
        except Exception:
            return _UNREADABLE

    return read


def _variant(request: Request, headers: Sequence[Header], index: Page) -> str:
    return f"{request.name}/{digest(repr((index.vary, request.selector(headers, index.vary))), 18)}"


def _cache_status(render: Render, page: Page, result: Result | None, arrival: float) -> Header:
    if not render.started or render.detached:
        if result is not None and result.source == "stale":
            return outcome(b"hit; detail=stale")
        return outcome(b"fwd=miss; collapsed") if page.born > arrival else _HIT
    parts = [b"fwd=" + (b"miss" if render.reason == b"bypass" else render.reason)]
    if render.status not in (0, page.status):
        parts.append(b"fwd-status=%d" % render.status)
    if render.status == 0 or render.status >= 500:
        parts.append(b"detail=stale-if-error")
    elif result is not None and result.entry is not None:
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
