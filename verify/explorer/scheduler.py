"""Runs tasks on a virtual clock, in an order that depends on the seed alone. A task is a greenlet.

Each task has a pace of its own, and now and then holds still until others have done a few things. So one task often
does all its work between two steps of another, which is where races hide.
"""

import heapq
import itertools
import sys

import greenlet

from seawall._base.steps import Signal


class Stop(BaseException):
    """Unwinds a task when its schedule is over."""


class Task(greenlet.greenlet):
    def __init__(self, number, name, job, owner, pace, holds):
        super().__init__(job)
        self.number = number
        self.name = name
        self.owner = owner  # has `paused_until`, which is infinite once it is killed
        self.pace = pace
        self.holds = holds  # the share of its steps at which it holds still
        self.turn = 0  # a wake-up that was meant for an earlier turn is ignored
        self.interruption = None


class Scheduler:
    def __init__(self, chance, stalls):
        self.chance = chance
        self.now = 1000.0
        self.steps = 0
        self.task = None
        self.trace = []
        self.is_stopped = False
        self._stalls = stalls  # the share of steps that outlast a lease
        self._tasks = []
        self._due = []
        self._cues = {}
        self._numbers = itertools.count()

    def note(self, *words):
        if (cue := self._cues.pop(len(self.trace), None)) is not None:
            cue.fire()
        self.trace.append((self.now, self.task.name if self.task is not None else "", words))

    def spawn(self, name, job, owner=None, holds=None):
        pace, holds = 10 ** self.chance.uniform(-4.3, -2.3), holds or self.chance.choice([0, 0.03, 0.15])
        self._tasks.append(task := Task(next(self._numbers), name, job, owner, pace, holds))
        self._wake(task, self.now, task.turn)
        return task

    def wait(self, signals, until):
        """A point at which the task can be interrupted."""
        task = self.task
        if task.interruption is None:
            self.park(signals, until)
        error, task.interruption = task.interruption, None
        if error is not None:
            raise error

    def park(self, signals, until):
        if self.is_stopped:
            raise Stop
        if not any(signal.fired for signal in signals):
            task, turn = self.task, self.task.turn
            for signal in signals:
                signal.wakers.add(lambda: self._wake(task, self.now, turn))
            self._wake(task, until, turn)
            task.parent.switch()

    def cue(self, most):
        """Fires when up to this many more things have happened."""
        return self._cues.setdefault(len(self.trace) + self.chance.randrange(most), Signal())

    def delay(self):
        """What to wait for, so that a step takes its time."""
        chance, luck = self.chance, self.chance.random()
        if luck < self._stalls:
            return (), self.now + chance.uniform(0.9, 2.5)
        if luck > 1 - self.task.holds:
            return [self.cue(24)], self.now + chance.uniform(0, 0.2)
        return (), self.now + self.task.pace * chance.expovariate(1)

    def lag(self):
        self.wait(*self.delay())

    def preempt(self, where):
        """Let others run in the middle of a step, as other threads would."""
        self.note("is preempted at", where)
        self.park([self.cue(24)], self.now + self.chance.uniform(0, 0.2))

    def run(self, is_over, until):
        """False if the time ran out first."""
        while not is_over():
            if not self._due or self._due[0][0] > until:
                return False
            time, _, turn, task = heapq.heappop(self._due)
            if turn != task.turn or task.dead:
                continue
            self.now = max(self.now + 1e-6, time)
            if task.owner is not None and task.owner.paused_until > self.now:
                self._wake(task, task.owner.paused_until, turn)
            else:
                self.steps += 1
                self._enter(task, task.switch)
        return True

    def stop(self):
        self.is_stopped = True
        for task in self._tasks:
            try:
                self._enter(task, task.throw, Stop)
            except Stop:
                continue

    def _wake(self, task, time, turn):
        heapq.heappush(self._due, (time, task.number, turn, task))

    def _enter(self, task, how, *arguments):
        self.task, task.turn, task.parent = task, task.turn + 1, greenlet.getcurrent()
        try:
            how(*arguments)
        finally:
            self.task = None


class Lock:
    """A reentrant lock for tasks. `schedule()` gives the one that is being played."""

    def __init__(self, schedule):
        self._schedule = schedule
        self._holder, self._depth, self._freed = None, 0, Signal()

    def __enter__(self):
        scheduler = self._schedule().scheduler
        while self._depth and self._holder is not scheduler.task and not scheduler.is_stopped:
            scheduler.park([self._freed], float("inf"))
        self._holder, self._depth = scheduler.task, self._depth + 1

    def __exit__(self, *_):
        self._depth -= 1
        if not self._depth:
            freed, self._freed = self._freed, Signal()
            freed.fire()
            self._schedule().may_preempt(f"the unlocking in {sys._getframe(1).f_code.co_qualname}")
