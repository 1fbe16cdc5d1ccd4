"""The proxy's own endpoints, which purge URLs and invalidate names for callers that have its token."""

from __future__ import annotations

import asyncio
import hmac
import json

import msgspec

from seawall.cache import Cache
from seawall.errors import ConfigError
from seawall.web.asgi import Receive, Scope
from seawall.web.fields import by_name
from seawall.web.page import Reply, plain_reply
from seawall.web.requests import page_name

PREFIX = "/_seawall/"
_KEYS = {f"{PREFIX}invalidate": "names", f"{PREFIX}purge": "urls"}
_LARGEST_BODY = 1024 * 1024
_BODY_TIMEOUT = 10.0


def is_admin(scope: Scope) -> bool:
    return bool(scope["method"] == "PURGE" or scope["path"].startswith(PREFIX))


async def administer(cache: Cache, token: str, scope: Scope, receive: Receive) -> Reply:
    if not token:
        return plain_reply(403, "This proxy has no token, so its endpoints are closed. Set SEAWALL_TOKEN.")
    scheme, _, secret = by_name(scope["headers"]).get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(secret.strip(), token.encode()):
        return plain_reply(401, "Send the proxy's token as Authorization: Bearer.", (b"www-authenticate", b"Bearer"))
    if scope["method"] == "PURGE":
        key, given = "urls", [(b"%b?%b" % (scope["raw_path"], scope["query_string"])).decode(errors="replace")]
    elif not (key := _KEYS.get(scope["path"], "")):
        return plain_reply(404, f"The endpoints are {' and '.join(_KEYS)}.")
    elif scope["method"] != "POST":
        return plain_reply(405, "Use POST.", (b"allow", b"POST"))
    else:
        try:
            if (body := await _read(receive)) is None:
                return plain_reply(413, "The body is larger than 1 MB. Send the names in parts.")
            given = msgspec.json.decode(body, type=dict[str, list[str]])[key]
        except TimeoutError:
            return plain_reply(408, "The body did not come in time.")
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
            return plain_reply(400, f'The body must be JSON of the form {{"{key}": ["..."]}}.')
    try:
        receipt = await cache.ainvalidate(*(map(page_name, given) if key == "urls" else given))
    except ConfigError as error:
        return plain_reply(400, str(error))
    answer = json.dumps({"confirmed": receipt.confirmed, "queued": receipt.queued})
    return plain_reply(200 if receipt else 202, answer, kind=b"application/json")


async def _read(receive: Receive) -> bytearray | None:
    body = bytearray()
    async with asyncio.timeout(_BODY_TIMEOUT):
        while len(body) <= _LARGEST_BODY:
            message = await receive()
            body += message.get("body", b"")
            if not message.get("more_body"):
                break
    return body if len(body) <= _LARGEST_BODY else None
