"""A load that reads what changes without an invalidation is not stored."""

import contextlib

import pytest

from seawall import LockTimeout, untracked


def try_lock(cache, styled):
    with contextlib.suppress(LockTimeout):
        styled(cache.lock("taken", timeout=0)).acquire()


READS = {
    "counter.get": lambda cache, styled: styled(cache.counter("n")).get(),
    "counter.add": lambda cache, styled: styled(cache.counter("n")).add(),
    "atomic.get": lambda cache, styled: styled(cache.atomic("v")).get(),
    "atomic.update": lambda cache, styled: styled(cache.atomic("v")).update(lambda _: 1),
    "quota.peek": lambda cache, styled: styled(cache.quota("q", limit=9, per="1h")).peek().remaining,
    "a refused take": lambda cache, styled: styled(cache.quota("q", limit=9, per="1h")).take(cost=10).allowed,
    "lock.locked": lambda cache, styled: styled(cache.lock("l")).locked(),
    "a lock that is taken": try_lock,
    "client": lambda cache, styled: cache.client().get("k"),
    "pipeline": lambda cache, styled: cache.client().pipeline().get("k").execute(),
}
OTHERS = {
    "a granted take": lambda cache, styled: styled(cache.quota("q", limit=9, per="1h")).take().allowed,
    "a lock": lambda cache, styled: styled(styled(cache.lock("l")).acquire()).release(),
    "a write": lambda cache, styled: styled(cache.atomic("v")).set(1),
    "untracked": untracked()(READS["counter.get"]),
}


@pytest.mark.parametrize("use", [*READS, *OTHERS])
def test_a_load_that_uses(boxed, sandbox, styled, use, caplog):
    boxed.lock("taken", renew=False).acquire()
    value = styled(boxed).cached("value", ttl="1h")(lambda: (READS | OTHERS)[use](boxed, styled))
    value(), value()
    assert (sandbox.loads(), caplog.text.count("with untracked():")) == ((2, 1) if use in READS else (1, 0))
