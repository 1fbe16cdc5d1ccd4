"""Writers that are killed between their commit and its invalidation.

`python -m verify.orm.crasher DATABASE REDIS NAMESPACE OUTBOX` reads lines of "id price". For each it forks a writer,
waits for its death by SIGKILL, and prints a line.
"""

import os
import signal
import subprocess
import sys
from pathlib import Path

import sqlalchemy as sa

from seawall import Cache
from seawall.orm.tracker import Tracker
from seawall.sqlalchemy import watch


class Crasher:
    def __init__(self, database, redis_url, namespace, *, outbox):
        command = [sys.executable, "-m", __name__, database.url, redis_url, namespace, str(outbox)]
        self._process = subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def set_price(self, id, price):
        print(id, price, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "killed\n"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate()


def main(database, redis_url, namespace, outbox):
    engine = sa.create_engine(database)
    watch(Cache(redis_url, namespace=namespace, local_memory=0), engine, outbox=outbox == "True", relay=False)
    Tracker._send = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    for line in sys.stdin:
        id, price = map(int, line.split())
        if (child := os.fork()) == 0:
            try:
                with engine.begin() as connection:
                    connection.execute(sa.text("UPDATE product SET price = :p WHERE id = :id"), {"p": price, "id": id})
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print("killed" if status == -signal.SIGKILL else status, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
