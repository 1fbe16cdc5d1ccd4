"""Test runners swap the database. The site must not serve what tests load, nor may they see what it has cached."""

from __future__ import annotations

import sys
from collections.abc import Callable

from seawall import ext
from seawall.cache import Cache


def is_testing() -> bool:
    """Whether `setup_test_environment` has run, as it does in every runner, or this is `manage.py testserver`."""
    if hasattr(getattr(sys.modules.get("django.test.utils"), "_TestState", None), "saved_data"):
        return True
    return sys.argv[1:2] == ["testserver"] and "django.core.management.commands.testserver" in sys.modules


def keep_from_the_site(cache: Cache, on_test: Callable[[], object]) -> None:
    """Move the cache to `memory://` once tests have begun.

    Django sends no signal then. So ask whenever the cache is reached anew: at a function's first call, with each
    connection, and after a sandbox has put the site's Redis back.
    """

    def choose() -> str | None:
        if not is_testing():
            return None
        on_test()
        return "memory://"

    ext.redirect(cache, choose)
