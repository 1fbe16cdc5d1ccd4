"""An ASGI application that forwards each request to the one upstream."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import NoReturn

import aiohttp
from yarl import URL

from seawall.ext.toolkit import log
from seawall.web.asgi import BODY, RENDER, START, Receive, Scope, Send, deliver
from seawall.web.fields import Header, by_name, changed, end_to_end, number
from seawall.web.freshness import varies_by
from seawall.web.headers import is_forwarding
from seawall.web.page import plain_reply
from seawall.web.proxy import sockets
from seawall.web.proxy.config import Config
from seawall.web.render import Render

_CONNECT_TIMEOUT = 5.0
_LONGEST_HEADER = 64 * 1024
# Transfer-Encoding is not passed on, so with any other, the next reader would take coded bytes for the content.
_DECODED = (b"", b"chunked", b"identity")
# Our answers when Max-Forwards makes us the recipient (RFC 9110, 7.6.2). A TRACE would echo the client's cookies.
_LAST_HOP = {"OPTIONS": 200, "TRACE": 501}
_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


class _Refused(Exception):
    """The client's request cannot be forwarded. The arguments are a status and a text."""


class Upstream:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._origin = URL(config.upstream)
        self._session: aiohttp.ClientSession | None = None
        self._has_warned = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            url, headers = self._url(scope), self._headers(scope)
            if scope["type"] == "websocket":
                return await sockets.bridge(self._client(), url, headers, self._config.timeout, receive, send)
            return await self._forward(url, headers, scope, receive, send)
        except _Refused as refusal:
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close"})
            return await deliver(plain_reply(*refusal.args), send)

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    def _client(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = aiohttp.ClientSession(
                # Streams hold their connections, so a limit here would let a few of them stall all else.
                connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=1.5),
                cookie_jar=aiohttp.DummyCookieJar(),  # or one client's cookies would go out with the next's request
                auto_decompress=False,
                skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
                timeout=aiohttp.ClientTimeout(
                    sock_connect=min(_CONNECT_TIMEOUT, self._config.timeout), sock_read=self._config.timeout
                ),
                max_field_size=_LONGEST_HEADER,
                middlewares=(_without_redirects,),
            )
        return self._session

    def _url(self, scope: Scope) -> URL:
        """The client has a say in the path and the query alone."""
        origin, path, query = self._origin, scope["raw_path"], scope["query_string"]
        if not path.startswith(b"/") or not (path + query).isascii():
            raise _Refused(400, "The request's target must be a path in ASCII.")
        return URL.build(
            scheme=origin.scheme,
            authority=origin.raw_authority,
            path=path.decode(),
            query_string=query.decode(),
            encoded=True,
        )

    def _headers(self, scope: Scope) -> list[tuple[str, str]]:
        headers = end_to_end(scope["headers"])
        if not self._config.trust_forwarded:  # a backend believes what its proxy says
            headers = [header for header in headers if not is_forwarding(header[0])]
        given = by_name(headers)
        client = scope["client"][0].encode()
        ours = {
            b"expect": None,  # the server has answered it
            b"via": b", ".join(filter(None, [given.get(b"via"), b"1.1 seawall"])),
            b"x-forwarded-for": b", ".join(filter(None, [given.get(b"x-forwarded-for"), client])),
            b"x-forwarded-host": given.get(b"x-forwarded-host") or given.get(b"host") or None,
            b"x-forwarded-proto": given.get(b"x-forwarded-proto") or b"http",
        }
        if not (self._config.keep_host and given.get(b"host")):  # HTTP/1.0 needs none
            ours[b"host"] = None  # the client library then writes the upstream's
        if scope.get("method") in _LAST_HOP and (hops := number(given.get(b"max-forwards"))) is not None:
            if not hops:
                raise _Refused(_LAST_HOP[scope["method"]], "Max-Forwards ends at this proxy.")
            ours[b"max-forwards"] = b"%d" % (hops - 1)
        try:
            return [(name.decode(), value.decode()) for name, value in changed(headers, ours)]
        except UnicodeDecodeError:
            raise _Refused(400, "A header is not UTF-8.") from None

    async def _forward(
        self, url: URL, headers: list[tuple[str, str]], scope: Scope, receive: Receive, send: Send
    ) -> None:
        render: Render | None = scope.get(RENDER)
        if _transfer_codings(scope["headers"]) not in _DECODED:
            raise _Refused(501, "The only Transfer-Encoding is chunked.")
        upload = _Upload(receive, self._config)
        body = await upload.body(by_name(scope["headers"]))
        async with contextlib.AsyncExitStack() as stack:
            try:
                asking = self._client().request(scope["method"], url, headers=headers, data=body, allow_redirects=False)
                async with upload.watched():
                    response = await stack.enter_async_context(asking)
                if _transfer_codings(response.raw_headers) not in _DECODED:
                    raise aiohttp.ClientError("it used a Transfer-Encoding other than chunked")
                whole = await response.read() if response.content.is_eof() else None
            except _FAULTS as error:
                if upload.refusal is not None:
                    raise upload.refusal from None
                reason = str(error) or "it stopped reading the request"  # a repr would have the headers
                log.warning("The upstream gave no answer for %r: %s", scope["path"], reason)
                if render is not None:
                    render.unreachable = True
                if isinstance(error, TimeoutError):
                    raise _Refused(504, "The upstream did not answer in time.") from None
                raise _Refused(502, "The upstream gave no answer.") from None
            answer = end_to_end((name.lower(), value) for name, value in response.raw_headers)
            if render is not None:
                render.is_unfit = self._is_unfit(render, response, answer)
            await send({"type": START, "status": response.status, "headers": answer})
            if whole is None:
                await sockets.until_one_ends(self._relay(response, send), upload.client_left())
            else:
                await send({"type": BODY, "body": whole})

    def _is_unfit(self, render: Render, response: aiohttp.ClientResponse, answer: list[Header]) -> bool:
        if b"x-forwarded-for" in varies_by(by_name(answer)):
            return True  # we wrote that header, so the client's own say nothing of it
        is_chunked = _transfer_codings(response.raw_headers) == b"chunked"
        if is_chunked or "content-length" in response.headers or response.status in (204, 304):
            return False
        if not self._has_warned and render.freshness_of(response.status, answer) is not None:
            self._has_warned = True
            log.warning(
                "%r is not cached: its body ends with its connection, as that of an upstream which died would. "
                "Have the upstream send a Content-Length, or chunks.",
                render.request.target.path,
            )
        return True

    async def _relay(self, response: aiohttp.ClientResponse, send: Send) -> None:
        """A fault is raised, so that the server breaks the connection and the client can tell."""
        await send({"type": BODY, "body": b"", "more_body": True})  # sends the headers off
        async for chunk in response.content.iter_any():
            await send({"type": BODY, "body": chunk, "more_body": True})
        await send({"type": BODY, "body": b""})


class _Upload:
    """The body of a request, on its way to the upstream."""

    def __init__(self, receive: Receive, config: Config) -> None:
        self._receive, self._config = receive, config
        self._size = 0
        self._ended = asyncio.Event()
        self._clock: asyncio.Timeout | None = None
        self.refusal: _Refused | None = None

    async def body(self, fields: dict[bytes, bytes]) -> bytes | AsyncIterator[bytes] | None:
        self._check(number(fields.get(b"content-length")) or 0)
        while not (first := await self._next()) and not self._ended.is_set():
            pass
        return (first or None) if self._ended.is_set() else self._stream(first)

    @contextlib.asynccontextmanager
    async def watched(self) -> AsyncIterator[None]:
        """Times out if the upstream stops reading. The client library starts its own clock only after the body."""
        try:
            async with asyncio.timeout(None) as self._clock:
                yield
        finally:
            self._clock = None

    async def client_left(self) -> None:
        await self._ended.wait()
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def _stream(self, chunk: bytes) -> AsyncIterator[bytes]:
        while True:
            self._set_clock(asyncio.get_running_loop().time() + self._config.timeout)
            yield chunk
            if self._ended.is_set():
                return
            self._set_clock(None)  # a slow client is not the upstream's fault
            chunk = await self._next()

    def _set_clock(self, deadline: float | None) -> None:
        if self._clock is not None and not self._clock.expired():
            self._clock.reschedule(deadline)

    async def _next(self) -> bytes:
        try:
            async with asyncio.timeout(self._config.timeout):
                message = await self._receive()
        except TimeoutError:
            self._refuse(408, "The request's body did not come in time.")
        if message["type"] != "http.request":  # the upstream must not take a part for the whole
            self._refuse(400, "The request was cut short.")
        self._size += len(chunk := bytes(message.get("body", b"")))
        self._check(self._size)
        if not message.get("more_body"):
            self._ended.set()
        return chunk

    def _check(self, size: int) -> None:
        if 0 < (most := self._config.max_request_body) < size:
            self._refuse(413, f"The request's body is larger than max_request_body, {most:,} bytes.")

    def _refuse(self, status: int, text: str) -> NoReturn:
        self.refusal = _Refused(status, text)
        raise self.refusal from None


def _transfer_codings(headers: Iterable[Header]) -> bytes:
    return b",".join(value.strip().lower() for name, value in headers if name.lower() == b"transfer-encoding")


async def _without_redirects(request: aiohttp.ClientRequest, ask: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """`ws_connect` cannot be told not to follow a redirect, which could lead to another host."""
    response = await ask(request)
    if "upgrade" in request.headers and 300 <= response.status < 400:
        response.close()
        raise aiohttp.ClientError("a WebSocket was redirected")
    return response
