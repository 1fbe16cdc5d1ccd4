"""The client on `memory://`: fakeredis, made to follow a sandbox's clock and outages."""

from __future__ import annotations

import time
import weakref
from typing import Any

from seawall.atomics.memory import import_lua, is_down, kept_with
from seawall.core.errors import ConfigError
from seawall.wiring import Wiring

try:
    import fakeredis
except ModuleNotFoundError as error:
    raise ConfigError(
        "A client on memory:// needs fakeredis. Install it with: pip install 'seawall[client]'"
    ) from error


def fake_client(wiring: Wiring, options: dict[str, Any], *, blocking: bool) -> Any:
    server = kept_with(wiring.endpoint, _Server)
    server.wiring = weakref.ref(wiring)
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
    wiring: weakref.ref[Wiring]  # the last to ask; weak, or its endpoint and this data would never be freed

    def __init__(self) -> None:
        super().__init__()
        server = self

        class Database(type(self.dbs[0])):  # type: ignore[misc]
            def __setattr__(self, name: str, value: Any) -> None:
                # fakeredis has no clock to replace, but tells its databases the time before each command.
                if name == "time" and (wiring := server.wiring()) is not None:
                    value += wiring.engine.now() - time.monotonic()
                super().__setattr__(name, value)

        self.dbs[0].__class__ = Database

    @property
    def connected(self) -> bool:
        wiring = self.wiring()
        return wiring is None or not is_down(wiring)

    @connected.setter
    def connected(self, value: bool) -> None:
        """The sandbox decides."""
