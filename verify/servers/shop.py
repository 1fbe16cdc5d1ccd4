"""The example shop as its users run it."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx

from seawall.testing.server import free_port
from verify.servers.rigs import eventually

ROOT = Path(__file__).parent.parent.parent


@contextlib.contextmanager
def running_shop(*options, workers=2, **environment):
    """Gives one client for each worker: a connection stays with the worker that accepted it."""
    port = free_port()
    command = [sys.executable, "-m", "examples.shop", f"--port={port}", *options]
    process = subprocess.Popen(
        command, cwd=ROOT, env=os.environ | environment, stdout=subprocess.DEVNULL, start_new_session=True
    )
    clients = {}

    def meet():
        assert process.poll() is None, "the shop has stopped"
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False, verify=False)
        with contextlib.suppress(httpx.TransportError):
            if clients.setdefault(client.get("/stats").json()["worker"], client) is not client:
                client.close()
        return len(clients) == workers

    try:
        eventually(meet, 90)
        yield list(clients.values())
        process.terminate()
        assert process.wait(30) == 0
    finally:
        for client in clients.values():
            client.close()
        if process.poll() is None:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
