"""A third driver for Seawall's generators: it carries their steps out under the scheduler, and makes some fail."""

import inspect
import math

from seawall.core.errors import Unreachable
from seawall.core.scope import current
from seawall.core.steps import Pause, Run, Send, Spawn, Wait
from tests.proof.scheduler import Stop
from tests.proof.shards import parse


class Driver:
    """One process. It stands in for both of a wiring's drivers, and its threads are tasks."""

    def __init__(self, name, scheduler, shards, lost_replies):
        self.name = name
        self.paused_until = 0.0
        self.cut_until = dict.fromkeys(shards, 0.0)
        self.last_failure = -math.inf
        self.batches = {}
        self._scheduler = scheduler
        self._shards = {shard.host: shard for shard in shards}
        self._lost_replies = lost_replies

    def state(self):
        return self

    def spawn(self, job, role):
        self._scheduler.spawn(f"{self.name} {role}", self.run(job), self)
        return self

    def close(self):
        pass

    join = close

    async def run(self, job):
        outcome = error = None
        while True:
            try:
                step = job.send(outcome) if error is None else job.throw(error)
            except StopIteration as stop:
                return stop.value
            try:
                outcome, error = await self._carry_out(step), None
            except Stop:
                job.close()
                raise
            except BaseException as raised:
                error = raised

    async def _carry_out(self, step):
        scheduler = self._scheduler
        match step:
            case Send():
                outcome = [None] * len(step.parts)
                for index in scheduler.chance.sample(range(len(outcome)), len(outcome)):
                    node, commands, count = step.parts[index]
                    replies = await self._exchange(node, parse(commands))
                    if isinstance(replies, Unreachable):
                        scheduler.note("fails:", str(replies))
                        self.last_failure, replies = scheduler.now, [replies] * count
                    outcome[index] = replies
                await scheduler.lag()
                return outcome
            case Run():
                token = current.set(step.scope)
                try:
                    result = step.function(*step.arguments)
                    return await result if inspect.isawaitable(result) else result
                finally:
                    current.reset(token)
            case Wait():
                await scheduler.wait(step.signals, step.until)
                await scheduler.lag()
            case Spawn():
                self.spawn(step.job, "refresh")
            case Pause():
                await scheduler.lag()
            case _:
                raise AssertionError(f"the explorer does not know the step {step}")
        return None

    async def _exchange(self, node, commands):
        """The replies, or the failure that stands for them all."""
        scheduler, chance, shard = self._scheduler, self._scheduler.chance, self._shards[node.address[0]]
        await scheduler.lag()
        life = shard.life
        try:
            node.check([shard.info()])
        except Unreachable as replaced:
            return replaced
        if self.cut_until[shard] > scheduler.now:
            if chance.random() < 0.5:
                scheduler.spawn("network", self._arrive_late(shard, life, commands))
            await scheduler.sleep(node.timeout)
            return node.failed(TimeoutError(), sent=True)
        replies = []
        while (rest := commands[len(replies) :]) and shard.life == life:
            replies += shard.run(rest[:1] if chance.random() < 0.3 else rest)
            if len(replies) < len(commands):
                await scheduler.lag()
        if b"BLOCK" in (last := commands[-1]):
            until = scheduler.now + int(last[last.index(b"BLOCK") + 1]) / 1000
            while shard.life == life and replies[-1] is None and scheduler.now < until:
                await scheduler.wait([shard.appended], until)
                replies[-1:] = shard.run([last])
        if shard.life != life or chance.random() < self._lost_replies:
            return node.failed(ConnectionResetError("the reply was lost"), sent=True)
        return replies

    async def _arrive_late(self, shard, life, commands):
        await self._scheduler.sleep(self._scheduler.chance.uniform(0, 2))
        if shard.life == life:
            shard.run(commands)
