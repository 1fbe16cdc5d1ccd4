"""Run several jobs as one, so that their commands share round trips.

Jobs advance in lock step, and nobody waits while another job can still act. That order is what keeps overlapping
batches free of deadlock: each loads and publishes all that it has won before it waits for the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from seawall.core.steps import Pause, Send, Step, Steps, Wait


def together(jobs: Sequence[Steps[Any]], now: Callable[[], float]) -> Steps[list[Any]]:
    """Return the jobs' results in order. If any fail, raise the first failure once all have ended."""
    results: list[Any] = [None] * len(jobs)
    failures: list[BaseException] = []
    asking: dict[int, Step] = {}

    def advance(index: int, outcome: Any = None, error: BaseException | None = None) -> None:
        asking.pop(index, None)
        try:
            asking[index] = jobs[index].send(outcome) if error is None else jobs[index].throw(error)
        except StopIteration as stop:
            results[index] = stop.value
        except BaseException as failure:
            failures.append(failure)

    for index in range(len(jobs)):
        advance(index)
    while asking:
        time = now()
        sends: dict[int, Send] = {}
        waits: dict[int, Wait] = {}
        resumed: list[int] = []
        paused: list[int] = []
        others: list[int] = []
        for index, step in asking.items():
            if isinstance(step, Send):
                sends[index] = step
            elif not isinstance(step, Wait):
                (paused if isinstance(step, Pause) else others).append(index)
            elif time >= step.until or any(signal.fired for signal in step.signals):
                resumed.append(index)
            else:
                waits[index] = step
        try:
            if resumed or (paused and not sends and not others):
                for index in resumed or paused:
                    advance(index)
            elif sends:
                for index, replies in zip(sends, (yield from _merged(list(sends.values()))), strict=True):
                    advance(index, replies)
            elif others:
                try:
                    outcome = yield asking[others[0]]
                except Exception as error:
                    advance(others[0], error=error)
                else:
                    advance(others[0], outcome)
            else:
                signals = [signal for wait in waits.values() for signal in wait.signals]
                yield Wait(signals, min(wait.until for wait in waits.values()))
        except GeneratorExit:
            for job in jobs:
                job.close()
            raise
        except BaseException as interruption:
            failures.insert(0, interruption)
            for index in list(asking):
                advance(index, error=interruption)
    if failures:
        raise failures[0]
    return results


def _merged(sends: list[Send]) -> Steps[list[list[list[Any]]]]:
    by_node: dict[Any, list[tuple[Any, bytes, int]]] = {}
    for send in sends:
        for part in send.parts:
            by_node.setdefault(part[0], []).append(part)
    parts = [(node, b"".join(p[1] for p in group), sum(p[2] for p in group)) for node, group in by_node.items()]
    outcome = yield Send(parts, max(send.blocks for send in sends))
    replies = dict(zip(by_node, map(iter, outcome), strict=True))
    return [[[next(replies[node]) for _ in range(count)] for node, _, count in send.parts] for send in sends]
