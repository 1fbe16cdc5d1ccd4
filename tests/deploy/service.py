"""A small service that the tests run under real servers and workers. Its "database" is a file."""

import os
from pathlib import Path

from seawall import Cache

cache = Cache(os.environ["SERVICE_URL"], namespace=os.environ["SERVICE_NAMESPACE"])
row = Path(os.environ["SERVICE_ROW"])


@cache.cached("row", ttl="5m")
def read():
    return row.read_text()


@cache.cached("async-row", ttl="5m", tags=["row"])
async def aread():
    return row.read_text()


def answer(value):
    return f"{os.getpid()} {cache._runtime_ref.live().redis.id.decode()} {value}"


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [answer(read()).encode()]


async def asgi(scope, receive, send):
    if scope["type"] == "lifespan":
        # uvicorn ends by the signal that it caught, so no exit handler runs.
        while (await receive())["type"] == "lifespan.startup":
            await send({"type": "lifespan.startup.complete"})
        await cache.aclose()
        await send({"type": "lifespan.shutdown.complete"})
        return
    await send({"type": "http.response.start", "status": 200})
    await send({"type": "http.response.body", "body": answer(await aread()).encode()})


if "SERVICE_BROKER" in os.environ:
    import celery

    app = celery.Celery(broker=os.environ["SERVICE_BROKER"], backend=os.environ["SERVICE_BROKER"])

    @app.task(name="read")
    def task():
        return answer(read())


# Before any fork, so that a child inherits a lease, connections and a hot entry.
for _ in range(3):
    read()
