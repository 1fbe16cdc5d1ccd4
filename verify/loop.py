"""An event loop on a thread of its own, for blocking code to call into."""

import asyncio
import concurrent.futures
import inspect
import threading


class Loop:
    def __init__(self):
        started = concurrent.futures.Future()

        async def main():
            loop, stop = asyncio.get_running_loop(), asyncio.Event()
            loop.set_default_executor(concurrent.futures.ThreadPoolExecutor(256))
            started.set_result((loop, stop))
            await stop.wait()

        self._thread = threading.Thread(target=asyncio.run, args=(main(),), daemon=True)
        self._thread.start()
        self.loop, self._stop = started.result()

    def call(self, function, /, *args, **kwargs):
        """Call it on the loop, in this thread's context, and await the result if that is awaitable."""

        async def on_loop():
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(on_loop(), self.loop).result()

    def close(self):
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(10)
