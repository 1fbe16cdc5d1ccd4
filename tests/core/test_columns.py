"""Long lists are stored by column, and come back as exactly as any other value."""

import dataclasses
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall import UnsupportedValue
from seawall._codec.columns import FEWEST
from seawall._codec.copies import Plan
from seawall._codec.values import Codec
from tests.core.test_values import Frozen, Opaque, Point, Rights, Slotted, Status, hashable, mutable_parts, zoo

codec = Codec("n", None)
SHAPES = {
    "list": list,
    "tuple": tuple,
    "with None": lambda values: [each for value in values for each in (value, None)],
    "by id": lambda values: dict(enumerate(values)),
    "dicts": lambda values: [{"id": n, "value": value} for n, value in enumerate(values)],
    "rows": lambda values: list(enumerate(values)),
    "groups": lambda values: [[value][: n % 2] for n, value in enumerate(values)] * 2,
    "records": lambda values: [Slotted(Frozen(value)) for value in values],
}


def check(value):
    back = codec.decode(codec.encode(value, "key"), "key")
    assert back == value and repr(back) == repr(value)
    return back


@pytest.mark.parametrize("shape", SHAPES)
def test_many_of_each_type(shape):
    for alike in zip(*(zoo() for _ in range(FEWEST)), strict=True):
        back = check(SHAPES[shape](alike))
        copy = Plan(back).copy or (lambda back=back: back)
        assert repr(copy()) == repr(back)
        parts = mutable_parts([back, copy(), copy()])
        assert len(parts) == len(set(parts)), alike[0]


def test_one_list_many_times_comes_back_as_lists_of_their_own():
    back = check([[Decimal(1)]] * FEWEST)
    assert len(set(map(id, back))) == FEWEST


@pytest.mark.parametrize(
    "odd",
    [
        *({True: Decimal(1)}, {1: Decimal(1)}, {"b": 2, "a": Decimal(1)}, {"a": Decimal(1)}, {}, (), (1,), (1, 2, 3)),
        *({"\udc80": Decimal(1)}, [2**70, Decimal(1)], datetime(2020, 1, 1, fold=1), datetime.min.replace(tzinfo=UTC)),
        *(datetime.max.replace(tzinfo=UTC), timedelta.min, timedelta.max, Decimal("-0E+3"), UUID(int=2**128 - 1)),
    ],
    ids=ascii,
)
def test_a_value_that_is_unlike_the_rest(odd):
    usual = [{1: Decimal(1)}, {"a": Decimal(1), "b": 2}, (1, 2), [Decimal(1)], datetime(2020, 1, 1, tzinfo=UTC)]
    for rest in *usual, odd:
        check([rest] * FEWEST + [odd])
        check([odd] + [rest] * FEWEST)


scalars = st.sampled_from(
    [
        *(st.integers(), st.text(st.characters(codec=None), max_size=3), st.decimals(allow_nan=False), st.uuids()),
        *(st.dates(), st.timedeltas(), st.times(), st.sampled_from([*Rights, *Status]), hashable),
        *(st.datetimes(timezones=zones) for zones in (st.none(), st.just(UTC), st.timezones())),
    ]
)
schemas = st.recursive(
    scalars,
    lambda inner: st.one_of(
        inner.map(lambda field: st.none() | field),
        inner.map(lambda field: st.lists(field, max_size=2)),
        inner.map(lambda field: st.builds(Slotted, field) | st.builds(Point, st.just(1), field)),
        st.lists(inner, max_size=3).map(lambda fields: st.tuples(*fields)),
        st.dictionaries(st.text(max_size=1), inner, max_size=3).map(st.fixed_dictionaries),
    ),
    max_leaves=4,
)


@settings(max_examples=100)
@given(schemas.flatmap(lambda row: st.lists(row, min_size=FEWEST, max_size=2 * FEWEST)))
def test_rows_of_any_schema(rows):
    assert repr(codec.decode(codec.encode(rows, "key"), "key")) == repr(rows)


def test_a_field_that_cannot_be_stored_is_named():
    with pytest.raises(UnsupportedValue, match="Opaque"):
        codec.encode([{"id": n, "thing": Opaque()} for n in range(FEWEST)], "key")


def test_a_record_is_named_once_for_all_its_rows():
    cls = dataclasses.make_dataclass("Invoice", ["total"])
    rows = [cls(Decimal(n)) for n in range(100)]
    assert codec.encode(rows, "key").count(b"Invoice") == 1
    assert codec.encode(rows, "key", lasting=True).count(b"Invoice") == 100
