"""A header that may say who is asking keeps a request from a route's pages, and the everyday ones do not."""

import re

import flask
import pytest
from fastapi import FastAPI, Security
from fastapi.security import APIKeyHeader
from starlette.testclient import TestClient

from seawall import Cache
from seawall.web import ASGIPageCache, Route, WSGIPageCache
from tests.support.staging import results, start, until_waiting
from tests.web.support import Answer

ALL = {"/*": "5m"}
IDENTITIES = """
    X-Access-Code X-App-Id X-Login X-Uid X-Sid X-Identity X-Bearer X-Member-Id X-Team-Id X_Company_Id X-Shop-Domain
    X-Hasura-Role X-Telegram-Init-Data X-WP-Nonce X-Device-Id X-License Sec-Session-Id Baggage Remote-Groups
    X-Amzn-Oidc-Identity Cf-Access-Jwt-Assertion X-Goog-Authenticated-User-Id X-Ms-Client-Principal X-Appengine-Cron
"""

# In both tables, # stands for what differs from one visitor to the next.
BROWSERS = {
    "Chrome": """
        Sec-CH-UA: "Chromium";v="13#"|Sec-CH-UA-Mobile: ?0|Sec-CH-UA-Platform: "Linux"|Upgrade-Insecure-Requests: 1
        User-Agent: Mozilla/5.0 Chrome/13#|Accept: text/html,image/avif,*/*;q=0.8|Sec-Fetch-Site: cross-site
        Sec-Fetch-Mode: navigate|Sec-Fetch-User: ?1|Sec-Fetch-Dest: document|Referer: https://search.test/?q=#
        Accept-Encoding: gzip, br, zstd|Accept-Language: en-US,en;q=0.9|Priority: u=0, i|Sec-Purpose: prefetch""",
    "Firefox": """
        User-Agent: Mozilla/5.0 Firefox/14#|Accept: text/html,*/*;q=0.8|Accept-Language: de,en;q=0.3|DNT: 1|Sec-GPC: 1
        Alt-Used: shop.test|Connection: keep-alive|TE: trailers|Pragma: no-cache|Cache-Control: no-cache""",
    "Safari": "User-Agent: Mozilla/5.0 Version/1#.0 Mobile/15E148|Accept: text/html|Sec-Fetch-Dest: document",
}
FRONTS = {
    "Cloudflare": """
        CF-Ray: #-FRA|CF-Connecting-IP: 192.0.2.#|CF-IPCountry: DE|CF-Visitor: {"scheme":"https"}
        CDN-Loop: cloudflare""",
    "CloudFront": """
        X-Amz-Cf-Id: #|Via: 2.0 #.cloudfront.net|CloudFront-Forwarded-Proto: https|CloudFront-Viewer-Country: DE
        CloudFront-Viewer-Address: 192.0.2.#:500#|CloudFront-Is-Mobile-Viewer: false|CloudFront-Viewer-TLS: #""",
    "Fastly": """
        Fastly-Client-IP: 192.0.2.#|Fastly-FF: #|Fastly-SSL: 1|Fastly-Client: 1|X-Timer: S#|X-Varnish: #
        Fastly-Orig-Accept-Encoding: gzip""",
    "Akamai": "Akamai-Origin-Hop: #|True-Client-IP: 192.0.2.#|X-Akamai-CONFIG-LOG-DETAIL: true",
    "ALB": "X-Amzn-Trace-Id: Root=1-#|X-Forwarded-Port: 443|X-Amzn-Tls-Version: TLSv1.#",
    "Google": """
        X-Cloud-Trace-Context: #/1|Forwarded: for="192.0.2.#";proto=https|X-Appengine-User-IP: 192.0.2.#
        X-Appengine-Country: DE|X-Appengine-Https: on|X-Appengine-Request-Log-Id: #|X-Appengine-Api-Ticket: #""",
    "Azure": """
        X-Azure-ClientIP: 192.0.2.#|X-Azure-SocketIP: 192.0.2.#|X-Azure-Ref: #|X-Azure-RequestChain: hops=1
        X-Azure-FDID: 55|X-ARR-LOG-ID: #|X-ARR-SSL: 2048|Client-IP: 192.0.2.#:500#|X-Client-Port: 500#|Max-Forwards: 10
        Disguised-Host: shop.test|WAS-Default-Hostname: a.test|X-Site-Deployment-Id: a|X-AppService-Proto: https""",
    "Heroku": "X-Request-Id: #|X-Request-Start: #|Connect-Time: #|Total-Route-Time: #|Via: 1.1 vegur",
    "Fly": "Fly-Client-IP: 192.0.2.#|Fly-Request-Id: #|Fly-Region: fra|Fly-Forwarded-Proto: https|Fly-Traceparent: #",
    "Vercel": """
        X-Vercel-Id: fra1::#|X-Vercel-Forwarded-For: 192.0.2.#|X-Vercel-IP-Country: DE|X-Vercel-Deployment-Url: a.test
        X-Vercel-Proxy-Signature: Bearer #|X-Vercel-Proxy-Signature-Ts: #|X-Vercel-Oidc-Token: #|X-Vercel-JA4-Digest: #
        Forwarded: for=192.0.2.#;host=shop.test;proto=https;sig=a#+b/=;exp=#""",
    "nginx, Traefik": "X-Real-IP: 192.0.2.#|X-Forwarded-Host: shop.test|X-Forwarded-Server: front",
    "Envoy": "X-Envoy-External-Address: 192.0.2.#|X-Envoy-Expected-Rq-Timeout-Ms: #|X-Envoy-Attempt-Count: #",
    "tracing": """
        Traceparent: 00-#|Tracestate: a=#|B3: #|X-B3-TraceId: #|X-Datadog-Trace-Id: #|Uber-Trace-Id: #|Newrelic: #
        Sentry-Trace: #|Baggage: sentry-trace_id=#, sentry-public_key=a""",
}


def visitor(number, *tables):
    text = "|".join([*tables, "X-Forwarded-For: 192.0.2.#|X-Forwarded-Proto: https"]).replace("#", str(number))
    return dict(line.strip().split(": ", 1) for line in re.split(r"[|\n]", text) if line.strip())


def test_a_header_that_is_not_known_neither_makes_nor_gets_a_route_s_page(alone):
    site = alone(ALL)
    asked = [{name: who} for name in IDENTITIES.split() for who in ("ann", "bob")]
    assert site.bodies(*asked, {}, *asked) == [*range(1, 2 * len(asked) + 2)]
    assert site.get("/p/1").outcome == "hit"


def test_fastapi_s_key_in_a_header_of_any_name():
    api = FastAPI()
    api.get("/orders")(lambda code=Security(APIKeyHeader(name="X-Access-Code")): code)  # noqa: B008
    client = TestClient(ASGIPageCache(api, Cache("memory://", namespace="test"), ALL))
    assert [client.get("/orders", headers={"X-Access-Code": who}).json() for who in ("ann", "bob")] == ["ann", "bob"]
    assert client.get("/orders").is_client_error


@pytest.mark.parametrize(
    ("routes", "options", "headers", "status"),
    [
        ({"/*": Route(missing_ttl=30)}, {}, {}, 404),
        (None, {"heuristic_ttl": "1h"}, {"Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}, 200),
        ({"/*": Route(stale_while_revalidate=60)}, {}, {"Cache-Control": "max-age=0"}, 200),
    ],
)
def test_so_it_is_with_every_other_lifetime_of_ours(alone, backend, routes, options, headers, status):
    backend.says(headers, status)
    site = alone(routes, **options)
    assert site.bodies({"X-Team": "a"}, {"X-Team": "b"}, {}, {"X-Team": "a"}, {}) == [1, 2, 3, 4, 3]


def test_a_request_with_such_a_header_does_not_get_the_page_that_it_waited_for(site, backend):
    backend.says({"Cache-Control": "public"})  # such requests wait only for a page that has been kept before
    site.get("/p/1", {"X-Team": "a"})
    site.purge("/p/1")
    backend.says({})
    hold = backend.hold_next()
    first = start(site.get, "/p/1", {"X-Team": "a"})
    hold.reached()
    waiter = start(site.get, "/p/1", {"X-Team": "b"})
    until_waiting(site.cache, 1)
    hold.release()
    assert [got.body for got in results([first, waiter])] == [b"2", b"3"]


def test_an_application_may_vouch_for_its_response(alone, backend):
    site, asked = alone(ALL), [{"X-Team": "a"}, {"X-Team": "b"}, {"X-Team": "a"}]
    for said, expected in [
        ({"Cache-Control": "max-age=60"}, [1, 1, 1]),
        ({"Cache-Control": "public"}, [2, 2, 2]),
        ({"Vary": "X-Team"}, [3, 4, 3]),
    ]:
        site.purge("/p/1")
        backend.says(said)
        assert site.bodies(*asked) == expected
    assert site.bodies(*[{"X-Team": "a", "X-Role": "admin"}] * 2) == [5, 6]


def test_the_header_is_named_in_cache_status_and_once_in_the_log(alone, backend, caplog):
    site = alone(ALL)
    assert {site.get("/p/1", {"X-Team": "hush"}).outcome for _ in range(4)} == {'fwd=bypass; detail="x-team"'}
    assert site.get("/p/1", {"X-Api-Key": "hush"}).outcome == 'fwd=bypass; detail="x-api-key"'
    assert site.get("/p/1", {'a"\\, b; ' + "c" * 99: "1"}).outcome == f'fwd=bypass; detail="a????b??{"c" * 56}"'
    assert (caplog.text.count('"x-team"'), caplog.text.count("hush")) == (1, 0)
    site.bodies(*[{f"X-{number}": "1"} for number in range(50)])
    assert caplog.text.count("ignore_headers") == 32


def test_a_header_is_not_blamed_for_a_response_that_is_private_anyway(alone, backend, caplog):
    backend.says({"Cache-Control": "private"})
    assert alone(ALL).get("/p/1", {"X-Team": "a"}).outcome == "fwd=miss"
    assert not caplog.text


def test_ignored_headers_make_no_difference_and_reach_the_application(alone, backend):
    site = alone(ALL, ignore_headers=["X-Screen-*", "accept_language", "X-CSRFToken", "User-Agent"])
    asked = [{"X-Screen-Width": "9"}, {"Accept-Language": "de"}, {"X-CSRFToken": "a"}, {"User-Agent": "Mobile"}, {}]
    assert site.bodies(*asked) == [1] * 5
    assert backend.asked[0].headers["x-screen-width"] == "9"


def test_a_pattern_ignores_no_credential_and_no_host(alone):
    site = alone(ALL, ignore_headers=["*"], credential_headers=["X-Team-*"])
    asked = [{name: "a"} for name in ("Cookie", "X-Api-Key", "X-Team-Id", "X-Forwarded-Host", "Host")]
    assert site.bodies({}, {"X-Other": "a"}, *asked) == [1, 1, 2, 3, 4, 5, 6]


def test_a_pattern_of_credentials_holds_against_the_application_s_lifetime(alone, backend):
    backend.says({"Cache-Control": "max-age=60"})
    assert alone(credential_headers=["X-Team-*"]).bodies({"X-Team-Id": "a"}, {"X-Team-Id": "b"}) == [1, 2]


def test_a_public_page_still_differs_by_a_host_that_is_listed_as_a_credential(alone, backend):
    backend.says({"Cache-Control": "public"})
    site = alone(ALL, credential_headers=["X-*"])
    assert site.bodies(*({"X-Forwarded-Host": host} for host in "abab")) == [1, 2, 1, 2]


@pytest.mark.parametrize("name", ["X-Team", "X-Tenant-Id", "Cookie", "User-Agent", "X-Forwarded-For"])
def test_a_route_keeps_a_page_for_each_value_of_its_vary(worker, name):
    routes = {"/p/*": Route("5m", vary=[name]), "/other": "5m"}
    asked = [{name: "a=1"}, {name: "a=2"}, {}]
    for site in worker(routes), worker(routes):
        assert site.bodies(*asked * 2) == [1, 2, 3] * 2
    assert site.get("/p/1").headers["vary"].lower() == name.lower()
    assert site.bodies(*[{name: "a=1", "Authorization": "a"}] * 2) == [4, 5]
    assert site.purge("/p/1")
    assert site.bodies(*asked) == [6, 7, 8]


def test_one_route_s_vary_vouches_for_no_other(alone):
    site = alone({"/teams/*": Route("5m", vary=["X-Team"]), "/p/*": "5m"})
    assert site.bodies({"X-Team": "a"}, {"X-Team": "a"}) == [1, 2]


@pytest.mark.parametrize("browser", BROWSERS)
def test_browsers_behind_cdns_and_load_balancers_get_hits(alone, browser):
    site = alone(ALL)
    for name, front in FRONTS.items():
        outcomes = [site.get(f"/{name}", visitor(number, BROWSERS[browser], front)).outcome for number in (1, 2, 3)]
        assert outcomes == ["fwd=miss; stored", "hit", "hit"], name


@pytest.mark.parametrize("said", [{}, {"Cache-Control": "public, max-age=60"}])
def test_variants_are_kept_apart_without_a_vary(alone, backend, said):
    names = """
        Accept Accept-Language Accept-Version DNT Sec-Fetch-Dest HX-Request HX-Target HX-Boosted Turbo-Frame X-Inertia
        X-Inertia-Partial-Data X-Up-Target X-PJAX X-Requested-With RSC CloudFront-Forwarded-Proto CF-Visitor Fastly-SSL
        Fly-Forwarded-Proto X-ARR-SSL X-AppService-Proto X-Appengine-Https Disguised-Host X-Envoy-Original-Path
        CF-IPCountry CF-IPCity CloudFront-Viewer-Country X-Vercel-IP-Country X-Appengine-City X-Akamai-Edgescape
        CloudFront-Is-Mobile-Viewer X-Envoy-Internal X-Forwarded-Groups
    """
    backend.says(said)
    asked = [{}, {"User-Agent": "Mobile Safari"}, *({name: value} for name in names.split() for value in "ab")]
    assert alone(ALL).bodies(*asked * 2) == [*range(1, len(asked) + 1)] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x-forwarded-for", "192.0.2.#, 10.0.0.9"),
        ("cf-connecting-ip", "2001:db8::#"),
        ("client-ip", "192.0.2.#:443"),
        ("forwarded", "for=192.0.2.#"),
        ("user-agent", "Mozilla/5.0 Firefox/14#"),
        ("referer", "https://mail.test/inbox?user=#&page=2"),
    ],
)
@pytest.mark.parametrize("in_body", [True, False])
def test_a_page_that_shows_something_of_its_client_is_for_that_client(alone, backend, name, value, in_body):
    def view(asked):
        shown = asked.headers[name].replace("&", "&amp;")
        return Answer(f"<p>{shown}</p>".encode()) if in_body else Answer(headers={"X-Seen": shown})

    backend.view, site = view, alone(ALL)
    got = [site.get("/p/1", {name: value.replace("#", number)}) for number in "121"]
    assert [each.outcome for each in got] == ["fwd=miss; stored", "fwd=vary-miss; stored", "hit"]


def test_a_page_that_only_resembles_its_client_is_for_everyone(alone, backend):
    backend.view = lambda _: Answer(b'192.0.2.15 127.0.0.1 <a href="https://shop.test/"> https://shop.test/p/12')
    site = alone(ALL)
    for path, referer in ("/a", "https://shop.test/"), ("/b", "https://shop.test/p/1"):
        site.get(path, {"X-Forwarded-For": "192.0.2.1, 127.0.0.1", "Referer": referer})
        assert site.get(path, {"X-Forwarded-For": "192.0.2.2"}).outcome == "hit"


def test_a_page_for_the_private_network_stays_there(alone):
    inside = ["10.0.0.5", "192.168.1.1:443, 127.0.0.1", "172.31.0.1", "100.64.0.1", "::1", "fd00::1", "::ffff:10.0.0.1"]
    outside = ["192.0.2.9", "10.0.0.5, 192.0.2.9", "172.32.0.1", "100.128.0.1", "2001:db8::1", "101.0.0.1", "unknown"]
    site = alone(ALL)
    for name in "X-Forwarded-For", "X-Real-IP":
        assert site.bodies({}, *({name: address} for address in inside + outside)) == [1] * 8 + [2] * 7


def test_so_it_does_without_a_proxy():
    app = flask.Flask(__name__)
    app.get("/")(lambda: "secret" if flask.request.remote_addr.startswith("10.") else flask.abort(403))
    app.wsgi_app = WSGIPageCache(app.wsgi_app, Cache("memory://", namespace="test"), ALL)
    for address, status in ("10.0.0.5", 200), ("192.0.2.9", 403):
        got = app.test_client().get("/", environ_base={"REMOTE_ADDR": address}, headers={"X-Real-IP": "10.0.0.5"})
        assert got.status_code == status


def test_a_page_that_shows_the_address_of_its_connection_is_not_kept():
    app = flask.Flask(__name__)
    app.get("/")(lambda: f"You are {flask.request.remote_addr}.")
    app.wsgi_app = WSGIPageCache(app.wsgi_app, Cache("memory://", namespace="test"), ALL)
    for address in "192.0.2.1", "192.0.2.2":
        assert address in app.test_client().get("/", environ_base={"REMOTE_ADDR": address}).text
