"""The page cache for Flask, which follows its session and gives each visitor their own Flask-WTF token."""

from __future__ import annotations

import copy
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, Unpack
from wsgiref.types import WSGIEnvironment

from seawall import Cache
from seawall.errors import ConfigError
from seawall.ext.toolkit import Steps
from seawall.ext.urls import name_of
from seawall.web.blanks import replaced
from seawall.web.fields import Header
from seawall.web.requests import Request
from seawall.web.routes import Routes
from seawall.web.rules import Framework, PageOptions, Rules
from seawall.web.visitors import SESSION, Needs, Visitor, Watch
from seawall.web.watched import WatchedSession, asker, watched
from seawall.web.wsgi import WATCH, WSGIPageCache

if TYPE_CHECKING:
    from flask import Flask

_MARKS = ("_fresh", "_permanent")  # Flask-Login and Flask-Session put these into sessions that hold nothing else


class FlaskPageCache(WSGIPageCache):
    """Caches a Flask application's responses, also for visitors with a session or other cookies.

    It puts itself round `app.wsgi_app`, so make it after any extension that replaces `app.session_interface`, and
    before other WSGI middleware. The other arguments are those of `WSGIPageCache`.
    """

    def __init__(self, app: Flask, cache: Cache, routes: Routes | None = None, **options: Unpack[PageOptions]) -> None:
        if not hasattr(app, "session_interface"):
            raise ConfigError("FlaskPageCache takes the Flask application itself: FlaskPageCache(app, cache, routes).")
        self._framework = Framework(app.config["SESSION_COOKIE_NAME"])
        super().__init__(app.wsgi_app, cache, routes, **options)
        self._site = _Site(app)
        app.wsgi_app = self  # type: ignore[method-assign]

    def _visitor(self, environ: WSGIEnvironment, headers: list[Header], request: Request) -> Visitor:
        return _Visitor(self._rules, headers, self._site, environ, has_cookies=request.has_cookies)


class _Site:
    """An application's sessions and tokens. It stands between Flask and its session interface."""

    def __init__(self, app: Flask) -> None:
        self.app, self.sessions = app, app.session_interface
        self.is_standard = type(self.sessions).__module__ == "flask.sessions"
        self.has_saved_session = False
        # The class has one interface for all applications.
        hooked: Any = copy.copy(self.sessions)
        hooked.open_session, hooked.save_session = self._open_session, self._save_session
        app.session_interface = hooked
        if (default := getattr(app.json, "default", None)) is not None:  # the encoder takes only a real dict for one
            app.json.default = lambda value: dict(value) if type(value) is _Session else default(value)  # type: ignore[attr-defined]
        self._opaque: set[str | None] = set()  # the endpoints whose tokens we could not find

    @property
    def field(self) -> str:
        """Where Flask-WTF keeps the secret in the session, and the token in `g`."""
        return self.app.config.get("WTF_CSRF_FIELD_NAME", "csrf_token")  # type: ignore[no-any-return]

    @property
    def key(self) -> Any:
        return self.app.config.get("WTF_CSRF_SECRET_KEY", self.app.secret_key)

    def token(self, secret: str) -> str:
        from itsdangerous import URLSafeTimedSerializer

        return URLSafeTimedSerializer(self.key, salt="wtf-csrf-token").dumps(secret)

    def _open_session(self, app: Flask, request: Any) -> Any:
        if (watch := request.environ.get(WATCH)) is None:
            return self.sessions.open_session(app, request)
        with watch.paused():
            session = self.sessions.open_session(app, request)
            request.cookies = watched(request.cookies, watch.note_cookie)
        if session is None:  # there is no secret key, so Flask saves none
            watch.is_settled = True
            return None
        return _Session(session, watch, self, is_replaceable=lambda: request.endpoint not in self._opaque)

    def _save_session(self, app: Flask, session: Any, response: Any) -> None:
        self.has_saved_session = True
        if type(session) is not _Session:
            return self.sessions.save_session(app, session, response)
        session, watch = session.unwrap()
        self._settle(session, watch, response)
        before = response.headers.getlist("Set-Cookie")
        with watch.paused():
            self.sessions.save_session(app, session, response)
        added = [line for line in response.headers.getlist("Set-Cookie") if line not in before]
        watch.own_cookies.update(
            {name_of(line.encode()) for line in added} - {name_of(line.encode()) for line in before}
        )
        return None

    def _settle(self, session: Any, watch: Watch, response: Any) -> None:
        from flask import g, request

        if watch.stand_in is None:
            watch.is_settled = True
            return
        # The page of an `abort` comes as an iterator, too.
        is_error_page = response.status_code >= 400 and response.content_length and not response.direct_passthrough
        is_stream = response.is_streamed and not is_error_page
        body = b"" if is_stream else response.get_data()
        text = b"\n".join([*(value.encode(errors="replace") for value in response.headers.values()), body])
        changes = watch.settle(
            [g.get(self.field, "\0")],
            lambda: self.token(session.get(self.field, "")),
            text,
            status=response.status_code,
            is_stream=is_stream,
        )
        if watch.is_opaque:
            self._opaque.add(request.endpoint)
        if changes is None:
            session[self.field] = watch.stand_in
        if watch.is_void:
            g.pop(self.field, None)  # an application context that was pushed further out outlives the request
        if not changes:
            return
        setattr(g, self.field, watch.token.decode())
        response.set_data(replaced(body, changes))
        for index, (name, value) in enumerate(list(response.headers)):
            response.headers[index] = name, value.replace(changes[0][0].decode(), watch.token.decode())


class _Session(WatchedSession):
    """Flask-WTF's own use of the secret is no input, as each hit gets a token from its visitor's."""

    __slots__ = ("_is_replaceable", "_site")
    _site: _Site
    _is_replaceable: Callable[[], bool]

    def __init__(self, session: Any, watch: Watch, site: _Site, *, is_replaceable: Callable[[], bool]) -> None:
        super().__init__(session, watch)
        object.__setattr__(self, "_site", site)
        object.__setattr__(self, "_is_replaceable", is_replaceable)

    @property
    def permanent(self) -> bool:
        return bool(self.get("_permanent"))

    def _is_for_token(self, key: object) -> bool:
        if key != self._site.field or (frame := asker()).f_code.co_name != "generate_csrf":
            return False
        return bool(frame.f_globals["__name__"] == "flask_wtf.csrf" and frame.f_locals["secret_key"] == self._site.key)

    def _read(self, key: object) -> None:
        if not self._is_for_token(key):
            super()._read(key)

    def _read_whole(self) -> None:
        super()._read_whole()
        for key in self._site.field, *_MARKS:
            super()._read(key)

    def _write(self, key: object) -> None:
        if not self._is_for_token(key):
            super()._write(key)

    def __getitem__(self, key: object) -> Any:
        if not self._is_for_token(key):
            return super().__getitem__(key)
        return self._watch.secret_for_token(self._real[key], _new_secret, is_replaceable=self._is_replaceable())

    def __bool__(self) -> bool:
        self._watch.note(SESSION, self._real)
        is_own = self._watch.refusal is not None
        return bool(self._real) if is_own else self._watch.visitor.has_session(self._real)


class _Visitor(Visitor):
    def __init__(
        self, rules: Rules, headers: list[Header], site: _Site, environ: WSGIEnvironment, *, has_cookies: bool
    ) -> None:
        super().__init__(rules, headers, has_cookies=has_cookies)
        self._site, self._environ = site, environ

    def parse_cookies(self, header: bytes) -> Mapping[str, str]:
        from werkzeug.http import parse_cookie

        return {name: ";".join(values) for name, values in parse_cookie(header.decode("latin-1")).lists()}

    @property
    def has_session_cookie(self) -> bool:
        """Another interface than Flask's own may name its cookie as it likes."""
        site = self._site
        return self._has_cookies and (not site.is_standard or site.app.config["SESSION_COOKIE_NAME"] in self.cookies)

    def has_session(self, session: Any) -> bool:
        return any(key != self._site.field and key not in _MARKS for key in session or ())

    def kind(self) -> Steps[tuple[bool, list[str]]]:
        """Every visitor who has seen a form has a session, so its cookie says little."""
        yield from self.prepare([SESSION])
        return self.has_session(self.session), [*sorted(self.cookies), *sorted(map(str, self.session or ()))]

    def open_session(self) -> None:
        app = self._site.app
        with self._context():
            self.session = self._site.sessions.open_session(app, app.request_class(dict(self._environ)))

    def _context(self) -> AbstractContextManager[object]:
        """Another interface may need the application's database. Flask's own is spared the time."""
        return nullcontext() if self._site.is_standard else self._site.app.request_context(dict(self._environ))

    def identify(self, per_user: Any) -> object:
        from flask import request

        if per_user is not True:
            with self._site.app.request_context(dict(self._environ)):
                return per_user(request)
        if self.has_session_cookie:
            self.open_session()
        user = (self.session or {}).get("_user_id")
        return None if user is None or self._is_suspect() else user

    def _is_suspect(self) -> bool:
        """Whether Flask-Login's session protection is about to act, as the session was made for another client."""
        app = self._site.app
        if (logins := getattr(app, "login_manager", None)) is None:
            return False
        mode = app.config.get("SESSION_PROTECTION", logins.session_protection)
        if mode != "strong" and (mode != "basic" or self.session.get("_fresh") is False):
            return False
        with app.request_context(dict(self._environ)):
            return bool(logins._session_identifier_generator() != self.session.get("_id"))

    def can_greet(self, needs: Needs) -> bool:
        """Flask-Talisman makes the session's cookie secure only once a request has reached it."""
        gets_cookie = needs.gives_secret or self.has_session_cookie
        return self._site.has_saved_session or not gets_cookie or "flask_talisman" not in sys.modules

    def greet(self, needs: Needs) -> tuple[bytes, list[Header]]:
        if not needs.gives_secret and not self.has_session_cookie:
            return b"", []
        if self.session is None:
            self.open_session()
        site, session = self._site, self.session
        if session is None or (site.is_standard and not needs.gives_secret and not session.permanent):
            return b"", []
        if needs.gives_secret and not isinstance(session.get(site.field), str):
            session[site.field] = _new_secret()
        with self._context():  # a permanent session is renewed by every request
            site.sessions.save_session(site.app, session, response := site.app.response_class())
        cookies = [(b"set-cookie", line.encode("latin-1")) for line in response.headers.getlist("Set-Cookie")]
        return site.token(session[site.field]).encode() if needs.token else b"", cookies


def _new_secret() -> str:
    return secrets.token_hex(20)
