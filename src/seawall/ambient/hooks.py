"""Notices what a loader reads of Flask's request and session, Flask-Login's user, and Flask-Babel's locale and zone.

The hooks are put in place by the first load that runs in a Flask context. Outside such a load they only pass calls on.
Flask reads its own request without the proxies, as in `url_for`, and so that counts for nothing.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import flask
from jinja2.runtime import Context
from werkzeug.local import LocalProxy

from seawall.ambient.inputs import USER, Path, Watch, recorded, watches
from seawall.ext import Load, LoadStarted, running_load

# The request's mappings, whose items are inputs of their own.
_MAPPINGS = {("request", f".{name}") for name in ("args", "cookies", "environ", "form", "headers", "values")}
# What `render_template` and the application's logger read.
_HARMLESS = {("request", ".blueprints"), ("request", ".environ", "['wsgi.errors']")}
_ITEM_METHODS = ("get", "getlist")
# Flask-Babel's functions, and where each remembers its answer.
_BABEL = {"get_locale": ("babel_locale", "locale_selector"), "get_timezone": ("babel_tzinfo", "timezone_selector")}

_proxies: dict[str, Any] = {}  # those that are hooked, by their names in templates
_patched: set[str] = set()
_lock = threading.RLock()
_is_selecting = ContextVar("seawall flask selecting", default=False)


class _Caller(Watch):
    """A watch that can tell the caller's contexts from any that the loader pushes itself."""

    def __init__(self, load: Load) -> None:
        super().__init__(load, _HARMLESS)
        self.request, self.g = _request(), _g()
        self.had_user = "_login_user" in self.g
        self.babel = dict(vars(self.g._flask_babel)) if "_flask_babel" in self.g else {}

    def owns(self, name: str) -> bool:
        if self.request is not None and _request() is self.request:
            return True
        return name == USER and self.had_user and _g() is self.g  # a request that is pushed within shares its `g`


def watch(event: LoadStarted) -> None:
    if flask.has_app_context():
        _install()
        for processors in flask.current_app.template_context_processors.values():
            for index, processor in enumerate(processors):
                if not isinstance(processor, _Processor):
                    processors[index] = _Processor(processor)
        caller = watches[event.load] = _Caller(event.load)
        # A proxy that is an argument is keyed like any other. The loader gets the object behind it, so that reads of
        # the argument are told from reads of the global, which is somebody else when another user passes that object.
        for name, proxy in tuple(_proxies.items()):
            if any(proxy is argument for argument in event.arguments) and caller.owns(name):
                with recorded():
                    event.load.substitute(proxy, proxy._get_current_object.get())


def _watching() -> Any:
    return watches.get(load) if watches and (load := running_load()) is not None else None


def _request() -> object:
    return _proxies["request"]._get_current_object.get() if flask.has_request_context() else None


def _g() -> Any:
    return flask.g._get_current_object()


def _install() -> None:
    login, babel = sys.modules.get("flask_login"), sys.modules.get("flask_babel")
    if len(_proxies) == 2 + bool(login) and len(_patched) == 1 + bool(babel):
        return
    with _lock:
        for name, module in ("request", flask), ("session", flask), (USER, login):
            if module is not None and name not in _proxies:
                proxy = getattr(module, name)
                object.__setattr__(proxy, "_get_current_object", _Source((name,), proxy._get_current_object))
                vars(object)["__class__"].__set__(proxy, _WatchedProxy)  # a proxy passes plain assignments on
                _proxies[name] = proxy
        if "jinja" not in _patched:
            Context.resolve_or_missing = _resolving(Context.resolve_or_missing)  # type: ignore[method-assign]
            _patched.add("jinja")
        if babel is not None and "babel" not in _patched:
            babel._get_current_context = _selecting(babel, babel._get_current_context)  # type: ignore[attr-defined]
            _patched.add("babel")


class _Source:
    """Stands for a proxy's `_get_current_object`. Whoever takes the object itself may read all of it."""

    def __init__(self, path: Path, get: Callable[[], Any]) -> None:
        self.path, self.get = path, get

    def __call__(self) -> Any:
        if not watches:
            return self.get()
        # The ORM integration looks for rows behind each proxy that a loader names, whatever the loader does with it.
        if sys._getframe(1).f_globals.get("__name__", "").startswith("seawall.orm."):
            with recorded():
                return self.get()
        return self.read((), lambda whole: whole)

    def read(self, part: Path, pick: Callable[[Any], Any]) -> Any:
        if (caller := _watching()) is None or not caller.owns(self.path[0]):
            return pick(self.get())
        with recorded():  # the user may have to be loaded from the session first
            whole = self.get()
        path = self.path + part
        if part and path in _MAPPINGS:
            return _watched(path, pick(whole))
        caller.note(path)  # first, since that it is not there is an answer too
        return pick(whole)

    def item(self, key: object) -> Path:
        return (f"[{key.lower() if isinstance(key, str) and self.path[-1] == '.headers' else key!r}]",)


class _WatchedProxy(LocalProxy):  # type: ignore[type-arg]
    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        source: Any = self._get_current_object
        if not watches:
            return getattr(source.get(), name)
        if name in _ITEM_METHODS and (source.path in _MAPPINGS or source.path == ("session",)):
            getattr(source.get(), name)  # or else raise now, as `hasattr` expects
            return lambda key, *more, **options: source.read(
                source.item(key), lambda whole: getattr(whole, name)(key, *more, **options)
            )
        return source.read((f".{name}",), lambda whole: getattr(whole, name))

    def __getitem__(self, key: Any) -> Any:
        source: Any = self._get_current_object
        return source.read(source.item(key), lambda whole: whole[key]) if watches else source.get()[key]

    def __contains__(self, key: Any) -> Any:
        source: Any = self._get_current_object
        return source.read(source.item(key), lambda whole: key in whole) if watches else key in source.get()

    def __bool__(self) -> bool:
        """`if request:` asks only whether there is one."""
        source: Any = self._get_current_object
        try:
            whole = source.get() if source.path == ("request",) else source()
        except RuntimeError:
            return False
        return bool(whole)


def _watched(path: Path, mapping: object) -> _WatchedProxy:
    proxy = _WatchedProxy(lambda: mapping)
    object.__setattr__(proxy, "_get_current_object", _Source(path, lambda: mapping))
    return proxy


class _Processor:
    """A context processor runs for every template. What it reads counts only if the template uses what it gives."""

    def __init__(self, processor: Callable[[], Any]) -> None:
        functools.update_wrapper(self, processor, updated=())
        self._processor = processor

    def __call__(self) -> Any:
        run = flask.current_app.ensure_sync(self._processor)
        if (caller := _watching()) is None:
            return run()
        with recorded() as reads:
            given = run()
        if reads:
            caller.given_to_templates.update({name: (value, reads) for name, value in given.items()})
        return given


def _resolving(resolve: Callable[[Context, str], Any]) -> Any:
    """Templates are given the request, the session and the user themselves. In a load they get the proxies."""

    def resolve_or_missing(context: Context, key: str) -> Any:
        value = resolve(context, key)
        if (caller := _watching()) is None:
            return value
        if key in _proxies and flask.has_request_context():
            with recorded():
                if value is _proxies[key]._get_current_object.get():
                    return _proxies[key]
        given, reads = caller.given_to_templates.get(key, (None, ()))
        for path in reads if given is value else ():
            caller.note(path)
        return value

    return resolve_or_missing


def _selecting(babel: Any, get_context: Callable[[], Any]) -> Callable[[], Any]:
    """Applications import `get_locale` and `get_timezone` by name, so the hook is in a helper that both call."""

    def current_context() -> Any:
        state = get_context()
        if (caller := _watching()) is None or state is None or (asker := sys._getframe(1).f_code.co_name) not in _BABEL:
            return state
        remembered, selector = _BABEL[asker]
        forced = getattr(state, "forced_babel_locale", None) if asker == "get_locale" else None
        if forced is not None:
            is_callers = forced is caller.babel.get("forced_babel_locale")
        elif getattr(babel.get_babel(), selector) is None:
            is_callers = False  # everybody has the default
        else:
            is_callers = _request() is caller.request or (_g() is caller.g and remembered in caller.babel)
        if is_callers and not _is_selecting.get():
            token = _is_selecting.set(True)
            try:
                with recorded():  # the selector reads the request or the user, but only its answer is the input
                    getattr(babel, asker)()
            finally:
                _is_selecting.reset(token)
            caller.note((f"{asker}()",))
        return state

    return current_context
