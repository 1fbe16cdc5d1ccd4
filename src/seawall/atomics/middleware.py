"""ASGI and WSGI middleware that charges each HTTP request to a quota.

A CORS preflight is the browser's doing and costs nothing. But any client can send one, and many views run whatever the
method. So it is charged like any request, and gets its units back once the response shows that it was only a preflight.
"""

from __future__ import annotations

import inspect
import ipaddress
from collections.abc import Awaitable, Callable, Iterable, Mapping, MutableMapping
from http import HTTPStatus
from typing import Any, TypeAlias

from seawall.atomics.quota import MOST_UNITS, Decision, Quota
from seawall.atomics.store import Text, checked_int
from seawall.errors import ConfigError, RedisError

Request: TypeAlias = MutableMapping[str, Any]  # an ASGI scope or a WSGI environ
Headers: TypeAlias = list[tuple[str, str]]

# Starlette answers a preflight with "OK", and handlers that are written by hand with "{}" or "null".
_PREFLIGHT_LENGTHS = frozenset(map(str, range(6)))


def by_address(address: str | None) -> str:
    """The subject for a client's address. One IPv6 customer has a whole /64 to send from."""
    if not address or ":" not in address:
        return address or ""
    try:
        parsed = ipaddress.IPv6Address(address)
    except ValueError:
        return address
    return str(parsed.ipv4_mapped or ipaddress.IPv6Network((int(parsed), 64), strict=False))


def _is_internal(address: str) -> bool:
    try:
        return not ipaddress.ip_address(address).is_global
    except ValueError:
        return False


class _Middleware:
    def __init__(
        self,
        app: Callable[..., Any],
        quota: Quota,
        *,
        subject: Callable[[Any], Awaitable[Text | None] | Text | None] | None = None,
        cost: Callable[[Any], Awaitable[int] | int] | int = 1,
    ) -> None:
        """
        Args:
            subject: Whom to charge for a request, or None to let it pass. By default, the client's address.
            cost: The units that a request takes, or a function of the request that says so.
        """
        if not isinstance(quota, Quota):
            raise ConfigError(f"quota must come from cache.quota(), and is a {type(quota).__name__}.")
        if subject is not None and not callable(subject):
            raise ConfigError("subject must be a function of the request.")
        if not callable(cost):
            checked_int(cost, "cost", 0, MOST_UNITS, ConfigError)
        self.app = app
        self.quota = quota
        self._subject: Callable[[Any], Any] = subject or self._client
        self._cost: Callable[[Any], Any] = cost if callable(cost) else lambda request: cost

    def _address(self, request: Request) -> str | None:
        raise NotImplementedError

    def _forwarded_for(self, request: Request) -> str:
        raise NotImplementedError

    def _client(self, request: Request) -> str:
        if not (address := self._address(request)):
            self._warn(
                "address",
                f"Requests come with no client address, as on a Unix socket, so all share one {self.quota._shown} "
                "quota. Have the server take the address from the proxy, or pass subject=.",
            )
        elif (forwarded := self._forwarded_for(request)) and address not in forwarded and _is_internal(address):
            self._warn(
                "proxy",
                f"Requests come through a proxy at {address}, so all its clients share one {self.quota._shown} quota. "
                "Have the server take the address from the proxy, as with uvicorn's --forwarded-allow-ips or "
                "Werkzeug's ProxyFix, or pass subject=.",
            )
        return by_address(address)

    def _now(self) -> float:
        return self.quota._live().process.now()

    def _warn(self, topic: str, text: str) -> None:
        self.quota._live().process.warn_once(f"{topic} {self.quota.name}", text)

    def _refusal(self, outcome: Decision | RedisError, method: str) -> tuple[HTTPStatus, Headers, bytes]:
        if isinstance(outcome, Decision):
            status, headers = HTTPStatus.TOO_MANY_REQUESTS, outcome.headers()
        else:
            status, headers = HTTPStatus.SERVICE_UNAVAILABLE, {"Retry-After": "1"}
            self._warn("refuse", f"Requests get 503, as the quota {self.quota._shown} failed: {outcome}")
        advice = f" Try again in {headers['Retry-After']} s." if "Retry-After" in headers else ""
        body = f"{status.phrase}.{advice}\n".encode()
        headers |= {"Content-Type": "text/plain", "Content-Length": str(len(body)), "Cache-Control": "no-store"}
        return status, list(headers.items()), b"" if method == "HEAD" else body


def _may_be_preflight(headers: Mapping[str, str]) -> bool:
    """For an OPTIONS request. The Fetch standard gives a preflight two headers, and no body or credentials."""
    return (
        {"origin", "access-control-request-method"} <= headers.keys()
        and headers.keys().isdisjoint({"authorization", "cookie", "transfer-encoding"})
        and headers.get("content-length", "0") in ("", "0")
    )


def _answers_preflight(status: int, headers: Headers) -> bool:
    """Whether a response grants a preflight, and carries nothing else of use."""
    fields = {name.lower(): value for name, value in headers}
    is_empty = status == HTTPStatus.NO_CONTENT or fields.get("content-length") in _PREFLIGHT_LENGTHS
    return status in (HTTPStatus.OK, HTTPStatus.NO_CONTENT) and is_empty and "access-control-allow-origin" in fields


def _added(decision: Decision, present: Iterable[str]) -> Headers:
    """A quota further in has spoken for this response, and a client could not read two sets of figures."""
    return [] if any(name.lower() == "ratelimit-limit" for name in present) else list(decision.headers().items())


class ASGIQuota(_Middleware):
    """Answers 429 once the quota is used up. `subject` and `cost` are given the scope, and may be async."""

    def _address(self, request: Request) -> str | None:
        return (request.get("client") or (None,))[0]

    def _forwarded_for(self, request: Request) -> str:
        values = [value for name, value in request.get("headers", ()) if name == b"x-forwarded-for"]
        return b",".join(values).decode("latin-1")

    async def __call__(self, scope: Request, receive: Callable[..., Any], send: Callable[..., Any]) -> None:
        if scope["type"] != "http" or (subject := await _result(self._subject(scope))) is None:
            await self.app(scope, receive, send)
            return
        cost = await _result(self._cost(scope))
        refundable = scope.get("method") == "OPTIONS" and _may_be_preflight(dict(_decoded(scope["headers"])))
        asked = self._now() if refundable else 0.0
        try:
            outcome: Decision | RedisError = await self.quota.atake(subject, cost)
        except RedisError as error:
            outcome = error
        if isinstance(outcome, RedisError) or not outcome:
            status, headers, body = self._refusal(outcome, scope["method"])
            await send({"type": "http.response.start", "status": status.value, "headers": _encoded(headers)})
            await send({"type": "http.response.body", "body": body})
            return

        async def send_with_headers(message: MutableMapping[str, Any]) -> None:
            if message["type"] == "http.response.start":
                own = list(message.get("headers", ()))
                if refundable and outcome.checked and _answers_preflight(message["status"], _decoded(own)):
                    await self.quota._await(self.quota._give_back, subject, cost, asked + outcome.reset_after)
                else:
                    own += _encoded(_added(outcome, (name.decode("latin-1") for name, _ in own)))
                message = {**message, "headers": own}
            await send(message)

        await self.app(scope, receive, send_with_headers)


class WSGIQuota(_Middleware):
    """Answers 429 once the quota is used up. `subject` and `cost` are given the environ."""

    def _address(self, request: Request) -> str | None:
        return request.get("REMOTE_ADDR")

    def _forwarded_for(self, request: Request) -> str:
        return str(request.get("HTTP_X_FORWARDED_FOR", ""))

    def __call__(self, environ: dict[str, Any], start_response: Callable[..., Any]) -> Iterable[bytes]:
        if (subject := self._subject(environ)) is None:
            return self.app(environ, start_response)  # type: ignore[no-any-return]
        cost = self._cost(environ)
        refundable = environ["REQUEST_METHOD"] == "OPTIONS" and _may_be_preflight(_headers_of(environ))
        asked = self._now() if refundable else 0.0
        try:
            outcome: Decision | RedisError = self.quota.take(subject, cost)
        except RedisError as error:
            outcome = error
        if isinstance(outcome, RedisError) or not outcome:
            status, headers, body = self._refusal(outcome, environ["REQUEST_METHOD"])
            start_response(f"{status.value} {status.phrase}", headers)
            return [body]

        def start_with_headers(status: str, headers: Headers, *failure: Any, **named: Any) -> Any:
            nonlocal refundable
            if refundable and outcome.checked and _answers_preflight(int(status[:3]), headers):
                refundable = False  # after an error, an application may start its response again
                self.quota._block(self.quota._give_back, subject, cost, asked + outcome.reset_after)
            else:
                headers = [*headers, *_added(outcome, (name for name, _ in headers))]
            return start_response(status, headers, *failure, **named)

        return self.app(environ, start_with_headers)  # type: ignore[no-any-return]


async def _result(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _encoded(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode(), value.encode()) for name, value in headers]


def _decoded(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    return [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in headers]


def _headers_of(environ: Request) -> dict[str, str]:
    return {
        name.removeprefix("HTTP_").lower().replace("_", "-"): value
        for name, value in environ.items()
        if name.startswith(("HTTP_", "CONTENT_"))
    }
