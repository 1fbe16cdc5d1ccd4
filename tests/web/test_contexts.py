"""Pages of a cache that varies by tenant, wherever the tenant is set."""

import contextvars
import threading

import pytest

from seawall import Cache
from seawall.web import Route
from tests.web.support import Answer, Site
from verify.servers.rigs import eventually

tenant = contextvars.ContextVar("tenant")


@pytest.fixture
def site_with(connect, rig, backend):
    """Its requests are in the context of their query's tenant, which outer middleware takes out of the URL."""

    def make(context, routes=None, enter=tenant.set):
        site = Site(connect(rig, vary={"tenant": context}), backend, routes or {"/*": "5m"}, {})
        pages = site.pages

        def wsgi(environ, start_response):
            if environ["QUERY_STRING"]:
                enter(environ["QUERY_STRING"])
            return pages({**environ, "QUERY_STRING": ""}, start_response)

        async def asgi(scope, receive, send):
            if scope["query_string"]:
                enter(scope["query_string"].decode())
            await pages({**scope, "query_string": b""}, receive, send)

        site.outermost = asgi if site.loop else lambda *given: contextvars.copy_context().run(wsgi, *given)
        return site

    return make


def test_each_tenant_of_outer_middleware_has_its_own_page_and_a_purge_reaches_all(site_with):
    one, other = site_with(tenant.get), site_with(tenant.get)
    urls = ["/p/1?a", "/p/1?b", "/p/1"]  # the last leaves the variable unset
    assert one.bodies(*urls * 2) + other.bodies(*urls) == [1, 2, 3] * 3
    assert one.purge("/p/1")
    assert other.bodies(*urls) == [4, 5, 6]
    one.get("/p/1?a", method="POST")
    assert other.bodies(*urls) == [8, 9, 10]


def test_a_public_page_stays_with_its_tenant(site_with, backend):
    backend.says({"Cache-Control": "public"})
    site = site_with(tenant.get)
    assert [site.get(f"/p/1?{who}", headers).body for who in "ab" for headers in ({}, {"Cookie": "id=1"})] == [
        *[b"1"] * 2,
        *[b"2"] * 2,
    ]


def test_one_tenant_s_private_page_does_not_keep_another_s_from_being_stored(site_with, backend):
    site = site_with(tenant.get)
    backend.says({"Cache-Control": "private"})
    site.bodies(*["/p/1?a"] * 3)
    backend.says({})
    assert site.get("/p/1?b").outcome == "fwd=miss; stored"


@pytest.mark.parametrize("context", [lambda: 1 / 0, threading.Lock], ids=["raises", "has no text"])
def test_a_context_that_cannot_be_named_sends_the_request_to_the_application(site_with, caplog, context):
    site = site_with(context)
    assert site.bodies("/p/1", "/p/1") == [1, 2]
    assert site.get("/p/1").outcome == "fwd=bypass"
    assert caplog.text.count("Pages are not cached while a context (tenant)") == 1


def test_a_lifetime_does_not_vouch_for_a_header_from_which_the_render_may_take_its_tenant(site_with, backend):
    backend.says({"Cache-Control": "max-age=60"})
    site = site_with(tenant.get, {"/teams/*": Route(vary=["X-Team"])})
    assert site.bodies({}, {"X-Team": "a"}, {"X-Team": "b"}, {}) == [1, 2, 3, 1]
    assert [site.get("/teams/1", {"X-Team": team}).body for team in "aba"] == [b"4", b"5", b"4"]


def test_a_context_that_the_framework_sets_from_the_request_is_not_read_before_the_render(backend):
    left_over = iter(range(100))  # as the last request left it in this thread
    cache = Cache("memory://", namespace="test", vary={"language": lambda: next(left_over)})
    cache._runtime_ref.settings.request_contexts.add("language")
    assert Site(cache, backend, {"/*": "5m"}, {}).bodies("/a", "/a") == [1, 1]


@pytest.mark.parametrize("by_thread", [False, True])
def test_a_refresh_in_the_background_is_for_its_own_tenant(backend, by_thread):
    local = threading.local()
    read = (lambda: getattr(local, "tenant", "nobody")) if by_thread else tenant.get
    backend.view = lambda asked: Answer(f"{read()} {asked.number}".encode())
    cache = Cache("memory://", namespace="test", vary={"tenant": read})
    site = Site(cache, backend, {"/*": Route(60, stale_while_revalidate=600)}, {})

    def scenario():
        local.tenant = "a"
        tenant.set("a")
        assert site.get("/a").body == b"a 1"
        site.age(61)
        eventually(lambda: site.get("/a").body != b"a 1")
        assert site.get("/a").body == b"a 2"

    contextvars.copy_context().run(scenario)
