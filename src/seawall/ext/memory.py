"""What stands in for Redis on `memory://`, where `Process.redis` is None. It follows a sandbox's clock and outages."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from seawall._base.steps import Steps
from seawall._memory import lua
from seawall.ext.process import Process, runtime_of


def sender(process: Process) -> Callable[[Sequence[bytes], Sequence[bytes]], Steps[list[Any]]]:
    """Stands for `Redis.send`, for scripts and commands on hashes. Needs `seawall[memory]`."""
    runtime = runtime_of(process)
    return partial(lua.state_of(runtime.endpoint, lua.Server).send, runtime.engine)


def client(process: Process, options: dict[str, Any], *, blocking: bool) -> Any:
    """Stands for a redis-py client with these options. Its data is apart from `sender`'s. Needs `seawall[client]`."""
    from seawall._memory.client import fake_client

    runtime = runtime_of(process)
    return fake_client(runtime.endpoint, runtime.engine, options, blocking=blocking)
