import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from seawall import Cache, ConfigError
from seawall.ops.opentelemetry import instrument
from seawall.ops.prometheus import Collector
from tests.ops.support import PRODUCT, product_in, report

RULES = files("seawall.ops") / "alerts.yml"


def registry_of(cache):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector(getattr(cache, "target", cache)))
    return registry


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_any_worker_exports_the_totals_of_all(process, source, namespace):
    caches = [process(), process()]
    for cache in caches:
        product = product_in(cache, source)
        for _ in range(4):
            product("the-key")
    report(*caches)
    labels = {"cache": namespace, "function": PRODUCT}
    for registry in map(registry_of, caches):
        value = registry.get_sample_value
        assert [value("seawall_hits_total", {**labels, "tier": t}) for t in ("local", "host", "redis")] == [6, 0, 1]
        assert (
            value("seawall_loads_total", labels) == value("seawall_load_seconds_bucket", {**labels, "le": "+Inf"}) == 1
        )
        assert value("seawall_processes", {"cache": namespace}) == 2
        assert b"the-key" not in generate_latest(registry)


def test_an_outage_shows(own_rig, connect, source, namespace):
    cache = connect(own_rig)
    product_in(cache, source)(1)
    value, labels = registry_of(cache).get_sample_value, {"cache": namespace}
    assert (value("seawall_redis_up", labels), value("seawall_queued_invalidations", labels)) == (1, 0)
    own_rig.server.kill()
    cache.invalidate("a", "b")
    assert (value("seawall_redis_up", labels), value("seawall_queued_invalidations", labels)) == (0, 2)
    # Each worker saw other totals last. Their scrapes in turn would go down, which Prometheus takes for a restart.
    assert value("seawall_loads_total", {**labels, "function": PRODUCT}) is None


def test_two_caches_of_one_name_would_give_each_series_twice():
    with pytest.raises(ConfigError, match="'shop'"):
        Collector(Cache("memory://", namespace="shop"), Cache("memory://", namespace="shop"))


def test_promtool_accepts_the_metrics_and_the_rules_use_only_those(memory):
    memory.cached(odd := 'odd "\\\n {id}', ttl=60)(lambda id: id)(1)
    text = generate_latest(registry_of(memory)).decode()
    promtool("check", "metrics", input=text)
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert {sample.labels.get("function") for sample in samples} == {None, odd}
    words = RULES.read_text().translate(str.maketrans("([{)", "    ")).split()
    assert {sample.name for sample in samples} > {word for word in words if word.startswith("seawall_")} != set()


def test_the_alerts_fire_when_they_should(tmp_path):
    promtool("check", "rules", RULES)
    (tmp_path / "alerts.yml").write_text(RULES.read_text())
    (tmp_path / "cases.yml").write_text((Path(__file__).parent / "alert_cases.yml").read_text())
    promtool("test", "rules", tmp_path / "cases.yml")


@pytest.fixture
def telemetry(cache):
    spans, reader, tracing = InMemorySpanExporter(), InMemoryMetricReader(), TracerProvider()
    tracing.add_span_processor(SimpleSpanProcessor(spans))
    meters = MeterProvider([reader], shutdown_on_exit=False)
    instrument(cache, tracer_provider=tracing, meter_provider=meters)
    return tracing.get_tracer("test"), spans.get_finished_spans, reader


def test_a_load_is_a_span_between_the_request_and_its_queries(cache, telemetry):
    tracer, finished, _ = telemetry

    @cache.cached(PRODUCT, ttl=60)
    def product(id):
        tracer.start_span("query").end()
        return {"the-key": 1}[id]

    with tracer.start_as_current_span("request"):
        product("the-key"), product("the-key")
        with pytest.raises(KeyError):
            product("the-other-key")
        product.invalidate("the-key")
    query, load, _, failed, invalidation, request = finished()
    assert (load.name, invalidation.name) == ("load product:{id}", "invalidate")
    assert query.parent.span_id == load.context.span_id
    assert load.parent.span_id == invalidation.parent.span_id == request.context.span_id
    assert failed.status.status_code == trace.StatusCode.ERROR and failed.attributes["error.type"] == "KeyError"
    assert not any("-key" in span.to_json() for span in finished())


def test_counts_reach_opentelemetry(cache, source, telemetry):
    product = product_in(cache, source)
    for _ in range(4):
        product("the-key")
    cache.invalidate("a", "b")
    data = telemetry[2].get_metrics_data()
    points = {m.name: m.data.data_points for m in data.resource_metrics[0].scope_metrics[0].metrics}
    assert {p.attributes["seawall.tier"]: p.value for p in points["seawall.hits"]} == {
        "local": 3,
        "host": 0,
        "redis": 0,
    }
    assert points["seawall.load.duration"][0].count == points["seawall.confirmation.duration"][0].count == 1
    assert points["seawall.invalidations"][0].value == 2 and points["seawall.local.usage"][0].value > 0
    assert "the-key" not in data.to_json()


def test_caches_may_be_instrumented_one_by_one_and_again(source):
    reader = InMemoryMetricReader()
    meters = MeterProvider([reader], shutdown_on_exit=False)
    caches = [Cache("memory://", namespace=name) for name in "ab"]
    for cache in caches * 2:
        instrument(cache, meter_provider=meters)
        cache.get_or_load("k", lambda: 1, ttl=60)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    (loads,) = [metric.data.data_points for metric in scope.metrics if metric.name == "seawall.loads"]
    assert {point.attributes["seawall.cache"]: point.value for point in loads} == {"a": 1, "b": 1}


def test_the_exporters_are_optional():
    code = """
import sys
sys.modules["prometheus_client"] = sys.modules["opentelemetry"] = None
import seawall
for name in ("prometheus", "opentelemetry"):
    try:
        __import__(f"seawall.ops.{name}")
    except seawall.ConfigError as error:
        print(error)
"""
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "seawall[prometheus]" in output and "seawall[opentelemetry]" in output
