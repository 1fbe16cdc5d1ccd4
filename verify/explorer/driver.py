"""A third driver for Seawall's generators: it carries their steps out under the scheduler, and makes some fail."""

import inspect
import math
from types import SimpleNamespace

from seawall._base.steps import Pause, Run, Send, Spawn, Wait
from seawall._core.scope import current
from seawall.errors import Unreachable
from verify.explorer.shards import parse
from verify.service import finish


class Driver:
    """One process. It stands in for a runtime's blocking driver, and its threads are tasks."""

    def __init__(self, name, scheduler, shards, lost_replies, linger):
        self.name = name
        self.paused_until = 0.0
        self.cut_until = dict.fromkeys(shards, 0.0)
        self.last_failure = -math.inf
        self._scheduler = scheduler
        self._shards = {shard.host: shard for shard in shards}
        self._lost_replies = lost_replies
        self._linger = linger

    def spawn(self, job, role):
        self._scheduler.spawn(f"{self.name} {role}", lambda: self.run(job), self)
        return self

    def close(self):
        pass

    join = is_alive = release = close

    def run(self, job):
        outcome = error = None
        while True:
            try:
                step = job.send(outcome) if error is None else job.throw(error)
            except StopIteration as stop:
                return stop.value
            try:
                outcome, error = self._carry_out(step), None
            except BaseException as raised:
                error = raised

    def _carry_out(self, step):
        scheduler = self._scheduler
        match step:
            case Send():
                outcome = [None] * len(step.parts)
                for index in scheduler.chance.sample(range(len(outcome)), len(outcome)):
                    node, commands, count = step.parts[index]
                    replies = self._exchange(node, parse(commands), step.patience or node.timeout)
                    if isinstance(replies, Unreachable):
                        scheduler.note("fails:", str(replies))
                        self.last_failure, replies = scheduler.now, [replies] * count
                    outcome[index] = replies
                scheduler.lag()
                return outcome
            case Run():
                token = current.set(step.scope or current.get())
                try:
                    result = step.function(*step.arguments)
                    return finish(result) if inspect.iscoroutine(result) else result
                finally:
                    current.reset(token)
            case Wait():
                scheduler.wait(step.signals, step.until)
                scheduler.lag()
            case Spawn():
                self.spawn(step.job, "refresh")
            case Pause():
                scheduler.lag()
            case _:
                raise AssertionError(f"the explorer does not know the step {step}")
        return None

    def _exchange(self, node, commands, timeout):
        """The replies, or the failure that stands for them all."""
        scheduler, chance, shard = self._scheduler, self._scheduler.chance, self._shards[node.address[0]]
        scheduler.lag()
        life = shard.life
        try:
            node.check([shard.info()])
        except Unreachable as replaced:
            return replaced
        if self.cut_until[shard] > scheduler.now:
            if chance.random() < 0.5:
                scheduler.spawn("network", lambda: self._arrive_late(shard, life, commands))
            scheduler.wait((), scheduler.now + timeout)
            return node.failed(TimeoutError(), sent=True)
        replies = []
        while (rest := commands[len(replies) :]) and shard.life == life:
            replies += shard.run(rest[:1] if chance.random() < 0.3 else rest)
            if len(replies) < len(commands):
                scheduler.lag()
        if b"BLOCK" in (last := commands[-1]):
            until = scheduler.now + int(last[last.index(b"BLOCK") + 1]) / 1000
            while shard.life == life and replies[-1] is None and scheduler.now < until:
                scheduler.wait([shard.appended], until)
                replies[-1:] = shard.run([last])
        if shard.life != life or chance.random() < self._lost_replies:
            return node.failed(ConnectionResetError("the reply was lost"), sent=True)
        self._linger(shard.describe(last))
        return replies

    def _arrive_late(self, shard, life, commands):
        self._scheduler.wait((), self._scheduler.now + self._scheduler.chance.uniform(0, 2))
        if shard.life == life:
            shard.run(commands)


class AsyncFace:
    """The same in place of the asyncio driver. With `one_loop`, its callers' loads can merge into batches."""

    def __init__(self, driver, one_loop):
        self._driver = driver
        self._shared = SimpleNamespace(batches={}) if one_loop else None

    async def run(self, job):
        return self._driver.run(job)

    def state(self):
        return self._shared or SimpleNamespace(batches={})

    def close(self):
        pass

    release = close
