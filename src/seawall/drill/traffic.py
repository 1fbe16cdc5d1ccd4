"""One run: a storm against one contender.

Requests arrive on a fixed schedule, whether or not earlier ones have been answered, as users' requests do. Each is
timed from the moment at which it was due, so a stall cannot hide by holding back the requests that would show it.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import closing
from random import Random

from seawall.drill.contenders import CONTENDERS, Invalidate, Read
from seawall.drill.database import Database, name_of
from seawall.drill.outcomes import PATIENCE, Outcome, Workload
from seawall.drill.storms import Storm
from seawall.testing import RedisServer


def run(storm: Storm, contender: str, workload: Workload, progress: Callable[[float], None]) -> Outcome:
    """`progress` is told the share of the run that is over."""
    outcome = Outcome(storm, contender, workload)
    with RedisServer() as server, closing(Database(storm.query_time)) as database:
        asyncio.run(_run(outcome, server, database, progress))
    return outcome


async def _run(outcome: Outcome, server: RedisServer, database: Database, progress: Callable[[float], None]) -> None:
    storm, workload, chance = outcome.storm, outcome.workload, Random(0)  # the same requests for each contender
    async with CONTENDERS[outcome.contender](database, server.url, storm, storm.ttl * workload.seconds) as service:
        read, invalidate = service
        await asyncio.gather(*map(read, demand := storm.demand(workload.seconds)))
        database.open()
        start = time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            if storm.redis != "well" and storm.window:
                trouble = _outage if storm.redis == "dead" else _slowness
                tasks.create_task(trouble(server, *(start + share * workload.seconds for share in storm.window)))
            for number in range(round(workload.seconds * storm.invalidations)):
                tasks.create_task(_write(invalidate, chance.choice(demand), start + number / storm.invalidations))
            for number in range(round(workload.seconds * workload.rate)):
                due = number / workload.rate
                if (early := start + due - time.monotonic()) > 0 or not number % 100:
                    progress(due / workload.seconds)
                    await asyncio.sleep(early)
                tasks.create_task(
                    _request(outcome, read, storm.pick(demand, due / workload.seconds, chance), start, due)
                )
        outcome.queries = [asked - start for asked in database.asked]


async def _request(outcome: Outcome, read: Read, id: int, start: float, due: float) -> None:
    # A slow request is not cancelled: its user has left, but a server would still finish it and fill the cache.
    try:
        is_right = await read(id) == name_of(id)
    except TimeoutError:
        is_right = False
    took = time.monotonic() - start - due
    outcome.failed += not is_right or took > PATIENCE
    outcome.requests.append((due, min(took, PATIENCE)))


async def _write(invalidate: Invalidate, id: int, due: float) -> None:
    await asyncio.sleep(due - time.monotonic())
    await invalidate(id)


async def _slowness(server: RedisServer, begins: float, ends: float) -> None:
    await asyncio.sleep(begins - time.monotonic())
    while (left := ends - time.monotonic()) > 0:
        server.pause()
        try:
            await asyncio.sleep(min(left, 0.7))
        finally:
            server.resume()
        time.sleep(0.001)  # it answers what it has, and this loop sends it nothing new


async def _outage(server: RedisServer, begins: float, ends: float) -> None:
    for moment, act in (begins, server.kill), (ends, server.start):
        await asyncio.sleep(moment - time.monotonic())
        await asyncio.to_thread(act)
