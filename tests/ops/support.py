import subprocess
import sys
import textwrap

from seawall.ops.attach import watcher_of
from seawall.ops.switching.switches import is_among
from verify.servers.rigs import eventually

PRODUCT = "product:{id}"


def product_in(cache, source, **options):
    @cache.cached(PRODUCT, **{"ttl": "5m", **options})
    def product(id):
        return source.read(id)

    return product


def watcher(cache):
    return watcher_of(cache._holder)


def run(cache, job):
    return cache._holder.live().blocking.run(job)


def report(*caches):
    """What the keeper does within a second."""
    for cache in caches:
        watcher(cache).count_hits()
        run(cache, watcher(cache).reporter.flush())


def settle_checks(cache):
    """Let the grace of every open difference end now."""
    checks = watcher(cache).checks
    suspects, pins = list(checks._suspects.values()), watcher(cache).engine.ledger.pins
    for suspect in suspects:
        suspect.found -= 1e6
    run(cache, checks.settle())
    eventually(lambda: not any(suspect in pins for suspect in suspects) and not checks._doubted)  # the keeper's share


def among(ids, share, purpose):
    return [id for id in ids if is_among(f"product:{id}", share, purpose)]


class Worker:
    """A real process with `cache` and `product`, which evaluates the lines that it is sent."""

    def __init__(self, url, namespace, **environment):
        code = f"""
            import os, sys
            os.environ.update({environment!r})
            from seawall import Cache
            cache, rows = Cache({url + "?timeout=10"!r}, namespace={namespace!r}), {{}}
            @cache.cached({PRODUCT!r}, ttl="5m")
            def product(id):
                return rows.get(id, "row")
            for line in sys.stdin:
                print(repr(eval(line)), flush=True)
        """
        self.process = subprocess.Popen(
            [sys.executable, "-c", textwrap.dedent(code)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return eval(self.process.stdout.readline())

    def end(self):
        self.process.stdin.close()
        assert self.process.wait(30) == 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()
