"""How a page enters the core's lookup path: its lifetimes, and a call that knows HTTP's kinds of staleness."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from seawall.cached import Site
from seawall.core import hits
from seawall.core.calls import Call, Recipe
from seawall.core.contexts import Vary
from seawall.core.entry import Entry
from seawall.core.names import Template
from seawall.core.policy import Policy, chance
from seawall.core.scope import current
from seawall.signatures import Signature
from seawall.web.fields import Header
from seawall.web.page import Page
from seawall.web.requests import Request

if TYPE_CHECKING:
    from seawall.cache import Cache

_TEMPLATE = Template("{name}", ["name", "render"], "the page cache")
_PATIENCE = 30.0  # for another request's render
_JITTER = 0.1

_UNSET = "\0unset"
_UNREADABLE = object()  # no key can hold it, so the request goes to the application


class PageSite(Site):
    """Pages vary by the cache's contexts as they are before the render. The render derives others from the request."""

    def __init__(self, cache: Cache) -> None:
        settings = cache._holder.settings
        outer = settings.contexts.keys() - settings.request_contexts
        self.vary = Vary({name: _tolerant(settings.contexts[name]) for name in outer})
        super().__init__(cache, "pages", vary=self.vary)
        # The local hit, or `ABSENT`.
        self.peek: Callable[[str], Any] = Signature(lambda name: None).compile_hit(
            ["name"], None, self.globals, "    return _sw_absent", awaits=False
        )


def _tolerant(context: Callable[[], object]) -> Callable[[], object]:
    def read() -> object:
        try:
            return context()
        except (LookupError, AttributeError, RuntimeError):  # an unset ContextVar, thread local, or Flask's `g`
            return _UNSET
        except Exception:
            return _UNREADABLE

    return read


# A local entry is listed in the index of one site only, so all page caches of a cache must enter through the same.
_sites: weakref.WeakValueDictionary[int, PageSite] = weakref.WeakValueDictionary()


def site_of(cache: Cache) -> PageSite:
    return _sites.setdefault(id(cache), PageSite(cache))


class _PagePolicy(Policy):
    def life(self, value: Any) -> float:
        return 0.0 if value is None else value.terms.life * (1 - _JITTER * chance.random() * value.terms.by_rule)

    def grace(self, value: Any) -> float:
        return float(value.terms.grace)


@functools.lru_cache(256)
def _recipe(vary: Vary, expected_life: float, background: bool) -> Recipe:
    """The ttl is a function, so that no canary makes a page outlive its max-age.

    `stale_ttl` only makes the stamps that are taken before the render last long enough.
    """
    policy = _PagePolicy(
        lambda page: page.terms.life,
        {
            "stale_ttl": expected_life,
            "background": background,
            "timeout": _PATIENCE,
            "store_if": lambda page: page is not None,
        },
    )
    return Recipe(_TEMPLATE, policy, lambda _, render: render(), lambda *_: None, vary=vary)


class PageCall(Call):
    old: tuple[Page, Entry] | None = None  # what it found in need of a refresh, at the tick `held_since`

    def __init__(
        self, site: PageSite, name: str, request: Request, headers: Sequence[Header], render: Callable[[], Any]
    ) -> None:
        rule = request.target.rule
        self._expected_life = rule.ttl + max(rule.while_revalidating, rule.if_error)
        super().__init__(site.bind()[1], _recipe(site.vary, self._expected_life, False), (name, render), current.get())
        self._request, self._headers = request, headers
        self.add_tags(request.target.tags)

    def hold(self, entry: Entry, since: int) -> None:
        """The core serves what a call holds to all who would wait, which HTTP allows only for some stale pages."""
        page: Page = hits.value_of(self, entry)
        self.held = self.old = None
        if page.suits(self._request, self._headers):
            self.old, self.held_since = (page, entry), since
            # A request has one render, and a mode or a check may need it after the cache has answered.
            in_background = page.terms.while_revalidating > 0 and not self.function.is_steered
            self.recipe = _recipe(self.recipe.vary, self._expected_life, in_background)
            if self.engine.now() < entry.expires + page.terms.while_revalidating:
                super().hold(entry, since)

    def answer(self, value: Any, entry: Entry) -> None:
        super().answer(value, entry)
        if not value.suits(self._request, self._headers):
            self.entry = None  # it is only the index to another variant, and no check should compare it

    def is_stale(self) -> bool:
        return self.held is not None and self.engine.now() >= self.held.expires

    def standing(self) -> tuple[Page, Entry] | None:
        """The old page, unless it has been invalidated since it was found."""
        if self.old is None or self.engine.ledger.changed(self.old[1].names(), self.held_since):
            return None
        return self.old

    def spare(self, *, unreachable: bool) -> Entry | None:
        """The old entry, if it may take the place of an error."""
        if (old := self.standing()) is None or old[0].terms.always_validate:
            return None
        terms, entry = old[0].terms, old[1]
        allowed = max(terms.while_revalidating, terms.if_unreachable if unreachable else terms.if_error)
        return entry if self.engine.now() < entry.expires + allowed else None
