"""The client on `memory://`: fakeredis, made to follow a sandbox's clock and outages."""

from __future__ import annotations

import time
import weakref
from typing import Any

from seawall._core.engine import Engine
from seawall._memory.lua import import_lua, is_down, state_of
from seawall._redis.url import Endpoint
from seawall.errors import ConfigError

try:
    import fakeredis
except ModuleNotFoundError as error:
    raise ConfigError(
        "A client on memory:// needs fakeredis. Install it with: pip install 'seawall[client]'"
    ) from error


def fake_client(endpoint: Endpoint, engine: Engine, options: dict[str, Any], *, blocking: bool) -> Any:
    server = state_of(endpoint, _Server)
    server.engine = weakref.ref(engine)
    return (_Client if blocking else _AsyncClient)(server=server, **options)


class _ExplainsScripts:
    """Without lupa, fakeredis would call a script an unknown command."""

    def execute_command(self, *args: Any, **options: Any) -> Any:
        if str(args[0]).upper().startswith(("EVAL", "SCRIPT")):
            import_lua("Lua scripts")
        return super().execute_command(*args, **options)  # type: ignore[misc]


class _Client(_ExplainsScripts, fakeredis.FakeRedis):
    pass


class _AsyncClient(_ExplainsScripts, fakeredis.FakeAsyncRedis):  # type: ignore[misc]
    pass


class _Server(fakeredis.FakeServer):
    engine: weakref.ref[Engine]  # the last to ask; weak, or its endpoint and this data would never be freed

    def __init__(self) -> None:
        super().__init__()
        server = self

        class Database(type(self.dbs[0])):  # type: ignore[misc]
            def __setattr__(self, name: str, value: Any) -> None:
                # fakeredis has no clock to replace, but tells its databases the time before each command.
                if name == "time" and (engine := server.engine()) is not None:
                    value += engine.now() - time.monotonic()
                super().__setattr__(name, value)

        self.dbs[0].__class__ = Database

    @property
    def connected(self) -> bool:
        engine = self.engine()
        return engine is None or not is_down(engine)

    @connected.setter
    def connected(self, value: bool) -> None:
        """The sandbox decides."""
