"""Traces and metrics through OpenTelemetry. Each process exports its own, for the backend to add up."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from seawall.core.calls import Call
from seawall.ops.attach import watcher_of
from seawall.ops.metrics import COUNTERS, needing
from seawall.ops.observing.reports import BOUNDS, Process
from seawall.ops.plans import Plans

with needing("opentelemetry"):
    from opentelemetry import metrics, trace
    from opentelemetry.metrics import CallbackOptions, Observation

if TYPE_CHECKING:
    from seawall import Cache

# The caches of each meter provider, with the module for the global one. A meter ignores an instrument that is
# made again, and its callbacks with it.
_exported: WeakKeyDictionary[object, list[Cache]] = WeakKeyDictionary()
_GAUGES: dict[str, tuple[str, str, Callable[[Process], int]]] = {
    "local.entries": ("{entry}", "The entries of the local tier.", lambda process: process.local_entries),
    "local.capacity": ("By", "What the local tier may hold.", lambda process: process.local_capacity),
    "invalidations.queued": ("{name}", "Invalidations that have not reached Redis.", lambda p: p.queued_invalidations),
}


def instrument(
    *caches: Cache,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
) -> None:
    """Give each load and each confirmed invalidation a span, and export the counts."""
    tracer = trace.get_tracer("seawall", tracer_provider=tracer_provider)
    meter = metrics.get_meter("seawall", meter_provider=meter_provider)
    if (exported := _exported.get(meter_provider or metrics)) is None:
        exported = _exported[meter_provider or metrics] = []
        _observe(meter, exported)
    for cache in caches:
        if cache not in exported:
            exported.append(cache)
        Plans.of(cache._holder.settings).observer = _Observer(cache.namespace, tracer, meter)


def _observe(meter: metrics.Meter, caches: Sequence[Cache]) -> None:
    for name, (about, label, series) in COUNTERS.items():
        observe = functools.partial(_counts, caches, label, series)
        meter.create_observable_counter(f"seawall.{name}", [observe], "{call}", about)
    for name, (unit, about, read) in _GAUGES.items():
        observe = functools.partial(_gauge, caches, read)
        meter.create_observable_up_down_counter(f"seawall.{name}", [observe], unit, about)
    observe = functools.partial(_memory, caches)
    meter.create_observable_up_down_counter("seawall.local.usage", [observe], "By", "The memory of the local tier.")


class _Observer:
    def __init__(self, namespace: str, tracer: trace.Tracer, meter: metrics.Meter) -> None:
        self._labels = {"seawall.cache": namespace}
        self._tracer = tracer
        histogram = functools.partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=BOUNDS)
        self._loads = histogram("seawall.load.duration", description="How long loaders take.")
        self._confirmations = histogram("seawall.confirmation.duration", description="How long confirmations take.")
        self._invalidations = meter.create_counter("seawall.invalidations", "{name}", "Names that were invalidated.")

    @contextmanager
    def loading(self, call: Call) -> Iterator[None]:
        function = call.function.name[1:]
        labels, started = {**self._labels, "seawall.function": function}, time.perf_counter()
        # An exception's message often holds the key, so only its type is recorded.
        with self._tracer.start_as_current_span(
            f"load {function}", attributes=labels, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield
            except Exception as error:
                span.set_status(trace.StatusCode.ERROR)
                kind = f"{type(error).__module__}.{type(error).__qualname__}"
                span.set_attribute("error.type", kind.removeprefix("builtins."))
                raise
            finally:
                self._loads.record(time.perf_counter() - started, labels)

    def invalidated(self, names: int, seconds: float | None) -> None:
        self._invalidations.add(names, self._labels)
        if seconds is not None:
            self._confirmations.record(seconds, self._labels)
            labels, started = {**self._labels, "seawall.names": names}, time.time_ns() - int(seconds * 1e9)
            self._tracer.start_span("invalidate", attributes=labels, start_time=started).end()  # type: ignore[arg-type]


def _counts(caches: Sequence[Cache], label: str, series: dict[str, str], _: CallbackOptions) -> Iterator[Observation]:
    for cache in caches:
        for name, counts in cache.stats().functions.items():
            for value, field in series.items():
                labels = {"seawall.cache": cache.namespace, "seawall.function": name}
                labels |= {f"seawall.{label}": value} if label else {}
                yield Observation(getattr(counts, field), labels)


def _gauge(caches: Sequence[Cache], read: Callable[[Process], int], _: CallbackOptions) -> Iterator[Observation]:
    for cache in caches:
        yield Observation(read(watcher_of(cache._holder).reporter.describe()), {"seawall.cache": cache.namespace})


def _memory(caches: Sequence[Cache], _: CallbackOptions) -> Iterator[Observation]:
    for cache in caches:
        for function, size in watcher_of(cache._holder).reporter.describe().function_bytes.items():
            yield Observation(size, {"seawall.cache": cache.namespace, "seawall.function": function})
