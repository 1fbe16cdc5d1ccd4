"""A page follows its data, and is served past its expiry only as HTTP allows."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

from seawall import depends_on
from seawall.testing import Sandbox
from seawall.web import Route, page_name
from tests.support.staging import engine_of, redis_of, results, start, until_waiting, until_waiting_elsewhere
from tests.web.support import Answer, Site
from verify.servers.rigs import eventually


def failing(_):
    raise RuntimeError("the database is down")


def at_rest(site):
    eventually(lambda: not engine_of(site.cache).flights.in_background)


def test_a_page_depends_on_the_cached_calls_of_its_render(worker, backend, source):
    one, other = worker({"/*": "5m"}), worker({"/*": "5m"})
    row = one.cache.cached("row:{id}", ttl="5m")(lambda id: source.read(id))
    row(1)
    backend.view = lambda _: Answer(row(1).encode())
    assert [site.get("/a").body for site in (one, other, other)] == [b"v1"] * 3
    source.rows[1] = "v2"
    assert row.invalidate(1)
    assert [site.get("/a").body for site in (one, other)] == [b"v2"] * 2
    assert len(backend.asked) == 2


@pytest.mark.parametrize("name", ["key:1", "key:2", "key:3", "key:4,5", "tag:7", "read:1", "page:/p/7"])
def test_names_that_reach_a_page(worker, backend, name):
    def view(asked):
        depends_on("read:1")
        return Answer(b"%d" % asked.number, {"Surrogate-Key": "key:1  key:2, key:3 key:4,5"})

    backend.view = view
    one, other = (worker({"/p/{id}": Route("5m", tags=["tag:{id}"])}) for _ in range(2))
    assert one.bodies("/p/7") + other.bodies("/p/7", "/p/7") == [1, 1, 1]
    one.cache.invalidate("unrelated")
    assert other.bodies("/p/7") == [1]
    one.cache.invalidate(name)
    assert other.bodies("/p/7") == [2]


def test_a_page_invalidated_during_its_render_is_not_kept(site, backend):
    backend.says({"Surrogate-Key": "row:1"})
    hold = backend.hold_next()
    first = start(site.get, "/p/1")
    hold.reached()
    site.cache.invalidate("row:1")
    hold.release()
    assert results([first])[0].outcome == "fwd=miss"
    assert site.bodies({}, {}) == [2, 2]


def test_purging(site):
    urls = ["/p/é", "/p/é?a=1&b=2", "/p/é?c", "/p/2"]
    assert site.bodies(*(url.replace("é", "%C3%A9") for url in urls)) == [1, 2, 3, 4]
    site.purge("https://elsewhere.test/p/é?b=2&a=1")
    assert site.bodies(*(url.replace("é", "%C3%A9") for url in urls)) == [1, 5, 3, 4]
    site.cache.invalidate(page_name("/p/é"))
    assert site.bodies(*(url.replace("é", "%C3%A9") for url in urls)) == [6, 7, 8, 4]


@pytest.mark.parametrize(
    ("method", "status", "kept"),
    [("POST", 303, False), ("DELETE", 204, False), ("PUT", 403, True), ("OPTIONS", 200, True)],
)
def test_a_successful_write_invalidates_its_url_and_what_it_names(worker, backend, method, status, kept):
    one, other = worker({"/*": "5m"}), worker({"/*": "5m"})
    urls = ["/p/1", "/p/1?x", "/p/2", "/p/3", "/p/4"]
    backend.view = lambda asked: Answer(b"1", {"Surrogate-Key": asked.path})
    other.bodies(*urls)
    backend.says({"Location": "2", "Surrogate-Key": "/p/3"}, status)
    assert one.get("/p/1", method=method).outcome == "fwd=method"
    backend.says({})
    assert [body == 1 for body in other.bodies(*urls)] == [kept] * 4 + [True]


def test_requests_for_a_cold_page_share_one_render(worker, backend):
    one, other = worker({"/*": "5m"}), worker({"/*": "5m"})
    hold = backend.hold_next()
    requests = [start(one.get, "/a")]
    hold.reached()
    requests += [start(site.get, "/a") for site in (one, other) * 5]
    until_waiting(one.cache, 5)
    until_waiting_elsewhere(other.cache)
    hold.release()
    answers = results(requests)
    assert {got.body for got in answers} == {b"1"}
    assert answers[1].outcome == "fwd=miss; collapsed"


@pytest.mark.parametrize("by_rule", [True, False])
def test_stale_while_revalidate(alone, backend, by_rule):
    site = alone({"/*": Route(60, stale_while_revalidate=60)} if by_rule else None)
    backend.says({} if by_rule else {"Cache-Control": "max-age=60, stale-while-revalidate=60"})
    site.get("/a")
    site.age(61)
    hold = backend.hold_next()
    stale = [site.get("/a") for _ in range(3)]
    assert [(got.body, got.outcome) for got in stale] == [(b"1", "hit; detail=stale")] * 3
    hold.reached()
    hold.release()
    at_rest(site)
    assert site.bodies("/a") == [2]
    site.purge("/a")
    assert site.bodies("/a") == [3]
    site.age(121)
    assert site.bodies("/a") == [4]


def test_a_background_render_has_the_context_of_its_request(alone, backend):
    tenant = contextvars.ContextVar("tenant", default=b"nobody")
    site = alone({"/*": Route(60, stale_while_revalidate=60)})
    backend.view = lambda asked: Answer(tenant.get() + b"%d" % asked.number)
    tenant.set(b"acme")
    site.get("/a")
    site.age(61)
    site.get("/a")
    at_rest(site)
    assert site.get("/a").body == b"acme2"


@pytest.mark.parametrize("view", [failing, lambda _: Answer(b"0", status=503)], ids=["raises", "503"])
@pytest.mark.parametrize("directive", ["stale-if-error", "stale-while-revalidate"])
def test_an_expired_page_stands_in_for_an_error_and_an_invalidated_one_never(alone, backend, view, directive):
    site = alone()
    backend.says({"Cache-Control": f"max-age=60, {directive}=60"})
    site.bodies("/a", "/b")
    site.age(61)
    backend.view = view
    assert site.bodies("/a", "/b") == [1, 2]
    at_rest(site)
    site.purge("/a")
    backend.says({}, 500)
    assert site.get("/a").status == 500
    site.age(60)
    assert site.get("/b").status == 500


def test_stale_if_error_serves_nothing_stale_without_an_error(alone, backend):
    site = alone({"/*": Route(60, stale_if_error=60)})
    site.get("/a")
    site.age(61)
    hold = backend.hold_next()
    requests = [start(site.get, "/a") for _ in range(3)]
    until_waiting(site.cache, 2)
    hold.release()
    assert {got.body for got in results(requests)} == {b"2"}


@pytest.mark.parametrize("invalidated", [False, True])
def test_waiters_share_a_failed_refresh(alone, backend, invalidated):
    site = alone({"/*": Route(60, stale_if_error=60)})
    site.get("/a")
    site.age(61)
    backend.says({}, 500)
    hold = backend.hold_next()
    requests = [start(site.get, "/a") for _ in range(3)]
    until_waiting(site.cache, 2)
    hold.reached()
    if invalidated:
        site.purge("/a")
    hold.release()
    assert {got.status for got in results(requests)} == {500 if invalidated else 200}
    assert len(backend.asked) == (4 if invalidated else 2)


def test_must_revalidate_forbids_stale_pages(alone, backend):
    site = alone({"/*": Route(60, stale_if_error=60, stale_while_revalidate=60)})
    backend.says({"Cache-Control": "max-age=60, must-revalidate"})
    site.get("/a")
    site.age(61)
    backend.says({}, 500)
    assert site.get("/a").status == 500


def validating(control, **confirmation):
    def view(asked):
        if asked.headers.get("if-none-match") == '"v1"':
            return Answer(b"", {"X-Render": str(asked.number), **confirmation}, 304)
        depends_on("row:1")
        return Answer(b"%d" % asked.number, {"ETag": '"v1"', "Cache-Control": control, "X-Render": "first"})

    return view


def test_a_confirmed_page_keeps_its_body_and_its_dependencies(alone, backend):
    site, backend.view = alone(), validating("max-age=60")
    site.get("/a")
    site.age(61)
    got = site.get("/a")
    assert (got.status, got.body, got.headers["x-render"]) == (200, b"1", "2")
    assert got.outcome == "fwd=stale; fwd-status=304; stored"
    assert site.get("/a").outcome == "hit"
    site.cache.invalidate("row:1")
    assert site.bodies("/a") == [3]


def test_a_date_does_not_confirm_a_page_whose_etag_has_changed(alone, backend):
    def view(asked):
        headers = {"ETag": f'"{asked.number}"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        is_same = asked.headers.get("if-modified-since") == headers["Last-Modified"]
        return Answer(b"", headers, 304) if is_same else Answer(b"%d" % asked.number, headers)

    site, backend.view = alone({"/*": 60}), view
    site.get("/a")
    site.age(61)
    assert site.bodies("/a") == [2]


def test_a_confirmation_cannot_make_a_variant_everyone_s(alone, backend):
    def view(asked):
        if "if-none-match" in asked.headers:  # middleware adds its own Vary, and the view does not run
            return Answer(b"", {"Vary": "Cookie"}, 304)
        return Answer(b"%d" % asked.number, {"ETag": '"v1"', "Vary": "X-Team, Cookie"})

    site, backend.view = alone({"/*": 60}), view
    site.bodies({"X-Team": "red"})
    site.age(61)
    assert site.bodies({"X-Team": "red"}, {"X-Team": "blue"}) == [1, 3]
    assert site.get("/p/1", {"X-Team": "red"}).headers["vary"] == "X-Team, Cookie"


def test_a_confirmation_with_a_cookie_is_for_its_own_client(alone, backend):
    site, backend.view = alone(), validating("max-age=60", **{"Set-Cookie": "id=1"})
    site.get("/a")
    site.age(61)
    got = site.get("/a")
    assert (got.status, got.body, got.headers["set-cookie"]) == (200, b"1", "id=1")
    backend.says({})
    assert "set-cookie" not in site.get("/a").headers


def test_a_no_cache_page_is_confirmed_each_time(site, backend):
    backend.view = validating("no-cache")
    assert site.bodies({}, {}, {}, {}) == [1, 1, 1, 1]
    assert len(backend.asked) == 4
    backend.says({"Cache-Control": "no-cache"}, 403)
    assert site.get("/p/1").status == 403


@pytest.mark.parametrize(("kind", "options"), [("cluster", {}), ("sentinel", {}), ("single", {"local_memory": 0})])
def test_other_deployments(shared_rig, connect, backend, kind, options):
    one, other = (Site(connect(shared_rig(kind), **options), backend, {"/*": "5m"}, {}) for _ in range(2))
    assert one.bodies("/{a}?b") + other.bodies("/{a}?b") == [1, 1]
    assert one.purge("/{a}")
    assert other.bodies("/{a}?b") + one.bodies("/{a}?b") == [2, 2]


def test_pages_are_served_without_redis(own_rig, connect, backend):
    site = Site(connect(own_rig, outage_ttl="1h"), backend, {"/*": "5m"}, {})
    own_rig.server.kill()
    assert site.bodies("/a", "/a") == [1, 1]
    assert site.get("/a", method="POST").status == 200
    assert site.bodies("/a") == [3]


def test_a_bypass_reaches_pages(site):
    assert site.bodies({}, {}) == [1, 1]
    with site.cache.bypass():
        assert site.bodies({}, {}) == [2, 3]
    assert site.bodies({}) == [1]


def test_a_no_cache_page_never_stands_in_for_an_error(alone, backend):
    site, backend.view = alone(), validating("no-cache")
    site.get("/a")
    for entry in engine_of(site.cache).local._entries.values():
        entry.until = entry.due = 0  # due for an early refresh
    backend.says({}, 500)
    assert site.get("/a").status == 500


@pytest.mark.parametrize("mode", ["off", "shadow"])
def test_a_mode_reaches_pages(alone, mode):
    site = alone({"/*": Route(60, stale_while_revalidate=60)})
    assert site.bodies({}, {}, {}) == [1, 1, 1]
    site.cache.set_mode(mode, function="pages")
    assert site.bodies({}, {}) == [2, 3]
    site.age(61)
    assert site.bodies({}, {}) == [4, 5]


def test_a_canary_does_not_keep_a_page_past_its_max_age(memory, alone, backend):
    backend.says({"Cache-Control": "max-age=10"})
    with Sandbox() as sandbox:
        site = alone()
        memory.canary("pages", ttl="1h", share=0.999999, check=0)
        assert site.bodies({}, {}) == [1, 1]
        sandbox.advance(11)
        assert site.bodies({}) == [2]


def test_two_page_caches_on_one_cache_both_hear_a_purge(memory, backend):
    sites = [Site(memory, backend, {"/*": "5m"}, {}) for _ in range(2)]
    assert [site.bodies("/a", "/a", "/a") for site in sites] == [[1] * 3] * 2
    sites[0].purge("/a")
    assert [site.bodies("/a") for site in reversed(sites)] == [[2], [2]]


def test_a_page_depends_on_what_its_render_read_in_a_thread_pool(site, backend):
    prices = {1: 10}
    cache = getattr(site.cache, "target", site.cache)
    price = cache.cached("price:{id}", ttl="5m")(lambda id: prices[id])
    with ThreadPoolExecutor(1) as pool:
        backend.view = lambda _: Answer(b"%d" % pool.submit(price, 1).result())
        assert [site.get("/p/1").outcome for _ in range(2)] == ["fwd=miss; stored", "hit"]
        prices[1] = 12
        price.invalidate(1)
        assert site.bodies("/p/1") == [12]


@pytest.mark.parametrize("news", ["a switch", "another protocol"])
def test_a_workers_first_request_heeds_the_news_even_if_it_is_partial(rig, worker, site, news):
    site.get("/p/1")
    assert worker({"/p/*": "5m"}).get("/p/1", method="HEAD").outcome == "hit"
    if news == "a switch":
        assert site.cache.set_mode("off")
    else:
        rig.at("").hset(redis_of(site.cache).keys.common, "protocols", f"99={2**50}")
    assert worker({"/p/*": "5m"}).get("/p/1", method="HEAD").outcome != "hit"
