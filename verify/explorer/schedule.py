"""One schedule: a few processes, callers, writes and faults, all drawn from a seed, with every read judged.

Each seed turns on only a few functions and faults. A small world reaches its rare orders far more often than a
large one (swarm testing: Groce and others, ISSTA 2012).
"""

import asyncio
import contextlib
import functools
import math
from collections import Counter
from dataclasses import dataclass

from seawall._core.ports import LONGEST_LEASE
from seawall._runtime.runtime import Runtime
from verify.explorer.driver import AsyncFace, Driver
from verify.explorer.scheduler import Scheduler
from verify.explorer.shards import REDIS_CLOCK, Shard
from verify.freshness import Confirmations, describe, is_within_outage_ttl
from verify.service import READS, Damaged, finish, row_of

LOSSES = {"lose marks": b":marks:", "lose inboxes": b":inbox:", "lose directory": b":directory:", "lose a key": b":{p"}
EVENTS = ("evict", *LOSSES, "flush", "restart", "fill up", "cut", "pause", "kill", "cancel", "clear")
FAULTS = (*EVENTS, "stall", "dawdle", *("lose replies", "preempt", "die") * 2)
# Steps that a schedule may make slow, each with the start of its command's name or of its script's first comment.
STEPS = {
    "load": "load",
    "read": "HGET",
    "notice": "XREAD",
    "hold": ("List a", "Stamp and"),
    "claim": ("Ask to", "Stamp and"),
    "mark": "Invalidate",
    "delete": "Delete one",
}
IDS = (0, 1)
_PATIENCE = 100.0  # less than a call's `timeout`, so that a wait which only that would end counts as stuck
_MOST_STEPS = 50_000


class Violation(Exception):
    """A promise was broken."""


@dataclass
class Plan:
    topology: str
    processes: list[dict]
    reads: list[str]
    ids: tuple[int, ...]
    faults: list[str]
    span: float  # the seconds over which things happen
    ahead: float  # the share of writers that open a change ahead of their commit
    is_aged: bool  # holds, generations and open changes run out within it
    slow: list[str]  # these of the `STEPS` often take most of a lease

    @classmethod
    def draw(cls, chance):
        outage_ttl, hosted = chance.choice([0, 0, 1]), chance.choice([0, 0.8])
        processes = [
            {
                "blocking": chance.random() < 0.4,
                "local_memory": chance.choice([0, "1MB", "1MB"]),
                "host_memory": "2MB" if chance.random() < hosted else 0,
                "outage_ttl": outage_ttl,
            }
            for _ in range(chance.choice([2, 2, 3]))
        ]
        return cls(
            chance.choice(["single", "cluster", "cluster"]),
            processes,
            chance.sample(list(READS), chance.choice([1, 1, 2, 3])),
            IDS[: chance.choice([1, 1, 2])],
            chance.sample(FAULTS, chance.choice([0, 1, 1, 2, 3, 5])),
            chance.choice([0.02, 0.1, 0.1, 0.5, 2.0]),
            chance.choice([0, 0.5, 1]),
            chance.random() < 0.3,
            chance.sample(list(STEPS), chance.choice([0, 1, 2])),
        )


class Process:
    """A service with a new runtime, whose clock and drivers are the schedule's. It is also the service's source."""

    def __init__(self, schedule, name, service):
        faults, holder = schedule.plan.faults, service.cache._runtime_ref
        self.service, service.source = service, self
        lost_replies = 0.1 * ("lose replies" in faults)
        self.driver = Driver(name, schedule.scheduler, schedule.shards, lost_replies, schedule.linger)
        self.last_load = -math.inf
        self._rows, self._scheduler, self._schedule = schedule.rows, schedule.scheduler, schedule
        self.runtime = Runtime(holder.settings, holder.endpoint, schedule.clock)
        holder.replace(self.runtime)
        self.runtime.blocking, self.runtime.aio = self.driver, AsyncFace(self.driver, "preempt" not in faults)

    def is_cut_off(self):
        nodes = self.runtime.redis.router.nodes.values()
        return not nodes or not all(node.ready for node in nodes)

    async def read(self, kind, id):
        self._scheduler.lag()
        seen = (row := row_of(kind, id)), self._rows[row]
        self._scheduler.note("loads", *seen)
        self._scheduler.lag()
        self._schedule.linger("load")
        self._schedule.dawdle()
        self.last_load = self._scheduler.now
        return (*seen, self.last_load)

    def users(self):
        ids = [id for id in IDS if self._rows[f"user:{id}"]]
        self._scheduler.preempt("the scan of all users")
        return ids

    def is_flaky(self):
        return self._scheduler.chance.random() < 0.2


class Schedule:
    def __init__(self, plan, chance, server, service_for):
        self.plan = plan
        self.scheduler = Scheduler(chance, 0.01 * ("stall" in plan.faults))
        self.rows = Counter()
        self.counts = Counter()
        count = 3 if plan.topology == "cluster" else 1
        self.shards = [Shard(server, self.scheduler, number, count) for number in range(count)]
        self._chance = chance
        self._service_for = service_for
        self._confirmations = Confirmations()
        self._everyone = []
        self._processes = []
        self._awaited = []
        self._preemptions = {}
        server.run(("FLUSHALL",))

    def clock(self):
        now = self.scheduler.now
        self.may_preempt("the clock")
        return self._chance.choice([now, self.scheduler.now]) if now < self.scheduler.now else now

    def may_preempt(self, where):
        """Each seed favours a few of the places at which a thread can lose its turn."""
        task = self.scheduler.task
        if "preempt" in self.plan.faults and task is not None and task.owner and not self.scheduler.is_stopped:
            if where not in self._preemptions:
                self._preemptions[where] = 0.02 if where == "the clock" else self._chance.choice([0, 0, 0, 0, 0.3])
            if self._chance.random() < self._preemptions[where]:
                self.scheduler.preempt(where)

    def linger(self, step):
        if any(step.startswith(STEPS[name]) for name in self.plan.slow) and self._chance.random() < 0.7:
            self.scheduler.wait((), self.scheduler.now + self._chance.uniform(0, 0.15))

    def dawdle(self):
        """A load or a commit may outlast a lease, and in an aged schedule also a hold or an open change."""
        if "dawdle" in self.plan.faults and self._chance.random() < 0.3:
            self.scheduler.wait((), self.scheduler.now + self._chance.uniform(0.3, 2.5))

    def play(self):
        """Raises `Violation`."""
        chance, scheduler = self._chance, self.scheduler
        try:
            self._processes = [self._start(options) for options in self.plan.processes]
            if chance.random() < 0.9:
                self._phase(self._warm_up)
                # Writers wait out the first second of a namespace, and an idle reader lets its lease go.
                scheduler.run(lambda: False, scheduler.now + chance.choice([0.1, 1, 1, 1, 1, 3.5]))
            self._race()
            self._phase(self._sweep)
        finally:
            self.counts["steps"] = scheduler.steps
            scheduler.stop()
            for process in self._everyone:
                process.runtime._retire()

    def _start(self, options):
        number = len(self._everyone)
        self._everyone.append(Process(self, f"p{number}", self._service_for(number, self.plan.topology, options)))
        return self._everyone[-1]

    def _spawn(self, process, role, job, **options):
        name = f"{process.driver.name} {role}"
        self._awaited.append(self.scheduler.spawn(name, lambda: job(process), process.driver, **options))

    def _race(self):
        chance = self._chance
        for process in self._processes:
            for number in range(chance.randint(1, 3)):
                self._spawn(process, f"caller{number}", self._call_often)
        for number in range(chance.choice([1, 2, 2, 3])):
            self._spawn(chance.choice(self._processes), f"writer{number}", self._write, holds=chance.choice([0.1, 0.4]))
        for fault in self.plan.faults:
            for _ in range(chance.randint(1, 3) if fault in EVENTS else 0):
                self._awaited.append(self.scheduler.spawn("nemesis", functools.partial(self._strike, fault)))
        self._finish()

    def _phase(self, job):
        for process in self._processes:
            self._spawn(process, "caller", job)
        self._finish()

    def _finish(self):
        def is_over():
            while awaited and (awaited[-1].dead or (awaited[-1].owner and awaited[-1].owner.paused_until == math.inf)):
                awaited.pop()
            return not awaited or self.scheduler.steps > _MOST_STEPS

        awaited = self._awaited
        if not self.scheduler.run(is_over, self.scheduler.now + _PATIENCE) or awaited:
            raise Violation(f"{awaited[-1].name} is stuck")

    def _idle(self, longest):
        """Half the time, what ends it is something that another task does."""
        scheduler = self.scheduler
        cues = [scheduler.cue(30)] if self._chance.random() < 0.5 else []
        scheduler.park(cues, scheduler.now + self._chance.uniform(0, longest))

    def _warm_up(self, process):
        process.driver.run(process.runtime.engine.reader.renew())
        for read in self.plan.reads:
            if self._chance.random() < 0.4 or "user" in READS[read]:
                self._call(process, self._chance.choice([read, *(kind for kind in READS[read] if kind in READS)]), 0)

    def _call_often(self, process):
        chance = self._chance
        for _ in range(calls := chance.randint(1, 5)):
            self._idle(2 * self.plan.span / calls)
            self._call(process, chance.choice(self.plan.reads), chance.choice(self.plan.ids))

    def _sweep(self, process):
        for read in self.plan.reads:
            for id in self.plan.ids:
                self._call(process, read, id)

    def _call(self, process, read, id):
        scheduler = self.scheduler
        began, was_cut_off = scheduler.now, process.is_cut_off()
        scheduler.note("calls", read, id)
        try:
            seen = finish(process.service.reads[read](id))
        except asyncio.CancelledError:
            return
        except Damaged as error:
            seen = error.args[0]
        except Exception as error:
            raise Violation(f"{read}({id}) raised {error!r}") from error
        scheduler.note("gets", *(part[:2] for part in seen))
        self.counts["reads"] += 1
        if (voided := self._confirmations.voided(seen)) < began:
            cut_off = was_cut_off or process.is_cut_off() or process.driver.last_failure >= began
            outage_ttl = process.runtime.engine.settings.outage_ttl
            if not (cut_off and is_within_outage_ttl(began, voided, seen, outage_ttl)):
                raise Violation(describe(f"{read}({id})", seen, began - voided))
            self.counts["within outage_ttl"] += 1

    def _write(self, process):
        chance, scheduler = self._chance, self.scheduler
        self._idle(self.plan.span)
        kind, id = chance.choice(READS[chance.choice(self.plan.reads)]), chance.choice(self.plan.ids)
        row, versions = row_of(kind, id), []

        def commit():
            self.rows[row] += 1
            versions.append(self.rows[row])
            scheduler.note("commits", row, self.rows[row])

        async def commit_within(change):
            death = chance.choice(["never", "at any step", "at the commit"]) if "die" in self.plan.faults else "never"
            if death == "at any step":
                self._awaited.append(scheduler.spawn("nemesis", lambda: self._kill_soon(process)))
            scheduler.wait([scheduler.cue(30)], scheduler.now + chance.uniform(0, 0.2))
            self.dawdle()
            commit()
            if self._is_open(process, change, row):
                self._awaited.append(scheduler.spawn("judge", lambda: self._confirm_if_dead(process, row, *versions)))
            if death == "at the commit":
                self._kill(process)
            scheduler.lag()

        try:
            if chance.random() < self.plan.ahead:
                confirmed = finish(process.service.change(kind, id, commit_within))
            else:
                commit()
                confirmed = finish(process.service.invalidate(kind, id, chance.random()))
        except asyncio.CancelledError:
            return
        if confirmed:
            self._confirm(row, *versions, "confirmed")

    def _is_open(self, process, change, row):
        """Whether the change was opened, and Redis still has it."""
        state, invalidation = process.runtime.redis.keys.state, change._invalidation
        changes = b"".join(shard.field(state, f"o:{row}") or b"" for shard in self.shards).decode()
        deadline = dict(each.split("=") for each in changes.split()).get(invalidation._change, 0)
        return invalidation._is_open and int(deadline) / 1000 > self.scheduler.now + REDIS_CLOCK

    def _kill_soon(self, process):
        self.scheduler.park([self.scheduler.cue(40)], self.scheduler.now + 0.3)
        if process in self._processes:
            self._kill(process)

    def _confirm_if_dead(self, process, row, version):
        """A commit within an open change leaves no old value a lease later, though its writer never closes it."""
        if "die" in self.plan.faults or "kill" in self.plan.faults:
            self.scheduler.park((), self.scheduler.now + LONGEST_LEASE)
            if process not in self._processes:
                self._confirm(row, version, "dead writers")

    def _confirm(self, row, version, count):
        self.scheduler.note("has confirmed", row, version)
        self._confirmations.add(row, version, self.scheduler.now)
        self.counts[count] += 1
        for other in self._processes:
            if self._chance.random() < 0.6:
                self._spawn(other, "checker", self._sweep)

    def _kill(self, process):
        self.scheduler.note("kills", process.driver.name)
        slot, process.driver.paused_until = self._processes.index(process), math.inf
        self._processes[slot] = successor = self._start(self.plan.processes[slot])
        self._spawn(successor, "caller", self._call_often)

    def _clear(self, process):
        with contextlib.suppress(asyncio.CancelledError):
            process.service.cache.clear()

    def _strike(self, fault):
        chance, scheduler = self._chance, self.scheduler
        shard = chance.choice(self.shards)
        if fault == "restart" and chance.random() < 0.8:
            shard.save()
        self._idle(2 * self.plan.span)
        slot = chance.randrange(len(self._processes))
        driver, length = self._processes[slot].driver, chance.uniform(0, 3)
        scheduler.note(fault, shard.host, driver.name, round(length, 3))
        self.counts["faults"] += 1
        match fault:
            case "evict":
                for key in shard.contents():
                    if chance.random() < (0.5 if b"{}" in key else 0.15):
                        scheduler.note("evicts", key)
                        shard.evict(key)
            case _ if fault in LOSSES:
                found = [(shard, key) for shard in self.shards for key in shard.contents() if LOSSES[fault] in key]
                for shard, key in chance.sample(found, min(len(found), 1)) if fault == "lose a key" else found:
                    shard.evict(key)
            case "flush":
                shard.flush()
            case "restart":
                shard.restart()
            case "fill up":
                shard.is_full = not shard.is_full
            case "cut":
                driver.cut_until.update(dict.fromkeys(chance.choice([[shard], self.shards]), scheduler.now + length))
            case "pause":
                driver.paused_until = scheduler.now + length
            case "kill":
                self._kill(self._processes[slot])
            case "clear":  # which also has the Bloom filter rebuilt
                self._spawn(self._processes[slot], "operator", self._clear)
            case "cancel":
                for task in self._awaited:
                    if task.owner is driver and task.turn and chance.random() < 0.5:
                        task.interruption = asyncio.CancelledError()
