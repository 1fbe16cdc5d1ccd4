"""Writers killed round their commit, and how soon a change from a SQL console is seen."""

import argparse
import contextlib
import io
import random
import statistics
import time
from functools import partial

from bench.support import duration, table
from seawall._core.ports import OPEN_CHANGE
from verify.orm import store
from verify.orm.commands import Commands
from verify.orm.crasher import WAYS, Crasher
from verify.servers.databases import SERVERS
from verify.servers.rigs import Single

PATIENCE = 10.0
FEW = 10


def delay(app, prices, id, expected, patience=PATIENCE):
    """How long until the cached price is the expected one. None if it never is."""
    started = time.monotonic()
    while app.run(prices, id) != expected:
        if time.monotonic() > started + patience:
            return None
        time.sleep(0.002)
    return time.monotonic() - started


def kills(plain, app, prices, crasher, count, step=None):
    """How many writers had committed when they died, and how many left an old value for a second or more.

    Each changes a cached row of its own, so no later invalidation can make up for a lost one. Without a `step`, the
    kills are spread evenly over the calls and returns of a commit.
    """

    def true(id):
        return app.run(prices.plain, id)

    def reload(id):
        time.sleep(0.005)
        app.run(prices, id)

    first = plain.sql("SELECT max(id) FROM product")[0][0] + 1
    *ids, measured, untouched = range(first, first + count + 2)
    app.write(lambda session: session.add_all(store.Product(id=id, price=1) for id in (*ids, measured, untouched)))
    with crasher:
        steps = crasher.set_price(measured, 2, 0)  # this one lives, and counts them
        time.sleep(0.5)
        app.loaded(prices, *ids, untouched)
        assert not app.loaded(prices, *ids, untouched)
        committed, lost = 0, set()
        for number, id in enumerate(ids):
            at, price = step or 1 + number * steps // count, 2
            while crasher.set_price(id, price, at, partial(reload, id)) is not None:  # it took fewer steps this time
                at, price = max(at * 9 // 10, 1), price + 1
                app.run(prices, id)
            committed += true(id) == price
            if delay(app, prices, id, true(id), 1) is None and app.run(prices, id) != true(id):
                lost.add(id)
    time.sleep(OPEN_CHANGE + 0.5 if step is None else 0)  # nor may one come back when the changes run out
    lost.update(id for id in ids if app.run(prices, id) != true(id))
    assert not app.loaded(prices, untouched), "the cache was emptied, which proves nothing"
    return committed, len(lost)


def console(plain, app, prices, changes):
    delays = []
    for new in range(changes):
        time.sleep(random.random() * 0.2)
        app.loaded(prices, 1, 1)
        started = time.monotonic()  # before the console even starts
        plain.database.run_in_console(f"UPDATE product SET price = {new} WHERE id = 1;")
        assert delay(app, prices, 1, new) is not None
        delays.append(time.monotonic() - started)
    return duration(statistics.median(delays)), duration(max(delays))


def measure(kind, rig, count):
    with SERVERS[kind]() as server, contextlib.ExitStack() as stack, contextlib.redirect_stdout(io.StringIO()):
        plain = stack.enter_context(contextlib.closing(store.Store(server.create())))
        plain.refill()
        commands = Commands(plain, rig, kind)
        commands.outbox("--install")
        app = stack.enter_context(contextlib.closing(store.App(plain.database, rig, kind, "def")))
        prices, crasher = app.query("price", store.price), partial(Crasher, plain.database, rig.url, kind)
        each = count // len(WAYS)
        committed, lost = map(sum, zip(*(kills(plain, app, prices, crasher(way), each) for way in WAYS), strict=True))
        unopened = kills(plain, app, prices, crasher(opens=False), FEW, "close")[1]
        relay = commands.start_relay()
        stack.callback(relay.communicate)
        stack.callback(relay.terminate)
        relayed = kills(plain, app, prices, crasher(opens=False, outbox=True), FEW, "close")[1]
        commands.outbox("--install", "--triggers")
        seen = console(plain, app, prices, 15)
    return [kind, each * len(WAYS), committed, lost, f"{unopened} of {FEW}", f"{relayed} of {FEW}", *seen]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--database", nargs="+", choices=list(SERVERS), default=list(SERVERS))
    options = parser.parse_args()
    with Single() as rig:
        header = ["database", "killed", "had committed", "lost", "unopened: lost", "with the outbox"]
        header += ["console change seen: median", "worst"]
        table(header, (measure(kind, rig, options.kills) for kind in options.database))


if __name__ == "__main__":
    main()
