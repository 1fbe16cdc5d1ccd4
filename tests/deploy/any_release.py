"""A service that runs on any release of Seawall, and evaluates the lines that it is sent. Its "database" is a file."""

import asyncio
import json
import sys
from pathlib import Path

from django.conf import settings
from django.core.cache import cache as backend

import seawall
from seawall.web import WSGIPageCache

url, namespace, database, options = sys.argv[1:]
settings.configure(
    SECRET_KEY="only for this test",
    CACHES={
        "default": {
            "BACKEND": "seawall.django.backend.SeawallCache",
            "LOCATION": url,
            "OPTIONS": {"namespace": f"{namespace}-django", **json.loads(options)},
        }
    },
)
cache = seawall.Cache(url, namespace=namespace)
loop = asyncio.new_event_loop()


def rows():
    return json.loads(Path(database).read_text())


known = cache.bloom("row:{id}", source=lambda: list(rows()), capacity=1000)


@cache.cached("row:{id}", ttl="1h", guard=known)
def row(id):
    return rows().get(id)


@cache.cached("tagged", ttl="1h", tags=["row:a"])
async def tagged():
    return rows()["a"]


def application(environ, start_response):
    body = str(row("a")).encode()
    start_response("200 OK", [("Content-Length", str(len(body)))])
    return [body]


pages = WSGIPageCache(application, cache, routes={"/*": "1h"})


def page():
    environ = {"REQUEST_METHOD": "GET", "PATH_INFO": "/", "HTTP_HOST": "shop", "wsgi.url_scheme": "http"}
    return int(b"".join(pages({**environ, "SERVER_NAME": "shop", "SERVER_PORT": "80"}, lambda *_: None)))


def read(new_id):
    """The row "a" in each way that it is cached, and a row that may not exist."""
    return {
        "function": row("a"),
        "tag": loop.run_until_complete(tagged()),
        "page": page(),
        "new row": row(new_id),
        "backend": backend.get("a"),
    }


def write(new_id, value):
    Path(database).write_text(json.dumps({**rows(), "a": value, new_id: value}))
    backend.set("a", value, None)
    return bool(cache.invalidate("row:a", f"row:{new_id}"))


def loads():
    return cache.stats().total.loads


if __name__ == "__main__":
    for line in sys.stdin:
        print(repr(eval(line)), flush=True)
