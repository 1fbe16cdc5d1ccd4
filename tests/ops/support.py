import subprocess
import sys
import textwrap

from seawall.ext import process_of
from seawall.ops.agent import agent_of
from seawall.ops.switching.switches import is_among
from verify.servers.rigs import eventually

PRODUCT = "product:{id}"


def product_in(cache, source, **options):
    @cache.cached(PRODUCT, **{"ttl": "5m", **options})
    def product(id):
        return source.read(id)

    return product


def run(cache, job):
    return process_of(cache).run(job)


def report(*caches):
    """What the maintenance thread does within a second."""
    for cache in caches:
        agent_of(cache).inspector.local.count_hits()
        run(cache, agent_of(cache).reporter.flush())


def settle_checks(cache):
    """Let the grace of every open difference end now."""
    checks = agent_of(cache).checks
    differences, pins = list(checks._differences.values()), cache._runtime_ref.live().engine.ledger._pins
    for difference in differences:
        difference.found -= 1e6
    run(cache, checks.settle())
    # The maintenance thread may have taken some of them.
    eventually(lambda: not any(difference in pins for difference in differences) and not checks._failing_canaries)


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
