"""Runs coroutines on a virtual clock, in an order that depends on the seed alone.

Each task has a pace of its own, from a tenth of a millisecond to tens of them, and now and then stalls for far
longer. So one task often does all its work between two steps of another, which is where races hide.
"""

import contextvars
import heapq
import itertools
import types

_DEEPEST = 2


class Stop(BaseException):
    """Unwinds a task when its schedule is over."""


@types.coroutine
def _park(until, signals):
    yield until, signals


class Task:
    def __init__(self, number, name, coroutine, owner, pace):
        self.number = number
        self.name = name
        self.coroutine = coroutine
        self.owner = owner  # has `paused_until`, which is infinite once it is killed
        self.pace = pace
        self.context = contextvars.Context()
        self.turn = 0  # odd while it runs; a wake-up that was meant for an earlier turn is ignored
        self.interruption = None
        self.done = False


class Scheduler:
    def __init__(self, chance, stalls):
        self.chance = chance
        self.now = 1000.0
        self.steps = 0
        self.task = None
        self.tasks = []
        self.trace = []
        self._stalls = stalls  # the share of steps that outlast a lease
        self._due = []
        self._numbers = itertools.count()
        self._depth = 0

    def note(self, *words):
        self.trace.append((self.now, self.task.name if self.task else "", words))

    def spawn(self, name, coroutine, owner=None):
        task = Task(next(self._numbers), name, coroutine, owner, 10 ** self.chance.uniform(-4, -1.7))
        self.tasks.append(task)
        self._wake(task, self.now, task.turn)
        return task

    def interrupt(self, task, error):
        if task.turn and task.turn % 2 == 0:
            task.interruption = error
            self._wake(task, self.now, task.turn)

    async def sleep(self, seconds):
        await _park(self.now + seconds, ())

    async def lag(self):
        await self.sleep(self._lag())

    async def wait(self, signals, until):
        if not any(signal.fired for signal in signals):
            await _park(until, signals)

    def preempt(self):
        """Let other tasks run in the middle of this one's step, as other threads would."""
        if self._depth < _DEEPEST and (task := self.task) is not None:
            self.note("is preempted")
            until = self.now + self._lag()
            self._depth += 1
            try:
                self.run(lambda: False, until)
            finally:
                self._depth, self.task = self._depth - 1, task
            self.now = max(self.now, until)

    def run(self, is_over, until):
        """False if the time ran out first."""
        while not is_over():
            if not self._due or self._due[0][0] > until:
                return False
            time, _, turn, task = heapq.heappop(self._due)
            if turn != task.turn or task.done:
                continue
            self.now = max(self.now + 1e-6, time)
            if task.owner is not None and task.owner.paused_until > self.now:
                self._wake(task, task.owner.paused_until, turn)
            else:
                self._step(task)
        return True

    def stop(self):
        self._depth = _DEEPEST
        for task in self.tasks:
            while not task.done:
                task.interruption = Stop()
                self._step(task)

    def _lag(self):
        luck = self.chance.random()
        if luck < self._stalls:
            return self.chance.uniform(0.9, 2.5)
        return self.task.pace * self.chance.expovariate(1) * (20 if luck > 0.93 else 1)

    def _wake(self, task, time, turn):
        heapq.heappush(self._due, (time, task.number, turn, task))

    def _step(self, task):
        self.task, error, task.interruption = task, task.interruption, None
        self.steps += 1
        task.turn += 1
        try:
            coroutine = task.coroutine
            until, signals = task.context.run(*((coroutine.throw, error) if error else (coroutine.send, None)))
        except (StopIteration, Stop):
            task.done = True
        except BaseException:
            task.done = True
            raise
        else:
            task.turn = turn = task.turn + 1
            self._wake(task, until, turn)
            for signal in signals:
                signal.wakers.add(lambda: self._wake(task, self.now, turn))
        finally:
            self.task = None
