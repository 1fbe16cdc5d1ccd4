"""Seeing, switching and tuning a cache in production.

`api` has the methods of `Cache`. `agent` has the object that each process keeps, which listens to the cache's events
and owns one of each of the parts below.

    store        what a namespace's processes share: its keys in Redis, or a stand-in on `memory://`
    observing/   `reporter` posts a process's counts; `fleet` and `explain` read those of all processes
    switching/   `edits` change the `switches`; `live` keeps a process's copy; `router` applies it to each call
    tuning/      warm-up, elastic memory and dynamic TTL, each a `tuners.Tuner`

`console`, `prometheus` and `opentelemetry` are built on top, and are imported only by those who use them.
"""
