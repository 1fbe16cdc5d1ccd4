"""WebSockets through the proxy: a connection to the upstream for each client's, and messages copied both ways."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Coroutine
from typing import Any

import aiohttp
from yarl import URL

from seawall.ext.toolkit import log
from seawall.web.asgi import Receive, Send

_LARGEST_MESSAGE = 16 * 1024 * 1024
_NEVER_SENT = (None, 0, 1005, 1006, 1015)  # close codes that only describe how a connection ended


async def until_one_ends(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()


async def bridge(
    session: aiohttp.ClientSession,
    url: URL,
    headers: list[tuple[str, str]],
    timeout: float,
    receive: Receive,
    send: Send,
) -> None:
    await receive()
    offered = [part.strip() for name, value in headers if name == "sec-websocket-protocol" for part in value.split(",")]
    try:
        async with asyncio.timeout(timeout):
            upstream = await session.ws_connect(
                url,
                headers=[header for header in headers if not header[0].startswith("sec-websocket-")],
                protocols=offered,
                max_msg_size=_LARGEST_MESSAGE,
            )
    except (aiohttp.ClientError, OSError) as error:
        log.warning("The upstream gave no WebSocket for %r: %s", url.path, type(error).__name__)
        return await send({"type": "websocket.close"})

    async def inward() -> None:
        while (message := await receive())["type"] == "websocket.receive":
            if message.get("text") is None:
                await upstream.send_bytes(message["bytes"])
            else:
                await upstream.send_str(message["text"])
        await upstream.close(code=1001 if message.get("code") in _NEVER_SENT else message["code"])

    async def outward() -> None:
        while (message := await upstream.receive()).type in (aiohttp.WSMsgType.TEXT, aiohttp.WSMsgType.BINARY):
            await send({"type": "websocket.send", "text" if isinstance(message.data, str) else "bytes": message.data})
        if message.type is aiohttp.WSMsgType.CLOSING:
            await asyncio.Event().wait()  # the client closed first, and `inward` is passing that on
        code = 1011 if upstream.close_code in _NEVER_SENT else upstream.close_code
        await send({"type": "websocket.close", "code": code, "reason": message.extra or ""})

    async with upstream:
        await send({"type": "websocket.accept", "subprotocol": upstream.protocol})
        with contextlib.suppress(OSError):  # either side may vanish at any time
            await until_one_ends(inward(), outward())
    return None
