"""Real servers with several workers."""

import asyncio
import re

import pytest

from seawall import Cache
from seawall.testing.server import free_port
from tests.web.servers import allow_many_sockets, crowd, serving
from verify.servers.rigs import eventually

SERVERS = {
    "uvicorn": "uvicorn tests.web.workers_app:asgi --workers 2 --log-level error "
    "--timeout-worker-healthcheck 60 --port {}",
    "gunicorn": "gunicorn tests.web.workers_app:wsgi --workers 2 --threads 8 --preload --log-level error "
    "--no-control-socket --bind 127.0.0.1:{}",
}


@pytest.mark.parametrize("server", SERVERS)
def test_a_thousand_requests_share_one_render_and_every_worker_shows_a_new_price(rig, namespace, server):
    allow_many_sockets()
    port, database = free_port(), rig.client(rig.server)

    def from_both_workers(path):
        answers = {}

        def ask():
            for answer in asyncio.run(crowd(port, path, 20)):
                answers.setdefault(re.search(rb"worker: (\d+)", answer)[1], []).append(answer)
            return len(answers) == 2

        eventually(ask, 60)
        return [answer for own in answers.values() for answer in own]

    database.set(f"test {namespace} price", 10)
    with serving(SERVERS[server].format(port).split(), port, URL=rig.url, NAMESPACE=namespace):
        from_both_workers("/up")
        answers = asyncio.run(crowd(port, "/product", 1000, lambda: database.rpush(f"test {namespace} go", 1)))
        answers += from_both_workers("/product")
        assert all(b'{"price":10}' in answer for answer in answers)
        assert database.get(f"test {namespace} renders") == b"1"

        database.set(f"test {namespace} price", 12)
        with Cache(f"{rig.url}?timeout=10", namespace=namespace) as cache:
            assert cache.invalidate("price:1")
        assert all(b'{"price":12}' in answer for answer in from_both_workers("/product"))
        assert database.get(f"test {namespace} renders") == b"2"
