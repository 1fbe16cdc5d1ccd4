"""One schedule: a few processes, callers, writes and faults, all drawn from a seed, with every read judged.

Each seed turns on only a few functions and faults. A small world reaches its rare orders far more often than a
large one (swarm testing: Groce and others, ISSTA 2012).
"""

import asyncio
import math
from collections import Counter
from dataclasses import dataclass

from seawall.wiring import Wiring
from tests.proof.driver import Driver
from tests.proof.freshness import Confirmations, describe, is_within_outage_ttl
from tests.proof.scheduler import Scheduler
from tests.proof.service import READS, Damaged, row_of
from tests.proof.shards import Shard

EVENTS = ("evict", "flush", "restart", "fill up", "cut", "pause", "kill", "cancel")
FAULTS = (*EVENTS, "stall", "lose replies", "preempt")
IDS = (0, 1)
_PATIENCE = 100.0  # less than a call's `timeout`, so that a wait which only that would end counts as stuck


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

    @classmethod
    def draw(cls, chance):
        outage_ttl = chance.choice([0, 0, 1])
        return cls(
            chance.choice(["single", "cluster", "cluster"]),
            [
                {"local_memory": chance.choice([0, 10**6, 10**6]), "outage_ttl": outage_ttl}
                for _ in range(chance.choice([2, 2, 3]))
            ],
            chance.sample(list(READS), chance.choice([1, 1, 2, 3])),
            IDS[: chance.choice([1, 1, 2])],
            chance.sample(FAULTS, chance.choice([0, 1, 1, 2, 3, 5])),
            chance.choice([0.02, 0.1, 0.1, 0.5, 2.0]),
        )


class Process:
    """A service with a new wiring, whose clock and drivers are the schedule's. It is also the service's source."""

    def __init__(self, schedule, name, service):
        self.service, service.source = service, self
        self.driver = Driver(name, schedule.scheduler, schedule.shards, 0.1 * ("lose replies" in schedule.plan.faults))
        self.last_load = -math.inf
        self._schedule, self._scheduler = schedule, schedule.scheduler
        self._preemptions = 0.03 * ("preempt" in schedule.plan.faults)
        holder = service.cache._holder
        holder.wiring.close()
        self.wiring = holder.wiring = Wiring(holder.settings, holder.endpoint, self._now)
        self.wiring.blocking = self.wiring.aio = self.driver

    def spawn(self, role, coroutine):
        return self._scheduler.spawn(f"{self.driver.name} {role}", coroutine, self.driver)

    def is_cut_off(self):
        return any(not node.ready for node in self.wiring.redis.router.nodes.values())

    async def read(self, kind, id):
        await self._scheduler.lag()
        seen = (row := row_of(kind, id)), self._schedule.rows[row]
        self._scheduler.note("loads", *seen)
        await self._scheduler.lag()
        self.last_load = self._scheduler.now
        return (*seen, self.last_load)

    def users(self):
        ids = [id for id in IDS if self._schedule.rows[f"user:{id}"]]
        self._scheduler.preempt()
        return ids

    def is_flaky(self):
        return self._scheduler.chance.random() < 0.2

    def _now(self):
        scheduler = self._scheduler
        before = scheduler.now
        if scheduler.task and scheduler.chance.random() < self._preemptions and not self.wiring.engine.lock._is_owned():
            scheduler.preempt()
            return scheduler.chance.choice([before, scheduler.now])
        return before


class Schedule:
    def __init__(self, chance, server, service_for):
        self.plan = plan = Plan.draw(chance)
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
        server.run(("FLUSHALL",))

    def play(self):
        """Raises `Violation`."""
        plan, chance = self.plan, self._chance
        try:
            self._processes = [self._start(options) for options in plan.processes]
            if chance.random() < 0.9:
                self._phase((process, "start", self._warm_up(process)) for process in self._processes)
                self.scheduler.run(lambda: False, self.scheduler.now + chance.choice([0.1, 1, 1, 1, 1, 3.5]))
            self._phase(self._race())
            self._phase((process, "sweep", self._sweep(process)) for process in self._processes)
        finally:
            self.counts["steps"] = self.scheduler.steps
            self.scheduler.stop()
            for process in self._everyone:
                process.wiring._retire()

    def _start(self, options):
        number = len(self._everyone)
        self._everyone.append(Process(self, f"p{number}", self._service_for(number, self.plan.topology, options)))
        return self._everyone[-1]

    def _race(self):
        chance = self._chance
        for process in self._processes:
            for number in range(chance.randint(1, 3)):
                yield process, f"caller{number}", self._call_often(process)
        for number in range(chance.choice([1, 1, 2, 3])):
            yield (process := chance.choice(self._processes)), f"writer{number}", self._write(process)
        for fault in self.plan.faults:
            for _ in range(chance.randint(1, 3) if fault in EVENTS else 0):
                yield None, "nemesis", self._strike(fault)

    def _phase(self, jobs):
        scheduler = self.scheduler
        self._awaited = [(process or scheduler).spawn(role, job) for process, role, job in jobs]
        if not scheduler.run(lambda: not self._running(), scheduler.now + _PATIENCE):
            raise Violation(f"{self._running().name} is stuck")

    def _running(self):
        """One of the tasks of this phase that have yet to end."""
        awaited = self._awaited
        while awaited and (awaited[-1].done or (awaited[-1].owner and awaited[-1].owner.paused_until == math.inf)):
            awaited.pop()
        return awaited[-1] if awaited else None

    async def _warm_up(self, process):
        await process.driver.run(process.wiring.engine.reader.renew())
        for read in self.plan.reads:
            if self._chance.random() < 0.4 or "user" in READS[read]:
                await self._call(process, self._chance.choice([read, *self._inner(read)]), 0)

    def _inner(self, read):
        return [kind for kind in READS[read] if kind in READS]

    async def _call_often(self, process):
        chance = self._chance
        for _ in range(calls := chance.randint(1, 5)):
            await self._unless_cancelled(self.scheduler.sleep(chance.uniform(0, 2 * self.plan.span / calls)))
            await self._call(process, chance.choice(self.plan.reads), chance.choice(self.plan.ids))

    async def _sweep(self, process):
        for read in self.plan.reads:
            for id in self.plan.ids:
                await self._call(process, read, id)

    async def _call(self, process, read, id):
        scheduler = self.scheduler
        began, was_cut_off = scheduler.now, process.is_cut_off()
        scheduler.note("calls", read, id)
        try:
            seen = await process.service.reads[read](id)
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
            outage_ttl = process.wiring.engine.settings.outage_ttl
            if not (cut_off and is_within_outage_ttl(began, voided, seen, outage_ttl)):
                raise Violation(describe(f"{read}({id})", seen, began - voided))
            self.counts["within outage_ttl"] += 1

    async def _write(self, process):
        chance, scheduler = self._chance, self.scheduler
        await self._unless_cancelled(scheduler.sleep(chance.uniform(0, self.plan.span)))
        kind, id = chance.choice(READS[chance.choice(self.plan.reads)]), chance.choice(self.plan.ids)
        row = row_of(kind, id)
        version = self.rows[row] = self.rows[row] + 1
        scheduler.note("commits", row, version)
        if await self._unless_cancelled(process.service.invalidate(kind, id, chance.random())):
            scheduler.note("has confirmed", row, version)
            self._confirmations.add(row, version, scheduler.now)
            self.counts["confirmed"] += 1
            for other in self._processes:
                if chance.random() < 0.6:
                    self._awaited.append(other.spawn("checker", self._sweep(other)))

    async def _strike(self, fault):
        chance, scheduler = self._chance, self.scheduler
        shard = chance.choice(self.shards)
        if fault == "restart" and chance.random() < 0.8:
            shard.save()
        await scheduler.sleep(chance.uniform(0, 2 * self.plan.span))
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
                driver.paused_until = math.inf
                self._processes[slot] = successor = self._start(self.plan.processes[slot])
                self._awaited.append(successor.spawn("caller", self._call_often(successor)))
            case "cancel":
                for task in self._awaited:
                    if task.owner is driver and chance.random() < 0.5:
                        scheduler.interrupt(task, asyncio.CancelledError())

    async def _unless_cancelled(self, awaitable):
        try:
            return await awaitable
        except asyncio.CancelledError:
            return None
