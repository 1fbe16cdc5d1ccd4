"""Other caches as decorators, each set up as its docs advise. Imports are late, as some are slow."""

import copy
import os
from urllib.parse import urlsplit

TTL = 300


def cachebox(*, copies=None, size=100_000, **options):
    """`copies` is None, "shallow" or "deep". Hits take no lock, which is its fastest setting."""
    import cachebox

    how = {None: None, "shallow": cachebox.postprocess_copy_mutables, "deep": cachebox.postprocess_deepcopy}[copies]
    return cachebox.cached(cachebox.TTLCache(size, TTL), postprocess=how, lock=False, **options)


def moka(*, copies=None, size=100_000):
    """It never copies, so for the same isolation its caller has to."""
    import moka_py

    decorate = moka_py.cached(size, ttl=TTL)
    if copies is None:
        return decorate
    how = copy.deepcopy if copies == "deep" else copy.copy
    return lambda function: (lambda cached: lambda key: how(cached(key)))(decorate(function))


def cashews(url, *, local=True):
    """Returns its Cache. With `local`, Redis's client-side caching gives it a tier in memory."""
    import cashews

    cache = cashews.Cache()
    # Under RESP3, the default of redis-py 8, it does not hear of other processes' deletes.
    cache.setup(f"{url}?protocol=2", client_side=local)
    return cache


def cachekit(url):
    """Its listener applies other processes' invalidations to its memory tier."""
    os.environ.update(CACHEKIT_REDIS_URL=url, CACHEKIT_INVALIDATION_LISTENER_ENABLED="true")
    import cachekit

    return cachekit.cache(ttl=TTL)


def aiocache(url, *, pickles=False):
    import aiocache
    from aiocache.serializers import JsonSerializer, PickleSerializer

    serializer = PickleSerializer() if pickles else JsonSerializer()
    place = urlsplit(url)
    return aiocache.cached(
        TTL, cache=aiocache.Cache.REDIS, endpoint=place.hostname, port=place.port, serializer=serializer
    )


def dogpile(url, *, locks=False):
    """With `locks`, it loads a key once across processes."""
    from dogpile.cache import make_region

    arguments = {"url": url, "redis_expiration_time": 2 * TTL}
    backend = "dogpile.cache.redis"
    if locks:
        arguments |= {"distributed_lock": True, "thread_local_lock": False, "lock_timeout": 30}
    if "+cluster" in url:
        arguments["url"] = url.replace("+cluster", "").partition(",")[0]
        backend = "dogpile.cache.redis_cluster"
    return make_region().configure(backend, expiration_time=TTL, arguments=arguments).cache_on_arguments()
