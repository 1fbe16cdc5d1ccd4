"""Deciding whether Redis may have taken a delete back.

The namespace's state lists the identities of its primaries: the roster. If one is gone or a replica was promoted,
the epoch ends, unless the old primary handed over in good order. The proof is that it now follows its successor
without a full resynchronisation, which Redis allows only if it had no write that the successor lacks.
"""

from __future__ import annotations

import os
import time

from seawall._base.steps import Steps, Wait
from seawall._base.units import milliseconds
from seawall._core.ports import LONGEST_LEASE
from seawall._redis.keys import Keys, script
from seawall._redis.layouts import Finder, Primary
from seawall._redis.nodes import INFO, identity, pack, parse_info
from seawall._redis.scripts import loader_for
from seawall._redis.url import Address
from seawall.errors import Unreachable

_VERIFY = script("verify_epoch")
_HANDOVER = 0.15  # in a Cluster, the old primary hears of its successor a moment after we may


class Epochs:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self.key = keys.state

    def verify_epoch(
        self, finder: Finder, home: Address, found: dict[Primary, dict[str, str] | None], replicas: frozenset[Address]
    ) -> Steps[bytes]:
        present = {f"{primary.name}={identity(info)}": info for primary, info in found.items() if info}
        silent = tuple(f"{primary.name}=" for primary, info in found.items() if not info and primary.slots)
        while True:
            ((stored,),) = yield from finder.ask([home], [pack(("HGET", self.key, "roster"))])
            if isinstance(stored, Unreachable):
                raise stored
            recorded = set((stored or b"").decode(errors="replace").split())
            roster = present.keys() | {member for member in recorded if member.startswith(silent)}
            gone = set(map(_run_id, recorded - roster))
            # A promotion counts by itself, as gossip may still list the old primary beside its successor.
            promoted = [info for member, info in present.items() if member not in recorded and _was_replica(info)]
            verdict = "same"
            if recorded and (gone or promoted):
                others = replicas | {primary.address for primary in found}
                retired = yield from _handed_over(finder, others, set(map(_run_id, recorded)), promoted)
                verdict = "handed over" if retired and retired >= gone else "lost"
                roster = {member for member in roster if _run_id(member) not in retired}
            command = _VERIFY(
                self._keys.shared,
                stored or b"",
                " ".join(sorted(roster)),
                verdict,
                os.urandom(8).hex(),
                milliseconds(LONGEST_LEASE),
            )
            ((_, epoch),) = yield from finder.ask([home], [loader_for(command), command])
            if isinstance(epoch, Unreachable):
                raise epoch
            if isinstance(epoch, bytes):  # otherwise another process changed the roster first
                return epoch


def _run_id(member: str) -> str:
    return member.partition("=")[2].partition(".")[0]


def _was_replica(info: dict[str, str]) -> bool:
    return bool(info.get("master_replid2", "").strip("0"))


def _handed_over(
    finder: Finder, servers: frozenset[Address], run_ids: set[str], promoted: list[dict[str, str]]
) -> Steps[set[str]]:
    """The servers among `run_ids` that handed over to the promoted ones, or none unless each has one."""
    deadline = time.monotonic() + _HANDOVER
    while promoted and len(servers) > 1:
        infos = [parse_info(reply) for (reply,) in (yield from finder.ask(list(servers), [INFO]))]
        former = [info for info in infos if info.get("run_id") in run_ids]
        retired = [next((old["run_id"] for old in former if _follows(old, new)), "") for new in promoted]
        if all(retired):
            return set(retired)
        if time.monotonic() > deadline:
            break
        yield Wait([], time.monotonic() + 0.02)
    return set()


def _follows(old: dict[str, str], new: dict[str, str]) -> bool:
    if old["role"] == "master":
        return False
    if old["master_replid"] == new["master_replid2"]:  # demoted, and not yet in touch with its successor
        return int(old["master_repl_offset"]) < int(new["second_repl_offset"])
    same = all(old[field] == new[field] for field in ("master_replid", "master_replid2"))
    return same and 0 < int(old["second_repl_offset"]) <= int(new["second_repl_offset"])
