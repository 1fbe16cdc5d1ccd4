"""Writers killed between commit and invalidation, and how soon a change from a SQL console is seen."""

import argparse
import contextlib
import io
import random
import statistics
import time

from bench.support import duration, table
from verify.orm import store
from verify.orm.commands import Commands
from verify.orm.crasher import Crasher
from verify.servers.databases import SERVERS
from verify.servers.rigs import Single

PATIENCE = 10.0


def delay(app, prices, id, expected, patience=PATIENCE):
    """How long until the cached price is the expected one. None if it never is."""
    started = time.monotonic()
    while app.run(prices, id) != expected:
        if time.monotonic() > started + patience:
            return None
        time.sleep(0.002)
    return time.monotonic() - started


def kills(plain, app, prices, rig, count, *, outbox):
    """Each kill changes a cached row of its own, so no later invalidation can make up for a lost one."""
    ids = range(1000 if outbox else 5000, (1000 if outbox else 5000) + count)
    app.write(lambda session: session.add_all(store.Product(id=id, price=1) for id in ids))
    app.loaded(prices, *ids)
    assert not app.loaded(prices, *ids)
    with Crasher(plain.database, rig.url, app.cache.namespace, outbox=outbox) as crasher:
        for id in ids:
            crasher.set_price(id, 2)
    delay(app, prices, ids[-1], 2, PATIENCE if outbox else 1)
    time.sleep(0.5)
    return sum(app.run(prices, id) != 2 for id in ids)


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


def row(kind, rig, count):
    with SERVERS[kind]() as server:
        plain = store.Store(server.create())
        plain.refill()
        commands, app = Commands(plain, rig, kind), store.App(plain.database, rig, kind, "def")
        with contextlib.redirect_stdout(io.StringIO()):
            commands.outbox("--install")
            relays = [commands.start_relay() for _ in range(2)]
            try:
                prices = app.query("price", store.price)
                lost = [kills(plain, app, prices, rig, n, outbox=on) for n, on in ((count, True), (10, False))]
                commands.outbox("--install", "--triggers")
                relays.pop().terminate()
                seen = console(plain, app, prices, 15)
            finally:
                for relay in relays:
                    relay.terminate()
                    relay.communicate()
                app.close()
                plain.close()
    return [kind, f"{lost[0]} of {count}", f"{lost[1]} of 10", *seen]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--database", nargs="+", choices=list(SERVERS), default=list(SERVERS))
    options = parser.parse_args()
    with Single() as rig:
        header = ["database", "lost with the outbox", "lost without", "console change seen: median", "worst"]
        table(header, (row(kind, rig, options.kills) for kind in options.database))


if __name__ == "__main__":
    main()
