"""Run by `test_django_visitors.py` in a process of its own, as Django takes its settings once."""

import base64
import contextlib
import json
import os
import pickle
import random
import re
import secrets
import threading

import django
import httpx
import pytest
from django.conf import settings

OURS = "seawall.django.middleware.PageCacheMiddleware"
INNER = [
    "django.middleware.gzip.GZipMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.http.ConditionalGetMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
PROCESSORS = ["django.contrib.auth.context_processors.auth", "django.contrib.messages.context_processors.messages"]
CONTRIBUTED = ["contenttypes", "auth", "sessions", "sites"]
DATABASE = {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SEAWALL_TEST_DATABASE"]}
SEAWALL = {"URL": "memory://", "NAMESPACE": "site"}
settings.configure(
    ROOT_URLCONF=__name__,
    ALLOWED_HOSTS=["*"],
    SECRET_KEY="for a test",
    INSTALLED_APPS=["seawall.django", *(f"django.contrib.{app}" for app in CONTRIBUTED)],
    DATABASES={"default": {**DATABASE, "OPTIONS": {"init_command": "PRAGMA synchronous=OFF"}}},  # no wait for the disk
    TEMPLATES=[
        {"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": {"context_processors": PROCESSORS}}
    ],
    PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
    SEAWALL=SEAWALL,
)
django.setup()

from django.contrib import auth, messages  # noqa: E402
from django.contrib.auth.models import Group, Permission, User  # noqa: E402
from django.contrib.sessions.models import Session  # noqa: E402
from django.contrib.sites import models as sites  # noqa: E402
from django.contrib.sites.shortcuts import get_current_site  # noqa: E402
from django.core.cache import caches  # noqa: E402
from django.core.exceptions import ImproperlyConfigured  # noqa: E402
from django.core.handlers.asgi import ASGIHandler  # noqa: E402
from django.core.handlers.wsgi import WSGIHandler  # noqa: E402
from django.core.management import call_command  # noqa: E402
from django.http import Http404, HttpRequest, HttpResponse, StreamingHttpResponse  # noqa: E402
from django.middleware import csrf  # noqa: E402
from django.template import engines  # noqa: E402
from django.test import Client, override_settings  # noqa: E402
from django.urls import path, re_path  # noqa: E402
from django.utils import translation  # noqa: E402
from django.views.decorators.cache import cache_page  # noqa: E402
from django.views.decorators.csrf import ensure_csrf_cookie  # noqa: E402
from starlette.testclient import TestClient  # noqa: E402

from seawall.django import cache, middleware  # noqa: E402
from seawall.ext import process_of  # noqa: E402
from seawall.web import Route, stale  # noqa: E402
from tests.support.staging import Hold, results, start  # noqa: E402
from tests.web.support import age_pages  # noqa: E402
from verify.servers.rigs import eventually  # noqa: E402

call_command("migrate", verbosity=0)

PAGE = engines["django"].from_string(
    "{{ user.username|default:'guest' }} {% for message in messages %}[{{ message }}]{% endfor %} "
    "{% for group in groups %}<{{ group.name }}>{% endfor %} {% csrf_token %} {{ other }}" + " filler" * 100
)
PAGES = {
    "/*": "5m",
    "/own/*": Route("5m", per_user=True),
    "/tenant/*": Route("5m", per_user=lambda request: request.user.is_active and request.user.username[0]),
    "/slow/*": Route(60, stale_if_error=60),
    "/eager/*": Route(60, stale_while_revalidate=60),
}


def page(request):
    return PAGE.render({"groups": Group.objects.all(), "other": csrf.get_token(request)}, request)


def view(request):
    Site.renders += 1
    given = Site.view(request)
    return HttpResponse(given) if isinstance(given, str | bytes) else given


async def async_view(request):
    Site.renders += 1
    return HttpResponse(f"{await request.auser()} {await request.session.aget('cart')}")


def do(request):
    if "user" in request.POST:
        user = User.objects.filter(username=request.POST["user"]).first()
        auth.login(request, user) if user else auth.logout(request)
    if "say" in request.POST:
        messages.info(request, request.POST["say"])
    if "cart" in request.POST:
        request.session["cart"] = request.POST["cart"]
    return HttpResponse(json.dumps([request.META["QUERY_STRING"], sorted(request.COOKIES)]))


def reads_cookies(get_response):
    def middleware(request):
        request.badge = request.COOKIES.get("id")
        return get_response(request)

    return middleware


def replaces_404(get_response):
    def middleware(request):
        response = get_response(request)
        return HttpResponse(page(request)) if response.status_code == 404 else response

    return middleware


def handler404(request, exception):
    return HttpResponse(page(request), status=404)


urlpatterns = [path("do", do), path("async", async_view), re_path("", view)]


class Site:
    renders, view = 0, None

    def __init__(self, interface, stack):
        self._interface, self._stack = interface, stack
        Site.renders, Site.view = 0, page
        self.configure()

    def configure(self, options=None, outer=(), inner=(), **more):
        seawall = {**SEAWALL, "PAGES": PAGES, "PAGE_OPTIONS": options or {}}
        self._stack.enter_context(override_settings(SEAWALL=seawall, MIDDLEWARE=[*outer, OURS, *INNER, *inner], **more))
        self._handler = WSGIHandler() if self._interface == "wsgi" else ASGIHandler()

    def visitor(self, **cookies):
        if self._interface == "wsgi":
            client = httpx.Client(transport=httpx.WSGITransport(self._handler), base_url="http://shop.test")
        else:
            client = self._stack.enter_context(TestClient(self._application, "http://shop.test"))
        client.cookies.update(cookies)
        return client

    async def _application(self, scope, receive, send):
        if scope["type"] == "http":
            await self._handler(scope, receive, send)
            return
        for event in "startup", "shutdown":
            await receive()
            await send({"type": f"lifespan.{event}.complete"})


@pytest.fixture(params=["wsgi", "asgi"])
def site(request):
    for model in Session, User, Group:
        model.objects.all().delete()
    for name in "ann", "amy":
        User.objects.create_user(name, password=name)
    cache.clear()
    with contextlib.ExitStack() as stack:
        yield Site(request.param, stack)


def tokens_in(response):
    return re.findall(r"\b\w{64}\b", response.text)


def post(client, token, url="/do", **fields):
    return client.post(url, data={"csrfmiddlewaretoken": token, **fields})


def act(client, **fields):
    view, Site.view = Site.view, page
    assert post(client, tokens_in(client.get("/form"))[0], **fields).status_code == 200
    Site.view = view


def is_hit(response):
    return response.headers["cache-status"] == "seawall; hit"


@pytest.mark.parametrize("in_session", [False, True])
def test_a_form_is_stored_once_and_each_visitor_has_a_token_and_a_cookie_of_their_own(site, in_session):
    site.configure(CSRF_USE_SESSIONS=in_session, CSRF_COOKIE_SAMESITE="Strict")
    visitors = [site.visitor(_ga=str(number)) for number in range(3)]
    pages = [visitor.get(f"/form?fbclid={number}") for number, visitor in enumerate(visitors * 2)]
    assert site.renders == 1
    assert len({tokens_in(each)[0] for each in pages}) == 6
    for number, each in enumerate(pages):
        assert (each.headers["cache-control"], each.headers["content-encoding"]) == ("private, no-cache", "gzip")
        assert "etag" not in each.headers and "Cookie" in each.headers["vary"]
        assert in_session or "SameSite=Strict" in each.headers["set-cookie"]
        for token in tokens_in(each):
            statuses = [post(visitor, token).status_code for visitor in visitors]
            assert statuses == [200 if other == number % 3 else 403 for other in range(3)]


def test_a_returning_visitor_renders_for_all_with_a_secret_that_is_nobodys(site):
    ann, bob, given = site.visitor(), site.visitor(), []
    ann.get("/form")
    secret = ann.cookies["csrftoken"]
    Site.view = lambda request: given.append(csrf.get_token(request)) or given[0]
    assert post(ann, ann.get("/other").text).status_code == post(bob, bob.get("/other").text).status_code == 200
    assert ann.cookies["csrftoken"] == secret
    assert len(given) == 1 and post(ann, given[0]).status_code == post(bob, given[0]).status_code == 403


@pytest.mark.parametrize("cookie", ["not valid", csrf._mask_cipher_secret("a" * 32)], ids=["damaged", "masked"])
@pytest.mark.parametrize("is_first", [True, False])
def test_an_odd_csrf_cookie_gets_a_valid_token(site, cookie, is_first):
    if not is_first:
        site.visitor().get("/form")
    got = site.visitor().get("/form", headers={"Cookie": f"csrftoken={cookie}"})
    assert post(site.visitor(csrftoken=got.cookies["csrftoken"]), tokens_in(got)[0]).status_code == 200


def test_a_token_from_a_copy_of_the_request_keeps_its_page_out(site):
    def view(request):
        csrf.get_token(request)
        inner = HttpRequest()
        inner.META = request.META.copy()
        return csrf.get_token(inner)

    Site.view = view
    for visitor in site.visitor(), site.visitor():
        assert post(visitor, visitor.get("/a").text).status_code == 200


def test_a_page_that_only_ensures_the_cookie(site):
    Site.view = ensure_csrf_cookie(lambda _: HttpResponse("app"))
    secrets = {site.visitor().get("/app").cookies["csrftoken"] for _ in range(3)}
    assert (len(secrets), site.renders) == (3, 1)


def test_a_page_with_no_form_sets_no_cookie_and_can_be_confirmed(site):
    Site.view = lambda _: "plain"
    first = site.visitor().get("/plain")
    again = site.visitor(csrftoken="a" * 32).get("/plain", headers={"If-None-Match": first.headers["etag"]})
    assert again.status_code == 304 and is_hit(again) and "set-cookie" not in again.headers


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("wrap", [HttpResponse, lambda text: StreamingHttpResponse([text])])
@pytest.mark.parametrize("in_session", [False, True])
def test_a_token_that_cannot_be_found_keeps_its_page_out_and_is_valid_all_the_same(site, wrap, in_session):
    site.configure(CSRF_USE_SESSIONS=in_session)
    visitors = [site.visitor(), site.visitor()]
    in_other_tabs = [tokens_in(visitor.get("/form"))[0] for visitor in visitors]
    Site.view, Site.renders = lambda request: wrap(base64.b85encode(csrf.get_token(request).encode())), 0
    for number, (visitor, old) in enumerate(zip(visitors, in_other_tabs, strict=True)):
        new = base64.b85decode(visitor.get(f"/odd/{number}").text).decode()
        assert post(visitor, new).status_code == post(visitor, old).status_code == 200
    assert site.renders <= 3  # the first has taught it


@pytest.mark.parametrize("is_returning", [False, True])
def test_a_token_that_is_shown_both_plainly_and_encoded_is_valid_in_both_forms(site, is_returning):
    def view(request):
        token = csrf.get_token(request)
        return f"{token} {base64.b64encode(json.dumps({'csrf': token}).encode()).decode()}"

    Site.view = view
    for visitor in (site.visitor(**{"csrftoken": letter * 32} if is_returning else {}) for letter in "ab"):
        plain, encoded = visitor.get("/a").text.split()
        assert json.loads(base64.b64decode(encoded))["csrf"] == plain and post(visitor, plain).status_code == 200


def test_a_render_that_writes_and_leaves_its_token_unused_runs_once_and_changes_no_secret(site):
    Site.view = lambda request: csrf.get_token(request) and Group.objects.create(name="tea").name
    got = site.visitor(csrftoken="a" * 32).get("/a")
    assert (got.text, got.cookies["csrftoken"], site.renders) == ("tea", "a" * 32, 1)


def test_a_token_in_a_cookie_of_the_views_own_is_valid(site):
    def view(request):
        response = HttpResponse(token := csrf.get_token(request))
        response.set_cookie("XSRF-TOKEN", token, samesite="Strict")
        return response

    Site.view = view
    got = (ann := site.visitor()).get("/a")
    assert post(ann, got.cookies["XSRF-TOKEN"]).status_code == 200 and "SameSite=Strict" in got.headers["set-cookie"]


def test_a_token_that_cache_page_keeps_is_valid(site):
    Site.view = cache_page(60, key_prefix=secrets.token_hex())(lambda r: HttpResponse(csrf.get_token(r)))
    cookie = {"Cookie": f"csrftoken={'a' * 32}"}
    tokens = [site.visitor().get("/a", headers=cookie).text for _ in range(2)]
    assert tokens[0] == tokens[1] and csrf._unmask_cipher_token(tokens[1]) == "a" * 32


@pytest.mark.parametrize(("inner", "status"), [([], 404), ([f"{__name__}.replaces_404"], 200)])
def test_the_page_of_a_404_and_one_that_takes_its_place(site, inner, status):
    def view(_):
        raise Http404

    site.configure(inner=inner)
    Site.view = view
    for visitor in site.visitor(), site.visitor():
        got = visitor.get("/about")
        assert got.status_code == status and post(visitor, tokens_in(got)[0]).status_code == 200
    assert site.renders == 1


@pytest.mark.parametrize("storage", ["fallback.FallbackStorage", "session.SessionStorage"])
def test_messages_and_users_stay_with_their_visitor(site, storage):
    site.configure(MESSAGE_STORAGE=f"django.contrib.messages.storage.{storage}")
    ann, bob, guest = (site.visitor() for _ in range(3))
    act(ann, user="ann")
    for url in "/form", "/cold":
        act(bob, say="saved")
        own = ann.get(url)
        assert own.text.startswith("ann") and post(ann, tokens_in(own)[0]).status_code == 200
        assert "[saved]" in bob.get(url).text
        assert guest.get(url).text.split()[:2] == ["guest", "<input"]
        cache._runtime_ref.live().engine.reader.surrender()  # as when the process has been idle for 200 ms
        assert is_hit(bob.get(url))


def test_a_request_that_could_not_have_the_page_is_no_hit_and_a_finding_says_why(site):
    act(ann := site.visitor(), user="ann")
    before = cache.stats().total
    assert [ann.get("/form").headers["cache-status"] for _ in range(3)] == ["seawall; fwd=bypass"] * 3
    assert cache.stats().total.since(before).calls == 0
    assert any('"_auth_user_id" in their session' in finding.cause for finding in process_of(cache).findings())


@pytest.mark.parametrize("engine", ["db", "cache", "signed_cookies"])
@pytest.mark.parametrize("url", ["/page", "/async"])
def test_a_session_that_the_render_never_needed_shares_the_page(site, engine, url):
    site.configure(SESSION_ENGINE=f"django.contrib.sessions.backends.{engine}")
    bob, guest = site.visitor(consent="yes"), site.visitor()
    act(bob, say="x" * 3000 + secrets.token_hex(3000))  # too long for a cookie
    assert "sessionid" in bob.cookies
    Site.view = lambda request: f"{request.user} {request.session.get('cart')}"
    assert bob.get(url).headers["cache-status"] == "seawall; fwd=miss; stored"
    assert is_hit(guest.get(url)) and is_hit(bob.get(url))
    act(bob, cart="tea")
    assert [each.get(url).text for each in (bob, guest)] == ["AnonymousUser tea", "AnonymousUser None"]


def test_a_signed_in_user_gets_a_page_that_asks_for_no_user_and_their_session_is_renewed(site):
    site.configure(SESSION_SAVE_EVERY_REQUEST=True)
    act(ann := site.visitor(), user="ann")
    Site.view = lambda _: "plain"
    assert "set-cookie" not in site.visitor().get("/plain").headers
    hit = ann.get("/plain")
    assert is_hit(hit) and hit.cookies["sessionid"] == ann.cookies["sessionid"]
    assert hit.headers["cache-control"] == "private, no-cache"


READS = {
    "a cookie": lambda request: request.COOKIES.get("id"),
    "all cookies": lambda request: dict(request.COOKIES),
    "the header": lambda request: request.headers.get("Cookie"),
    "all headers": lambda request: dict(request.headers),
    "META": lambda request: request.META.get("HTTP_COOKIE"),
    "a copy of META": lambda request: request.META.copy(),
    "the server's": lambda request: request.scope["headers"] if hasattr(request, "scope") else {**request.environ},
    "the session": lambda request: request.session.get("cart"),
    "all of it": lambda request: list(request.session.items()),
    "a template": lambda request: engines["django"].from_string("{{ session.cart }}").render(vars(request)),
    "its key": lambda request: request.session.session_key and "tea",
    "a thread": lambda request: results([start(request.COOKIES.get, "id")]),
}


@pytest.mark.parametrize("read", READS)
def test_however_a_render_reads_its_visitor(site, read):
    ann, guest = site.visitor(id="tea"), site.visitor()
    act(ann, cart="tea")
    Site.view = lambda request: str(bool(re.search(r"\btea\b", str(READS[read](request)))))
    for url, visitors in ("/a", [ann, guest]), ("/b", [guest, ann]):
        assert [each.get(url).text for each in visitors * 2] == [str(each is ann) for each in visitors * 2]
        assert is_hit(site.visitor().get(url))


def test_a_sessions_private_attributes_keep_a_page_out(site):
    act(ann := site.visitor(), cart="tea")
    Site.view = lambda request: str(request.session._session.get("cart"))
    assert [each.get("/a").text for each in (ann, site.visitor())] == ["tea", "None"]


@pytest.mark.parametrize(
    "read",
    [
        lambda request: request.COOKIES.get("csrftoken", "")[::-1],
        lambda request: request.META.get("CSRF_COOKIE", "")[::-1],
        lambda request: dict.get(request.COOKIES, "csrftoken", ""),
    ],
)
def test_the_secret_itself_is_nobody_elses(site, read):
    Site.view = read
    assert site.visitor(csrftoken="a" * 32).get("/a").text == "a" * 32
    assert site.visitor().get("/a").text == ""


@pytest.mark.parametrize(
    "write",
    [
        lambda request: request.session.setdefault("seen", 1),
        lambda request: request.session.create(),
        csrf.rotate_token,
    ],
)
def test_a_render_that_changes_its_visitor_is_not_stored(site, write):
    Site.view = lambda request: str(write(request))
    assert all(site.visitor().get("/a").cookies for _ in range(2))
    assert site.renders == 2


def test_a_session_that_the_application_handles_itself_keeps_its_page_out(site):
    def signs_out(_):
        response = HttpResponse()
        response.delete_cookie("sessionid")
        return response

    def replaces(request):
        request.session = request.session.__class__()
        request.session["seen"] = True
        return "new"

    act(ann := site.visitor(), cart="tea")
    for Site.view in signs_out, replaces:
        for _ in range(2):
            assert "sessionid" in site.visitor(**ann.cookies).get(f"/{Site.view.__name__}").headers["set-cookie"]


@pytest.mark.parametrize("pair", ["django_language=de", "id=7"])
def test_a_cookie_that_django_reads_otherwise_than_we_do_changes_no_page(site, pair):
    def view(request):
        text = f"{translation.get_language()} {request.COOKIES.get('id')}"
        return HttpResponse(text, headers={"Cache-Control": "public"})

    Site.view = view
    assert site.visitor().get("/a", headers={"Cookie": f"a=1; \x1f{pair}"}).text != "en None"
    assert site.visitor().get("/a").text == "en None"


def test_an_error_that_django_does_not_catch_reaches_the_server(site):
    site.configure(DEBUG_PROPAGATE_EXCEPTIONS=True)
    Site.view = lambda _: 1 / 0
    with pytest.raises(ZeroDivisionError):
        site.visitor().get("/a")


def test_middleware_further_out_may_have_read_any_cookie(site):
    site.configure(outer=[f"{__name__}.reads_cookies"])
    Site.view = lambda request: str(request.badge)
    visitors = [site.visitor(id="ann"), site.visitor(), site.visitor(id="bob"), site.visitor(csrftoken="a" * 32)]
    assert [each.get("/a").text for each in visitors] == ["ann", "None", "bob", "None"]
    assert site.renders == 3


def test_a_crowd_at_once_sees_only_what_is_its_own(site):
    site.configure(SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies")
    Site.view = lambda request: f"{request.session.get('cart')} {page(request)}"

    def browse(visitor, name):
        chance, cart, said, hits = random.Random(name), "None", [], 0
        for _ in range(25):
            got = visitor.get(f"/{chance.randrange(3)}")
            assert (got.text.split()[0], re.findall(r"\[(\w+)\]", got.text)) == (cart, said)
            assert csrf._unmask_cipher_token(tokens_in(got)[0]) == visitor.cookies["csrftoken"]
            roll, said, hits = chance.random(), [], hits + is_hit(got)
            if roll < 0.04:
                post(visitor, tokens_in(got)[0], cart=(cart := name))
            elif roll < 0.2:
                post(visitor, tokens_in(got)[0], say=name)
                said = [name]
            elif roll < 0.3:
                cache.invalidate(f"page:/{chance.randrange(3)}")
        return hits, visitor.cookies["csrftoken"]

    crowd = [start(browse, site.visitor(**{f"other{n % 2}": "1"} if n > 2 else {}), f"v{n}") for n in range(6)]
    hits, cookies = zip(*results(crowd), strict=True)
    assert sum(hits) > 10 and len(set(cookies)) == 6


def test_each_language_has_its_page(site):
    Site.view = lambda _: translation.get_language()
    languages = ["de", "fr", "de"]
    assert [site.visitor(django_language=each).get("/a").text for each in languages] == languages
    assert site.renders == 2


def test_what_is_ignored_is_hidden_from_the_render_alone(site):
    def view(request):
        seen = request.get_full_path(), request.GET.urlencode(), request.COOKIES, request.headers.get("cookie")
        response = HttpResponse(repr(seen))
        response.set_cookie("history", "1")
        return response

    site.configure({"ignore_cookies": ["history"], "ignore_query": ["ref"]})
    act(ann := site.visitor())
    Site.view, visitor = view, site.visitor(_ga="1", history="7")
    for _ in range(2):
        got = visitor.get("/a?utm_source=x&size=2&ref=y")
        assert got.text == "('/a?size=2', 'size=2', {}, None)" and "set-cookie" not in got.headers
    ann.cookies.set("_ga", "1")
    assert post(ann, ann.cookies["csrftoken"], "/do?ref=y").json() == ["ref=y", ["_ga", "csrftoken"]]


@pytest.mark.parametrize("status", [301, 302])
def test_a_redirect_keeps_the_campaign(site, status):
    Site.view = lambda request: HttpResponse(status=status, headers={"Location": f"/en{request.get_full_path()}"})
    for query in "?utm_source=a", "?gclid=b", "":
        assert site.visitor().get(f"/a{query}", follow_redirects=False).headers["location"] == f"/en/a{query}"


def test_each_visitor_has_a_nonce_of_their_own_beside_their_token(site):
    def view(request):
        nonce = base64.b64encode(os.urandom(16)).decode()
        policy = {"Content-Security-Policy": f"script-src 'nonce-{nonce}'"}
        return HttpResponse(f'<script nonce="{nonce}">{page(request)}', headers=policy)

    Site.view, nonces = view, set()
    for visitor in (site.visitor() for _ in range(3)):
        got = visitor.get("/a")
        nonces.add(nonce := got.text.split('"')[1])
        assert got.headers["content-security-policy"] == f"script-src 'nonce-{nonce}'"
        assert post(visitor, tokens_in(got)[0]).status_code == 200
    assert (site.renders, len(nonces)) == (1, 3)


def test_a_page_follows_its_rows_and_a_write_to_its_url(site):
    visitor = site.visitor()
    visitor.get("/form")
    Group.objects.create(name="tea")
    assert "<tea>" in visitor.get("/form").text
    assert post(visitor, tokens_in(visitor.get("/form"))[0], "/form").status_code == 200
    assert not is_hit(visitor.get("/form"))


@pytest.mark.parametrize("url", ["/own/a", "/tenant/a"])
@pytest.mark.parametrize("change", ["sign-out", "session", "permission", "password", "inactive"])
def test_users_have_pages_of_their_own_for_as_long_as_they_may(site, url, change):
    visitors = {name: site.visitor() for name in ("ann", "amy")}
    for name, visitor in visitors.items():
        User.objects.get(username=name).user_permissions.add(Permission.objects.get(codename="view_group"))
        act(visitor, user=name)
    Site.view = lambda request: page(request) if request.user.has_perm("auth.view_group") else HttpResponse(status=403)
    for has_page in False, True:
        for name, visitor in visitors.items():
            got = visitor.get(url)
            assert (got.text.split()[0], is_hit(got), got.headers["cache-control"]) == (
                name,
                has_page,
                "private, no-cache",
            )
            assert post(visitor, tokens_in(got)[0]).status_code == 200
    ann, cookies = User.objects.get(username="ann"), dict(visitors["ann"].cookies)
    {
        "sign-out": lambda: act(visitors["ann"], user=""),
        "session": lambda: Session.objects.filter(pk=cookies["sessionid"]).delete(),
        "permission": ann.user_permissions.clear,
        "password": lambda: (ann.set_password("new"), ann.save()),
        "inactive": lambda: User.objects.filter(pk=ann.pk).update(is_active=False),
    }[change]()
    assert [each.get(url).status_code for each in (site.visitor(**cookies), visitors["amy"])] == [403, 200]


def test_a_tenants_users_share_a_page_that_does_not_ask_who_they_are(site):
    Site.view = lambda _: str(Site.renders)
    for name in "ann", "amy":
        act(visitor := site.visitor(), user=name)
        assert is_hit(visitor.get("/tenant/a")) == (name == "amy")
    assert not is_hit(site.visitor().get("/tenant/a"))


def test_a_header_may_name_another_user_than_the_session(site):
    act(ann := site.visitor(), user="ann")
    Site.view = lambda request: request.headers.get("Authorization", "ann")
    assert [ann.get("/own/a", headers=each).text for each in ({"Authorization": "amy"}, {})] == ["amy", "ann"]


def test_a_users_own_message_is_shown_once(site):
    act(ann := site.visitor(), user="ann")
    ann.get("/own/a")
    act(ann, say="saved")
    assert ["[saved]" in ann.get("/own/a").text for _ in range(2)] == [True, False]


@pytest.mark.parametrize("url", ["/slow/a", "/eager/a"])
def test_an_old_page_stands_in_with_its_visitors_token(site, url, monkeypatch):
    monkeypatch.setattr(stale, "_PATIENCE", 0.01)
    site.visitor().get(url)
    age_pages(cache, 61)
    hold, sent, respond = Hold(), threading.Event(), middleware._response
    monkeypatch.setattr(middleware, "_response", lambda *given: sent.set() or respond(*given))
    Site.view = lambda request: (hold(), "new " + page(request))[1]
    request = start((ann := site.visitor()).get, url)
    hold.reached()
    eventually(sent.is_set)
    hold.release()
    [old] = results([request])
    assert "stale" in old.headers["cache-status"] and post(ann, tokens_in(old)[0]).status_code == 200
    eventually(lambda: site.visitor().get(url).text.startswith("new"))
    assert site.renders == 2


def test_an_old_page_stands_in_for_an_error(site):
    site.visitor().get("/slow/a")
    age_pages(cache, 61)
    Site.view = lambda _: HttpResponse(status=503)
    old = (ann := site.visitor()).get("/slow/a")
    assert old.status_code == 200 and post(ann, tokens_in(old)[0]).status_code == 200


def test_the_test_client_gets_hits_only_if_it_acts_as_a_browser(site, monkeypatch):
    monkeypatch.setattr(middleware, "is_testing", lambda: True)
    assert [Client().get("/form").has_header("Cache-Status") for _ in range(2)] == [False, False]
    assert [is_hit(Client(enforce_csrf_checks=True).get("/form")) for _ in range(2)] == [False, True]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"outer": INNER[1:2]}, "before django.contrib.sessions"),
        ({"outer": INNER[5:6]}, "before django.middleware.csrf"),
        ({"options": {"ignore_cookies": ["csrftoken"]}}, "'csrftoken' cannot be in ignore_cookies"),
        ({"options": {"ignore_querys": []}}, "Did you mean 'ignore_query'"),
    ],
)
def test_mistakes_are_named(site, given, message):
    with pytest.raises(ImproperlyConfigured, match=message):
        site.configure(**given)


def banners(site):
    return [site.visitor().get(url).text for url in ("/a", "/b")]


@pytest.fixture
def local():
    caches["default"].clear()
    return caches["default"]


@pytest.mark.parametrize(
    "change",
    [
        lambda local: local.delete("banner", 2),
        lambda local: local.delete_many(["banner"], version=2),
        lambda local: local.set("banner", "new", 60, 2),
        lambda local: local.touch("banner", 0, 2),
        lambda local: local.clear(),
    ],
)
def test_a_page_follows_the_keys_that_it_reads_in_the_default_backend(site, local, change):
    texts = iter(["old", "new"])
    Site.view = lambda _: local.get_or_set("banner", lambda: next(texts), version=2)
    local.set("banner", "of another version")
    assert (banners(site), banners(site), site.renders) == (["old"] * 2, ["old"] * 2, 2)
    change(local)
    assert banners(site) == ["new"] * 2


def test_a_page_follows_a_key_that_is_missing_there_and_expires_with_one_that_is_not(site, local):
    Site.view = lambda _: local.get("banner", "none")
    assert banners(site) == ["none"] * 2
    assert local.add("banner", "sale", 60) and banners(site) == ["sale"] * 2
    assert not local.add("banner", "other") and banners(site) == ["sale"] * 2 and site.renders == 4
    found = cache.explain("/a")
    assert 0 < found.copies[0].expires - found.time <= 60


def test_a_key_that_one_page_fills_there_reaches_a_page_that_missed_it(site, local):
    Site.view = lambda r: local.get("banner", "none") if r.path == "/a" else local.get_or_set("banner", "sale")
    assert banners(site) == ["none", "sale"]
    assert (banners(site) + banners(site), site.renders) == (["sale"] * 4, 3)


def test_a_page_that_counts_there_is_not_stored(site, local):
    local.set("visits", 0)
    Site.view = lambda _: str(local.incr("visits"))
    assert banners(site) + banners(site) == ["1", "2", "3", "4"]


@pytest.mark.parametrize(("backend", "renders"), [("filebased.FileBasedCache", 4), ("dummy.DummyCache", 2)])
def test_a_page_that_reads_a_backend_that_cannot_be_followed_is_not_stored(site, tmp_path, backend, renders):
    site.configure(CACHES={"default": {"BACKEND": f"django.core.cache.backends.{backend}", "LOCATION": tmp_path}})
    Site.view = lambda _: caches["default"].get_or_set("banner", "sale")
    assert (banners(site) + banners(site), site.renders) == (["sale"] * 4, renders)
    assert renders == 2 or any("SeawallCache" in finding.fix for finding in process_of(cache).findings())


@pytest.mark.parametrize("site_id", [1, None])
def test_every_page_follows_the_current_site(site, site_id):
    site.configure(SITE_ID=site_id)
    Site.view = lambda request: get_current_site(request).name
    for name in "old", "new":
        sites.Site.objects.filter(pk=1).update(domain="shop.test", name=name)  # as another process's save would be
        assert banners(site) + banners(site) == [name] * 4
    assert site.renders == 4


def test_a_render_can_pickle_its_headers_and_sees_the_session_as_it_is(site):
    length = engines["django"].from_string("{{ session|length }}")
    Site.view = lambda r: pickle.loads(pickle.dumps(r.headers))["host"] + length.render({"session": r.session})
    assert site.visitor().get("/a").text == "shop.test0"
