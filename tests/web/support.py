"""One backend and one client for both interfaces: the `def` style runs WSGI, and the async style ASGI."""

import asyncio
import io
from dataclasses import dataclass, field
from urllib.parse import unquote

import httpx
from msgspec.structs import replace

from seawall.web import ASGIPageCache, WSGIPageCache
from tests.support.staging import Hold, engine_of

HTML = {"Content-Type": "text/html"}


@dataclass
class Asked:
    method: str
    path: str
    query: str
    headers: dict


@dataclass
class Answer:
    """A body that is not bytes is an iterable of chunks, and has a length only if the headers give one."""

    body: object = b"page"
    headers: dict = field(default_factory=dict)
    status: int = 200

    def fields(self):
        length = {"Content-Length": str(len(self.body))} if isinstance(self.body, bytes) else {}
        return list({**length, **self.headers}.items())

    def chunks(self):
        return iter([self.body] if isinstance(self.body, bytes) else self.body)


class Backend:
    """Answers with `view(asked)`. By default each body is the number of its render."""

    def __init__(self):
        self.asked = []
        self.closed = 0
        self._holds = []
        self.says({})

    def says(self, headers, status=200):
        self.view = lambda asked: Answer(b"%d" % asked.number, headers, status)

    def hold_next(self):
        self._holds.append(hold := Hold())
        return hold

    def answer(self, asked):
        self.asked.append(asked)
        asked.number = len(self.asked)
        hold = self._holds.pop() if self._holds else None
        answer = self.view(asked)
        if hold is not None:
            hold()
        return answer

    def wsgi(self, environ, start_response):
        headers = {key[5:].lower().replace("_", "-"): value for key, value in environ.items() if key[:5] == "HTTP_"}
        answer = self.answer(Asked(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"], headers))
        start_response(f"{answer.status} Reason", answer.fields())
        return _Body(self, answer.chunks())

    async def asgi(self, scope, receive, send):
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        asked = Asked(scope["method"], scope["path"], scope["query_string"].decode(), headers)
        await receive()
        answer = await asyncio.to_thread(self.answer, asked)
        try:
            fields = [(name.encode(), value.encode()) for name, value in answer.fields()]
            await send({"type": "http.response.start", "status": answer.status, "headers": fields})
            chunks = answer.chunks()
            while (chunk := await asyncio.to_thread(next, chunks, None)) is not None:
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body"})
        finally:
            self.closed += 1


class _Body:
    def __init__(self, backend, chunks):
        self._backend, self._chunks = backend, chunks

    def __iter__(self):
        return self._chunks

    def close(self):
        self._backend.closed += 1


@dataclass
class Got:
    status: int = 0
    headers: httpx.Headers = None
    chunks: list = field(default_factory=list)

    @property
    def body(self):
        return b"".join(self.chunks)

    @property
    def outcome(self):
        return self.headers["cache-status"].removeprefix("seawall; ")


def age_pages(cache, seconds):
    """Bring the expiry of this process's pages nearer. For a cache on memory://."""
    for kept in list(engine_of(cache).local._entries.values()):
        kept.entry = replace(kept.entry, expires=kept.entry.expires - seconds)
        kept.due -= seconds
        kept.until = min(kept.until, kept.due)


def expire_pages(cache):
    """Let each of them have expired a second ago."""
    for kept in list(engine_of(cache).local._entries.values()):
        kept.until = kept.due = engine_of(cache).now() - 1
        kept.entry = replace(kept.entry, expires=kept.until)


class Site:
    def __init__(self, cache, backend, routes, options):
        self.cache = cache
        self.loop = getattr(cache, "loop", None)
        if self.loop is None:
            self.pages = WSGIPageCache(backend.wsgi, cache, routes, **options)
        else:
            self.pages = ASGIPageCache(backend.asgi, cache.target, routes, **options)
        self.outermost = self.pages  # a test may put middleware around it

    def get(self, url, headers=None, *, method="GET", scheme="http", into=None):
        path, _, query = url.partition("?")
        headers = {name.lower(): value for name, value in {"host": "shop.test", **(headers or {})}.items()}
        got = into or Got()
        if self.loop is None:
            self._wsgi(method, scheme, path, query, headers, got)
        else:
            self.loop.call(self._asgi, method, scheme, path, query, headers, got)
        return got

    def bodies(self, *requests):
        """Each is a URL, or the headers for /p/1."""
        return [int((self.get(each) if isinstance(each, str) else self.get("/p/1", each)).body) for each in requests]

    def purge(self, url):
        return self.pages.purge(url) if self.loop is None else self.loop.call(self.pages.apurge, url)

    def age(self, seconds):
        age_pages(self.cache, seconds)

    def _wsgi(self, method, scheme, path, query, headers, got):
        def start_response(line, fields, exc_info=None):
            got.status, got.headers = int(line[:3]), httpx.Headers(fields)
            return got.chunks.append

        environ = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in headers.items()}
        environ |= {"REQUEST_METHOD": method, "PATH_INFO": unquote(path, "latin-1"), "QUERY_STRING": query}
        environ |= {"RAW_URI": path, "wsgi.url_scheme": scheme, "wsgi.input": io.BytesIO()}
        body = self.outermost(environ, start_response)
        try:
            for chunk in body:
                got.chunks.append(chunk)
        finally:
            getattr(body, "close", lambda: None)()

    async def _asgi(self, method, scheme, path, query, headers, got):
        async def receive():
            return {"type": "http.request"}

        async def send(message):
            if message["type"] == "http.response.start":
                assert not got.status
                got.status, got.headers = message["status"], httpx.Headers(message["headers"])
            else:
                got.chunks.append(message.get("body", b""))

        scope = {"type": "http", "method": method, "scheme": scheme, "path": unquote(path), "raw_path": path.encode()}
        scope |= {"query_string": query.encode(), "headers": [(k.encode(), v.encode()) for k, v in headers.items()]}
        await self.outermost(scope, receive, send)
