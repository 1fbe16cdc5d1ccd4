"""Under `FlaskPageCache`, visitors with sessions, tokens and other cookies get hits, and never each other's."""

import base64
import gzip
import re
import secrets

import flask
import flask_login
import pytest
from flask_wtf import CSRFProtect, FlaskForm
from flask_wtf.csrf import generate_csrf

from seawall import Cache, ConfigError
from seawall.web import FlaskPageCache, Route

PAGE = """{% for message in get_flashed_messages() %}[{{ message }}]{% endfor %}
{{ current_user.id if current_user.is_authenticated else "guest" }} {{ form.csrf_token }} {{ csrf_token() }}"""


class User(flask_login.UserMixin):
    def __init__(self, id):
        self.id = id


@pytest.fixture
def app():
    app = flask.Flask(__name__)
    app.secret_key, app.renders = "for a test", 0
    CSRFProtect(app)
    flask_login.LoginManager(app).user_loader(User)
    app.read = lambda: "plain"

    @app.before_request
    def count():
        app.renders += flask.request.method == "GET"

    @app.get("/page")
    @app.get("/own/page")
    @app.get("/tenant/page")
    def page():
        return flask.render_template_string(PAGE, form=FlaskForm()) + " filler" * 100

    @app.get("/read")
    def read():
        return app.read()

    @app.post("/do")
    def do():
        form = flask.request.form
        if "user" in form:
            flask_login.login_user(User(form["user"])) if form["user"] else flask_login.logout_user()
        if "say" in form:
            flask.flash(form["say"])
        flask.session.update({key: form[key] for key in form.keys() & {"cart", "_permanent"}})
        return "done"

    routes = {
        "/*": "5m",
        "/own/*": Route("5m", per_user=True),
        "/tenant/*": Route("5m", per_user=lambda _: (flask_login.current_user.get_id() or "")[:1]),
    }
    with Cache("memory://", namespace="test") as cache:
        FlaskPageCache(app, cache, routes)
        yield app


def token_in(text):
    return re.search(r'value="([^"]+)"', text)[1]


def do(client, **fields):
    return client.post("/do", data={"csrf_token": token_in(client.get("/page").text), **fields}).status_code


def is_hit(response):
    return response.headers["Cache-Status"] == "seawall; hit"


def test_a_form_is_stored_once_and_each_visitor_has_a_token_of_their_own(app):
    clients = [app.test_client() for _ in range(3)]
    pages = [client.get("/page") for client in clients * 2]
    assert app.renders == 1
    assert {page.headers["Cache-Control"] for page in pages} == {"private, no-cache"}
    assert all("ETag" not in page.headers and "Cookie" in page.headers["Vary"] for page in pages)
    for number, page in enumerate(pages):
        token = token_in(page.text)
        assert page.text.count(token) == 2
        statuses = [client.post("/do", data={"csrf_token": token}).status_code for client in clients]
        assert statuses == [200 if each == number % 3 else 400 for each in range(3)]


def test_the_token_is_in_the_gzip_form_too(app):
    app.test_client().get("/page")
    page = (client := app.test_client()).get("/page", headers={"Accept-Encoding": "gzip"})
    assert is_hit(page)
    assert client.post("/do", data={"csrf_token": token_in(gzip.decompress(page.data).decode())}).status_code == 200


def test_a_returning_visitor_renders_for_all_and_keeps_their_secret(app):
    ann, bob = app.test_client(), app.test_client()
    old = token_in(ann.get("/page").text)
    new = token_in(ann.get("/page?2").text)
    page = bob.get("/page?2")
    assert is_hit(page)
    tokens = old, new, token_in(page.text)
    assert [ann.post("/do", data={"csrf_token": token}).status_code for token in tokens] == [200, 200, 400]


def test_messages_and_users_stay_with_their_visitor(app):
    ann, bob, guest = (app.test_client() for _ in range(3))
    assert do(ann, user="ann") == 200
    for url in "/page", "/page?cold":
        do(bob, say="saved")
        assert "ann" in ann.get(url).text
        assert "[saved]" in bob.get(url).text
        assert guest.get(url).text.split()[0] == "guest"
    assert "]" not in bob.get("/page").text
    assert is_hit(bob.get("/page"))


def test_a_session_that_the_render_never_needed_shares_the_page(app):
    ann, guest = app.test_client(), app.test_client()
    do(ann, user="ann", _permanent="yes")
    ann.set_cookie("consent", "yes")
    app.view_functions["read"] = lambda: str(flask.session.get("cart"))
    guest.get("/read")
    hit = ann.get("/read")
    assert is_hit(hit)
    assert "Expires" in hit.headers["Set-Cookie"]
    do(ann, cart="tea")
    assert (ann.get("/read").text, guest.get("/read").text) == ("tea", "None")


@pytest.mark.parametrize(
    "read",
    [
        lambda: flask.request.cookies.get("id"),
        lambda: flask.request.cookies.to_dict(),
        lambda: dict(flask.request.cookies),
        lambda: flask.request.headers.get("cookie"),
        lambda: list(flask.request.headers),
        lambda: {**flask.request.environ}.get("HTTP_COOKIE"),
        lambda: flask.session.get("cart"),
        lambda: dict(flask.session).get("cart"),
        lambda: flask.jsonify(flask.session._get_current_object()).json.get("cart"),
        lambda: flask.render_template_string("{{ session.cart }}"),
    ],
)
@pytest.mark.parametrize("order", [1, -1])
def test_however_a_render_reads_its_visitor(app, read, order):
    ann, guest = app.test_client(), app.test_client()
    do(ann, cart="tea")
    ann.set_cookie("id", "tea")
    app.read = lambda: str("tea" in str(read()))
    for client in [ann, guest][::order] * 2:
        assert client.get("/read").text == str(client is ann)
    assert is_hit(guest.get("/read"))


@pytest.mark.parametrize(
    "show", [lambda token: base64.b16encode(token.encode()), lambda token: iter([token.encode().hex()])]
)
def test_a_token_that_cannot_be_found_keeps_its_page_out_and_is_valid_all_the_same(app, show):
    app.read = lambda: show(generate_csrf())
    for client in app.test_client(), app.test_client():
        token = bytes.fromhex(client.get("/read").text).decode()
        assert client.post("/do", data={"csrf_token": token}).status_code == 200


@pytest.mark.parametrize(
    "show",
    [
        lambda token: token.encode().hex(),
        lambda token: iter([token.encode().hex()]),
        lambda token: f"{token} {token.encode().hex()}",
    ],
)
def test_a_token_that_cannot_be_replaced_leaves_the_forms_in_other_tabs_valid(app, show):
    clients = [app.test_client(), app.test_client()]
    in_other_tabs = [token_in(client.get("/page").text) for client in clients]
    app.read = lambda: show(generate_csrf())
    for client, old in zip(clients, in_other_tabs, strict=True):
        new = bytes.fromhex(client.get("/read").text.split()[-1]).decode()
        assert [client.post("/do", data={"csrf_token": token}).status_code for token in (old, new)] == [200, 200]


@pytest.mark.parametrize("end", [lambda: flask.redirect("/page"), lambda: flask.abort(404)])
def test_a_form_that_is_not_shown_changes_no_secret_and_leaves_its_view_cached(app, end):
    old = token_in((ann := app.test_client()).get("/page").text)
    app.read, app.renders = lambda: (FlaskForm(), flask.flash("gone"), end())[-1], 0
    ann.get("/read?gone")
    assert (ann.post("/do", data={"csrf_token": old}).status_code, app.renders) == (200, 1)
    app.read = generate_csrf
    assert [is_hit(app.test_client().get("/read")) for _ in range(2)] == [False, True]


def test_a_url_with_no_route_runs_once_and_is_cached_if_it_says_so():
    app, runs = flask.Flask(__name__), []
    app.secret_key = "for a test"
    app.get("/unused", endpoint="unused")(lambda: runs.append(generate_csrf()) or "done")
    app.get("/form")(lambda: (generate_csrf(), {"Cache-Control": "max-age=60"}))
    with Cache("memory://", namespace="test") as cache:
        FlaskPageCache(app, cache)
        (ann := app.test_client()).get("/form")
        assert "Set-Cookie" not in ann.get("/unused").headers and len(runs) == 1
        pages = [client.get("/form?2") for client in (ann, ann, app.test_client())]
    assert [is_hit(page) for page in pages] == [False, False, True]
    assert pages[0].text.split(".")[0] == pages[1].text.split(".")[0] != pages[2].text.split(".")[0]


def test_session_protection_acts_on_a_users_own_page(app):
    app.config["SESSION_PROTECTION"] = "strong"
    do(ann := app.test_client(), user="ann")
    assert [is_hit(ann.get("/own/page")) for _ in range(2)] == [False, True]
    assert ann.get("/own/page", headers={"User-Agent": "another"}).text.split()[0] == "guest"


def test_a_render_that_writes_the_session_is_not_stored(app):
    app.read = lambda: flask.session.setdefault("id", secrets.token_hex(2) + str(app.renders))
    assert app.test_client().get("/read").text != app.test_client().get("/read").text


def test_each_visitor_has_a_nonce_of_their_own(app):
    def read():
        nonce = secrets.token_urlsafe(16)
        return f'<script nonce="{nonce}">', {"Content-Security-Policy": f"script-src 'nonce-{nonce}'"}

    app.read = read
    pages = [app.test_client().get("/read") for _ in range(3)]
    nonces = [page.text.split('"')[1] for page in pages]
    assert [page.headers["Content-Security-Policy"] for page in pages] == [f"script-src 'nonce-{n}'" for n in nonces]
    assert (app.renders, len(set(nonces))) == (1, 3)


@pytest.mark.parametrize("url", ["/own/page", "/tenant/page"])
def test_signed_in_users_have_pages_of_their_own_until_they_sign_out(app, url):
    clients = {name: app.test_client() for name in ("ann", "amy")}
    for name, client in clients.items():
        do(client, user=name)
    for has_page in False, True:
        for name, client in clients.items():
            page = client.get(url)
            assert page.text.split()[0] == name
            assert is_hit(page) == has_page
            assert client.post("/do", data={"csrf_token": token_in(page.text)}).status_code == 200
    do(clients["ann"], say="saved")
    assert "[saved]" in clients["ann"].get(url).text
    assert "[saved]" not in clients["ann"].get(url).text
    do(clients["ann"], user="")
    assert clients["ann"].get(url).text.split()[0] == "guest"


def test_a_session_interface_that_is_set_later_makes_cookies_credentials_again(app):
    app.session_interface = flask.sessions.SecureCookieSessionInterface()
    assert token_in(app.test_client().get("/page").text) != token_in(app.test_client().get("/page").text)
    assert app.renders == 2


def test_mistakes_are_named(app):
    with Cache("memory://", namespace="test") as cache:
        with pytest.raises(ConfigError, match="the Flask application itself"):
            FlaskPageCache(app.wsgi_app, cache)
        with pytest.raises(ConfigError, match="'session' cannot be in ignore_cookies"):
            FlaskPageCache(app, cache, ignore_cookies=["s*"])


def test_the_session_compares_and_merges_as_a_dict_does(app):
    app.read = lambda: repr([flask.session == {}, flask.session != {}, {"a": 1} | flask.session | {"b": 2}])
    assert app.test_client().get("/read").text == "[True, False, {'a': 1, 'b': 2}]"
    do(shopper := app.test_client(), cart="full")
    assert "'cart': 'full'" in shopper.get("/read").text
