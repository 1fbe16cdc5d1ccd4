"""Asking a Bloom filter directly, for an extension that rejects unknown ids before any cached call is made."""

from __future__ import annotations

from typing import Any, Literal

from seawall._base.steps import Steps
from seawall._core.functions import Guard
from seawall._keys.names import Template
from seawall._runtime.refs import BaseCache, ref_of
from seawall.bloom.api import Bloom, spec_of


class Filter:
    """A filter from `Cache.bloom`. `template` makes one of its names from the values that it is asked about."""

    def __init__(self, cache: BaseCache, bloom: Bloom, template: Template) -> None:
        self._ref, self._template = ref_of(cache), template
        self._spec = spec_of(bloom, self._ref)
        self.name: str = self._spec.design.name
        """Invalidating it has the filter rebuilt."""

    def start(self) -> None:
        """Start to fetch or build it, which otherwise begins with the first question."""
        self._guard().touch()

    def ask(self, values: tuple[Any, ...]) -> Steps[Literal["maybe", "no", "sample"]]:
        """Whether the id exists. A "sample" is a no that should be checked: ask the source, and `refute` if wrong."""
        guard, reader = self._guard(), self._ref.live().engine.reader
        guard.touch()
        if not reader.is_trusted() and (yield from reader.renew()) is not None:
            return "maybe"
        if reader.is_suspended or not guard.denies(values):
            return "maybe"
        return "sample" if guard.wants_sample() else "no"

    def refute(self, values: tuple[Any, ...]) -> Steps[None]:
        """Report an id that exists though the filter lacks it."""
        return self._guard().refute(self._template.tag(values))

    def _guard(self) -> Guard:
        return self._ref.live().part(self, lambda runtime: self._spec.guard(runtime, self._template))
