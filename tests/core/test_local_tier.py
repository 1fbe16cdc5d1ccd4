import dataclasses
import tracemalloc
from decimal import Decimal

import pytest

from seawall import Cache
from seawall.core.ledger import MOST_KEPT, Ledger
from tests.conftest import check_invariants


@pytest.fixture
def small(styled):
    with Cache("memory://", namespace="n", local_memory="400KB") as cache:
        yield styled(cache)
        check_invariants(cache)


@pytest.mark.parametrize("flood", [None, "scanned once"])
def test_junk_ids_and_scans_leave_popular_values_alone(small, flood):
    @small.cached(ttl="5m")
    def row(id):
        return "real" if id < 100 else flood

    for _ in range(3):
        row.many(range(100))
    row.batch(lambda ids: {id: "real" if id < 100 else flood for id in ids})
    row.warm(range(100, 3000))
    before = small.stats().total.loads
    assert row.many(range(100)) == ["real"] * 100
    assert small.stats().total.loads == before


def test_a_value_that_fits_only_as_bytes_is_still_served(small):
    rows = [{"n": n} for n in range(5000)]
    for _ in range(4):
        assert small.get_or_load("rows", lambda: rows, ttl="5m") == rows
    assert small.stats().total.loads == 1


@dataclasses.dataclass
class Line:
    price: Decimal
    tags: list


@pytest.mark.parametrize(
    "value",
    ["text", {"id": 1, "name": "n" * 200, "tags": ["a", "b"]}, [{"n": 1.5}] * 50, [Line(Decimal(1), ["new"])] * 8],
)
def test_the_accounted_size_is_near_the_real_one(value):
    with Cache("memory://", namespace="n", local_memory="2MB") as cache:
        row = cache.cached("row:{id}", ttl="5m", tags=["group:{id}"])(lambda id: value)
        row(0)
        tracemalloc.start()
        for id in range(1000, 3500):
            row(id), row(id)
        real = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert 0.7 < real / 2**21 < 1.25


def test_the_ledger_says_yes_when_it_cannot_know():
    ledger = Ledger()
    ledger.pins["load"] = 0
    for start in range(0, 50_000, 1000):
        ledger.record(map(str, range(start, start + 1000)))
    assert ledger.changed(["7"], 0) and not ledger.changed(["7"], 1) and not ledger.changed(["other"], 0)
    for start in range(50_000, MOST_KEPT + 20_000, 1000):
        ledger.record(map(str, range(start, start + 1000)))
    assert ledger.changed(["other"], 0)
    assert len(ledger._last) < MOST_KEPT + 10_000
