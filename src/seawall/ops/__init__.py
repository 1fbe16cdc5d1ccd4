"""Seeing, switching and tuning a cache in production.

Two doors lead in. `api` has the methods of `Cache`. `watcher` is the one object in each process that the core tells
of hits, loads and invalidations, and it owns one of each of the parts below.

    store        what a namespace's processes share: its keys in Redis, or a stand-in on `memory://`
    observing/   `reporter` posts a process's counts; `fleet` and `explain` read those of all processes
    switching/   `edits` change the `switches`; `live` keeps a process's copy; `steering` applies it to each call
    tuning/      warm-up, elastic memory and dynamic TTL, each a `plans.Tuner`

`console`, `doctor`, `prometheus` and `opentelemetry` are built on top, and are imported only by those who use them.
"""
