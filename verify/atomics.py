"""Fault runs with real processes. The tests run them briefly, and `bench/atomics_faults.py` at length."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import time
import uuid
from concurrent.futures import ProcessPoolExecutor

import redis

from seawall import Cache, LockLost, OutOfBounds, Unreachable
from verify.servers.proxy import Proxy
from verify.servers.rigs import eventually

_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([__name__])


def share_a_limit(server, kind, limit, *, loss=0.1, processes=8):
    """Take until refused, through a proxy that drops replies. Gives each grant's serial number, and the drops."""
    chance, namespace = random.Random(1), uuid.uuid4().hex
    with (
        Proxy(server.port) as proxy,
        ProcessPoolExecutor(processes, _processes) as pool,
        _processes.Manager() as manager,
    ):
        proxy.loses_reply = lambda request: b"{}:shared" in request and chance.random() < loss
        start = manager.Barrier(processes)
        jobs = [pool.submit(_take_all, proxy.url, namespace, kind, limit, number, start) for number in range(processes)]
        return [job.result() for job in jobs], proxy.lost


def _take_all(url, namespace, kind, limit, number, start):
    """Half of the processes block and half run four tasks; of each, half send request ids."""
    logging.disable(logging.WARNING)
    cache, grants = Cache(f"{url}?timeout=20", namespace=namespace), []
    quota, counter = cache.quota("shared", limit=limit, per="1h"), cache.counter("shared", maximum=limit)
    blocking, awaited = (quota.take, quota.atake) if kind == "quota" else (counter.add, counter.aadd)

    async def caller():
        while True:
            request_id = uuid.uuid4() if number & 2 else None
            try:
                answer = await awaited(request_id=request_id) if number & 1 else blocking(request_id=request_id)
            except OutOfBounds:
                return
            except Unreachable as error:
                assert not error.outcome_unknown
                await asyncio.sleep(0.001)
                continue
            if not answer:
                return
            grants.append(limit - answer.remaining if kind == "quota" else answer)

    async def callers():
        await asyncio.gather(*(caller() for _ in range(4 if number & 1 else 1)))

    start.wait()
    with cache:
        asyncio.run(callers())
    return grants


# A store with two balances, of which one checks tokens. A write from a former holder shows as a lost update.
_READ = """
local fenced = tonumber(ARGV[1]) >= tonumber(redis.call('HGET', KEYS[1], 'token') or 0)
if fenced then redis.call('HSET', KEYS[1], 'token', ARGV[1]) end
return {fenced and redis.call('HINCRBY', KEYS[1], 'fenced', 0) or -1, redis.call('HINCRBY', KEYS[1], 'unfenced', 0)}
"""
_WRITE = """
local function write(balance, read)
  local stale = redis.call('HINCRBY', KEYS[1], balance, 0) ~= tonumber(read)
  redis.call('HINCRBY', KEYS[1], balance .. ' stale', stale and 1 or 0)
  redis.call('HSET', KEYS[1], balance, read + 1)
end
redis.call('HINCRBY', KEYS[1], 'writes', 1)
write('unfenced', ARGV[3])
if tonumber(ARGV[1]) >= tonumber(redis.call('HGET', KEYS[1], 'token')) then
  write('fenced', ARGV[2])
else
  redis.call('HINCRBY', KEYS[1], 'refused', 1)
  return 0
end
return 1
"""
_LEASE = 0.1


def fight_for_a_lock(server, faults, *, processes=4):
    """Pause and kill holders, mostly between their read and their write. Gives the store's counts."""
    chance, namespace, store = random.Random(2), uuid.uuid4().hex, redis.Redis(port=server.port, host="127.0.0.1")
    counts = {"pauses": 0, "kills": 0}

    def start():
        worker = _processes.Process(target=_hold_and_write, args=(server.port, namespace), daemon=True)
        worker.start()
        return worker

    def writes():
        return int(store.hget(namespace, "writes") or 0)

    workers = [start() for _ in range(processes)]
    try:
        for fault in range(faults):
            if fault % 4 == 3:
                victim = chance.choice(workers)  # wherever it happens to be
                os.kill(victim.pid, signal.SIGSTOP)
            else:
                store.rpush(f"{namespace}:stall", 1)
                pid = _stalled(store, namespace)
                victim = next(worker for worker in workers if worker.pid == pid)
            eventually(lambda before=writes(): writes() >= before + 2, 60)  # noqa: B008  # the others get on without it
            if fault % 3 == 2:
                victim.kill()
                workers[workers.index(victim)] = start()
            else:
                os.kill(victim.pid, signal.SIGCONT)
            counts["kills" if fault % 3 == 2 else "pauses"] += 1
        store.set(f"{namespace}:over", 1)
        for worker in workers:
            eventually(lambda worker=worker: _has_ended(worker), 60)
            assert worker.exitcode == 0
    finally:
        for worker in workers:
            worker.kill()
    return counts | {name.decode(): int(value) for name, value in store.hgetall(namespace).items()}


def _has_ended(worker):
    with contextlib.suppress(ProcessLookupError):
        if worker.is_alive():
            os.kill(worker.pid, signal.SIGCONT)  # on a busy machine, the first may have come before it stopped
    return not worker.is_alive()


def _stalled(store, namespace):
    for _ in range(30):
        if found := store.blpop([f"{namespace}:stalled"], 2):
            return int(found[1])
    raise AssertionError("no holder stalled")


def _hold_and_write(port, namespace):
    logging.disable(logging.WARNING)
    store = redis.Redis(port=port, host="127.0.0.1", socket_timeout=None)
    lock = Cache(f"redis://127.0.0.1:{port}?timeout=20", namespace=namespace).lock("l", ttl=_LEASE, timeout="2m")
    while not store.exists(f"{namespace}:over"):
        refused = told = False
        try:
            with lock as held:
                fenced, unfenced = store.eval(_READ, 1, namespace, held.token)
                if store.lpop(f"{namespace}:stall"):
                    store.rpush(f"{namespace}:stalled", os.getpid())
                    os.kill(os.getpid(), signal.SIGSTOP)
                refused = not store.eval(_WRITE, 1, namespace, held.token, fenced, unfenced)
        except LockLost:
            told = True
        store.hincrby(namespace, "not told", int(refused and not told))
        time.sleep(0.002)
