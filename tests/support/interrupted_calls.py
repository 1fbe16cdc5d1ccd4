"""Calls a method, or awaits its twin, on the thread that `interrupts` is about to interrupt."""

import asyncio
import contextlib
import sys

import pytest


class Caller:
    def __init__(self, loop):
        self.loop = loop
        self.dropped = []  # the places of exceptions that Python or asyncio had nowhere to raise

    def call(self, interrupter, target, method, *arguments):
        within = interrupter or contextlib.nullcontext()

        async def awaiting():
            with within:
                return await getattr(target, f"a{method}")(*arguments)

        if self.loop is not None:
            return self.loop.run_until_complete(awaiting())
        with within:
            return getattr(target, method)(*arguments)


@pytest.fixture(params=["def", "async"])
def interrupted(request, monkeypatch):
    caller = Caller(asyncio.new_event_loop() if request.param == "async" else None)
    monkeypatch.setattr(sys, "unraisablehook", lambda unraisable: caller.dropped.append(str(unraisable.exc_value)))
    if caller.loop is not None:
        caller.loop.set_exception_handler(lambda _, context: caller.dropped.append(str(context.get("exception"))))
    yield caller
    if caller.loop is not None:
        caller.loop.run_until_complete(caller.loop.shutdown_asyncgens())
        caller.loop.close()
