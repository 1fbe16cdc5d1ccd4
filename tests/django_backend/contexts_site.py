"""A project whose results depend on the language, the time zone and the tenant. Run in a process of its own."""

import asyncio
import contextvars
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from datetime import timezone as offset

import django
from asgiref.sync import async_to_sync, sync_to_async
from django.conf import settings
from django.db import connection
from django.test import override_settings
from django.utils import timezone, translation

NOON = datetime(2020, 1, 1, 12, tzinfo=UTC)


def both(cache, body, **options):
    """The body as a cached `def`, and as a cached `async def` that is called from here."""

    async def awaited():
        return await sync_to_async(body)()

    name = body.__name__
    return (
        cache.cached(name, ttl="1h", **options)(body),
        async_to_sync(cache.cached(f"async {name}", ttl="1h", **options)(awaited)),
    )


def languages(cache):
    def yes():
        return translation.gettext("Yes")

    def check(function):
        for language, text in [("de", "Ja"), ("fr", "Oui"), (None, "Yes")] * 3:
            with translation.override(language):
                assert function() == text

    functions = both(cache, yes)
    for function in functions:
        check(function)
    assert cache.stats().total.loads == 6

    with translation.override("de"), ThreadPoolExecutor() as pool:  # where asgiref may hide the language
        readers = cache._runtime_ref.settings.contexts["language"], translation.get_language
        assert len({pool.submit(contextvars.copy_context().run, read).result() for read in readers}) == 1

    translation.deactivate()
    assert [function() for function in functions] == ["Yes", "Yes"]
    with override_settings(LANGUAGE_CODE="fr"):
        assert [function() for function in functions] == ["Oui", "Oui"]
    check(functions[0])


def zones(cache):
    def hour():
        return timezone.localtime(NOON).hour

    one, two = offset(timedelta(hours=1), "local"), offset(timedelta(hours=2), "local")
    for function in both(cache, hour):
        for zone, expected in [(None, 12), ("Asia/Tokyo", 21), (one, 13), (two, 14)] * 3:
            with timezone.override(zone):
                assert function() == expected
        with override_settings(TIME_ZONE="America/Lima"):
            assert function() == 7


def tenants(cache):
    from django_tenants.utils import schema_context

    def schema():
        return connection.schema_name

    for function in both(cache, schema):
        before = cache.stats().total.loads
        for name in ["public", "acme", "globex"] * 3:
            with schema_context(name):
                assert function() == name
        assert (function(), cache.stats().total.loads) == ("public", before + 3)

    @cache.cached("in a view", ttl="1h")
    async def in_a_view():
        return await sync_to_async(schema)()

    async def request(name):
        await sync_to_async(lambda: connection.set_schema(name))()  # as the middleware does under ASGI
        assert connection.schema_name == "public"  # the loop has a connection of its own
        return await in_a_view()

    assert [asyncio.run(request(name)) for name in ("public", "acme", "acme")] == ["public", "acme", "acme"]


def main(case):
    more, vary = {"INSTALLED_APPS": ["seawall.django"]}, {}
    if case == "tenants":
        more = {
            "INSTALLED_APPS": ["seawall.django", "django.contrib.contenttypes", "django.contrib.auth"],
            "DATABASES": {"default": {"ENGINE": "django_tenants.postgresql_backend", "NAME": "never opened"}},
            "TENANT_MODEL": "auth.Group",
        }
    if case == "own":
        vary = {"language": lambda: "one", "region": lambda: "eu"}
    if case == "another asgiref":
        import asgiref.local

        asgiref.local._Storage.__slots__ = ()
    seawall = {"URL": "memory://", "NAMESPACE": "site", "OPTIONS": {"vary": vary}}
    settings.configure(SEAWALL=seawall, TIME_ZONE="UTC", **more)
    from seawall.django import cache  # before the apps are loaded, as an `apps.py` may

    django.setup()
    chosen = cache._runtime_ref.settings
    if case == "own":
        assert ({*chosen.contexts}, chosen.request_contexts) == ({"language", "timezone", "region"}, {"timezone"})
        assert chosen.contexts["language"]() == "one"
    elif case == "tenants":
        assert chosen.request_contexts == {"language", "timezone", "tenant"}
        tenants(cache)
    else:
        languages(cache)
        zones(cache)


if __name__ == "__main__":
    main(sys.argv[1])
