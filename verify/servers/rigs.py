"""Real Redis deployments on loopback: one server, Sentinel, and a Cluster."""

import contextlib
import time

import redis

from seawall._redis.slots import slot_of
from seawall.testing import RedisServer
from seawall.testing.server import free_port

_REPLICATION = ("repl-diskless-sync-delay 0",)


def eventually(condition, timeout=30.0):
    """Wait for what a real server or a background thread does in its own time. Returns the condition's result."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


class Rig:
    """`config` goes to every data server. `connection` holds what redis-py needs to reach them."""

    def __init__(self, *config, **connection):
        self.config = (*_REPLICATION, *config)
        self.connection = connection
        self.servers = []
        self._clients = {}

    def start(self, *config, **options):
        if not self.connection.get("ssl"):
            return RedisServer(*config, **options)
        port = free_port()
        return RedisServer(*config, "port 0", f"tls-port {port}", port=port, **options)

    def client(self, server):
        if server not in self._clients:
            self._clients[server] = redis.Redis(
                "127.0.0.1", server.port, protocol=2, socket_timeout=2, retry=None, **self.connection
            )
        return self._clients[server]

    def info(self, server):
        """Its replication state; empty while it is down."""
        with contextlib.suppress(redis.RedisError):
            return self.client(server).info("replication")
        return {}

    def primaries(self):
        return [server for server in self.servers if self.info(server).get("role") == "master"]

    def owner(self, key):
        """The server that is the primary for this key."""
        return self.primaries()[0]

    def at(self, key):
        """A client of that server."""
        return self.client(self.owner(key))

    def is_synced(self):
        infos = [self.info(server) for server in self.servers]
        return all(info.get("role") == "master" or info.get("master_link_status") == "up" for info in infos)

    def commands(self):
        """How many of each command the primaries have run."""
        total = {}
        for server in self.primaries():
            for name, stats in self.client(server).info("commandstats").items():
                total[name.removeprefix("cmdstat_")] = total.get(name.removeprefix("cmdstat_"), 0) + stats["calls"]
        return total

    def close(self):
        for client in self._clients.values():
            client.close()
        for server in self.servers:
            server.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


class Single(Rig):
    def __init__(self, *config, **connection):
        super().__init__(*config, **connection)
        self.server = self.start(*self.config)
        self.servers = [self.server]
        self.url = self.server.url

    def primaries(self):
        return self.servers


class Sentinel(Rig):
    def __init__(self, *config, sentinels=3, down_after=5000, sentinel_config=(), **connection):
        super().__init__(*config, **connection)
        primary = self.start(*self.config)
        self.servers = [primary, self.start(*self.config, f"replicaof 127.0.0.1 {primary.port}")]
        eventually(self.is_synced)
        self.sentinels = [
            self.start(
                f"sentinel monitor main 127.0.0.1 {primary.port} {sentinels // 2 + 1}",
                f"sentinel down-after-milliseconds main {down_after}",
                "sentinel failover-timeout main 2000",
                *sentinel_config,
                sentinel=True,
            )
            for _ in range(sentinels)
        ]
        self.url = f"redis+sentinel://{','.join(f'127.0.0.1:{s.port}' for s in self.sentinels)}/main"

    def primaries(self):
        _, port = self.client(self.sentinels[0]).execute_command("SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main")
        return [server for server in self.servers if server.port == int(port)]

    def fail_over(self):
        """Promote the replica while the primary lives, which goes on taking writes for some seconds."""
        before = self.primaries()

        def ask():
            with contextlib.suppress(redis.ResponseError):  # until Sentinel knows a good replica
                return self.client(self.sentinels[0]).execute_command("SENTINEL", "FAILOVER", "main")

        eventually(ask)
        eventually(lambda: self.primaries() != before)

    def close(self):
        super().close()
        for sentinel in self.sentinels:
            sentinel.close()


class Cluster(Rig):
    """Three primaries, with a replica each if asked."""

    def __init__(self, *config, replicas=False, node_timeout=15000, **connection):
        super().__init__(*config, **connection)
        buses = [free_port() for _ in range(6 if replicas else 3)]
        cluster = ("cluster-enabled yes", f"cluster-node-timeout {node_timeout}", "cluster-replica-validity-factor 0")
        self.servers = [self.start(*self.config, *cluster, f"cluster-port {bus}") for bus in buses]
        for number, (first, last) in enumerate([(0, 5460), (5461, 10922), (10923, 16383)]):
            self.cluster(self.servers[number], "ADDSLOTSRANGE", first, last)
        for number, server in enumerate(self.servers):
            self.cluster(server, "SET-CONFIG-EPOCH", number + 1)
        for number, server in enumerate(self.servers):
            for other, bus in zip(self.servers[:number], buses, strict=False):
                self.cluster(server, "MEET", "127.0.0.1", other.port, bus)
        eventually(self.is_whole)
        for primary, replica in zip(self.servers, self.servers[3:], strict=False):
            self.cluster(replica, "REPLICATE", self.id(primary))
        eventually(
            lambda: self.is_synced() and all(self._nodes(s).count(b"slave") == 3 * replicas for s in self.servers)
        )
        self.url = f"redis+cluster://{','.join(f'127.0.0.1:{s.port}' for s in self.servers[:3])}"

    def cluster(self, server, *arguments):
        return self.client(server).execute_command("CLUSTER", *arguments)

    def id(self, server):
        return self.cluster(server, "MYID")

    def is_whole(self):
        with contextlib.suppress(redis.RedisError):
            return all(
                b"cluster_state:ok" in (info := self.cluster(server, "INFO"))
                and b"cluster_slots_ok:16384" in info  # without full coverage, a node is "ok" before it knows them all
                and self._nodes(server).count(b" connected") == len(self.servers)
                and not any(word in self._nodes(server) for word in (b"handshake", b"fail"))
                for server in self.servers
            )
        return False

    def owner(self, key):
        slot = slot_of(key.encode() if isinstance(key, str) else key)
        for server in self.primaries():
            for first, last, (_, port, *_), *_ in self.cluster(server, "SLOTS"):
                if first <= slot <= last and port == server.port:
                    return server
        raise LookupError(key)

    def replica_of(self, primary):
        return next(server for server in self.servers if self.info(server).get("master_port") == primary.port)

    def fail_over(self, primary, *how):
        """Without `how`, an orderly handover. "TAKEOVER" does not ask the primary."""
        replica = self.replica_of(primary)
        self.cluster(replica, "FAILOVER", *how)
        eventually(lambda: self.info(replica).get("role") == "master")
        return replica

    def move_slot(self, slot, source, target, between=lambda: None):
        """Reshard as `redis-cli` does. `between` runs after each key has moved."""
        self.cluster(target, "SETSLOT", slot, "IMPORTING", self.id(source))
        self.cluster(source, "SETSLOT", slot, "MIGRATING", self.id(target))
        while keys := self.cluster(source, "GETKEYSINSLOT", slot, 1):
            self.client(source).migrate("127.0.0.1", target.port, keys, 0, 5000, replace=True)
            between()
        for server in (target, source, *self.primaries()):
            self.cluster(server, "SETSLOT", slot, "NODE", self.id(target))

    def _nodes(self, server):
        return self.cluster(server, "NODES")


RIGS = {"single": Single, "sentinel": Sentinel, "cluster": Cluster}


def settle(rig, cache):
    """Spare a test the second for which writers wait in a new namespace. Nobody can hold an older lease in it."""
    runtime = cache._runtime_ref.live()
    eventually(lambda: runtime.blocking.run(runtime.engine.reader.renew()) is None)
    rig.at(runtime.redis.keys.state).hset(runtime.redis.keys.state, "settled", 0)
