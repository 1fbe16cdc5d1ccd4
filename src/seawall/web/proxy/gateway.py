"""The proxy's ASGI application. A hit is the page cache's own; guards and endpoints come in only after a miss."""

from __future__ import annotations

from collections.abc import Sequence

from seawall.ops.attach import watcher_of
from seawall.web.asgi import ASGIPageCache, ASGIRender, Receive, Scope, Send, deliver
from seawall.web.fields import Header, by_name
from seawall.web.page import outcome, plain_reply
from seawall.web.proxy.admin import administer, is_admin
from seawall.web.proxy.config import Config
from seawall.web.proxy.guards import RouteGuard, Verdict
from seawall.web.proxy.upstream import Upstream
from seawall.web.requests import LONGEST_TARGET, Request, paths_changed, surrogate_keys

_LONGEST_PAGE = 10.0  # seconds. Many backends send every page in chunks, so only time tells a page from a stream.
_GUARDED = outcome(b"detail=guard")
_REFUSALS = {
    Verdict.MALFORMED: plain_reply(400, "That is not a well-formed id.", _GUARDED),
    Verdict.UNKNOWN: plain_reply(404, "Not found.", _GUARDED),
}


class Gateway(ASGIPageCache):
    """Making one checks every setting, and does no I/O."""

    _commits_late = False

    def __init__(self, config: Config) -> None:
        super().__init__(self._behind, config.cache(), config.routes, **config.page_options)
        self._rules.if_unreachable = config.stale_if_unreachable
        self._token = config.token
        self._upstream = Upstream(config)
        self._guards = {each.route: RouteGuard(self.cache, each) for each in config.guards}

    async def _behind(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "lifespan":
            return await self._upstream(scope, receive, send)
        await receive()
        for guard in self._guards.values():
            guard.bound(self._wiring()).touch()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        await self._upstream.close()
        await self.cache.aclose()
        return await send({"type": "lifespan.shutdown.complete"})

    async def _miss(self, render: ASGIRender) -> None:
        scope, request = render.scope, render.request
        if len(scope["raw_path"]) + len(scope["query_string"]) > LONGEST_TARGET:
            return await deliver(plain_reply(414, f"The URL is longer than {LONGEST_TARGET:,} bytes."), render.send)
        render.copies_streams_for = _LONGEST_PAGE
        if is_admin(scope):
            return await deliver(await administer(self.cache, self._token, scope, render.receive), render.send)
        guard = self._guards.get(request.target.rule.pattern.text)
        if guard is None or request.method not in ("GET", "HEAD"):
            return await super()._miss(render)
        wiring, values = self._wiring(), request.target.values
        verdict = await wiring.aio.run(guard.judge(wiring, values))
        if verdict is Verdict.UNKNOWN and self._is_switched_off(request):
            verdict = Verdict.MAY_EXIST  # whoever switches the cache off must be rid of its filter too
        if verdict in _REFUSALS:
            return await deliver(_REFUSALS[verdict], render.send)
        render.if_missing = [guard.filter_name]
        await super()._miss(render)
        if verdict is Verdict.SAMPLED and render.status == 200:
            await wiring.aio.run(guard.bound(wiring).refute(guard.name_of(values)))
        return None

    def _is_switched_off(self, request: Request) -> bool:
        """A check, a canary's ttl and a mode for other pages all leave the filter in place."""
        if not (pages := self._site.bind()[1]).is_steered:
            return False
        return watcher_of(self.cache._holder).switches.route(pages, request.name or request.other_names[0]).mode != "on"

    def _changed(self, request: Request, headers: Sequence[Header]) -> list[str]:
        names = super()._changed(request, headers)
        if request.method != "DELETE":
            paths, announced = paths_changed(request, by_name(headers)), surrogate_keys(headers)
            for guard in self._guards.values():
                names += guard.created(paths, announced)
        return names
