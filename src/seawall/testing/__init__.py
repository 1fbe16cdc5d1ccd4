"""Testing code that uses Seawall. With pytest, the fixtures `seawall_sandbox` and `seawall_redis` need no import."""

from seawall.testing.sandbox import Sandbox
from seawall.testing.server import RedisServer

__all__ = ["RedisServer", "Sandbox"]
