"""Which route a path gets, and settings that would not do what they seem to say."""

import re

import pytest

from seawall import Cache, ConfigError
from seawall.web import ASGIPageCache, Route


def kept(site, *paths):
    return [path for path in paths if site.get(path).body == site.get(path).body]


def test_the_most_precise_route_counts(alone):
    site = alone({"/docs/drafts/{name}": Route(), "/*": "5m", "/docs/*": Route(), "/docs/{name}": "1m"})
    assert kept(site, "/a/b", "/docs/a/b", "/docs/a", "/docs/drafts/a") == ["/a/b", "/docs/a"]


@pytest.mark.parametrize("other", ["/*", "/{section}/{slug}", "/*/export.csv", "/admin/export.csv"])
def test_an_exclusion_beats_every_other_route_and_the_response_s_own_lifetime(alone, backend, other):
    backend.says({"Cache-Control": "public, max-age=60"})
    site = alone({"/admin/*": False, other: "5m"})
    assert kept(site, "/admin/export.csv", "/shop/export.csv") == ["/shop/export.csv"]


def test_a_route_that_an_exclusion_covers_whole_is_reported(alone, caplog):
    alone({"/*": "5m", "/{a}/{b}": "5m", "/admin/*": False, "/p/{id}": False, "/p/*": "1m", "/admin/help/{t}": "1m"})
    assert re.findall(r"route '(.*)' caches nothing", caplog.text) == ["/admin/help/{t}"]


def test_a_write_to_an_excluded_path_still_invalidates_its_route_s_tags(alone):
    tags = ["product:{id}"]
    site = alone({"/admin/*": False, "/admin/p/{id}": Route(tags=tags), "/p/{id}": Route("5m", tags=tags)})
    assert site.bodies("/p/1", "/p/1") == [1, 1]
    site.get("/admin/p/1", method="POST")
    assert site.bodies("/p/1") == [3]


@pytest.mark.parametrize("exclusion", ["/admin/*", "/admin/**", "/admin/", "/admin", "/admin.*"])
def test_an_exclusion_covers_all_that_a_router_may_take_for_its_paths(alone, exclusion):
    site = alone({"/*": "5m", "/{section}/{slug}": "5m", exclusion: False})
    paths = ["/admin", "/admin/", "/Admin/users", "//admin/users", "/admin;v=1/users", "/admin%5Cusers", "/%61dmin/a"]
    assert kept(site, *paths, "/shop/admin") == ["/shop/admin"]


def test_an_exclusion_goes_no_further_than_that(alone):
    site = alone({"/*": "5m", "/": False, "/p": False, "/p/{id}": "5m", "/caf%C3%A9": False})
    assert kept(site, "/", "/p", "/p/1/edit", "/caf%C3%A9", "/p/1", "/press") == ["/p/1", "/press"]
    site = alone({"/*": "5m", "/{user}": False, "*.*": False})
    assert kept(site, "/ann", "/a/b.css", "/shop/1") == ["/shop/1"]


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"routes": {"/admin/.*": False}}, 'Write "/admin/*"'),
        ({"routes": {"^/admin/.+$": False}}, 'Write "/admin/*"'),
        ({"routes": {"~ ^/admin": False}}, 'Write "/admin*"'),
        ({"routes": {"/admin/(.*)": False}}, 'Write "/admin/*"'),
        ({"routes": {"/admin/* ": False}}, 'Write "/admin/*"'),
        ({"routes": {r"/users/\d+/mail": False}}, 'Write "/users/*/mail"'),
        ({"routes": {"/users/[0-9]+": False}}, 'Write "/users/*"'),
        ({"routes": {r"*\.pdf$": False}}, 'Write "*.pdf"'),
        ({"routes": {"/(admin|cart)/*": False}}, "Give each its own"),
        ({"routes": {"/admin/*, /cart/*": False}}, "Give each its own"),
        ({"routes": {"*.{css,js}": "1h"}}, "Give each its own"),
        ({"routes": {"/#/admin": False}}, "must be a path"),
        *[({"routes": {"/a": word}}, "or False to cache nothing") for word in ("off", "false", True, Route(False))],
        *[
            ({option: [name]}, 'Write "X-Team-Id".')
            for option in ("credential_headers", "ignore_headers")
            for name in ("X-Team-Id:", "X-Team-Id ", "HTTP_X_TEAM_ID", "$http_x_team_id", "req.http.X-Team-Id")
        ],
        ({"credential_headers": ["X-Team-Id, X-Uid"]}, 'Write "X-Team-Id", "X-Uid".'),
        ({"credential_headers": ["^X-Team-.*"]}, 'Write "X-Team-*".'),
        ({"routes": {"/a": Route(5, vary="X-Team-Id")}}, "must be a list"),
        ({"routes": {"/a": Route(5, vary=["X-Team-Id: 1"])}}, 'Write "X-Team-Id".'),
        ({"routes": {"/a": Route(5, vary=["X-Team-*"])}}, "takes no pattern"),
        ({"ignore_headers": ["Cookie"]}, "ignore_cookies"),
        ({"ignore_headers": ["Authorization"]}, "Cache-Control: public"),
        ({"ignore_cookies": ["_ga, _fbp"]}, 'write "_ga", "_fbp".'),
        ({"ignore_cookies": ["^_ga.*"]}, 'write "_ga*".'),
        ({"ignore_cookies": ["seen=1"]}, 'write "seen".'),
    ],
    ids=str,
)
def test_a_setting_that_would_match_nothing_is_refused_with_its_spelling(options, advice):
    with pytest.raises(ConfigError, match=re.escape(advice)):
        ASGIPageCache(None, Cache("memory://", namespace="test"), **options)
