"""Run several jobs as one, so that their commands share round trips.

Jobs advance in lock step, and nobody waits while another job can still act. That order is what keeps overlapping
batches free of deadlock: each loads and publishes all that it has won before it waits for the rest.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from seawall._base.interruptions import is_interruption
from seawall._base.steps import Pause, Send, Step, Steps, Wait


def run_pipelined(jobs: Sequence[Steps[Any]], now: Callable[[], float]) -> Steps[list[Any]]:
    """Return the jobs' results in order. If any fail, raise the first failure once all have ended."""
    results: list[Any] = [None] * len(jobs)
    failures: list[BaseException] = []
    asking: dict[int, Step] = {}

    def advance(index: int, outcome: Any = None, error: BaseException | None = None) -> None:
        try:
            asking.pop(index, None)
            asking[index] = jobs[index].send(outcome) if error is None else jobs[index].throw(error)
        except StopIteration as stop:
            results[index] = stop.value
        except BaseException as failure:
            failures.insert(0 if is_interruption(failure) else len(failures), failure)
            jobs[index].close()  # it is still alive if it was this function that was interrupted

    try:
        for index in range(len(jobs)):
            advance(index)
        yield from _in_lock_step(asking, advance, failures, now)
    except BaseException:
        for job in jobs:
            job.close()
        raise
    if failures:
        raise failures[0]
    return results


def _in_lock_step(
    asking: dict[int, Step], advance: Callable[..., None], failures: list[BaseException], now: Callable[[], float]
) -> Steps[None]:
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
            # Jobs that poll for another process's fill must not starve the load which that process waits for.
            if resumed and not paused and not others:
                for index in resumed:
                    advance(index)
            elif sends:
                for index, replies in zip(sends, (yield from _merged(list(sends.values()))), strict=True):
                    advance(index, replies)
            elif others:
                for index in others:
                    try:
                        outcome = yield asking[index]
                    except Exception as error:
                        advance(index, error=error)
                    else:
                        advance(index, outcome)
            elif paused:
                for index in paused:
                    advance(index)
            else:
                signals = [signal for wait in waits.values() for signal in wait.signals]
                yield Wait(signals, min(wait.until for wait in waits.values()))
        except GeneratorExit:
            raise
        except BaseException as interruption:
            failures.insert(0, interruption)
            for index in list(asking):
                advance(index, error=interruption)


def _merged(sends: list[Send]) -> Steps[list[list[list[Any]]]]:
    commands: dict[Any, list[bytes]] = {}
    counts: dict[Any, int] = {}
    shared: dict[tuple[Any, bytes, int], int] = {}

    def place(part: tuple[Any, bytes, int], shareable: bool) -> int:
        """Where the part's replies will start, among those of its node."""
        if shareable and part in shared:
            return shared[part]
        node, packed, count = part
        commands.setdefault(node, []).append(packed)
        start = counts.get(node, 0)
        counts[node] = start + count
        if shareable:
            shared[part] = start
        return start

    places = [[(part[0], place(part, send.shareable), part[2]) for part in send.parts] for send in sends]
    parts = [(node, b"".join(packed), counts[node]) for node, packed in commands.items()]
    replies = dict(zip(commands, (yield Send(parts, max(send.blocks for send in sends))), strict=True))
    return [[replies[node][start : start + count] for node, start, count in own] for own in places]
