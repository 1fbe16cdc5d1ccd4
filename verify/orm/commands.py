"""`seawall outbox` and `seawall relay`, pointed at one store."""

import subprocess
import sys

from seawall.cli import main


class Commands:
    def __init__(self, store, rig, namespace):
        self.store = store
        self._where = ["--database", store.database.url, "--namespace", namespace]
        self._relay = ["relay", *self._where, "--url", f"{rig.url}?timeout=10"]

    def outbox(self, *arguments):
        return main(["outbox", *self._where, *arguments])

    def relay_once(self, *arguments):
        return main([*self._relay, "--once", *arguments])

    def start_relay(self):
        relay = subprocess.Popen(
            [sys.executable, "-m", "seawall", *self._relay], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        assert "Relaying" in relay.stderr.readline()
        return relay

    def pending(self):
        return self.store.sql("SELECT count(*) FROM seawall_outbox")[0][0]
