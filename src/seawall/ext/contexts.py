"""A cache's contexts: the functions in its `vary`, whose values are part of every key."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping

from seawall._core.settings import OfCache, settings_of
from seawall._keys.contexts import checked_contexts

__all__ = ["checked_contexts", "contexts_of", "mark_request_contexts", "request_contexts_of"]


def contexts_of(cache: OfCache) -> Mapping[str, Callable[[], object]]:
    """By their names."""
    return settings_of(cache).contexts


def request_contexts_of(cache: OfCache) -> Collection[str]:
    """The names of those that a framework sets from the request, such as the language."""
    return settings_of(cache).request_contexts


def mark_request_contexts(cache: OfCache, names: Iterable[str]) -> None:
    """Say that these contexts are set from the request, and so are not yet known when a page is looked up."""
    settings_of(cache).mark_request_contexts(names)
