"""Lets one blocking test drive both the `def` and the `async def` interface.

In the async style, each cached function is an `async def` and each helper is awaited, on an event loop in another
thread. The body of a loader runs on a thread with the task's context, so that it can wait and make nested calls.
"""

import asyncio
import functools


def as_async(plain):
    @functools.wraps(plain)
    async def function(*args, **kwargs):
        return await asyncio.to_thread(plain, *args, **kwargs)

    return function


class Awaiting:
    """Stands for an object, and turns `x.name(...)` into `await x.aname(...)`, or `await x.name(...)`."""

    def __init__(self, target, loop):
        self.target = target
        self.loop = loop

    def __getattr__(self, name):
        found = getattr(self.target, f"a{name}", None) or getattr(self.target, name)
        return functools.partial(self.loop.call, found) if callable(found) and name[0] != "_" else found


class AwaitingFunction(Awaiting):
    def __call__(self, /, *args, **kwargs):
        return self.loop.call(self.target, *args, **kwargs)

    def __get__(self, instance, owner=None):
        return AwaitingFunction(self.target.__get__(instance, owner), self.loop)

    def batch(self, plain):
        self.target.batch(as_async(plain))
        return plain


class AwaitingCache(Awaiting):
    def cached(self, *args, **options):
        decorate = self.target.cached(*args, **options)

        def wrap(plain):
            if isinstance(plain, classmethod | staticmethod):
                return AwaitingFunction(decorate(type(plain)(as_async(plain.__func__))), self.loop)
            return AwaitingFunction(decorate(as_async(plain)), self.loop)

        return wrap

    def get_or_load(self, name, loader, **options):
        return self.loop.call(self.target.aget_or_load, name, as_async(loader), **options)

    def bypass(self):
        return self.target.bypass()
