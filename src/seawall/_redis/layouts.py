"""Finding out which servers are primaries: from the URL, from Sentinel, or from the Cluster itself."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from seawall._base.steps import Send, Steps
from seawall._redis.nodes import Node, pack
from seawall._redis.router import SLOTS, checked
from seawall._redis.url import Address, Endpoint, Login
from seawall.errors import RedisError, Unreachable

_SHUNNED = 5.0


@dataclass(frozen=True)
class Primary:
    address: Address
    name: str = ""  # its Cluster node id, which outlives a restart
    slots: tuple[range, ...] = (range(SLOTS),)


@dataclass(frozen=True)
class Layout:
    primaries: frozenset[Primary]
    replicas: frozenset[Address] = field(default=frozenset(), compare=False)


class Finder:
    """Holds the monitor's own connections."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._probes: dict[Address, Node] = {}
        self._failed: dict[Address, float] = {}
        self._known = list(endpoint.addresses)
        self._last: Layout | None = None
        self._config_epoch = -1

    def find(self) -> Steps[Layout]:
        """Raises `Unreachable`. While nobody can be asked, the last answer stands."""
        topology = self._endpoint.topology
        if topology == "single":
            return Layout(frozenset({Primary(self._endpoint.addresses[0])}))
        try:
            self._last = yield from (self._ask_sentinels() if topology == "sentinel" else self._ask_cluster())
        except Unreachable:
            if self._last is None:
                raise
        return self._last

    def ask(
        self, addresses: list[Address], commands: list[bytes], login: Login | None = None
    ) -> Steps[list[list[Any]]]:
        """The replies of each server to the same commands. A failure stands for all of a server's replies."""
        nodes = [self._probe(address, login or self._endpoint.login) for address in addresses]
        outcome: list[list[Any]] = yield Send([(node, b"".join(commands), len(commands)) for node in nodes])
        for node, replies in zip(nodes, outcome, strict=True):
            if failure := next((reply for reply in replies if isinstance(reply, RedisError)), None):
                self._failed[node.address] = time.monotonic()
                replies[:] = [failure if isinstance(failure, Unreachable) else node.turned_away(failure)] * len(replies)
            else:
                self._failed.pop(node.address, None)
                node.is_stranger = False
        return outcome

    def call(self, address: Address, commands: list[bytes]) -> Steps[list[Any]]:
        """The replies of one server. Raises `Unreachable`, and also `Refused`, which `ask` takes for an outage."""
        node = self._probe(address, self._endpoint.login)
        return checked((yield Send([(node, b"".join(commands), len(commands))]))[0])

    def reconnect(self) -> None:
        """A host name may lead to another server by now."""
        for node in self._probes.values():
            node.era += 1

    def _probe(self, address: Address, login: Login) -> Node:
        if address not in self._probes:
            self._probes[address] = Node(self._endpoint, address, login, checked=False)
        return self._probes[address]

    def _candidates(self) -> list[Address]:
        """Leave out those that failed lately: waiting for a hung one would delay the news of a failover."""
        recently = time.monotonic() - _SHUNNED
        return [a for a in self._known if self._failed.get(a, recently) <= recently] or self._known

    def _ask_sentinels(self) -> Steps[Layout]:
        service = self._endpoint.service
        # During a failover only the second names the new primary, and only the first says whose word is newest.
        commands = [pack(("SENTINEL", "MASTER", service)), pack(("SENTINEL", "GET-MASTER-ADDR-BY-NAME", service))]
        outcome = yield from self.ask(self._candidates(), commands, self._endpoint.sentinel_login)
        answers = [
            (int(_fields(state)[b"config-epoch"]), (place[0].decode(), int(place[1])))
            for state, place in outcome
            if isinstance(state, list) and place
        ]
        if not answers:
            raise Unreachable(f"no Sentinel names a primary for {service!r} ({outcome[0][0]})")
        config_epoch, address = max(answers)
        if config_epoch < self._config_epoch and len(answers) <= len(self._known) // 2:
            raise Unreachable("only Sentinels that missed a failover answer")
        self._config_epoch = config_epoch
        former = {*self._last.replicas, *(primary.address for primary in self._last.primaries)} if self._last else set()
        return Layout(frozenset({Primary(address)}), frozenset(former - {address}))

    def _ask_cluster(self) -> Steps[Layout]:
        failure = "no slot is assigned"
        for address in self._candidates():
            try:
                layout = yield from self._describe(address)
            except Unreachable as error:
                failure = str(error)
                continue
            if found := [primary.address for primary in layout.primaries if primary.slots]:
                self._known = list(dict.fromkeys([*found, *layout.replicas, *self._endpoint.addresses]))
                # Each time another, so that one which is cut off from the rest cannot mislead us for long.
                after = self._known.index(address) + 1 if address in self._known else 0
                self._known = self._known[after:] + self._known[:after]
                return layout
        raise Unreachable(f"no node describes a Cluster ({failure})")

    def _describe(self, asked: Address) -> Steps[Layout]:
        nodes, owned, is_clear = [], defaultdict[bytes, list[range]](list), True
        for shard in map(_fields, (yield from self._cluster(asked, "SHARDS"))):
            nodes += (members := list(map(_fields, shard[b"nodes"])))
            leaders = [node[b"id"] for node in members if node[b"role"] == b"master"]
            is_clear &= len(leaders) < 2
            bounds = list(map(int, shard[b"slots"]))
            for leader in leaders:
                owned[leader] += [range(first, last + 1) for first, last in zip(bounds[::2], bounds[1::2], strict=True)]
        if not is_clear:
            # From Redis 7.2, a shard lists a deposed primary beside its successor until that is back as a replica.
            # Meanwhile it may show no slots at all.
            owned.clear()
            for first, last, (_, _, leader, *_), *_ in sorted((yield from self._cluster(asked, "SLOTS"))):
                owned[leader].append(range(first, last + 1))
        primaries, replicas = set(), set()
        for node in nodes:
            if not (port := node.get(b"tls-port" if self._endpoint.tls is not None else b"port")):
                continue
            host, slots = (node.get(b"endpoint") or b"?").decode(), tuple(owned[node[b"id"]])
            address = (asked[0] if host == "?" else host, int(port))
            if node[b"role"] == b"master" and (slots or node[b"health"] == b"online"):
                primaries.add(Primary(address, node[b"id"].decode(), slots))
            elif node[b"health"] != b"fail":
                replicas.add(address)
        return Layout(frozenset(primaries), frozenset(replicas))

    def _cluster(self, address: Address, question: str) -> Steps[Any]:
        ((reply,),) = yield from self.ask([address], [pack(("CLUSTER", question))])
        if isinstance(reply, Unreachable):
            raise reply
        return reply


def _fields(pairs: list[Any]) -> dict[bytes, Any]:
    return dict(zip(pairs[::2], pairs[1::2], strict=True))
