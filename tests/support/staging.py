"""Tools for playing a race step by step."""

import concurrent.futures
import contextvars
import threading

import msgspec

from verify.servers.rigs import eventually

PATIENCE = 30


def start(function, /, *args, **kwargs):
    """Call it on a thread of its own. Returns a future."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


def results(futures):
    return [future.result(PATIENCE) for future in futures]


class Hold:
    """A point at which a loader stops until the test lets it go."""

    def __init__(self):
        self._reached, self._released = threading.Event(), threading.Event()

    def __call__(self):
        self._reached.set()
        assert self._released.wait(PATIENCE)

    def reached(self):
        assert self._reached.wait(PATIENCE)

    def release(self):
        self._released.set()


class Source:
    """A stand-in for a database that counts its reads. A read can be held after it has seen its row."""

    def __init__(self, rows=None):
        self.rows = dict(rows or {})
        self.reads = []
        self.error = None
        self._holds = []

    def hold_next(self):
        self._holds.append(hold := Hold())
        return hold

    def read(self, key):
        self.reads.append(key)
        row = self.rows.get(key)
        try:
            hold = self._holds.pop(0)
        except IndexError:
            pass
        else:
            hold()
        if self.error is not None:
            raise self.error
        return row


def engine_of(cache):
    return cache._runtime_ref.live().engine


def key_of(cache, name):
    """The Redis key of a name."""
    return cache._runtime_ref.live().redis.keys.of(name)


def until_waiting(cache, callers):
    """Until this many callers wait on the cache's flights."""
    flying = engine_of(cache).flights.flying
    eventually(lambda: sum(len(flight.landed.wakers) for flight in list(flying.values())) >= callers)


def until_waiting_elsewhere(cache):
    """Until a caller waits for another process's fill."""
    eventually(lambda: any(signal.wakers for signal in list(engine_of(cache).notifications._fills.values())))


def redis_of(cache):
    return cache._runtime_ref.live().redis


def holders(rig, cache):
    """The holders that Redis knows in the cache's namespace, each with its processes."""
    key = redis_of(cache).keys.holders
    records = {holder: record for holder, record in rig.at(key).hgetall(key).items() if holder != b"\0\0"}
    return {holder: set(msgspec.msgpack.decode(record)[1]) for holder, record in records.items()}


def function_of(cache, template):
    return next(function for function in cache._runtime_ref.live().functions if function.name[1:] == template)
