"""Replays a trace over HTTP through the two-worker shop, with 2% price updates: bench/run shop TRACE"""

import asyncio
import json
import random
import sys
import time
from collections import Counter, defaultdict

import psycopg

from bench.support import read_trace, table
from verify.servers.databases import PostgreSQL
from verify.servers.shop import running_shop

CONNECTIONS = 32
FIRST_PRICE = 1_000_000  # above any that the shop starts with


async def replay(port, trace):
    """Each update of a product raises its price, so an answer is stale if it is below one confirmed before."""
    confirmed, updating, chance, stale = Counter(), defaultdict(asyncio.Lock), random.Random(1), 0
    requests = iter([(key % 25_000 + 1, chance.random() < 0.02) for key in trace])

    async def client():
        nonlocal stale
        reader, writer = await asyncio.open_connection("127.0.0.1", port)

        async def ask(method, id, body=""):
            head = f"{method} /items/{id} HTTP/1.1\r\nhost: shop\r\ncontent-type: application/json"
            writer.write(f"{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
            reply = await reader.readuntil(b"\r\n\r\n")
            assert reply.startswith(b"HTTP/1.1 200"), reply
            return json.loads(await reader.readexactly(int(reply.partition(b"content-length:")[2].split()[0])))["price"]

        for id, is_update in requests:
            if is_update:
                async with updating[id]:
                    confirmed[id] = await ask("POST", id, json.dumps({"price": max(confirmed[id], FIRST_PRICE) + 1}))
            else:
                owed = confirmed[id]
                is_stale = await ask("GET", id) < owed
                stale += is_stale
        writer.close()

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))
    return stale


def run(server, trace, label, **environment):
    url = server.create().url
    with running_shop(f"--database={url}", **environment) as clients:
        started = time.perf_counter()
        stale = asyncio.run(replay(clients[0].base_url.port, trace))
        seconds = time.perf_counter() - started
        workers = {}
        while len(workers) < 2:
            stats = clients[0].get("/stats", headers={"connection": "close"}).json()
            workers[stats["worker"]] = Counter(stats["product:{id}"])
    counts = sum(workers.values(), Counter())
    # The database's own count, which it reports once the shop's connections have ended.
    with psycopg.connect("postgresql" + url[url.index(":") :]) as connection:
        time.sleep(1)
        (queries,) = connection.execute(
            "SELECT xact_commit + xact_rollback FROM pg_stat_database WHERE datname = current_database()"
        ).fetchone()
    tiers = (f"{counts[tier]:,}" for tier in ("local_hits", "host_hits", "redis_hits", "loads"))
    return label, f"{len(trace) / seconds:,.0f}", f"{queries:,}", *tiers, stale


def report(path):
    trace = read_trace(path)
    header = [
        "",
        "requests/s",
        "database transactions",
        "local hits",
        "host hits",
        "Redis hits",
        "rows loaded",
        "stale",
    ]
    with PostgreSQL() as server:
        table(
            header,
            (
                run(server, trace, *way[:1], **way[1])
                for way in (("Seawall", {}), ("SEAWALL_MODE=off", {"SEAWALL_MODE": "off"}))
            ),
        )


if __name__ == "__main__":
    report(sys.argv[1])
